//! The later message wins, on any number of replicas, and no delivery limit loses one.

use std::ops::Range;
use std::time::Duration;

use lapin::types::AMQPValue;
use mongodb::bson::{DateTime, doc};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::merge_rules::configured;
use crate::queues::findings;
use crate::support::{Process, Proxy, Rabbit, Scene, assert_mentions, shared_ports, until, within};

const NAMES: usize = 200;
const AFTER_A_KILL: Duration = Duration::from_secs(3);
const AFTER_A_FREEZE: Duration = Duration::from_secs(20);

fn record(name: usize, value: &str) -> Value {
    json!({"name": name.to_string(), "abbs": [value]})
}

fn all(value: &str) -> impl Iterator<Item = Value> {
    (0..NAMES).map(move |name| record(name, value))
}

/// For each name an old message, and right behind it a new one.
pub fn pairs(names: Range<usize>) -> impl Iterator<Item = Value> {
    names.flat_map(|name| [record(name, "old"), record(name, "new")])
}

pub fn observed(mut record: Value, millis: i64) -> Value {
    let time = DateTime::from_millis(millis).try_to_rfc3339_string();
    record["observed_at"] = time.unwrap().into();
    record
}

pub fn now() -> i64 {
    DateTime::now().timestamp_millis()
}

/// With the type alone, so that a quorum queue has the default delivery limit.
async fn declare(scene: &Scene, queue_type: &str) {
    let argument = ("x-queue-type", AMQPValue::LongString(queue_type.into()));
    scene.declare(&scene.name, &[argument]).await;
}

pub async fn with_queue(queue_type: &str) -> Scene {
    let scene = Scene::new().await;
    declare(&scene, queue_type).await;
    scene
}

/// Makes a backlog last.
pub fn slow(scene: Scene) -> Scene {
    scene
        .with("worker.batch_size", "5")
        .with("worker.prefetch", "15")
}

pub async fn count(scene: &Scene, value: &str) -> usize {
    let companies = scene.companies();
    let counted = companies.count_documents(doc! {"abbs": [value]});
    counted.await.unwrap() as usize
}

pub async fn tasks(worker: &Process, input: &str, role: &str) -> usize {
    let series = format!("input_role{{input=\"{input}\",role=\"{role}\"}}");
    worker.metric(&series).await
}

pub async fn is(worker: &Process, role: &str) -> bool {
    tasks(worker, "default", role).await == 1
}

async fn becomes(worker: &Process, role: &str, limit: Duration) {
    within(limit, role, async || is(worker, role).await).await;
}

/// Waits until the worker has acked something, holds nothing, and has left the queue empty.
async fn finishes(scene: &Scene, worker: &Process) {
    worker.acks(1).await;
    scene.reaches_depth(&scene.name, 0).await;
    lets_go(worker).await;
}

async fn lets_go(worker: &Process) {
    until("it holds no message", async || {
        worker.metric("messages_in_flight").await == 0
    })
    .await;
}

pub fn direct_url() -> String {
    format!(
        "mongodb://127.0.0.1:{}/?directConnection=true",
        shared_ports()[1]
    )
}

/// A worker whose first write of the value `held back` waits until the proxy lets it land.
async fn stuck_worker(scene: &mut Scene) -> (Process, Proxy) {
    let proxy = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    scene.set("mongo.url", &direct_url());
    proxy.hold(b"held back");
    (worker, proxy)
}

#[tokio::test]
async fn three_replicas_keep_the_order_and_say_who_does_what() {
    for queue_type in ["classic", "quorum"] {
        let scene = with_queue(queue_type).await;
        let workers = [
            scene.worker().await,
            scene.worker().await,
            scene.worker().await,
        ];
        scene.publish(pairs(0..1000)).await;
        scene.reaches_depth(&scene.name, 0).await;
        until("all is acked", async || {
            let acked = workers.iter().map(Process::acked);
            futures_util::future::join_all(acked)
                .await
                .iter()
                .sum::<usize>()
                == 2000
        })
        .await;
        assert_eq!(count(&scene, "new").await, 1000);

        assert!(is(&workers[0], "active").await);
        assert!(is(&workers[1], "standby").await && is(&workers[2], "standby").await);
        until("status shows the roles", async || {
            let status = scene.run(&["status"]).await.exits(0).stdout;
            let lines = |role| {
                status
                    .lines()
                    .filter(|l| l.trim().starts_with(role))
                    .count()
            };
            (lines("active"), lines("standby")) == (1, 2)
        })
        .await;
        for command in ["status", "check"] {
            let said = scene.run(&[command]).await.stdout;
            assert_mentions(&said, &["observed_at", "set_header_timestamp"]);
        }
        let (status, grant) = workers[1].call("/lock", json!({"name": "job"})).await;
        assert_eq!(status, 200, "{grant}");
        assert_eq!(workers[2].call("/unlock", grant).await.0, 200);
        scene.drain(workers).await;
    }
}

