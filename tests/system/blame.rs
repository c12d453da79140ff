//! A record is refused only for a fault that is its own.

use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::large_messages::raw;
use crate::odd_records::{create_index, good};
use crate::racing::Racers;
use crate::support::{Mongod, PROMPTLY, Scene, assert_mentions, until, within};

/// On a server of its own, and with next to no wait before a record can be refused.
async fn scene_with_fail_points() -> (Mongod, Scene) {
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let scene = Scene::on_mongo(mongod.url()).await;
    (mongod, scene.with("worker.stuck_after", "100ms"))
}

async fn fail_in_mode(mongod: &Mongod, point: &str, mode: Document, data: Document) {
    (mongod.admin(doc! {"configureFailPoint": point, "mode": mode, "data": data})).await;
}

fn of_writes(code: i32) -> Document {
    doc! {"failCommands": ["insert", "update"], "appName": "company-worker", "errorCode": code}
}

#[tokio::test]
async fn a_code_on_no_list_that_fails_any_share_of_the_writes_rejects_nothing() {
    let (mongod, scene) = scene_with_fail_points().await;
    let (worker, mut sent) = (scene.worker().await, 0);
    for (share, code) in [(0.2, 987_002), (0.6, 987_006), (0.9, 987_009)] {
        let often = doc! {"activationProbability": share};
        // The first fails whole commands, and the others single statements with InternalError.
        for points in [&["failCommand"][..], &["failAllInserts", "failAllUpdates"]] {
            for point in points {
                let data = (*point == "failCommand").then(|| of_writes(code));
                fail_in_mode(&mongod, point, often.clone(), data.unwrap_or_default()).await;
            }
            let retries = worker.metric("retries_total").await;
            until("many tries have failed", async || {
                scene.publish(good(sent..sent + 10)).await;
                sent += 10;
                worker.metric("retries_total").await > retries + 30
            })
            .await;
            for point in points {
                mongod.fail(point, None).await;
            }
            worker.acks(sent).await;
        }
    }
    assert_eq!(scene.rejects().await, []);
    assert_eq!(scene.documents().await.len(), sent);
}

#[tokio::test]
async fn one_statement_that_gets_through_an_outage_convicts_no_other() {
    let (mongod, scene) = scene_with_fail_points().await;
    scene.ingest(good(0..300)).await;
    let worker = scene.worker().await;
    mongod.fail("failAllUpdates", Some(doc! {})).await;
    let changed = (0..300).map(|n| json!({"name": format!("good {n}"), "source": ["new"]}));
    scene.publish(changed).await;
    until("one gets through", async || {
        fail_in_mode(&mongod, "failAllUpdates", doc! {"skip": 1}, doc! {}).await;
        worker.acked().await > 0
    })
    .await;
    let retries = worker.metric("retries_total").await;
    until("the others are tried again", async || {
        worker.metric("retries_total").await > retries + 3 || worker.acked().await == 300
    })
    .await;
    mongod.fail("failAllUpdates", None).await;
    worker.acks(300).await;
    assert_eq!(scene.rejects().await.len(), 0);
}

#[tokio::test]
async fn codes_and_labels_of_overload_are_the_servers_even_if_the_operator_lists_them() {
    let (mongod, scene) = scene_with_fail_points().await;
    let scene = scene.with("worker.permanent_codes", "433, 16500, 987654");
    let (worker, mut sent) = (scene.worker().await, 0);
    for (code, labels) in [
        (433, vec![]),
        (16500, vec![]),
        (987_654, vec!["SystemOverloadedError"]),
        (987_654, vec!["RetryableWriteError"]),
    ] {
        let mut fault = of_writes(code);
        fault.insert("errorLabels", labels);
        mongod.fail("failCommand", Some(fault)).await;
        let retries = worker.metric("retries_total").await;
        scene.publish(good(sent..sent + 1)).await;
        sent += 1;
        until("it is tried again", async || {
            worker.metric("retries_total").await > retries + 1 || worker.acked().await == sent
        })
        .await;
        mongod.fail("failCommand", None).await;
        worker.acks(sent).await;
        assert_eq!(scene.rejects().await, [], "{code}");
    }
    assert_mentions(&worker.log(), &["ignoring a code"]);
}

