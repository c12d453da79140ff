use nix::sys::signal::Signal;

use crate::support::{Load, Process, Scene, assert_mentions};

#[tokio::test]
async fn sigterm_under_load_acks_all_that_was_delivered() {
    for queue_type in ["classic", "quorum"] {
        let mut scene = Scene::new()
            .await
            .with("amqp.queue_type", queue_type)
            .with("worker.consumers", "2");
        scene.worker().await.stop().await;
        let load = Load::backlog(&mut scene).await;
        let worker = scene.worker().await;
        load.is_under_way(&worker).await;
        worker.stop().await;

        let left = scene.take(&scene.name).await;
        assert!(!left.is_empty());
        // A quorum queue also marks those that were still on their way to the channel at the cancel.
        assert!(queue_type == "quorum" || left.iter().all(|delivery| !delivery.redelivered));
        let documents = scene.documents().await;
        let stored: usize = documents
            .iter()
            .map(|d| d.get_array("source").unwrap().len())
            .sum();
        assert_eq!(stored + left.len(), load.sent);
    }
}

#[tokio::test]
async fn sigkill_at_random_moments_loses_nothing() {
    let mut scene = Scene::new().await.with("amqp.queue_type", "quorum");
    scene.worker().await.stop().await;
    let load = Load::backlog(&mut scene).await;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        let worker = scene.spawn(&["run"]);
        worker.acks(random.usize(1..100)).await;
        worker.kill().await;
    }
    load.verify(&scene, scene.worker().await).await;
}

#[tokio::test]
async fn a_drain_that_cannot_finish_exits_1_and_leaves_the_rest_queued() {
    for (timeout, signals, mention) in [
        ("500ms", &[Signal::SIGTERM][..], "drain_timeout"),
        ("1h", &[Signal::SIGTERM, Signal::SIGINT], "second signal"),
    ] {
        let mut scene = Scene::new().await.with("worker.drain_timeout", timeout);
        let network = scene.proxy_mongo().await;
        let worker = scene.worker().await;
        network.cut();
        let load = Load::of(&scene, 50).await;
        worker.reaches("messages_in_flight", 50).await;
        signals.iter().for_each(|signal| worker.signal(*signal));
        assert_mentions(&worker.output().await.exits(1).stderr, &[mention]);

        scene.reaches_depth(&scene.name, 50).await;
        network.heal();
        load.verify(&scene, scene.worker().await).await;
    }
}

#[tokio::test]
async fn a_worker_that_holds_nothing_stops_cleanly_during_an_outage() {
    let mut scene = Scene::new().await;
    let networks = [scene.proxy_mongo().await, scene.proxy_rabbit().await];
    networks.iter().for_each(|network| network.cut());
    let worker = scene.spawn(&["run"]);
    worker.turns_unready("cannot reach RabbitMQ").await;
    worker.stop().await;
}

#[tokio::test]
async fn sighup_drains_unless_it_was_ignored_at_start() {
    let scene = Scene::new().await;
    let binary = env!("CARGO_BIN_EXE_company-worker");
    // The suite may itself run under nohup, and its children would inherit that.
    let plain = scene.command_of("env", &["--default-signal=HUP", binary, "run"]);
    let worker = Process::spawn(plain).ready().await;
    worker.signal(Signal::SIGHUP);
    assert_mentions(&worker.output().await.exits(0).stderr, &["drained"]);

    let nohup = scene.command_of("nohup", &[binary, "run"]);
    let worker = Process::spawn(nohup).ready().await;
    worker.signal(Signal::SIGHUP);
    Load::of(&scene, 20).await.verify(&scene, worker).await;
}
