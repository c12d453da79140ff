//! Tests with many servers, which `scripts/test --all` runs one at a time.

use futures_util::TryStreamExt;
use lapin::types::AMQPValue;
use mongodb::Database;
use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::odd_records::good;
use crate::support::{Load, Mongod, Rabbit, Scene, assert_mentions};

#[tokio::test]
#[ignore = "a cluster test"]
async fn losing_the_mongodb_primary_under_load_loses_nothing() {
    let mut members = Mongod::replica_set("set", 3, &[]).await;
    let mut scene = Scene::on_mongo(Mongod::url_of_set("set", &members)).await;
    let load = Load::backlog(&mut scene).await;
    let worker = scene.worker().await;
    let primary = Mongod::primary(&mut members).await;
    load.is_under_way(&worker).await;
    primary.kill().await;
    worker.reaches("retries_total", 1).await;
    load.verify(&scene, worker).await;
}

async fn rabbit_cluster() -> [Rabbit; 3] {
    let mut nodes = [(); 3].map(|()| Rabbit::new(&[]));
    futures_util::future::join_all(nodes.iter_mut().map(Rabbit::start)).await;
    for node in &nodes[1..] {
        node.control(&["stop_app"]).await;
        node.control(&["reset"]).await;
        node.control(&["join_cluster", &nodes[0].node]).await;
        node.control(&["start_app"]).await;
    }
    nodes
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn losing_the_queue_leaders_node_under_load_loses_nothing() {
    let mut nodes = rabbit_cluster().await;
    let urls = nodes.each_ref().map(Rabbit::url).join(",");
    let mut scene = Scene::on_rabbit(nodes[2].url())
        .await
        .with("amqp.url", &urls);
    scene.set("amqp.queue_type", "quorum");
    scene.worker().await.stop().await;
    let leaders = nodes[0].control(&["list_queues", "name", "leader"]).await;
    assert!(
        leaders.contains(&format!("{}\t{}", scene.name, nodes[0].node)),
        "{leaders}"
    );

    let load = Load::backlog(&mut scene).await;
    let worker = scene.worker().await;
    load.is_under_way(&worker).await;
    nodes[0].kill().await;
    worker.reaches("reconnects_total", 1).await;
    load.verify(&scene, worker).await;

    // While a leader does not answer, the other nodes count its queue as empty.
    nodes[0].start().await;
    let scene = Scene::on_rabbit(nodes[1].url()).await;
    scene.ingest([json!("bad")]).await;
    let scene = scene.with("amqp.url", &nodes[2].url());
    nodes[1].freeze();
    let listing = scene.run(&["dead", "list", "--json"]).await;
    let has_failed = listing.code == Some(1) && listing.stderr.contains("answer");
    assert!(has_failed || listing.rows().len() == 1, "{listing:?}");
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn a_queue_with_no_leader_does_not_pass_for_empty() {
    let mut nodes = rabbit_cluster().await;
    let management = nodes[2].enable_management().await;
    let scene = Scene::on_rabbit(nodes[0].url()).await;
    // Its only member is on the first node, so the cluster itself keeps its majority.
    let members = [
        ("x-queue-type", AMQPValue::LongString("quorum".into())),
        ("x-quorum-initial-group-size", 1.into()),
    ];
    scene.declare(&scene.name, &members).await;
    scene.publish(good(0..5)).await;
    let scene = scene
        .with("amqp.url", &nodes[2].url())
        .with("amqp.management_url", &management);
    nodes[0].kill().await;

    let (status, waited, check) = tokio::join!(
        scene.run(&["status"]),
        scene.run(&["status", "--wait"]),
        scene.run(&["check"])
    );
    assert_mentions(&status.exits(1).stderr, &["means nothing"]);
    assert_mentions(&check.exits(1).stdout, &["means nothing"]);
    waited.exits(1);
}

/// For each shard, the update statements that it has run, but for the worker's probes.
async fn updates(shards: &[Database]) -> Vec<Vec<Document>> {
    let mut updates = Vec::new();
    for database in shards {
        let not_a_probe = doc! {
            "op": "update", "ns": format!("{}.companies", database.name()),
            "command.q.name": {"$ne": ""}, "errCode": null,
        };
        let profile = database.collection::<Document>("system.profile");
        let found = profile.find(not_a_probe).await.unwrap();
        updates.push(found.try_collect().await.unwrap());
    }
    updates
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn on_two_shards_the_race_holds_each_document_is_updated_once_and_its_faults_reject_nothing()
{
    let config = Mongod::replica_set("config", 1, &["--configsvr"]).await;
    let router = Mongod::router(&config[0]).await;
    let mut shards = Vec::new();
    for name in ["one", "two"] {
        let shard = Mongod::replica_set(name, 1, &["--shardsvr"])
            .await
            .remove(0);
        router
            .admin(doc! {"addShard": format!("{name}/127.0.0.1:{}", shard.port)})
            .await;
        shards.push(shard);
    }
    let sharded_scene = async || {
        let scene = Scene::on_mongo(router.url()).await;
        let namespace = format!("{}.companies", scene.name);
        router
            .admin(doc! {"shardCollection": namespace, "key": {"name": "hashed"}})
            .await;
        scene
    };
    crate::racing::race(sharded_scene().await).await;
    crate::merge_rules::three_sites_on_three_replicas(sharded_scene().await).await;
    crate::retract::beside_three_replicas(sharded_scene().await, true).await;
    crate::identity::brackets(sharded_scene().await).await;

    let scene = sharded_scene().await;
    let records = |abbs, source| {
        (0..100).map(move |n| json!({"name": format!("{n}"), "abbs": abbs, "source": source}))
    };
    scene.ingest(records("x", "1")).await;
    let mut databases = Vec::new();
    for shard in &shards {
        let database = shard.client().await.database(&scene.name);
        database.run_command(doc! {"profile": 2}).await.unwrap();
        databases.push(database);
    }
    scene
        .ingest(records("x", "2").take(50).chain(records("y", "2").skip(50)))
        .await;

    let shared = updates(&databases).await;
    let modified = |updates: &[Document]| -> i32 {
        updates
            .iter()
            .map(|update| update.get_i32("nModified").unwrap())
            .sum()
    };
    assert!(shared.iter().all(|of_shard| modified(of_shard) > 0));
    assert_eq!(modified(&shared.concat()), 100);
    // A statement for one document goes only to its shard.
    scene.ingest(records("z", "3").take(1)).await;
    assert_eq!(
        updates(&databases).await.concat().len(),
        shared.concat().len() + 1
    );

    // Writes that succeed on one shard say nothing about those that fail on the other.
    let scene = crate::odd_records::with_text_index(sharded_scene().await).await;
    let worker = scene.worker().await;
    let points = ["failAllInserts", "failAllUpdates"];
    for point in points {
        shards[0].fail(point, Some(doc! {})).await;
    }
    for round in 0..8 {
        let retries = worker.metric("retries_total").await;
        scene.publish(good(round * 20..round * 20 + 20)).await;
        worker.reaches("retries_total", retries + 10).await;
    }
    assert!((1..160).contains(&worker.acked().await));
    for point in points {
        shards[0].fail(point, None).await;
    }
    worker.acks(160).await;
    assert_eq!(scene.rejects().await, []);

    // A record can cause these codes too, and mongos reports them for each statement.
    for (code, end) in [(2, 180), (14, 200)] {
        let fault = doc! {
            "failCommands": ["insert", "update"], "errorCode": code, "failInternalCommands": true,
            "namespace": format!("{}.companies", scene.name),
        };
        shards[0].fail("failCommand", Some(fault)).await;
        let retries = worker.metric("retries_total").await;
        scene.publish(good(end - 20..end)).await;
        worker.reaches("retries_total", retries + 3).await;
        shards[0].fail("failCommand", None).await;
        worker.acks(end).await;
        assert_eq!(scene.rejects().await, []);
    }

    let odd = json!({"name": "x", "language": "zh"});
    scene.publish([odd].into_iter().chain(good(200..240))).await;
    worker.acks(241).await;
    assert_eq!(scene.rejects().await.len(), 1);
    worker.stop().await;

    crate::guards::distant_replica_with_plain_messages(sharded_scene().await).await;
    crate::guards::distant_replica_with_sources(sharded_scene().await).await;
    crate::guards::edits_by_hand(sharded_scene().await).await;
    crate::guards::late_write(sharded_scene().await).await;
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn the_lock_excludes_and_its_fence_rises_across_the_loss_of_the_primary() {
    let mut members = Mongod::replica_set("set", 3, &[]).await;
    let scene = Scene::on_mongo(Mongod::url_of_set("set", &members)).await;
    let primary = Mongod::primary(&mut members).await;
    crate::lock_routes::contend(&scene, 8, async |fences| {
        crate::support::until("the contest is on", async || fences.borrow().len() >= 20).await;
        primary.kill().await;
        assert!(fences.borrow().len() < 12 * 8, "the contest was over");
    })
    .await;
}