#[tokio::test]
async fn a_standby_takes_over_what_a_killed_replica_held() {
    for queue_type in ["classic", "quorum"] {
        let mut scene = with_queue(queue_type).await;
        let (first, proxy) = stuck_worker(&mut scene).await;
        let second = scene.worker().await;
        scene.publish(all("held back").chain(all("new"))).await;
        proxy.is_holding().await;
        first.kill().await;
        becomes(&second, "active", AFTER_A_KILL).await;
        finishes(&scene, &second).await;
        assert_eq!(count(&scene, "new").await, NAMES);
        let status = scene.run(&["status"]).await.exits(0).stdout;
        assert_eq!(status.matches("active  ").count(), 1, "{status}");
    }
}

async fn freeze(queue_type: &str, thaws: bool) {
    let mut scene = with_queue(queue_type).await;
    let (frozen, proxy) = stuck_worker(&mut scene).await;
    let other = scene.worker().await;
    scene.publish(all("held back")).await;
    proxy.is_holding().await;
    frozen.signal(Signal::SIGSTOP);
    scene.publish(all("new")).await;
    within(AFTER_A_FREEZE, "the other takes over", async || {
        count(&scene, "new").await == NAMES
    })
    .await;
    proxy.land().await;
    if thaws {
        frozen.signal(Signal::SIGCONT);
        lets_go(&frozen).await;
        frozen.ready().await.stop().await;
    } else {
        frozen.kill().await;
    }
    scene.drain([other]).await;
    assert_eq!(count(&scene, "new").await, NAMES);
}

#[tokio::test]
async fn a_frozen_replica_brings_no_old_value_back() {
    tokio::join!(
        freeze("classic", true),
        freeze("classic", false),
        freeze("quorum", true),
        freeze("quorum", false),
    );
}

#[tokio::test]
async fn a_replayed_letter_fills_gaps_and_undoes_nothing() {
    let mut scene = Scene::new().await.with("worker.max_message_bytes", "2000");
    let mut messages = Vec::new();
    for name in 0..50 {
        let mut old = record(name, "old");
        old["source"] = "letter".into();
        old["padding"] = "x".repeat(2000).into();
        messages.push(old);
        messages.extend((name >= 10).then(|| record(name, "new")));
    }
    scene.ingest(messages).await;
    let replay = scene.run(&["dead", "replay", "--all", "--json"]).await;
    assert_eq!(replay.rows(), [json!({"replayed": 50})]);
    scene.set("worker.max_message_bytes", "100000");
    scene.ingest([]).await;
    assert_eq!(
        (count(&scene, "old").await, count(&scene, "new").await),
        (10, 40)
    );
    let companies = scene.companies();
    let with_source = companies.count_documents(doc! {"source": "letter"});
    assert_eq!(with_source.await.unwrap(), 50);
}

