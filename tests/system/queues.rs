//! What is said about a queue that could lose messages, and about a broker that cannot be used.

use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;
use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::support::{Load, Process, Rabbit, Scene, assert_mentions, free_port, until};

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

/// The details and remedies of one check.
async fn findings(scene: &Scene, check: &str) -> String {
    let rows = scene.run(&["check", "--json"]).await.rows().into_iter();
    let ours: Vec<Value> = rows.filter(|row| row["check"] == check).collect();
    ours.iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn a_stream_is_refused_before_anything_is_consumed() {
    let scene = Scene::new().await;
    scene
        .declare(
            &scene.name,
            &[("x-queue-type", text("stream")), ("x-max-age", text("1D"))],
        )
        .await;
    assert_mentions(
        &scene.run(&["run"]).await.exits(1).stderr,
        &["is a stream", "quorum"],
    );
    assert_mentions(
        &scene.run(&["check"]).await.exits(1).stdout,
        &["is a stream"],
    );
}

#[tokio::test]
async fn a_queue_that_can_lose_messages_draws_a_warning_at_start_and_in_check() {
    let scene = Scene::new().await;
    let options = QueueDeclareOptions {
        auto_delete: true,
        ..Default::default()
    };
    let channel = scene.channel().await;
    (channel
        .queue_declare(scene.name.as_str().into(), options, Default::default())
        .await)
        .unwrap();
    let risks = ["is auto-delete", "is not durable"];
    assert_mentions(&findings(&scene, "queue durability").await, &risks);
    assert_mentions(&scene.worker().await.log(), &risks);

    // Its other arguments are refused first.
    let scene = Scene::new().await;
    let arguments = [
        ("x-queue-type", text("quorum")),
        ("x-max-length", 1000.into()),
        ("x-dead-letter-exchange", text("5")),
        ("x-single-active-consumer", true.into()),
        ("x-delivery-limit", 5.into()),
    ];
    scene.declare(&scene.name, &arguments).await;
    let risks = ["over 5 times", "no policy can raise"];
    assert_mentions(&findings(&scene, "delivery limit").await, &risks);
    assert_mentions(&scene.worker().await.log(), &risks);

    let scene = Scene::new().await.with("amqp.queue_type", "quorum");
    assert!(!scene.worker().await.log().contains("WARN"));
}

#[tokio::test]
async fn the_management_api_tells_of_policies_and_of_messages_that_are_held() {
    let rabbit = Rabbit::started(&["collect_statistics_interval = 500"]).await;
    let management = rabbit.enable_management().await;
    let mut scene = Scene::on_rabbit(rabbit.url()).await;
    scene
        .declare(&scene.name, &[("x-queue-type", text("quorum"))])
        .await;
    assert_mentions(
        &scene.run(&["status", "--wait"]).await.exits(2).stderr,
        &["amqp.management_url"],
    );
    scene.set("amqp.management_url", &management);

    // The queue follows only the policy of the highest priority, so that is the one to change.
    let set_policy = async |name, priority, limit: i32| {
        let definition = json!({"delivery-limit": limit}).to_string();
        rabbit
            .control(&[
                "set_policy",
                "--priority",
                priority,
                name,
                "^t",
                &definition,
            ])
            .await;
    };
    set_policy("theirs", "9", 3).await;
    set_policy("ours", "0", i32::MAX).await;
    until("the policy shows", async || {
        findings(&scene, "delivery limit")
            .await
            .contains("over 3 times")
    })
    .await;
    set_policy("theirs", "9", i32::MAX).await;
    until("the advice has worked", async || {
        findings(&scene, "delivery limit").await.is_empty()
    })
    .await;
    // A queue that was declared just now has its policy too, though the API has no sample of it.
    let new = Scene::on_rabbit(rabbit.url()).await;
    let new = new.with("amqp.management_url", &management);
    new.declare(&new.name, &[("x-queue-type", text("quorum"))])
        .await;
    assert_eq!(findings(&new, "delivery limit").await, "");

    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.cut();
    let load = Load::of(&scene, 300).await;
    worker.reaches("records_waiting", 1).await;
    until("the held messages are counted", async || {
        let status = scene.run(&["status", "--json"]).await.exits(1);
        assert_mentions(&status.stderr, &["MongoDB"]);
        status.rows()[0]["unacked"] == 300 && status.rows()[0]["queue_depth"] == 0
    })
    .await;
    let waiting = scene.spawn(&["status", "--wait", "--json"]);
    let retries = worker.metric("retries_total").await;
    worker.reaches("retries_total", retries + 3).await;
    assert_eq!(waiting.stdout(), "");
    network.heal();
    assert_eq!(waiting.output().await.exits(0).rows()[0]["companies"], 300);
    assert_eq!(worker.metric("records_waiting").await, 0);
    load.verify(&scene, worker).await;

    scene.set(
        "amqp.management_url",
        &management.replace("//", "//guest:hunter2@"),
    );
    let refused = findings(&scene, "management api").await;
    assert!(
        refused.contains("401") && !refused.contains("hunter2"),
        "{refused}"
    );
    scene.set("amqp.management_url", "");
    let broker = scene.proxy_rabbit().await;
    broker.cut();
    assert_eq!(
        scene.run(&["status", "--json"]).await.exits(1).rows(),
        [json!({"companies": 300})]
    );
}

#[tokio::test]
async fn a_rotated_password_is_read_at_the_next_connection_and_what_is_unchecked_is_said() {
    let rabbit = Rabbit::started(&[]).await;
    let mut scene = Scene::on_rabbit(rabbit.url()).await.with("amqp.url", "");
    for queue in [scene.name.clone(), scene.dead_queue()] {
        scene.declare(&queue, &[]).await;
    }
    rabbit.control(&["add_user", "worker", "first"]).await;
    rabbit
        .control(&["set_permissions", "worker", "^$", ".*", ".*"])
        .await;
    let url = |password| format!("amqp://worker:{password}@127.0.0.1:{}", rabbit.port);
    let file = scene.file("url", url("first"));
    scene.set("amqp.url_file", &file);
    let worker = scene.worker().await;
    assert_mentions(
        &worker.log(),
        &["could not check the type", "ACCESS_REFUSED"],
    );

    rabbit
        .control(&["change_password", "worker", "second"])
        .await;
    rabbit.control(&["close_all_connections", "rotation"]).await;
    worker.turns_unready("refused the user").await;
    scene.file("url", url("second"));
    worker.recovers().await;
    Load::of(&scene, 20).await.verify(&scene, worker).await;
}

/// As `openssl x509 -req` makes one when it is given no extensions, with its key.
const VERSION_1: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/data/version-1-client.pem"
);

