use mongodb::bson::doc;
use serde_json::json;

use crate::support::{Load, Mongod, Rabbit, Scene, until};

#[tokio::test]
async fn rabbitmq_is_waited_for_at_start_and_after_a_crash() {
    let mut rabbit = Rabbit::new(&[]);
    let mut scene = Scene::on_rabbit(rabbit.url())
        .await
        .with("amqp.queue_type", "quorum");
    let worker = scene.spawn(&["run"]);
    worker.turns_unready("cannot reach RabbitMQ").await;
    rabbit.start().await;
    worker.recovers().await;
    worker.stop().await;

    let load = Load::backlog(&mut scene).await;
    let worker = scene.worker().await;
    load.is_under_way(&worker).await;
    rabbit.kill().await;
    worker.turns_unready("rabbitmq").await;
    rabbit.start().await;
    worker.recovers().await;
    // It is ready already while it waits for its turn.
    until("it has subscribed again", async || {
        worker.metric("reconnects_total").await >= 1
    })
    .await;
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn an_idle_worker_leaves_a_silent_node_for_the_next_url() {
    let mut scene = Scene::new().await;
    let networks = [scene.proxy_rabbit().await, scene.proxy_rabbit().await];
    let urls = networks
        .each_ref()
        .map(|network| format!("amqp://127.0.0.1:{}", network.port));
    scene.set("amqp.url", &urls.join(","));
    networks[1].cut();
    let worker = scene.worker().await;

    networks[0].silence();
    worker.turns_unready("rabbitmq").await;
    networks[1].heal();
    worker.recovers().await;
    Load::of(&scene, 20).await.verify(&scene, worker).await;
}

#[tokio::test]
async fn a_write_that_outlives_its_connection_acks_nothing() {
    let mongod = Mongod::standalone(&[]).await;
    let mut scene = Scene::on_mongo(mongod.url()).await;
    let network = scene.proxy_rabbit().await;
    let worker = scene.worker().await;
    mongod.fail("hangDuringBatchInsert", Some(doc! {})).await;
    scene.publish([json!({"name": "first"})]).await;
    worker.reaches("batch_size_count", 1).await;

    // The next channel's first tag goes to a message whose write cannot succeed.
    network.cut();
    scene.reaches_depth(&scene.name, 1).await;
    scene.take(&scene.name).await;
    scene
        .publish([json!({"name": "first", "source": ["second"]})])
        .await;
    network.heal();
    worker.reaches("reconnects_total", 1).await;
    mongod.fail("failAllUpdates", Some(doc! {})).await;
    mongod.fail("hangDuringBatchInsert", None).await;
    worker.reaches("retries_total", 2).await;

    assert_eq!(worker.acked().await, 0);
    worker.kill().await;
    scene.reaches_depth(&scene.name, 1).await;
}

#[tokio::test]
async fn deleted_queues_are_declared_again() {
    for queue_type in ["classic", "quorum"] {
        let scene = Scene::new().await.with("amqp.queue_type", queue_type);
        let worker = scene.worker().await;
        scene.delete(&scene.name).await;
        worker.reaches("reconnects_total", 1).await;
        scene.delete(&scene.dead_queue()).await;

        scene.publish((0..50).map(|number| json!(number))).await;
        worker.acks(50).await;
        assert_eq!(scene.rejects().await.len(), 50);
        Load::of(&scene, 20).await.verify(&scene, worker).await;
    }
}

#[tokio::test]
async fn a_consumer_timeout_during_a_database_outage_costs_one_delivery() {
    let rabbit = Rabbit::started(&["consumer_timeout = 4000"]).await;
    let mut scene = Scene::on_rabbit(rabbit.url()).await;
    scene.declare_quorum(&scene.name, 1).await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    worker.turns_unready("mongodb").await;
    let load = Load::of(&scene, 50).await;
    worker.turns_unready("rabbitmq").await;

    // For longer than a second timeout would take, the worker leaves them in the queue.
    let retries = worker.metric("retries_total").await;
    worker.reaches("retries_total", retries + 4).await;
    assert_eq!(scene.depth(&scene.name).await, Some(50));
    assert_eq!(worker.metric("reconnects_total").await, 0);
    network.heal();
    worker.recovers().await;
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn good_messages_drain_while_an_alarm_blocks_a_dead_letter() {
    let rabbit = Rabbit::started(&[]).await;
    let scene = Scene::on_rabbit(rabbit.url())
        .await
        .with("worker.prefetch", "20");
    scene.worker().await.stop().await;
    scene.publish([json!("bad")]).await;
    let load = Load::of(&scene, 300).await;
    rabbit
        .control(&["set_vm_memory_high_watermark", "absolute", "1MB"])
        .await;
    until("the alarm is on", async || {
        rabbit
            .control(&["eval", "rabbit_alarm:get_alarms()."])
            .await
            .contains("memory")
    })
    .await;

    let worker = scene.spawn(&["run"]);
    worker.acks(300).await;
    worker.turns_unready("alarm").await;
    assert_eq!(worker.acked().await, 300);
    rabbit
        .control(&["set_vm_memory_high_watermark", "0.6"])
        .await;
    worker.acks(301).await;
    assert_eq!(scene.rejects().await.len(), 1);
    load.verify(&scene, worker).await;
}
