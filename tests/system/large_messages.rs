//! Memory stays bounded, and good messages flow, whatever else is queued.

use std::io::Write;

use lapin::BasicProperties;
use serde_json::json;

use crate::odd_records::good;
use crate::support::{Process, Scene, assert_mentions, control_shared};

const MIB: usize = 1 << 20;

pub fn raw(body: impl Into<Vec<u8>>) -> (Vec<u8>, BasicProperties) {
    (body.into(), BasicProperties::default())
}

/// Each large message is followed by a good one. The queues are classic, to spare the disk.
async fn publish_among_good(scene: &Scene, count: usize, large: impl Fn(usize) -> Vec<u8>) {
    let pairs =
        (good(0..count).zip(0..)).flat_map(|(good, n)| [raw(large(n)), raw(good.to_string())]);
    scene.publish_raw(&scene.name, pairs).await;
}

/// By a policy, since the broker confirms and loses a letter that reaches a queue as it is deleted.
pub async fn block_dead_letters(scene: &Scene) {
    let (queue, full) = (
        scene.dead_queue(),
        r#"{"max-length": 0, "overflow": "reject-publish"}"#,
    );
    // A classic queue, since a quorum queue takes one more than its limit.
    scene.declare(&queue, &[]).await;
    control_shared(&["set_policy", &queue, &format!("^{queue}$"), full]).await;
}

async fn unblock_dead_letters(scene: &Scene) {
    control_shared(&["clear_policy", &scene.dead_queue()]).await;
}

#[track_caller]
fn assert_within_limit(worker: &Process) {
    assert!(worker.peak_mib() < Some(256), "{:?}", worker.peak_mib());
}

#[tokio::test]
async fn oversized_messages_wait_on_disk_while_their_dead_letters_are_blocked() {
    let scene = Scene::new().await;
    block_dead_letters(&scene).await;
    let body = |n| vec![n as u8; 15 * MIB];
    publish_among_good(&scene, 20, body).await;
    let worker = scene.spawn(&["run"]);
    worker.acks(20).await;
    assert_eq!(worker.metric("messages_in_flight").await, 20);
    assert_within_limit(&worker);

    unblock_dead_letters(&scene).await;
    worker.acks(40).await;
    assert_within_limit(&worker);
    assert_eq!(worker.metric("reconnects_total").await, 0);
    let mut rejects = scene.rejects().await;
    rejects.sort_by_key(|(body, _)| body[0]);
    let numbers = Vec::from_iter(rejects.iter().map(|(body, _)| body[0]));
    assert_eq!(numbers, Vec::from_iter(0..20));
    assert!(
        rejects
            .into_iter()
            .map(|(body, _)| body)
            .eq((0..20).map(body))
    );
}

#[tokio::test]
async fn legal_large_messages_wait_on_disk_during_an_outage_and_keep_their_order() {
    let mut scene = Scene::new().await.with("record.merge.text", "newest");
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    let body = |n: usize| {
        let message =
            json!({"name": "a", "source": [n.to_string()], "text": "x".repeat(MIB - 100)});
        message.to_string().into_bytes()
    };
    publish_among_good(&scene, 150, body).await;
    worker.reaches("messages_in_flight", 300).await;
    network.heal();
    worker.acks(300).await;
    assert_within_limit(&worker);
    let sources: Vec<_> = (0..150).map(|n| n.to_string().into()).collect();
    assert_eq!(
        scene.documents().await[0].get_array("source").unwrap(),
        &sources
    );
}

#[tokio::test]
async fn with_no_room_on_disk_the_worker_says_so_and_loses_nothing() {
    let scene = Scene::new().await.with("worker.max_spool_bytes", "0");
    block_dead_letters(&scene).await;
    publish_among_good(&scene, 6, |_| vec![0; 8 * MIB]).await;
    let worker = scene.spawn(&["run"]);
    worker.acks(2).await;
    worker.turns_unready("worker.max_spool_bytes").await;
    unblock_dead_letters(&scene).await;
    worker.acks(12).await;
    assert_eq!(scene.documents().await.len(), 6);
    assert!(scene.rejects().await.len() >= 6);
}

#[tokio::test]
async fn bodies_that_inflate_leave_the_probes_answering_and_a_drain_in_time() {
    let scene = Scene::new().await.with("worker.drain_timeout", "8s");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    write!(gzip, "[{}[0]]", "[0],".repeat(250_000)).unwrap();
    let body = gzip.finish().unwrap();
    scene
        .publish_raw(&scene.name, (0..300).map(|_| raw(body.clone())))
        .await;
    let mut command = scene.command(&["run"]);
    command.env("TOKIO_WORKER_THREADS", "1");
    let worker = Process::spawn(command);

    // A probe is answered, and a reject acked, while most messages are still to be decoded.
    worker.acks(2).await;
    assert!(worker.metric("messages_in_flight").await > 200);
    assert_within_limit(&worker);
    assert_mentions(&worker.stop().await.stderr, &["drained"]);
    let rejects = scene.rejects().await.len();
    scene.reaches_depth(&scene.name, 300 - rejects).await;
}