#[tokio::test]
async fn on_equal_times_the_later_record_wins_whole() {
    let toml = "[record.merge]\npostcode = \"newest\"\ntown = \"newest\"";
    let scene = configured(Scene::new().await, toml);
    let row = |postcode, town| {
        observed(
            json!({"name": "a", "postcode": postcode, "town": town}),
            5000,
        )
    };
    for (rows, town) in [
        ([row("9", "A"), row("1", "Z")], "Z"),
        ([row("1", "Z"), row("9", "A")], "A"),
    ] {
        let postcode = rows[1]["postcode"].as_str().unwrap().to_owned();
        scene.ingest(rows).await;
        let whole = doc! {"postcode": postcode, "town": town};
        assert_eq!(scene.companies().count_documents(whole).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn neither_a_clock_that_is_ahead_nor_a_timed_record_sent_again_beats_a_later_one() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    let timed = observed(record(1, "old"), now() - 60_000);
    let ahead = observed(record(0, "old"), now() + 8 * 3_600_000);
    scene
        .publish([ahead, timed.clone(), record(1, "new")])
        .await;
    worker.acks(3).await;
    scene
        .publish([observed(record(0, "new"), now()), timed])
        .await;
    worker.acks(5).await;
    assert_eq!(count(&scene, "new").await, 2);
    assert_eq!(worker.metric("times_ahead_total").await, 1);
    assert_mentions(&worker.log(), &["five minutes ahead"]);
    let stamped = doc! {"abbs_observed_at": {"$lte": DateTime::now()}};
    assert_eq!(scene.companies().count_documents(stamped).await.unwrap(), 2);
}

#[tokio::test]
async fn a_crash_loop_while_writes_hang_loses_nothing_to_the_default_delivery_limit() {
    let mut scene = with_queue("quorum").await;
    // Of one name, so that all wait behind the write that hangs.
    let message = |number: usize| {
        let value = if number == 99 { "new" } else { "old" };
        json!({"name": "a", "abbs": [value], "source": format!("held back {number}")})
    };
    scene.publish((0..100).map(message)).await;
    for _ in 0..24 {
        let proxy = scene.proxy_mongo().await;
        proxy.hold(b"held back");
        let worker = scene.spawn(&["run"]);
        // A message that is renewed reaches a write only as its copy.
        until("the worker holds all", async || {
            let in_flight = worker.metric("messages_in_flight").await;
            proxy.holds_one() && in_flight == 100 && worker.acked().await % 100 == 0
        })
        .await;
        worker.kill().await;
        proxy.cut();
    }
    scene.set("mongo.url", &direct_url());
    let worker = scene.worker().await;
    let whole = doc! {"abbs": ["new"], "source": {"$size": 100}};
    until("all are stored, in order", async || {
        scene
            .companies()
            .count_documents(whole.clone())
            .await
            .unwrap()
            == 1
    })
    .await;
    scene.drain([worker]).await;
    assert_eq!(count(&scene, "new").await, 1);
}

#[tokio::test]
async fn a_rolling_restart_under_load_keeps_the_order() {
    restart_under_load(slow(with_queue("quorum").await)).await;
}

#[tokio::test]
async fn a_rolling_restart_keeps_the_order_of_a_queue_with_no_delivery_limit() {
    let scene = slow(Scene::new().await);
    let mut arguments = vec![("x-queue-type", AMQPValue::LongString("quorum".into()))];
    // Only RabbitMQ 4 has a default limit to turn off.
    if !findings(&scene, "rabbitmq version").await.contains("\"3.") {
        arguments.push(("x-delivery-limit", AMQPValue::LongInt(-1)));
    }
    scene.declare(&scene.name, &arguments).await;
    restart_under_load(scene).await;
}

async fn restart_under_load(scene: Scene) {
    let mut workers = vec![scene.worker().await, scene.worker().await];
    let mut names = 0;
    for _ in 0..4 {
        let fresh = scene.worker().await;
        let mut active = 0;
        while !is(&workers[active], "active").await {
            active = (active + 1) % workers.len();
        }
        let (old, acked) = (&workers[active], workers[active].acked().await);
        let restart = async {
            old.acks(acked + 20).await;
            old.signal(Signal::SIGTERM);
        };
        tokio::join!(scene.publish(pairs(names..names + 150)), restart);
        names += 150;
        workers.remove(active).output().await.exits(0);
        workers.push(fresh);
        within(AFTER_A_KILL, "another takes over", async || {
            is(&workers[0], "active").await || is(&workers[1], "active").await
        })
        .await;
    }
    scene.drain(workers).await;
    assert_eq!(count(&scene, "new").await, names);
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn a_standby_takes_over_in_order_when_the_holders_node_dies() {
    let mut nodes = [(); 3].map(|()| Rabbit::new(&[]));
    futures_util::future::join_all(nodes.iter_mut().map(Rabbit::start)).await;
    for node in &nodes[1..] {
        node.control(&["stop_app"]).await;
        node.control(&["reset"]).await;
        node.control(&["join_cluster", &nodes[0].node]).await;
        node.control(&["start_app"]).await;
    }
    let mut scene = Scene::on_rabbit(nodes[2].url()).await;
    declare(&scene, "quorum").await;
    scene.set("amqp.url", &nodes[0].url());
    let (_holder, proxy) = stuck_worker(&mut scene).await;
    scene.set("amqp.url", &nodes[1].url());
    let standby = scene.worker().await;
    scene.publish(all("held back").chain(all("new"))).await;
    proxy.is_holding().await;
    assert!(is(&standby, "standby").await);
    nodes[0].kill().await;
    becomes(&standby, "active", AFTER_A_FREEZE).await;
    finishes(&scene, &standby).await;
    assert_eq!(count(&scene, "new").await, NAMES);
}