#[tokio::test]
async fn a_certificate_that_can_never_work_is_named_with_the_way_to_reissue_it() {
    let (files, key, port) = (
        Scene::new().await,
        KeyPair::generate().unwrap(),
        free_port(),
    );
    let self_signed = |is_ca| {
        let mut params = CertificateParams::new(["localhost".into()]).unwrap();
        params.is_ca = is_ca;
        params.self_signed(&key).unwrap().pem() + &key.serialize_pem()
    };
    let server = files.file(
        "server.pem",
        self_signed(IsCa::Ca(BasicConstraints::Unconstrained)),
    );
    let rabbit = Rabbit::started(&[
        &format!("listeners.ssl.1 = 127.0.0.1:{port}"),
        &format!("ssl_options.certfile = {server}"),
        &format!("ssl_options.keyfile = {server}"),
    ])
    .await;
    let scene = (Scene::on_rabbit(rabbit.url()).await)
        .with("amqp.url", &format!("amqps://localhost:{port}"))
        .with("amqp.ca_file", &server);
    assert_mentions(
        &scene.run(&["run"]).await.exits(1).stderr,
        &["marked as a CA", "CA:FALSE"],
    );
    assert_mentions(
        &findings(&scene, "rabbitmq certificate").await,
        &["fail", "reissue"],
    );

    files.file("server.pem", self_signed(IsCa::ExplicitNoCa));
    rabbit.control(&["eval", "ssl:clear_pem_cache()."]).await;
    scene.run(&["check"]).await.exits(0);

    let scene = scene
        .with("amqp.cert_file", VERSION_1)
        .with("amqp.key_file", VERSION_1);
    assert_mentions(
        &scene.run(&["run"]).await.exits(1).stderr,
        &["version 1", "reissue"],
    );
}

#[tokio::test]
async fn sighup_drains_unless_it_was_ignored_at_start() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    worker.signal(Signal::SIGHUP);
    assert_mentions(&worker.output().await.exits(0).stderr, &["drained"]);

    let nohup = scene.command_of("nohup", &[env!("CARGO_BIN_EXE_company-worker"), "run"]);
    let worker = Process::spawn(nohup).ready().await;
    worker.signal(Signal::SIGHUP);
    Load::of(&scene, 20).await.verify(&scene, worker).await;
}
