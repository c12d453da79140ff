use mongodb::bson::doc;

use crate::support::{Load, Mongod, PROMPTLY, Scene, assert_mentions, until, within};

#[tokio::test]
async fn mongodb_is_waited_for_at_start_and_after_a_crash() {
    let mut mongod = Mongod::new(&[]);
    let mut scene = Scene::on_mongo(mongod.url()).await;
    let load = Load::backlog(&mut scene).await;
    let worker = scene.spawn(&["run"]);
    let cause = format!(
        "mongodb: MongoDB: cannot reach 127.0.0.1:{}: Connection refused",
        mongod.port
    );
    worker.turns_unready(&cause).await;
    assert_eq!(scene.depth(&scene.name).await, Some(load.sent));
    mongod.start().await;
    worker.recovers().await;

    load.is_under_way(&worker).await;
    mongod.kill().await;
    worker.turns_unready("MongoDB").await;
    mongod.start().await;
    worker.recovers().await;
    assert_mentions(&worker.log(), &["outage began", "outage ended"]);
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn a_cut_or_silent_network_is_survived_without_a_requeue() {
    let mut scene = Scene::new().await;
    // A single return would delete a message from this queue.
    scene.declare_quorum(&scene.name, 0).await;
    let network = scene.proxy_mongo().await;
    let load = Load::backlog(&mut scene).await;
    let worker = scene.worker().await;
    for silent in [false, true] {
        load.is_under_way(&worker).await;
        if silent {
            network.silence()
        } else {
            network.cut()
        }
        worker.turns_unready("mongodb").await;
        let acked = worker.acked().await;
        network.heal();
        within(PROMPTLY, "messages flow", async || {
            worker.acked().await > acked
        })
        .await;
    }
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn an_idle_worker_notices_a_silent_mongodb() {
    let mut scene = Scene::new().await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    scene.set("http.listen", worker.address().await);
    scene.run(&["health"]).await.exits(0);

    network.silence();
    worker.turns_unready("mongodb").await;
    assert_mentions(&scene.run(&["health"]).await.exits(1).stdout, &["mongodb"]);
    assert_eq!(worker.metric("ready").await, 0);
    network.heal();
    worker.recovers().await;
}

#[tokio::test]
async fn nothing_is_acked_or_rejected_on_an_unconfirmed_or_unknown_outcome() {
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let scene = Scene::on_mongo(mongod.url()).await;
    let worker = scene.worker().await;
    let mut load = Load::default();
    let on_writes = |mut fault: mongodb::bson::Document| {
        fault.extend(doc! {"failCommands": ["insert", "update"], "appName": "company-worker"});
        vec![("failCommand", fault)]
    };
    for faults in [
        on_writes(doc! {"writeConcernError": {"code": 64, "errmsg": "timed out"}}),
        on_writes(doc! {"errorCode": 987_654}),
        // For one document this code would mean a refusal.
        on_writes(doc! {"errorCode": 14}),
        on_writes(doc! {"closeConnection": true}),
        // These fail each item of a command that itself succeeds.
        vec![("failAllInserts", doc! {}), ("failAllUpdates", doc! {})],
    ] {
        for (point, data) in &faults {
            mongod.fail(point, Some(data.clone())).await;
        }
        let (acked, retries) = (load.sent, worker.metric("retries_total").await);
        load.send(&scene, 150).await;
        worker.reaches("retries_total", retries + 6).await;
        worker.turns_unready("writes").await;
        assert_eq!(worker.acked().await, acked, "{faults:?}");
        for (point, _) in &faults {
            mongod.fail(point, None).await;
        }
        worker.acks(load.sent).await;
    }
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn a_dropped_index_or_collection_gets_its_index_back() {
    let mut scene = Scene::new().await;
    let worker = scene.worker().await;
    let index_returns = async |scene: &Scene| {
        within(PROMPTLY, "the index is back", async || {
            scene
                .companies()
                .list_index_names()
                .await
                .is_ok_and(|names| names.len() == 2)
        })
        .await;
    };
    scene.companies().drop().await.unwrap();
    index_returns(&scene).await;
    worker.stop().await;

    let load = Load::backlog(&mut scene).await;
    let worker = scene.worker().await;
    load.is_under_way(&worker).await;
    scene.companies().drop_indexes().await.unwrap();
    index_returns(&scene).await;
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn duplicates_that_appear_later_hold_the_worker_until_they_are_gone() {
    let mut scene = Scene::new().await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    scene.companies().drop_indexes().await.unwrap();
    scene
        .companies()
        .insert_many(vec![doc! {"name": "twin"}; 2])
        .await
        .unwrap();
    network.heal();
    worker.turns_unready("dedupe").await;

    let load = Load::of(&scene, 20).await;
    until("the worker holds them", async || {
        worker.metric("messages_in_flight").await == 20
    })
    .await;
    assert_eq!(scene.documents().await.len(), 2);
    scene
        .companies()
        .delete_many(doc! {"name": "twin"})
        .await
        .unwrap();
    worker.recovers().await;
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn a_slow_build_says_what_is_awaited_and_a_slow_scan_is_no_outage() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    scene
        .companies()
        .insert_one(doc! {"name": "a"})
        .await
        .unwrap();
    let out_of_time = doc! {"failCommands": ["aggregate"], "errorCode": 50};
    mongod.fail("failCommand", Some(out_of_time)).await;
    let findings = scene.run(&["check"]).await.exits(0).stdout;
    assert_mentions(&findings, &["took too long", "company-worker dedupe"]);

    mongod.fail("failCommand", None).await;
    let point = "hangAfterStartingIndexBuildUnlocked";
    mongod.fail(point, Some(doc! {})).await;
    let worker = scene.spawn(&["run"]);
    worker.turns_unready("waiting for the unique index").await;
    mongod.fail(point, None).await;
    worker.recovers().await;
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn the_first_index_build_needs_only_a_majority() {
    let mut members = Mongod::replica_set("set", 3, &[]).await;
    let scene = Scene::on_mongo(Mongod::url_of_set("set", &members)).await;
    // On an empty collection, a build waits for no other member.
    let insert =
        doc! {"insert": "companies", "documents": [{"name": "a"}], "writeConcern": {"w": 3}};
    scene.database.run_command(insert).await.unwrap();
    let primary = Mongod::primary(&mut members).await.port;
    let secondary = members.iter_mut().find(|member| member.port != primary);
    secondary.unwrap().kill().await;
    scene.worker().await.stop().await;
}
