//! Which replica gets a queue: sharing, the spread of inputs, and what stands in the lock's way.

use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use crate::merge_rules::configured;
use crate::order::{count, is, now, observed, pairs, slow, tasks, with_queue};
use crate::support::{Rabbit, Scene, assert_mentions, until, within};

const TO_JOIN: Duration = Duration::from_secs(10);

/// `timed` gives a record a time in milliseconds.
async fn share(queue_type: &str, timed: impl Fn(Value, i64) -> (Value, BasicProperties)) {
    let mut scene = slow(with_queue(queue_type).await);
    let proxy = scene.proxy_mongo().await;
    let workers = [scene.worker().await, scene.worker().await];
    proxy.make_distant();
    let mut names = 0;
    let mut send_more = async || {
        let began = now() - 1000;
        let messages = pairs(names..names + 100)
            .zip(began..)
            .map(|(record, time)| {
                let (record, properties) = timed(record, time);
                (record.to_string().into_bytes(), properties)
            });
        scene.publish_raw(&scene.name, messages).await;
        names += 100;
    };
    within(TO_JOIN, "the standby shares", async || {
        if scene.depth(&scene.name).await < Some(400) {
            send_more().await;
        }
        workers[1].acked().await > 50
    })
    .await;
    assert!(is(&workers[0], "active").await && is(&workers[1], "sharing").await);

    // The backlog that follows brings times too, but is no longer shared.
    scene.publish([json!({"name": "untimed"})]).await;
    until("the sharing ends", async || {
        if scene.depth(&scene.name).await < Some(200) {
            send_more().await;
        }
        workers[1].log().matches("standing by").count() == 2
    })
    .await;
    assert!(is(&workers[1], "standby").await);
    let acked = workers[1].acked().await;
    send_more().await;
    scene.reaches_depth(&scene.name, 0).await;
    assert_eq!(workers[1].acked().await, acked);
    scene.drain(workers).await;
    assert_eq!(count(&scene, "new").await, names);
}

#[tokio::test]
async fn a_backlog_with_observed_at_is_shared_until_a_record_has_no_time() {
    share("classic", |record, time| {
        (observed(record, time), BasicProperties::default())
    })
    .await;
}

#[tokio::test]
async fn a_backlog_with_the_brokers_times_is_shared_until_a_record_has_no_time() {
    share("quorum", |record, time| {
        let mut headers = FieldTable::default();
        headers.insert("timestamp_in_ms".into(), AMQPValue::LongLongInt(time));
        (record, BasicProperties::default().with_headers(headers))
    })
    .await;
}

#[tokio::test]
async fn the_inputs_are_spread_over_the_replicas() {
    let scene = Scene::new().await;
    let toml = format!("[inputs.second]\nqueue = \"{}.second\"", scene.name);
    let scene = configured(scene, &toml);
    let workers = [scene.worker().await, scene.worker().await];
    let load = async |worker| {
        tasks(worker, "default", "active").await + tasks(worker, "second", "active").await
    };
    within(TO_JOIN, "each has one input", async || {
        (load(&workers[0]).await, load(&workers[1]).await) == (1, 1)
    })
    .await;
}

#[tokio::test]
async fn without_the_right_to_the_lock_run_warns_and_check_fails() {
    let rabbit = Rabbit::started(&[]).await;
    let scene = Scene::on_rabbit(rabbit.url()).await;
    let queues = format!(r"^{}(\.dead)?$", scene.name);
    rabbit
        .control(&["set_permissions", "guest", &queues, ".*", ".*"])
        .await;
    let worker = scene.worker().await;
    scene.publish(pairs(0..10)).await;
    worker.acks(20).await;
    let permission = format!("configure on {}.lock", scene.name);
    assert_mentions(&worker.log(), &["WARN", &permission]);
    assert_mentions(&scene.run(&["check"]).await.exits(1).stdout, &[&permission]);
}

#[tokio::test]
async fn an_ordinary_queue_with_the_locks_name_stops_the_start() {
    let scene = Scene::new().await;
    let lock = format!("{}.lock", scene.name);
    scene.declare(&lock, &[]).await;
    assert_mentions(&scene.run(&["run"]).await.exits(1).stderr, &[&lock]);
}

#[tokio::test]
async fn another_programs_consumer_delays_a_restart_by_at_most_30_seconds() {
    let scene = Scene::new().await;
    let killed = scene.worker().await;
    until("it is listed", async || {
        scene.run(&["status"]).await.stdout.contains("active  ")
    })
    .await;
    let (channel, queue) = (scene.channel().await, scene.name.as_str().into());
    let consuming = channel.basic_consume(
        queue,
        "other".into(),
        Default::default(),
        Default::default(),
    );
    let _consumer = consuming.await.unwrap();
    killed.kill().await;
    let worker = scene.worker().await;
    within(Duration::from_secs(30), "it consumes", async || {
        worker.log().contains("\"consuming\"")
    })
    .await;
    assert_mentions(&worker.log(), &["1 consumer", "another program"]);
}