#[tokio::test]
async fn a_fault_of_one_kind_of_command_rejects_nothing() {
    for command in ["insert", "find"] {
        let (mongod, scene) = scene_with_fail_points().await;
        let worker = scene.worker().await;
        let fault = doc! {
            "failCommands": [command], "namespace": format!("{}.companies", scene.name),
            "appName": "company-worker", "errorCode": 987_654,
        };
        mongod.fail("failCommand", Some(fault)).await;
        scene.publish(good(0..1)).await;
        // A trial would be over after eleven tries.
        until("it is stored, or tried again and again", async || {
            worker.acked().await == 1 || worker.metric("retries_total").await > 11
        })
        .await;
        mongod.fail("failCommand", None).await;
        worker.acks(1).await;
        assert_eq!(scene.rejects().await, []);
    }
}

#[tokio::test]
async fn a_race_under_an_older_unique_index_refuses_no_company_as_its_own_duplicate() {
    let scene = Scene::new().await.with("record.merge.code", "first");
    let index = doc! {"key": {"code": 1}, "name": "older", "unique": true};
    create_index(&scene, index).await;
    let racers = Racers::start(&scene).await;
    // A name's records differ in `abbs`, so those that meet in one replica go as upserts.
    let record =
        |n: usize| json!({"name": (n / 12).to_string(), "code": n / 12, "abbs": [n.to_string()]});
    racers.publish((0..6000).map(record)).await;
    racers.drain().await;
    assert_eq!(scene.documents().await.len(), 500);
}

fn with_greatest_staff(mut scene: Scene) -> Scene {
    scene.set_config("[record.merge]\nstaff = { rule = 'max', type = 'number' }\ntext = 'first'");
    scene
}

#[tokio::test]
async fn documents_that_do_not_fit_one_reply_are_read_before_their_records_are_judged() {
    let scene = with_greatest_staff(Scene::new().await);
    let stored = |n: i32| doc! {"name": n.to_string(), "staff": "12", "text": "x".repeat(100_000)};
    (scene.companies().insert_many((0..400).map(stored)).await).unwrap();
    let record = |n: i32| json!({"name": n.to_string(), "staff": 20});
    scene.ingest([(0..400).map(record).collect()]).await;
    assert_eq!(scene.rejects().await.len(), 0);
    let raised = scene.companies().count_documents(doc! {"staff": 20}).await;
    assert_eq!(raised.unwrap(), 400);
}

#[tokio::test]
async fn text_that_is_written_between_each_read_and_write_refuses_nothing() {
    let mut scene = with_greatest_staff(Scene::new().await);
    let companies = scene.companies();
    (companies.insert_one(doc! {"name": "a", "staff": "1"}).await).unwrap();
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.hold(b"on its way");
    scene
        .publish([json!({"name": "a", "staff": 20, "abbs": "on its way"})])
        .await;
    for text in ["2", "3", "4", "5"] {
        until("a write is held", async || {
            network.holds_one() || worker.acked().await == 1
        })
        .await;
        let rewritten = companies.update_one(doc! {}, doc! {"$set": {"staff": text}});
        rewritten.await.unwrap();
        network.hold(b"on its way");
    }
    network.heal();
    worker.acks(1).await;
    assert_eq!(scene.rejects().await, []);
    assert_eq!(scene.documents().await[0].get_i32("staff").unwrap(), 20);
}

#[tokio::test]
async fn a_document_that_is_renamed_after_the_read_gets_none_of_the_old_names_values() {
    // Eight share a statement.
    for count in [1, 8] {
        let mut scene = Scene::new().await;
        scene.ingest(good(0..count)).await;
        let network = scene.proxy_mongo().await;
        let worker = scene.worker().await;
        network.hold(b"only for the old name");
        let changed = |n| json!({"name": format!("good {n}"), "abbs": "only for the old name"});
        scene.publish([(0..count).map(changed).collect()]).await;
        network.is_holding().await;
        let (companies, rename) = (scene.companies(), doc! {"$set": {"name": "another"}});
        (companies.update_one(doc! {"name": "good 0"}, rename).await).unwrap();
        network.heal();
        scene.drain([worker]).await;
        assert_eq!(
            scene.documents().await[..2],
            [
                doc! {"name": "another", "abbs": ["0"], "source": ["s"]},
                doc! {"name": "good 0", "abbs": ["only for the old name"], "source": []},
            ]
        );
    }
}

#[tokio::test]
async fn an_update_by_a_text_id_under_a_collation_reads_one_document() {
    let scene = Scene::new().await;
    let create = doc! {"create": "companies", "collation": {"locale": "en", "strength": 1}};
    scene.database.run_command(create).await.unwrap();
    let stored = |n| doc! {"_id": format!("id {n}"), "name": format!("good {n}")};
    (scene.companies().insert_many((0..50).map(stored)).await).unwrap();
    crate::multi_updates::start_profiling(&scene).await;
    scene.ingest(good(49..50)).await;
    let profile = scene.database.collection::<Document>("system.profile");
    let update = doc! {"ns": format!("{}.companies", scene.name), "nModified": 1};
    let update = profile.find_one(update).await.unwrap().unwrap();
    assert_eq!(update.get_i32("docsExamined").unwrap(), 1);
}

