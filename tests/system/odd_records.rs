//! Whatever MongoDB answers about one record, all others are stored and acked.

use std::time::Duration;

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::{DateTime, Document, doc};
use serde_json::{Value, json};

use crate::support::{Mongod, PROMPTLY, Process, Scene, assert_mentions, until, within};

/// A text index takes `language` for its own, and fails on one that it does not know (17262).
pub async fn with_text_index(scene: Scene) -> Scene {
    create_index(&scene, doc! {"key": {"name": "text"}, "name": "words"}).await;
    scene
        .with("record.merge.language", "newest")
        .with("worker.stuck_after", "2s")
}

pub async fn create_index(scene: &Scene, index: Document) {
    let command = doc! {"createIndexes": "companies", "indexes": [index]};
    scene.database.run_command(command).await.unwrap();
}

async fn with_validator(validator: Document) -> Scene {
    let scene = Scene::new().await;
    let create = scene.database.create_collection("companies");
    create.validator(validator).await.unwrap();
    scene
}

pub fn good(numbers: std::ops::Range<usize>) -> impl Iterator<Item = Value> {
    numbers.map(|n| json!({"name": format!("good {n}"), "abbs": [n.to_string()], "source": ["s"]}))
}

/// Has a worker ack all the messages and stay ready. Returns it, and why each reject was one.
async fn ingest(
    scene: &Scene,
    messages: impl IntoIterator<Item = Value>,
) -> (Process, Vec<String>) {
    let messages: Vec<_> = messages.into_iter().collect();
    let count = messages.len();
    scene.publish(messages).await;
    let worker = scene.spawn(&["run"]);
    worker.acks(count).await;
    let rejects = scene.rejects().await.into_iter().map(|(_, why)| why);
    (worker.ready().await, rejects.collect())
}

