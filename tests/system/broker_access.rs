//! The broker's management API, its certificates and its passwords.

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::json;

use crate::queues::{findings, text};
use crate::support::{Load, Rabbit, Scene, assert_mentions, free_port, until};

#[tokio::test]
async fn a_private_ca_can_be_for_the_management_api_alone() {
    let (port, key) = (free_port(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new(["localhost".into()]).unwrap();
    let certificate = certificate.self_signed(&key).unwrap().pem();
    let files = Scene::new().await;
    let ca = files.file("ca.pem", &certificate);
    let server = files.file("server.pem", certificate + &key.serialize_pem());
    let rabbit = Rabbit::started(&[
        "management.ssl.ip = 127.0.0.1",
        &format!("management.ssl.port = {port}"),
        &format!("management.ssl.certfile = {server}"),
        &format!("management.ssl.keyfile = {server}"),
    ])
    .await;
    let plain = rabbit.enable_management().await;

    let mut scene = (Scene::on_rabbit(rabbit.url()).await)
        .with("amqp.management_url", &format!("https://localhost:{port}"));
    scene.declare(&scene.name, &[]).await;
    assert_mentions(
        &scene.run(&["status"]).await.exits(1).stderr,
        &["certificate"],
    );
    scene.set("amqp.ca_file", &ca);
    scene.run(&["status"]).await.exits(0);
    scene.set("amqp.management_url", &plain);
    assert_mentions(
        &scene.run(&["status"]).await.exits(2).stderr,
        &["amqp.ca_file"],
    );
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
    set_policy("theirs", "9", 4).await;
    let new = Scene::on_rabbit(rabbit.url()).await;
    let new = new.with("amqp.management_url", &management);
    new.declare(&new.name, &[("x-queue-type", text("quorum"))])
        .await;
    let is_version_3 = findings(&new, "rabbitmq version").await.contains("\"3.");
    assert!(
        is_version_3
            || findings(&new, "delivery limit")
                .await
                .contains("over 4 times")
    );
    set_policy("theirs", "9", i32::MAX).await;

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
