//! `dedupe` under another unique index, and `dedupe --undo`.

use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::dedupe::{REMOVE, all};
use crate::identity::with_code;
use crate::support::{Scene, assert_mentions};

fn correct(scene: &mut Scene, rows: &str) {
    let file = scene.file("c.csv", format!("field,from,to\n{rows}"));
    scene.set("record.corrections_file", &file);
}

async fn with_unique_code() -> Scene {
    let scene = with_code(Scene::new().await);
    let index = doc! {"key": {"code": 1}, "name": "code", "unique": true};
    let create = doc! {"createIndexes": "companies", "indexes": [index]};
    scene.database.run_command(create).await.unwrap();
    let names = ["a", "b", "c", "d", "e"].into_iter().zip(1..);
    let record = |(name, time): (&str, u32)| json!({"name": name, "code": name, "source": name, "observed_at": time});
    let worker = scene.worker().await;
    for (name, sent) in names {
        scene.publish([record((name, sent))]).await;
        worker.acks(sent as usize).await;
    }
    worker.stop().await;
    scene
}

async fn kill_at(scene: &mut Scene, write: &'static [u8], command: &[&str]) {
    let network = scene.proxy_mongo().await;
    network.hold(write);
    let running = scene.spawn(command);
    network.is_holding().await;
    running.kill().await;
    network.cut();
    scene.set("mongo.url", &crate::order::direct_url());
    scene
        .run(&["lock", "break", "company-worker/dedupe/companies"])
        .await
        .exits(0);
}

#[tokio::test]
async fn a_merge_takes_the_twins_unique_value_even_if_it_is_killed_after_the_removal() {
    for is_killed in [false, true] {
        let mut scene = with_unique_code().await;
        let twin = all(&scene, "companies").await.remove(1);
        correct(&mut scene, "name,b,a\n");
        if is_killed {
            kill_at(&mut scene, REMOVE, &["dedupe", "--apply"]).await;
            scene
                .companies()
                .delete_one(doc! {"name": "b"})
                .await
                .unwrap();
        }
        scene.run(&["dedupe", "--apply"]).await.exits(0);
        let mut company = scene.documents().await.remove(0);
        company.remove("code_observed_at");
        let expected = doc! {"name": "a", "abbs": [], "source": ["a", "b"], "code": "b",
        "former_names": ["b"], "merged_ids": [twin.get("_id")]};
        assert_eq!(company, expected);
    }
}

#[tokio::test]
async fn undo_gives_the_documents_as_they_were_one_merge_at_a_time() {
    let mut scene = with_unique_code().await;
    let original = all(&scene, "companies").await;
    correct(&mut scene, "name,a,b\nname,d,e\n");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let first = all(&scene, "companies").await;
    correct(&mut scene, "name,a,b\nname,d,e\nname,c,b\n");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    scene.ingest([json!({"name": "b", "abbs": "later"})]).await;

    let undo = ["dedupe", "--undo", "b", "--apply"];
    assert_mentions(
        &scene.run(&undo).await.exits(1).stderr,
        &["correction", "\"c\""],
    );
    correct(&mut scene, "name,d,e\n");
    let report = scene.run(&undo[..3]).await.exits(0).stdout;
    assert_mentions(
        &report,
        &["\"c\" would be restored", "abbs: [\"later\"] -> []"],
    );
    scene.run(&undo).await.exits(0);
    assert_eq!(all(&scene, "companies").await, first);

    scene.run(&undo).await.exits(0);
    let expected = [&original[..3], &first[2..]].concat();
    assert_eq!(all(&scene, "companies").await, expected);
    assert_mentions(&scene.run(&undo).await.exits(1).stderr, &["too little"]);
}

#[tokio::test]
async fn an_undo_that_is_killed_is_finished_by_the_next() {
    let mut scene = with_unique_code().await;
    let original = all(&scene, "companies").await;
    correct(&mut scene, "name,a,b\n");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    correct(&mut scene, "");
    let undo = ["dedupe", "--undo", "b", "--apply"];
    kill_at(&mut scene, b"insert\0\x0a\0\0\0companies\0", &undo).await;
    assert_eq!(all(&scene, "companies").await.len(), 4);
    scene.run(&undo).await.exits(0);
    assert_eq!(all(&scene, "companies").await, original);
}

#[tokio::test]
async fn undo_reads_an_earlier_releases_backup_or_says_that_it_holds_too_little() {
    let scene = Scene::new().await;
    let company = |id: i32, name, source: &[&str]| doc! {"_id": id, "name": name, "abbs": [], "source": source};
    let copies = [
        company(1, "old", &["1"]),
        company(2, "new", &["2"]),
        company(3, "kept", &["3"]),
        company(4, "gone", &["4"]),
    ];
    let backup = scene
        .database
        .collection::<Document>("companies_backup_20260101T000000Z_001");
    backup.insert_many(&copies).await.unwrap();
    let half_merged = company(1, "old", &["1", "2"]);
    let second = scene
        .database
        .collection("companies_backup_20260101T000000Z_002");
    second.insert_one(half_merged).await.unwrap();
    let merged = [
        company(1, "new", &["1", "2"]),
        company(3, "kept", &["3", "4"]),
    ];
    scene.companies().insert_many(&merged).await.unwrap();

    let refusal = scene.run(&["dedupe", "--undo", "kept", "--apply"]).await;
    assert_mentions(
        &refusal.exits(1).stderr,
        &["too little", "Earlier releases"],
    );
    scene
        .run(&["dedupe", "--undo", "new", "--apply"])
        .await
        .exits(0);
    assert_eq!(
        all(&scene, "companies").await,
        [&copies[..2], &merged[1..]].concat()
    );
}

#[tokio::test]
async fn each_undo_goes_further_back_and_none_redoes_a_rename() {
    let scene = Scene::new().await;
    let named = |name| doc! {"_id": 1, "name": name, "abbs": [], "source": []};
    for (day, name) in [(1, "a"), (2, "b")] {
        let backup = scene
            .database
            .collection(&format!("companies_backup_2026010{day}T000000Z_001"));
        backup.insert_one(named(name)).await.unwrap();
    }
    scene.companies().insert_one(named("c")).await.unwrap();
    for (name, before) in [("c", "b"), ("b", "a")] {
        scene
            .run(&["dedupe", "--undo", name, "--apply"])
            .await
            .exits(0);
        assert_eq!(all(&scene, "companies").await, [named(before)]);
    }
    scene
        .run(&["dedupe", "--undo", "a", "--apply"])
        .await
        .exits(1);
}
