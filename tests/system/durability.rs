//! Nothing is confirmed to anyone before MongoDB has it on disk.

use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::large_messages::raw;
use crate::multi_updates::start_profiling;
use crate::support::{Mongod, Scene, until};

const JOURNAL_PAUSE: &str = "pauseJournalFlusherBeforeFlush";

async fn nothing_is_confirmed_while_the_journal_stands_still(mongod: Mongod) {
    let scene = Scene::on_mongo(mongod.url()).await;
    let second_queue = format!("{}.second", scene.name);
    let workers = [scene.worker().await, scene.worker_on(&second_queue).await];
    let lock = json!({"name": "job", "token": "ours"});
    assert_eq!(workers[0].call("/lock", lock.clone()).await.0, 200);
    mongod.fail(JOURNAL_PAUSE, Some(doc! {})).await;

    // The second worker can read the first one's document, which proves nothing yet.
    let record = [json!({"name": "a", "source": ["1"]})];
    scene.publish(record.clone()).await;
    until("the document can be read", async || {
        scene.documents().await.len() == 1
    })
    .await;
    scene
        .publish_raw(&second_queue, record.map(|record| raw(record.to_string())))
        .await;
    assert_eq!(workers[0].call("/lock", lock.clone()).await.0, 503);
    for worker in &workers {
        worker.turns_unready("writes").await;
        assert_eq!(worker.acked().await, 0);
    }

    mongod.fail(JOURNAL_PAUSE, None).await;
    for worker in &workers {
        worker.acks(1).await;
    }
    assert_eq!(workers[0].call("/lock", lock).await.0, 200);
    scene.drain(workers).await;
}

#[tokio::test]
async fn acks_and_grants_wait_for_the_journal_of_a_standalone() {
    nothing_is_confirmed_while_the_journal_stands_still(Mongod::standalone(&[]).await).await;
}

#[tokio::test]
async fn acks_and_grants_wait_for_the_journal_of_a_replica_set() {
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    nothing_is_confirmed_while_the_journal_stands_still(mongod).await;
}

fn updates_of_companies() -> Document {
    doc! {"nMatched": 1, "ns": {"$regex": "companies$"}}
}

/// Of the newest profiled command that matches.
async fn write_concern(scene: &Scene, filter: Document) -> Document {
    let profile = scene.database.collection::<Document>("system.profile");
    let entry = profile.find_one(filter).sort(doc! {"$natural": -1}).await;
    let entry = entry.unwrap().unwrap();
    let command = entry.get_document("command").unwrap();
    command.get_document("writeConcern").unwrap().clone()
}

#[tokio::test]
async fn writes_ask_for_majority_and_journal_unless_the_url_says_otherwise() {
    let standalone = Mongod::standalone(&[]).await;
    let set = Mongod::replica_set("set", 1, &[]).await.remove(0);
    // Only a replica set's majority read shows that a record is durable, and so saves a write.
    for (url, concern, rewrites) in [
        (set.url(), doc! {"w": "majority", "j": true}, 0),
        (set.url() + "&w=1", doc! {"w": 1}, 1),
        (standalone.url(), doc! {"w": 1, "j": true}, 1),
        (standalone.url() + "&w=1", doc! {"w": 1}, 1),
    ] {
        let scene = Scene::on_mongo(url).await;
        start_profiling(&scene).await;
        scene.ingest([json!({"name": "a"})]).await;
        scene.ingest([json!({"name": "a"})]).await;

        assert_eq!(write_concern(&scene, doc! {"op": "insert"}).await, concern);
        let profile = scene.database.collection::<Document>("system.profile");
        let matched = profile.count_documents(updates_of_companies()).await;
        assert_eq!(matched.unwrap(), rewrites);
    }
}

#[tokio::test]
async fn a_standalone_that_becomes_a_replica_set_gets_majority_writes() {
    let mut mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    let worker = scene.worker().await;
    let lock = json!({"name": "job", "token": "ours", "wait_ms": 60_000});
    assert_eq!(worker.call("/lock", lock.clone()).await.0, 200);

    // The lock's connections are idle meanwhile, so no error tells of the change.
    mongod.restart_as_replica_set().await;
    start_profiling(&scene).await;
    assert_eq!(worker.call("/lock", lock).await.0, 200);
    assert_eq!(
        write_concern(&scene, doc! {"command.findAndModify": "locks"}).await,
        doc! {"w": "majority", "j": true}
    );
}

#[tokio::test]
async fn a_replica_set_that_becomes_a_standalone_is_not_trusted_on_a_read() {
    let mut mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let scene = Scene::on_mongo(mongod.url()).await;
    let worker = scene.worker().await;
    let record = [json!({"name": "a"})];
    scene.publish(record.clone()).await;
    worker.acks(1).await;

    // The worker's periodic inspection fails from now on, so it cannot tell of the change.
    let blind = "failpoint.failCommand=\
        {mode: 'alwaysOn', data: {failCommands: ['listIndexes'], errorCode: 8}}";
    mongod
        .restart_as_standalone(&["--setParameter", blind])
        .await;
    start_profiling(&scene).await;
    // The first may meet a broken connection, and a retry is written in any case.
    for acked in [2, 3] {
        scene.publish(record.clone()).await;
        worker.acks(acked).await;
    }
    let profile = scene.database.collection::<Document>("system.profile");
    let matched = profile.count_documents(updates_of_companies()).await;
    assert!(matched.unwrap() >= 2);
}
