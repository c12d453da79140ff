//! Changes of one shape share a statement, and each still gets its own value and its own outcome.

use mongodb::bson::{Document, doc};
use serde_json::{Value, json};

use crate::merge_rules::{RULES, at, configured};
use crate::support::{Scene, assert_mentions};

/// One message, so that its records reach the store in one batch.
fn batch(count: i32, fields: impl Fn(i32) -> Value) -> [Value; 1] {
    let record = |number| {
        let mut record = fields(number);
        record["name"] = format!("{number:03}").into();
        record
    };
    [(0..count).map(record).collect()]
}

pub async fn start_profiling(scene: &Scene) {
    let command = doc! {"profile": 2};
    scene.database.run_command(command).await.unwrap();
}

/// The update statements of this kind that the server has run, but for the worker's probes.
pub async fn statements(scene: &Scene, is_multi: bool) -> u64 {
    // The profiler cuts a long command short.
    let is_shared = [doc! {"command.multi": true}, doc! {"nMatched": {"$gt": 1}}];
    let any_or_none = if is_multi { "$or" } else { "$nor" };
    let filter = doc! {
        "op": "update", "ns": format!("{}.companies", scene.name), "command.q.name": {"$ne": ""},
        any_or_none: is_shared.to_vec(),
    };
    let profile = scene.database.collection::<Document>("system.profile");
    profile.count_documents(filter).await.unwrap()
}

#[tokio::test]
async fn a_stamped_recrawl_takes_a_few_statements() {
    let scene = Scene::new().await;
    let crawl = |stamp| move |n: i32| json!({"abbs": format!("${n}"), "observed_at": stamp + n});
    scene.ingest(batch(300, crawl(1))).await;
    start_profiling(&scene).await;
    scene.ingest(batch(300, crawl(1000))).await;

    let expected = (0..300).map(|n| {
        doc! {
            "name": format!("{n:03}"), "abbs": [format!("${n}")], "source": [],
            "abbs_observed_at": at(1000 + n),
        }
    });
    assert_eq!(scene.documents().await, Vec::from_iter(expected));
    assert!((1..=3).contains(&statements(&scene, true).await));
    assert_eq!(statements(&scene, false).await, 0);
}

#[tokio::test]
async fn records_with_different_fields_share_a_statement_and_each_gets_only_its_own() {
    let settings = "[record.merge]\na = 'newest'\nb = 'union'\nc = 'first'\n'd.e' = 'newest'";
    let mut documents = Vec::new();
    // In batches of one, no statement is shared.
    for batch_size in ["500", "1"] {
        let mut scene = Scene::new().await.with("worker.batch_size", batch_size);
        scene.set_config(settings);
        scene
            .ingest(batch(32, |n| json!({"b": (n > 15).then_some("old")})))
            .await;
        start_profiling(&scene).await;
        let some_fields = |n: i32| {
            let value = |bit: i32| (n >> bit & 1 == 1).then(|| format!("${n}"));
            let [a, b, c, e] = [0, 1, 2, 3].map(value);
            json!({"abbs": "x", "observed_at": 1 + n, "a": a, "b": b, "c": c, "d": {"e": e}})
        };
        scene.ingest(batch(32, some_fields)).await;
        let shared = if batch_size == "1" { 0..=0 } else { 1..=2 };
        assert!(shared.contains(&statements(&scene, true).await));
        documents.push(scene.documents().await);
    }
    assert_eq!(documents[0], documents[1]);
}

#[tokio::test]
async fn what_others_write_between_the_read_and_the_statement_is_merged() {
    for removes_one in [false, true] {
        let mut scene = configured(Scene::new().await, RULES);
        let old = |_| json!({"abbs": "old", "observed_at": 1, "staff": 1});
        scene.ingest(batch(8, old)).await;
        let network = scene.proxy_mongo().await;
        let worker = scene.worker().await;
        network.hold(b"$indexOfArray");
        let new = |n| json!({"abbs": "ours", "observed_at": 2, "staff": 10 + n, "source": "s"});
        scene.publish(batch(8, new)).await;
        network.is_holding().await;

        let companies = scene.companies();
        let newer = doc! {"abbs": ["theirs"], "abbs_observed_at": at(3), "source": ["t"]};
        let changed = companies.update_one(doc! {"name": "001"}, doc! {"$set": newer});
        changed.await.unwrap();
        // The reply has only totals, so it does not say which document is missing or changed.
        let filter = doc! {"name": "004"};
        if removes_one {
            companies.delete_one(filter).await.unwrap();
        } else {
            let text = doc! {"$set": {"staff": "3"}};
            companies.update_one(filter, text).await.unwrap();
        }
        network.heal();
        scene.drain([worker]).await;

        let expected = (0..8).map(|n| {
            let (abbs, stamp, source) = match n {
                1 => ("theirs", 3, vec!["t", "s"]),
                _ => ("ours", 2, vec!["s"]),
            };
            doc! {
                "name": format!("{n:03}"), "abbs": [abbs], "source": source,
                "abbs_observed_at": at(stamp), "staff": 10 + n,
            }
        });
        assert_eq!(scene.documents().await, Vec::from_iter(expected));
        assert_eq!(scene.rejects().await, []);
    }
}

/// With the last document at fault, the others are written by a statement that reports only failure.
#[tokio::test]
async fn a_record_that_fails_the_statement_is_refused_alone() {
    for odd in [0, 5, 9] {
        let scene = Scene::new().await.with("record.merge.place", "newest");
        let scene = scene.with("worker.stuck_after", "100ms");
        let index = doc! {"key": {"place": "2d"}, "name": "map"};
        let command = doc! {"createIndexes": "companies", "indexes": [index]};
        scene.database.run_command(command).await.unwrap();
        scene.ingest(batch(10, |_| json!({}))).await;

        let worker = scene.worker().await;
        let moved = |n| json!({"place": [n, if n == odd { 500 } else { 5 }]});
        scene.publish(batch(10, moved)).await;
        worker.acks(1).await;
        let why = &scene.rejects().await[0].1;
        assert_mentions(why, &["refused", "13027", &format!("index {odd}")]);
        let updated = worker.metric("records_total{outcome=\"updated\"}").await;
        let placed = scene.companies().count_documents(doc! {"place.1": 5}).await;
        assert_eq!((updated, placed.unwrap()), (9, 9));
    }
}