#[tokio::test]
async fn a_repeat_is_written_if_its_document_is_deleted_and_the_majority_lags() {
    let (mongod, scene) = scene_with_fail_points().await;
    let worker = scene.worker().await;
    scene.publish(good(0..1)).await;
    worker.acks(1).await;
    mongod.fail("disableSnapshotting", Some(doc! {})).await;
    let delete =
        doc! {"delete": "companies", "deletes": [{"q": {}, "limit": 0}], "writeConcern": {"w": 1}};
    scene.database.run_command(delete).await.unwrap();
    scene.publish(good(0..1)).await;
    until("it is acked, or its read waits", async || {
        let reads = mongod
            .admin(doc! {"currentOp": 1, "command.find": "companies", "command.singleBatch": true});
        worker.acked().await == 2 || !reads.await.get_array("inprog").unwrap().is_empty()
    })
    .await;
    mongod.fail("disableSnapshotting", None).await;
    worker.acks(2).await;
    assert_eq!(scene.documents().await.len(), 1);
}

#[tokio::test]
async fn a_statement_that_fails_once_is_not_overtaken_by_the_next_of_its_key() {
    let (mongod, scene) = scene_with_fail_points().await;
    let scene = scene.with("record.merge.code", "first");
    let create = scene.database.create_collection("companies");
    (create.validator(doc! {"code": {"$ne": "bad"}}).await).unwrap();
    let worker = scene.worker().await;
    // The worker's probes can use up the fault, so it is tried with several names.
    for n in 1..=5 {
        fail_in_mode(&mongod, "failAllUpdates", doc! {"times": 1}, doc! {}).await;
        let record = |code| json!({"name": n.to_string(), "code": code, "source": code});
        // Enough to share a command.
        let codes = ["1"].into_iter().chain(["2"; 20]);
        scene.publish([codes.map(record).collect()]).await;
        worker.acks(n).await;
    }
    let in_order = doc! {"code": "1", "source": ["1", "2"]};
    assert_eq!(
        scene.companies().count_documents(in_order).await.unwrap(),
        5
    );
}

#[tokio::test]
async fn a_server_without_pipeline_updates_is_named_before_anything_is_consumed() {
    let mut scene = Scene::new().await;
    let _server = scene.mongo_without_pipelines().await;
    scene.publish(good(0..1)).await;
    let words = ["updates with a pipeline", "Wrong type for parameter u"];
    assert_mentions(&scene.run(&["check"]).await.exits(1).stdout, &words);
    assert_mentions(&scene.run(&["run"]).await.exits(1).stderr, &words);
    assert!(!scene.take(&scene.name).await[0].redelivered);
}

#[tokio::test]
async fn the_control_has_the_shape_of_a_free_lock_and_stays_out_of_anothers_collection() {
    let scene = crate::odd_records::with_text_index(Scene::new().await).await;
    let (locks, odd) = (
        scene.database.collection::<Document>("locks"),
        json!({"name": "x", "language": "zh"}),
    );
    let worker = scene.worker().await;
    scene.publish([odd.clone()]).await;
    worker.acks(1).await;
    let control = locks.find_one(doc! {}).await.unwrap().unwrap();
    assert_eq!(control.get("_id"), control.get("name"));
    assert!(!control.get_bool("locked").unwrap() && control.get_i64("beats").unwrap() >= 10);
    assert_eq!(worker.call("/lock", json!({"name": "job"})).await.0, 200);
    assert_eq!(scene.run(&["lock", "list", "--json"]).await.rows().len(), 1);
    worker.stop().await;

    locks.drop().await.unwrap();
    locks.insert_one(doc! {"theirs": true}).await.unwrap();
    let worker = scene.worker().await;
    scene.publish([odd]).await;
    worker.acks(1).await;
    assert_eq!(locks.count_documents(doc! {}).await.unwrap(), 1);
    assert_eq!(scene.rejects().await.len(), 2);
}

