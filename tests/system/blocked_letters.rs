//! Dead letters that the broker does not take.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;

use crate::support::{Load, Rabbit, Scene, assert_mentions, until};

fn broken(bytes: usize) -> (Vec<u8>, BasicProperties) {
    (vec![b'{'; bytes], BasicProperties::default())
}

#[tokio::test]
async fn a_refused_letter_is_named_with_the_brokers_reason_and_blocks_no_other() {
    let rabbit = Rabbit::started(&["frame_max = 8192"]).await;
    let scene = Scene::on_rabbit(rabbit.url()).await;
    let mut headers = FieldTable::default();
    headers.insert(
        "large".into(),
        AMQPValue::LongString("x".repeat(8100).into()),
    );
    let fills_a_frame = (
        b"{".to_vec(),
        BasicProperties::default().with_headers(headers),
    );
    let sizes = (1..=50).chain([200_000]).chain(1..=50);
    scene
        .publish_raw(&scene.name, sizes.map(broken).chain([fills_a_frame]))
        .await;
    let load = Load::of(&scene, 20).await;
    let max_size = async |bytes: usize| {
        let code = format!(
            "application:set_env(rabbit, max_message_size, {bytes}), \
             persistent_term:put(max_message_size, {bytes})."
        );
        rabbit.control(&["eval", &code]).await;
    };
    max_size(100_000).await;

    rabbit
        .control(&["set_vhost_limits", r#"{"max-queues": 1}"#])
        .await;
    let worker = scene.spawn(&["run"]);
    worker.acks(20).await;
    worker.turns_unready("queue limit").await;
    rabbit.control(&["clear_vhost_limits"]).await;

    worker.acks(121).await;
    worker
        .turns_unready("larger than configured max size")
        .await;
    assert_mentions(
        &worker.get("/readyz").await.1,
        &["200000 bytes", "malformed"],
    );
    let retries = worker.metric("retries_total").await;
    worker.reaches("retries_total", retries + 2).await;
    assert_eq!(scene.rejects().await.len(), 101);

    max_size(1_000_000).await;
    worker.acks(122).await;
    assert_eq!(scene.rejects().await.len(), 1);
    load.verify(&scene, worker).await;
}

#[tokio::test]
async fn a_consumer_timeout_does_not_wear_down_the_delivery_limit_of_a_blocked_letter() {
    let rabbit = Rabbit::started(&["consumer_timeout = 2000"]).await;
    let full = [
        ("x-max-length", 0.into()),
        ("x-overflow", AMQPValue::LongString("reject-publish".into())),
    ];
    let start = async |scene: &Scene| {
        scene.declare(&scene.dead_queue(), &full).await;
        scene.publish([json!("bad")]).await;
        scene.spawn(&["run"])
    };
    let limited = Scene::on_rabbit(rabbit.url()).await;
    limited.declare_quorum(&limited.name, 1).await;
    let careful = start(&limited).await;
    // With no limit to wear down, good messages go on flowing. This one also measures the time.
    let classic = Scene::on_rabbit(rabbit.url()).await;
    let carefree = start(&classic).await;
    carefree.reaches("reconnects_total", 3).await;
    classic.publish([json!({"name": "a"})]).await;
    carefree.acks(1).await;

    assert_eq!(careful.metric("reconnects_total").await, 0);
    assert_eq!(limited.depth(&limited.name).await, Some(1));
    limited.delete(&limited.dead_queue()).await;
    careful.acks(1).await;
    assert_eq!(limited.rejects().await.len(), 1);
}

#[tokio::test]
async fn an_odd_insert_during_a_recrawl_is_refused_after_a_consumer_timeout() {
    let rabbit = Rabbit::started(&["consumer_timeout = 2000"]).await;
    let scene = crate::odd_records::with_text_index(Scene::on_rabbit(rabbit.url()).await).await;
    let scene = scene.with("worker.stuck_after", "5s");
    scene.declare_quorum(&scene.name, 1).await;
    let recrawl = || crate::odd_records::good(0..50);
    scene.ingest(recrawl()).await;
    let worker = scene.worker().await;
    scene
        .publish([json!({"name": "x", "language": "zh"})])
        .await;
    until("the broker takes it back", async || {
        worker.get("/readyz").await.1.contains("rabbitmq")
    })
    .await;
    scene.publish(recrawl()).await;
    // Acks would not tell, since the message is renewed first.
    scene.reaches_depth(&scene.dead_queue(), 1).await;
    scene.drain([worker]).await;
    assert_eq!(scene.rejects().await.len(), 1);
}
