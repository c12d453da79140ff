//! Replicas and commands whose rules differ.

use std::time::Duration;

use mongodb::bson::{Document, doc};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{PROMPTLY, Process, Scene, assert_mentions, until, within};

async fn fingerprint(worker: &Process) -> String {
    let (_, metrics) = worker.get("/metrics").await;
    let start = "company_worker_rules_info{fingerprint=\"";
    let value = metrics.lines().find_map(|line| line.strip_prefix(start));
    value.unwrap().strip_suffix("\"} 1").unwrap().into()
}

/// Starts a replica, and waits until commands can see it.
async fn replica(scene: &Scene) -> (Process, String) {
    let worker = scene.worker().await;
    let fingerprint = fingerprint(&worker).await;
    let locks = scene.database.collection::<Document>("locks");
    until("it has a heartbeat", async || {
        let beat = locks.find_one(doc! {"fingerprint": &fingerprint}).await;
        beat.unwrap().is_some()
    })
    .await;
    (worker, fingerprint)
}

async fn says(scene: &Scene, command: &[&str]) -> String {
    let output = scene.run(command).await.exits(0);
    output.stdout + &output.stderr
}

#[tokio::test]
async fn check_and_status_warn_of_other_rules_on_the_least_privileges() {
    let (mut scene, _mongod, _rabbit) = crate::security::guarded_scene().await;
    let set_corrections = |scene: &mut Scene, name, rows| {
        let file = scene.file(name, format!("field,from,to\n{rows}"));
        scene.set("record.corrections_file", &file);
    };
    set_corrections(&mut scene, "theirs.csv", "name,a,b\nname,c,d\n");
    let (worker, theirs) = replica(&scene).await;

    set_corrections(&mut scene, "same.csv", "name,c,d\r\nname,a,b");
    assert!(!says(&scene, &["status"]).await.contains("rules"));
    let checked = says(&scene, &["check"]).await;
    assert!(
        checked.contains(&theirs) && !checked.contains("other rules"),
        "{checked}"
    );

    set_corrections(&mut scene, "other.csv", "name,a,b\n");
    for command in ["check", "status"] {
        assert_mentions(&says(&scene, &[command]).await, &["other rules", &theirs]);
    }
    assert_eq!(scene.run(&["status", "--json"]).await.rows().len(), 1);
    assert_eq!(
        scene.run(&["lock", "list", "--json"]).await.exits(0).stdout,
        ""
    );
    assert!(!worker.get("/locks").await.1.contains("rules"));

    set_corrections(&mut scene, "broken.csv", "name,a,b\nname,b,a\n");
    assert_mentions(
        &says(&scene, &["status"]).await,
        &["cannot compare", "cycle"],
    );
}

#[tokio::test]
async fn a_rewrite_changes_nothing_while_a_replica_consumes_with_other_rules() {
    let mut scene = Scene::new().await;
    let (worker, theirs) = replica(&scene).await;
    let untidy = doc! {"name": " a ", "abbs": [], "source": ["site"]};
    scene.companies().insert_one(&untidy).await.unwrap();
    scene.set("record.sources", "site");
    for command in [&["dedupe", "--apply"][..], &["retract", "site", "--apply"]] {
        let log = scene.run(command).await.exits(1).stderr;
        assert_mentions(&log, &["other rules", &theirs]);
    }
    assert_eq!(scene.documents().await, [untidy]);
    worker.stop().await;
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    assert_eq!(scene.documents().await[0].get_str("name").unwrap(), "a");
}

#[tokio::test]
async fn replicas_with_new_rules_wait_for_the_old_and_then_only_one_set_starts() {
    let mut scene = Scene::new().await;
    let first = scene.worker().await;
    scene.set("record.merge.abbs", "union");
    let second = scene.spawn(&["run"]);
    scene.set("record.merge.abbs", "first");
    let third = scene.spawn(&["run"]);
    let record = |abb: usize| json!({"name": "a", "abbs": [abb.to_string()]});
    for waiting in [&second, &third] {
        waiting.turns_unready("other rules").await;
    }
    scene.publish((0..50).map(record)).await;
    first.acks(50).await;
    assert_eq!(second.acked().await + third.acked().await, 0);

    first.stop().await;
    scene.publish([record(50)]).await;
    let acked = async || [second.acked().await, third.acked().await];
    within(PROMPTLY, "one of them starts", async || {
        acked().await != [0, 0]
    })
    .await;
    let (started, waiting) = if second.acked().await == 1 {
        (second, third)
    } else {
        (third, second)
    };
    waiting.turns_unready("other rules").await;
    started.stop().await;
    waiting.recovers().await;
    scene.publish([record(51)]).await;
    waiting.acks(1).await;
    let abbs = scene.documents().await[0]
        .get_array("abbs")
        .unwrap()
        .clone();
    assert_eq!((abbs.len(), abbs[0].as_str()), (2, Some("49")));
}

#[tokio::test]
async fn a_frozen_replicas_claim_lapses_and_it_then_waits_like_a_new_one() {
    let mut scene = Scene::new().await.with("record.merge.abbs", "newest");
    let frozen = scene.worker().await;
    frozen.signal(Signal::SIGSTOP);
    scene.set("record.merge.abbs", "union");
    let new = scene.spawn(&["run"]);
    within(Duration::from_mins(1), "the new rules start", async || {
        new.get("/readyz").await.0 == 200
    })
    .await;
    frozen.signal(Signal::SIGCONT);
    frozen.turns_unready("other rules").await;
    scene
        .publish(["x", "y"].map(|abb| json!({"name": "a", "abbs": [abb]})))
        .await;
    new.acks(2).await;
    assert_eq!(
        scene.documents().await,
        [doc! {"name": "a", "abbs": ["x", "y"], "source": []}]
    );
}

#[tokio::test]
async fn forgotten_settings_are_refused_and_an_empty_file_means_the_defaults() {
    let mut scene = Scene::new().await.with("record.merge.abbs", "union");
    scene.ingest([json!({"name": "a", "abbs": ["x"]})]).await;
    scene.publish([json!({"name": "a", "abbs": ["y"]})]).await;
    scene.set("record.merge.abbs", "");
    for command in [&["run"][..], &["dedupe", "--apply"]] {
        assert_mentions(
            &scene.run(command).await.exits(2).stderr,
            &["settings", "empty file"],
        );
    }
    assert_eq!(scene.depth(&scene.name).await, Some(1));

    let empty = scene.file("empty.toml", "");
    scene
        .drain([scene.spawn(&["--config", &empty, "run"]).ready().await])
        .await;
    scene.ingest([json!({"name": "a", "abbs": ["z"]})]).await;
}

#[tokio::test]
async fn a_replica_with_another_key_builds_no_index_beside_those_that_consume() {
    let mut scene = Scene::new().await.with("record.key", "name,country");
    let worker = scene.worker().await;
    scene.publish([json!({"name": "a", "country": "uk"})]).await;
    worker.acks(1).await;
    scene.set("record.key", "");
    scene.run(&["run"]).await.exits(2);
    scene.set("record.key", "name");
    let waiting = scene.spawn(&["run"]);
    waiting.turns_unready("other rules").await;
    scene.publish([json!({"name": "a", "country": "fr"})]).await;
    worker.acks(2).await;
    assert_eq!(scene.documents().await.len(), 2);
}
