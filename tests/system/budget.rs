//! All inputs share one budget, and none loses a message or waits for long because of another.

use std::os::unix::fs::MetadataExt;

use mongodb::bson::doc;
use serde_json::json;

use crate::large_messages::{block_dead_letters, raw};
use crate::odd_records::{good, with_text_index};
use crate::support::{Load, Mongod, Rabbit, Scene, until};

#[tokio::test]
async fn one_inputs_rejects_that_fill_the_room_cost_another_input_no_delivery() {
    let scene = Scene::new().await.with("worker.max_spool_bytes", "0");
    let second = format!("{}.second", scene.name);
    let scene = scene.with("inputs.second.queue", &second);
    // A single return would delete a message from this queue.
    scene.declare_quorum(&second, 0).await;
    block_dead_letters(&scene).await;
    let worker = scene.spawn(&["run"]);
    // Rejects come until the next would have no room.
    for count in 1..=42 {
        scene
            .publish_raw(&scene.name, [raw(vec![b'{'; 795_000])])
            .await;
        worker.reaches("messages_in_flight", count).await;
    }
    let large = |n: i32| json!({"name": n.to_string(), "abbs": "x".repeat(800_000)});
    scene
        .publish_raw(&second, (0..20).map(|n| raw(large(n).to_string())))
        .await;
    worker.acks(20).await;
    assert_eq!(
        scene.companies().count_documents(doc! {}).await.unwrap(),
        20
    );
}

#[tokio::test]
async fn messages_that_went_back_for_lack_of_room_are_taken_one_at_a_time_and_then_as_usual() {
    let mut scene = Scene::new().await.with("worker.max_spool_bytes", "0");
    scene.declare_quorum(&scene.name, 1).await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    let large = |n: i32| json!({"name": n.to_string(), "abbs": "x".repeat(900_000)});
    scene.publish((0..45).map(large)).await;
    until("it lacks room", async || {
        worker.get("/readyz").await.1.contains("max_spool_bytes")
    })
    .await;
    network.heal();

    // A second outage would otherwise send them back again, and the queue would delete them.
    worker.acks(1).await;
    network.cut();
    worker
        .reaches("retries_total", worker.metric("retries_total").await + 1)
        .await;
    assert_eq!(worker.metric("messages_in_flight").await, 1);
    network.heal();
    worker.acks(45).await;

    scene.publish(good(0..1)).await;
    until("it subscribes as usual", async || {
        worker.log().matches("\"consuming\"").count() == 3
    })
    .await;
    network.cut();
    scene.publish(good(5..25)).await;
    worker.reaches("messages_in_flight", 20).await;
    assert_eq!(worker.metric("reconnects_total").await, 1);
}

#[tokio::test]
async fn one_long_outage_returns_a_message_once_for_each_replica() {
    let rabbit = Rabbit::started(&["consumer_timeout = 2000"]).await;
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let on_both = async || Scene::on(Some(rabbit.url()), Some(mongod.url())).await;
    let (limited, classic) = (on_both().await, on_both().await);
    limited.declare_quorum(&limited.name, 3).await;
    let workers = [
        limited.worker().await,
        limited.worker().await,
        limited.worker().await,
    ];
    // With no limit to wear down it subscribes again and again, which measures the time.
    let carefree = classic.worker().await;
    // The worker's probes are updates, so they do not show this outage.
    let fault = doc! {"failCommands": ["insert"], "appName": "company-worker", "errorCode": 24};
    mongod.fail("failCommand", Some(fault)).await;
    classic.publish(good(0..1)).await;
    let mut load = Load::default();
    for timeouts in 1..=6 {
        load.send(&limited, 30).await;
        carefree.reaches("reconnects_total", timeouts).await;
    }
    for worker in &workers {
        assert_eq!(worker.metric("reconnects_total").await, 0);
    }
    mongod.fail("failCommand", None).await;
    let [first, others @ ..] = workers;
    for worker in others {
        worker.stop().await;
    }
    load.verify(&limited, first).await;
}

#[tokio::test]
async fn small_messages_count_towards_the_budget_of_all_consumers() {
    const INPUTS: usize = 24;
    let mut scene = Scene::new().await;
    let mut queues = vec![scene.name.clone()];
    for number in 1..INPUTS {
        queues.push(format!("{}.{number}", scene.name));
        scene.set(&format!("inputs.i{number}.queue"), &queues[number]);
    }
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    let message = |n: usize| {
        raw(format!(
            r#"{{"name": "{n}", "abbs": "{}"}}"#,
            "x".repeat(3500)
        ))
    };
    for (number, queue) in queues.iter().enumerate() {
        let numbers = number * 2000..(number + 1) * 2000;
        scene.publish_raw(queue, numbers.map(message)).await;
    }
    worker.reaches("messages_in_flight", INPUTS * 2000).await;
    let peak = worker.peak_mib();
    worker.kill().await;
    for queue in &queues {
        scene.delete(queue).await;
    }
    assert!(peak < Some(256), "{peak:?}");
}

#[tokio::test]
async fn a_held_record_takes_only_its_own_weight_from_a_large_array() {
    let scene = with_text_index(Scene::new().await).await;
    let scene = scene.with("worker.stuck_after", "1h");
    let odd = json!({"name": "x", "language": "zh", "abbs": "x".repeat(1000)});
    let with_odd = good(0..20).chain([odd]).collect();
    let array =
        |names: std::ops::Range<usize>| names.map(|n| json!({"name": n.to_string()})).collect();
    scene
        .publish([with_odd, array(0..50_000), array(0..20)])
        .await;
    let worker = scene.worker().await;
    worker.acks(2).await;
    assert_eq!(
        scene.companies().count_documents(doc! {}).await.unwrap(),
        50_020
    );
    assert_eq!(worker.metric("messages_in_flight").await, 1);
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_spool_gives_back_the_disk_of_what_is_acked_while_a_reject_is_held() {
    let mut scene = Scene::new().await;
    block_dead_letters(&scene).await;
    let network = scene.proxy_mongo().await;
    let worker = scene.spawn(&["run"]).ready().await;
    let spooled_mib = || {
        let files = std::fs::read_dir(format!("/proc/{}/fd", worker.pid())).unwrap();
        let files = files.flat_map(|file| std::fs::metadata(file?.path()));
        let unlinked = files.filter(|file| file.is_file() && file.nlink() == 0);
        (unlinked.map(|file| file.blocks()).sum::<u64>() * 512) >> 20
    };
    network.cut();
    let large = |n: i32| {
        raw(format!(
            r#"{{"name": "{n}", "dropped": "{}"}}"#,
            "x".repeat(900_000)
        ))
    };
    let messages = (0..60).map(large).chain([raw(vec![b'{'; 900_000])]);
    scene.publish_raw(&scene.name, messages).await;
    worker.reaches("messages_in_flight", 61).await;
    assert!(spooled_mib() > 15);
    network.heal();
    worker.acks(60).await;
    until("only the reject is on disk", async || spooled_mib() == 0).await;
}
