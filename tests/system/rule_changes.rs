//! Replicas and commands whose rules differ.

use mongodb::bson::{Document, doc};

use crate::support::{Process, Scene, assert_mentions, until};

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
async fn a_rewrite_warns_of_a_replica_that_ran_on_its_collection_in_the_last_minute() {
    let mut scene = Scene::new().await;
    let (worker, theirs) = replica(&scene).await;
    worker.stop().await;
    scene.set("record.sources", "site");
    let locks = scene.database.collection::<Document>("locks");
    let age = async |seconds: i32| {
        let earlier = doc! {"$set": {"seen_at": {"$subtract": ["$$NOW", seconds * 1000]}}};
        let aged = locks.update_one(doc! {"fingerprint": &theirs}, vec![earlier]);
        aged.await.unwrap();
    };
    for command in [&["dedupe", "--apply"][..], &["retract", "site", "--apply"]] {
        age(55).await;
        let log = scene.run(command).await.exits(0).stderr;
        assert_mentions(log.lines().next().unwrap(), &["other rules", &theirs]);
        age(71).await;
        assert!(!says(&scene, command).await.contains("other rules"));
    }
    age(0).await;
    scene.set("mongo.collection", "compan");
    assert!(!says(&scene, &["status"]).await.contains("rules"));
}