#[tokio::test]
async fn a_server_that_calls_every_write_too_large_gets_nothing_rejected() {
    let (mongod, scene) = scene_with_fail_points().await;
    let worker = scene.worker().await;
    let mut fault = of_writes(10334);
    fault.insert("failCommands", vec!["insert", "update", "findAndModify"]);
    mongod.fail("failCommand", Some(fault)).await;
    scene.publish(good(0..50)).await;
    until(
        "one is refused, or the worker blames the server",
        async || worker.acked().await > 0 || worker.get("/readyz").await.0 == 503,
    )
    .await;
    mongod.fail("failCommand", None).await;
    worker.acks(50).await;
    assert_eq!(scene.rejects().await.len(), 0);
    assert_eq!(scene.documents().await.len(), 50);
}

#[tokio::test]
async fn a_nearly_full_document_takes_a_record_for_which_an_earlier_one_makes_room() {
    let mut scene = Scene::new().await;
    scene.set_config("[record.merge]\na = 'newest'\nb = 'newest'");
    let long = |letter: &str| letter.repeat(1000);
    let full = |filler: &str| doc! {"_id": 1, "name": "full", "abbs": [], "source": [], "a": long("a"), "b": "-", "filler": filler};
    let room = (16 << 20) - full("").to_vec().unwrap().len();
    let full = full(&"x".repeat(room - 100));
    scene.companies().insert_one(full).await.unwrap();
    // The last would add more to the stored document than the first, but nothing after the second.
    let records = json!([
        {"name": "full", "source": "s".repeat(500)},
        {"name": "full", "a": "x", "b": long("b")},
        {"name": "full", "b": long("c")},
    ]);
    scene.ingest([records]).await;
    let last = doc! {"source": [], "a": "x", "b": long("c")};
    assert_eq!(scene.companies().count_documents(last).await.unwrap(), 1);
    assert_mentions(&scene.rejects().await[0].1, &["index 0", "16 MB"]);
}

#[tokio::test]
async fn two_different_errors_in_turn_are_no_repeat_and_refuse_nothing() {
    let mut scene = Scene::new().await;
    let create = scene.database.create_collection("companies");
    let unless_frozen = doc! {"$nor": [{"frozen": true, "abbs": "wanted"}]};
    create.validator(unless_frozen).await.unwrap();
    create_index(
        &scene,
        doc! {"key": {"abbs": 1}, "name": "short", "unique": true},
    )
    .await;
    let companies = scene.companies();
    let stored = [("a", "old"), ("rival", "wanted")]
        .map(|(name, abbs)| doc! {"name": name, "abbs": [abbs], "source": []});
    companies.insert_many(stored).await.unwrap();
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.hold(b"wanted");
    scene
        .publish([json!({"name": "a", "abbs": "wanted"})])
        .await;
    // The validator and the index fail it in turn, until the last write finds its way free.
    for (frozen, is_last) in [
        (true, false),
        (false, false),
        (true, false),
        (false, false),
        (true, false),
        (false, true),
    ] {
        until("a write is held", async || {
            network.holds_one() || worker.acked().await == 1
        })
        .await;
        let freeze = companies.update_one(doc! {"name": "a"}, doc! {"$set": {"frozen": frozen}});
        freeze.await.unwrap();
        if is_last {
            companies.delete_one(doc! {"name": "rival"}).await.unwrap();
            network.heal();
        } else {
            network.hold(b"wanted");
        }
    }
    worker.acks(1).await;
    assert_eq!(scene.rejects().await, []);
    assert_eq!(
        scene.documents().await[0].get("abbs"),
        Some(&vec!["wanted"].into())
    );
}

#[tokio::test]
async fn a_record_on_trial_that_another_replica_overtakes_does_not_clear_its_code() {
    let mut scene = crate::odd_records::with_text_index(Scene::new().await).await;
    let other_queue = format!("{}.other", scene.name);
    let other = scene.worker_on(&other_queue).await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    let record =
        |name, language, time| json!({"name": name, "language": language, "observed_at": time});

    network.hold(b"klingon");
    scene.publish([record("x", "klingon", 1)]).await;
    // Enough failures to start the trial, and too few to end it.
    for _ in 0..4 {
        network.is_holding().await;
        network.hold(b"klingon");
    }
    network.is_holding().await;
    let newer = raw(record("x", "english", 2).to_string());
    scene.publish_raw(&other_queue, [newer]).await;
    other.acks(1).await;
    network.heal();
    worker.acks(1).await;
    assert_eq!(scene.rejects().await, []);

    scene.publish([record("y", "klingon", 1)]).await;
    within(2 * PROMPTLY, "the next bad record is refused", async || {
        worker.acked().await == 2
    })
    .await;
    assert_mentions(&scene.rejects().await[0].1, &["refused", "17262"]);
}