#[tokio::test]
async fn a_code_on_no_list_refuses_only_its_record_and_is_then_known() {
    let scene = with_text_index(Scene::new().await).await;
    let odd = |name| json!({"name": name, "language": "zh", "source": ["odd"]});
    let later = json!({"name": "x", "source": ["later"]});
    let messages = good(0..100).chain([odd("x"), later]).chain(good(100..3000));
    let (worker, rejects) = ingest(&scene, messages).await;
    assert_eq!(rejects.len(), 1);
    assert_mentions(&rejects[0], &["refused", "17262"]);
    assert_mentions(&worker.log(), &[r#""key":"x","code":17262"#]);
    let documents = scene.documents().await;
    assert_eq!(
        documents[3000..],
        [doc! {"name": "x", "abbs": [], "source": ["later"]}]
    );

    // Later records with that code do not wait.
    scene.publish([odd("x")]).await;
    worker.acks(3003).await;
    scene.publish([json!([odd("y"), {"name": "z"}])]).await;
    worker.acks(3004).await;
    assert_eq!(scene.rejects().await.len(), 2);
    assert_eq!(worker.log().matches("waits on an unknown error").count(), 1);
}

#[tokio::test]
async fn an_odd_insert_or_update_is_refused_with_no_other_traffic() {
    let scene =
        (Scene::new().await.with("record.merge.place", "newest")).with("worker.stuck_after", "1s");
    create_index(&scene, doc! {"key": {"place": "2d"}, "name": "map"}).await;
    scene.ingest(good(0..1)).await;
    let worker = scene.worker().await;
    let odd = ["good 0", "new"].map(|name| json!({"name": name, "place": [500, 500]}));
    scene.publish(odd).await;
    let limit = Duration::from_secs(1) + PROMPTLY;
    within(limit, "both are refused", async || {
        worker.acked().await == 2
    })
    .await;
    for (_, why) in scene.rejects().await {
        assert_mentions(&why, &["refused", "13027"]);
    }
    assert_eq!(scene.documents().await.len(), 1);
}

#[tokio::test]
async fn with_nothing_else_written_ten_are_refused_and_the_rest_wait_for_a_write_or_the_operator() {
    let mut scene = with_text_index(Scene::new().await).await;
    let odd = || (0..25).map(|n: i32| json!({"name": n.to_string(), "language": "zh"}));
    let worker = scene.worker().await;
    scene.publish(odd()).await;
    worker
        .turns_unready("17262 to worker.permanent_codes")
        .await;
    worker.acks(10).await;
    assert_eq!(worker.metric("messages_in_flight").await, 15);
    scene.publish(good(0..1)).await;
    worker.acks(26).await;
    worker.ready().await.stop().await;
    assert_eq!(scene.rejects().await.len(), 25);

    scene.set("worker.permanent_codes", "13027, 17262");
    scene.set("worker.stuck_after", "1h");
    assert_eq!(ingest(&scene, odd()).await.1.len(), 25);
}

#[tokio::test]
async fn a_held_record_is_given_up_when_its_message_is_gone() {
    let scene = with_text_index(Scene::new().await).await;
    let mut scene = scene.with("worker.stuck_after", "1h");
    let network = scene.proxy_rabbit().await;
    let worker = scene.worker().await;
    scene
        .publish([json!({"name": "x", "language": "zh"})])
        .await;
    worker.reaches("records_waiting", 1).await;
    network.cut();
    scene.reaches_depth(&scene.name, 1).await;
    scene.take(&scene.name).await;
    network.heal();
    until("it is given up", async || {
        worker.metric("records_waiting").await == 0
    })
    .await;
    worker.ready().await.stop().await;
}

#[tokio::test]
async fn a_full_document_refuses_what_would_grow_it_in_a_few_tries_and_takes_the_rest() {
    let scene = Scene::new().await;
    let stamp = DateTime::from_millis(1);
    let full = |filler: &str| doc! {"_id": 1, "name": "full", "abbs": ["a"], "abbs_observed_at": stamp, "source": ["s"], "filler": filler};
    let room = (16 << 20) - full("").to_vec().unwrap().len();
    let full = full(&"x".repeat(room - 5));
    scene.companies().insert_one(full).await.unwrap();
    let only_failures = doc! {"profile": 1, "filter": {"errCode": {"$exists": true}}};
    scene.database.run_command(only_failures).await.unwrap();
    let message = |n: usize| match n % 100 {
        0 => json!({"name": "full", "source": "s", "abbs": (n / 100 % 10).to_string()}),
        _ if n.is_multiple_of(10) => json!({"name": "full", "source": format!("site {n:04}")}),
        _ => json!({"name": n.to_string()}),
    };
    let (_, rejects) = ingest(&scene, (0..3000).map(message)).await;
    assert_eq!(rejects.len(), 270);
    let (last, companies) = (doc! {"name": "full", "abbs": ["9"]}, scene.companies());
    assert_eq!(companies.count_documents(last).await.unwrap(), 1);
    let profile = scene.database.collection::<Document>("system.profile");
    let tries = profile
        .count_documents(doc! {"op": "update"})
        .await
        .unwrap();
    assert!(tries < 135, "{tries}");
}

#[tokio::test]
async fn a_server_that_fails_every_write_of_a_kind_gets_nothing_rejected() {
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let scene = Scene::on_mongo(mongod.url())
        .await
        .with("worker.stuck_after", "100ms");
    scene.ingest(good(0..20)).await;
    let worker = scene.worker().await;

    // Its code, InternalError, is on no list. Inserts go on working.
    mongod.fail("failAllUpdates", Some(doc! {})).await;
    let changed = (0..20).map(|n| json!({"name": format!("good {n}"), "source": ["new"]}));
    scene.publish(changed.chain(good(20..40))).await;
    worker.acks(20).await;
    mongod.fail("failAllInserts", Some(doc! {})).await;
    scene.publish(good(40..60)).await;
    worker.reaches("retries_total", 20).await;
    assert_eq!(worker.acked().await, 20);

    for point in ["failAllUpdates", "failAllInserts"] {
        mongod.fail(point, None).await;
    }
    worker.acks(60).await;
    assert_eq!(scene.rejects().await, []);
}

#[tokio::test]
async fn an_error_that_quotes_the_record_is_read_whatever_it_holds() {
    let scene = with_validator(doc! {"since": {"$not": {"$type": "object"}}}).await;
    let scene = scene.with("record.merge.since", "newest");
    create_index(
        &scene,
        doc! {"key": {"abbs": 1}, "name": "short", "unique": true},
    )
    .await;
    let cut_inside = format!("A{}", "万".repeat(60));
    let taken = doc! {"name": "first", "abbs": [&cut_inside]};
    scene.companies().insert_one(taken).await.unwrap();
    let odd = [
        json!({"name": "second", "abbs": [cut_inside]}),
        json!({"name": "third", "abbs": ["t"], "since": {"$date": "2020-01-01"}}),
    ];
    let (_, rejects) = ingest(&scene, odd.into_iter().chain(good(0..50))).await;
    assert_eq!((rejects.len(), scene.documents().await.len()), (2, 51));
    assert_mentions(&rejects.concat(), &["11000", "A万", "121", "2020-01-01"]);
}

#[tokio::test]
async fn a_reply_over_16_mb_is_asked_for_in_parts() {
    let hosts = (0..1000).map(|n| format!("{n}.{}.example", "a".repeat(60)));
    let hosts: Vec<_> = hosts.chain(["s".into()]).collect();
    let schema = doc! {"properties": {"source": {"items": {"enum": hosts}}}};
    let scene = with_validator(doc! {"$jsonSchema": schema}).await;
    let odd = (0..600).map(|n| json!({"name": n.to_string(), "source": ["unlisted"]}));
    // One message, so that the batches are full.
    let messages = [odd.chain(good(0..10)).collect()]
        .into_iter()
        .chain(good(10..100));
    let (_, rejects) = ingest(&scene, messages).await;
    assert_eq!((rejects.len(), scene.documents().await.len()), (1, 100));
    assert_mentions(&rejects[0], &["index 0", "121"]);
}

#[tokio::test]
async fn a_command_that_runs_out_of_time_is_sent_again_in_parts() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    let worker = scene.worker().await;
    let fault = doc! {"failCommands": ["insert"], "errorCode": 50};
    let once = doc! {"configureFailPoint": "failCommand", "mode": {"times": 1}, "data": fault};
    mongod.admin(once).await;
    // Few enough for one slice, and so for one batch.
    scene.publish([good(0..240).collect()]).await;
    worker.acks(1).await;
    assert_eq!(worker.metric("batch_size_count").await, 1 + 8);
    assert_eq!(scene.documents().await.len(), 240);
}

#[tokio::test]
async fn long_lists_are_united_in_order_and_only_their_new_entries_are_sent() {
    let scene = Scene::new().await;
    let sites = |numbers: std::ops::Range<usize>| -> Vec<_> {
        numbers
            .map(|n| format!("{}.example", n * 7919 % 1_000_003))
            .collect()
    };
    let message = |start| json!({"name": "a", "source": sites(start..start + 10_000)});
    let (worker, _) = ingest(&scene, (0..20).map(|n| message(n * 9000))).await;
    let united = doc! {"name": "a", "abbs": [], "source": sites(0..181_000)};
    assert!(scene.documents().await == [united]);
    assert_eq!(worker.metric("retries_total").await, 0);

    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();
    scene.publish([message(171_001)]).await;
    worker.acks(21).await;
    let profile = scene.database.collection::<Document>("system.profile");
    let updates = profile
        .find(doc! {"nModified": 1, "command.q.name": "a"})
        .await
        .unwrap();
    let updates: Vec<_> = updates.try_collect().await.unwrap();
    let sent = updates[0].get_document("command").unwrap().to_string();
    let entries = sent.split('"').filter(|text| text.ends_with(".example"));
    assert_eq!(entries.unique().collect_vec(), sites(181_000..181_001));
}

#[tokio::test]
async fn a_refusal_does_not_apply_its_neighbours_twice() {
    let scene = Scene::new().await;
    // Many pairs, so that some share a write with a refusal however the keys are spread.
    let stored = |n| {
        let bad = doc! {"name": format!("bad {n}"), "source": "scalar"};
        [
            doc! {"name": format!("a {n}"), "abbs": [], "source": []},
            bad,
        ]
    };
    scene
        .companies()
        .insert_many((0..20).flat_map(stored))
        .await
        .unwrap();
    let records = |n| {
        [
            json!({"name": format!("a {n}"), "abbs": ["z"], "observed_at": 5}),
            json!({"name": format!("a {n}"), "abbs": ["b"], "observed_at": 5}),
            json!({"name": format!("bad {n}"), "source": ["s"]}),
        ]
    };
    let (_, rejects) = ingest(&scene, [(0..20).flat_map(records).collect()]).await;
    assert_mentions(&rejects[0], &["index 2", "`source` is of type string"]);
    let right = doc! {"abbs": ["b"], "abbs_observed_at": DateTime::from_millis(5000)};
    assert_eq!(scene.companies().count_documents(right).await.unwrap(), 20);
}

#[tokio::test]
async fn a_hot_name_needs_no_round_trip_for_each_record_even_if_it_is_refused() {
    let scene = with_validator(doc! {"name": {"$ne": "refused"}}).await;
    let only_reads = doc! {"profile": 1, "filter": {"op": "query"}};
    scene.database.run_command(only_reads).await.unwrap();
    let hot = |name, n: usize| json!({"name": name, "abbs": [n.to_string()], "observed_at": n + 1});
    let records = (0..1000).flat_map(|n| [hot("hot", n), hot("refused", n)]);
    let (_, rejects) = ingest(&scene, [records.collect()]).await;
    assert_eq!(rejects.len(), 1);
    let stamp = DateTime::from_millis(1_000_000);
    let newest = doc! {"name": "hot", "abbs": ["999"], "source": [], "abbs_observed_at": stamp};
    assert_eq!(scene.documents().await, [newest]);
    // Each round starts with a read.
    let profile = scene.database.collection::<Document>("system.profile");
    let reads = doc! {"command.find": "companies", "command.singleBatch": true};
    assert!((1..50).contains(&profile.count_documents(reads).await.unwrap()));
}
