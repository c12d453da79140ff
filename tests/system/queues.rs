//! What is said about a queue that could lose messages.

use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::support::{
    PROMPTLY, Rabbit, Scene, amqp_url, assert_mentions, shared_ports, until, within,
};

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

/// The details and remedies of one check.
pub async fn findings(scene: &Scene, check: &str) -> String {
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
async fn an_auto_delete_queue_is_refused_and_no_command_deletes_it() {
    let scene = Scene::new().await;
    let options = QueueDeclareOptions {
        auto_delete: true,
        ..QueueDeclareOptions::durable()
    };
    declare_with(&scene, options).await;
    let (run, check) = (scene.run(&["run"]).await, scene.run(&["check"]).await);
    for text in [run.exits(1).stderr, check.exits(1).stdout] {
        assert_mentions(&text, &["is auto-delete", "declare it durable"]);
    }
    scene.run(&["status"]).await.exits(0);
    assert_eq!(scene.depth(&scene.name).await, Some(0));
}

async fn declare_with(scene: &Scene, options: QueueDeclareOptions) {
    let channel = scene.channel().await;
    let declared = channel.queue_declare(scene.name.as_str().into(), options, Default::default());
    declared.await.unwrap();
}

#[tokio::test]
async fn a_quorum_queue_is_recognized_although_it_accepts_a_declare_as_classic() {
    let shared = Scene::new().await;
    if findings(&shared, "rabbitmq version")
        .await
        .contains("\"3.10.")
    {
        // It has no such setting.
        return;
    }
    let relaxed = "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true";
    let rabbit = Rabbit::started(&[relaxed]).await;
    let scene = Scene::on_rabbit(rabbit.url()).await;
    scene.declare_quorum(&scene.name, 5).await;
    assert_mentions(&findings(&scene, "delivery limit").await, &["over 5 times"]);

    let classic = Scene::on_rabbit(rabbit.url()).await;
    assert!(!classic.worker().await.log().contains("WARN"));
}

#[tokio::test]
async fn the_shipped_broker_adds_the_time_and_lifts_the_limit_of_quorum_queues_alone() {
    let shared = Scene::new().await;
    if findings(&shared, "rabbitmq version").await.contains("\"3.") {
        // RabbitMQ 3 does not know all of the shipped settings.
        return;
    }
    let rabbit = Rabbit::started(&[include_str!("../../deploy/rabbitmq.conf")]).await;
    let theirs = r#"{"dead-letter-exchange": "theirs"}"#;
    rabbit
        .control(&["set_policy", "theirs", ".*", theirs])
        .await;
    let scene = Scene::on_rabbit(rabbit.url()).await;
    scene.declare(&scene.name, &[]).await;
    scene
        .declare("other", &[("x-queue-type", text("classic"))])
        .await;
    let list = ["list_queues", "name", "type", "effective_policy_definition"];
    let queues = rabbit.control(&list).await;
    let line = |name: &str| queues.lines().find(|line| line.starts_with(name)).unwrap();
    assert_mentions(
        line(&format!("{}\t", scene.name)),
        &["quorum", "2147483647", "theirs"],
    );
    assert_mentions(line("other"), &["classic", "theirs"]);
    assert!(!line("other").contains("delivery-limit"), "{queues}");

    let properties = BasicProperties::default().with_timestamp(1_000_000_000);
    let channel = scene.channel().await;
    let queue = scene.name.as_str().into();
    let sent = channel.basic_publish("".into(), queue, Default::default(), b"{}", properties);
    sent.await.unwrap();
    scene.reaches_depth(&scene.name, 1).await;
    let properties = scene.take(&scene.name).await.remove(0).properties;
    assert_eq!(*properties.timestamp(), Some(1_000_000_000));
    assert!(
        properties
            .headers()
            .as_ref()
            .unwrap()
            .contains_key("timestamp_in_ms")
    );
    // Its lock is a classic queue, whatever the default type is.
    let worker = scene.worker().await;
    worker
        .reaches(r#"input_role{input="default",role="active"}"#, 1)
        .await;
    assert!(!worker.log().contains("WARN"), "{}", worker.log());
}

#[tokio::test]
async fn a_queue_that_can_lose_messages_draws_a_warning_at_start_and_in_check() {
    let scene = Scene::new().await;
    declare_with(&scene, QueueDeclareOptions::default()).await;
    let risks = ["is not durable"];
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

    // Renewal keeps messages from the default limit.
    let scene = Scene::new().await;
    scene
        .declare(&scene.name, &[("x-queue-type", text("quorum"))])
        .await;
    assert!(!scene.worker().await.log().contains("WARN"));
}

#[tokio::test]
async fn an_argument_that_deletes_messages_is_named_for_either_queue() {
    let scene = Scene::new().await;
    let limits = [
        "x-message-ttl",
        "x-expires",
        "x-max-length",
        "x-max-length-bytes",
    ];
    let arguments = limits.map(|name| (name, 600_000.into()));
    let queues = [scene.name.clone(), scene.dead_queue()];
    for queue in &queues {
        scene.declare(queue, &arguments).await;
    }
    let (checked, log) = (
        scene.run(&["check", "--json"]).await.exits(0).stdout,
        scene.worker().await.log(),
    );
    for text in [checked, log] {
        for (queue, limit) in itertools::iproduct!(&queues, limits) {
            let names = [format!("\"{queue} "), format!("argument {limit}\"")];
            let lines = text
                .lines()
                .filter(|line| names.iter().all(|name| line.contains(name)));
            assert_eq!(lines.count(), 1, "{names:?} in {text}");
        }
    }
}

/// Whether a queue that takes two messages loses any of the ten that it is sent.
async fn deletes_when_full(scene: &Scene) -> bool {
    let channel = scene.channel().await;
    channel.confirm_select(Default::default()).await.unwrap();
    let mut confirmed = 0;
    for _ in 0..10 {
        let (queue, properties) = (scene.name.as_str().into(), BasicProperties::default());
        let sent = channel.basic_publish("".into(), queue, Default::default(), b"{}", properties);
        confirmed += usize::from(sent.await.unwrap().await.unwrap().is_ack());
    }
    scene.take(&scene.name).await.len() < confirmed
}

#[tokio::test]
async fn a_length_limit_draws_a_warning_exactly_if_the_broker_deletes_for_it() {
    let rabbit = Rabbit::started(&["collect_statistics_interval = 500"]).await;
    let management = rabbit.enable_management().await;
    for (name, definition) in [
        ("plain", json!({"max-length": 2})),
        ("drop", json!({"max-length": 2, "overflow": "drop-head"})),
        (
            "reject",
            json!({"max-length": 2, "overflow": "reject-publish"}),
        ),
        ("ttl", json!({"message-ttl": 600_000, "expires": 600_000})),
    ] {
        let (pattern, definition) = (format!("^{name}"), definition.to_string());
        (rabbit.control(&["set_policy", name, &pattern, &definition])).await;
    }
    let scene_with = async |policy: &str| {
        let mut scene = Scene::on_rabbit(rabbit.url()).await;
        // The HTTP API refuses these characters unless they are encoded. RabbitMQ 3.13 cannot
        // work with one beyond Latin-1.
        scene.name = format!("{policy}|[{}] ^%/?#+é", scene.name);
        let name = scene.name.clone();
        (scene.with("amqp.queue", &name)).with("amqp.management_url", &management)
    };
    let mut cases = Vec::new();
    for (queue_type, (policy, overflow)) in itertools::iproduct!(
        ["classic", "quorum"],
        [
            ("plain", None),
            ("plain", Some("reject-publish")),
            ("plain", Some("reject-publish-dlx")),
            ("drop", Some("reject-publish")),
            ("reject", None),
            ("reject", Some("drop-head")),
        ]
    ) {
        let scene = scene_with(policy).await;
        let mut arguments = vec![("x-queue-type", text(queue_type))];
        arguments.extend(overflow.map(|overflow| ("x-overflow", text(overflow))));
        scene.declare(&scene.name, &arguments).await;
        cases.push((scene, format!("{queue_type} {policy} {overflow:?}")));
    }
    for (scene, case) in cases {
        // RabbitMQ 3.10 shows a queue's policy only with its first counts.
        until("the API has counts", async || {
            let status = scene.run(&["status", "--json"]).await.exits(0);
            status.rows()[0]["unacked"] == 0
        })
        .await;
        let warnings = findings(&scene, "queue limits").await;
        assert_eq!(
            warnings.contains("max-length in its policy"),
            deletes_when_full(&scene).await,
            "{case}"
        );
    }

    let scene = scene_with("ttl").await;
    scene.worker().await.stop().await;
    until("the policy shows", async || {
        findings(&scene, "queue limits").await.contains(".dead")
    })
    .await;
    assert_mentions(
        &scene.worker().await.log(),
        &[
            ".dead deletes a message that has waited 600000 ms, because of message-ttl in its policy",
            "because of expires in its policy",
        ],
    );
}

#[tokio::test]
async fn a_policys_lower_delivery_limit_is_not_used_up_when_policies_are_unknown() {
    let rabbit = Rabbit::started(&["consumer_timeout = 2000"]).await;
    let policy = ["set_policy", "low", "^t[^.]*$", r#"{"delivery-limit": 2}"#];
    rabbit.control(&policy).await;
    let full = [
        ("x-max-length", 0.into()),
        ("x-overflow", text("reject-publish")),
    ];
    let start = async |queue_type| {
        let scene = Scene::on_rabbit(rabbit.url()).await;
        let scene = scene.with("amqp.queue_type", queue_type);
        scene.declare(&scene.dead_queue(), &full).await;
        let worker = scene.worker().await;
        scene.publish([json!("bad")]).await;
        (scene, worker)
    };
    let (scene, worker) = start("quorum").await;
    // A classic queue has no limit, so its worker counts the timeouts.
    let (_classic, clock) = start("classic").await;
    clock.reaches("reconnects_total", 4).await;

    scene.reaches_depth(&scene.name, 1).await;
    scene.delete(&scene.dead_queue()).await;
    worker.acks(1).await;
    assert_eq!(scene.rejects().await.len(), 1);
}

#[tokio::test]
async fn an_exchange_is_bound_after_more_refusals_than_a_connection_has_channels() {
    let url = format!("{}?channel_max=12", amqp_url(shared_ports()[0]));
    let mut scene = Scene::new().await.with("amqp.url", &url);
    scene.set("amqp.exchange", &scene.name.clone());
    // The broker closes a channel for each argument that is probed, and for each failed binding.
    let numbers = [
        "x-message-ttl",
        "x-expires",
        "x-max-length",
        "x-max-length-bytes",
    ];
    let mut arguments = numbers.map(|name| (name, 600_000.into())).to_vec();
    arguments.extend([
        ("x-max-priority", 2.into()),
        ("x-overflow", text("reject-publish")),
        ("x-dead-letter-exchange", text("elsewhere")),
        ("x-dead-letter-routing-key", text("elsewhere")),
    ]);
    scene.declare(&scene.name, &arguments).await;
    let worker = scene.spawn(&["run"]);
    worker.turns_unready("no exchange").await;
    scene.reaches_depth(&scene.dead_queue(), 0).await;
    // The depth is read after each try at the binding.
    for tries in 1..=4 {
        (scene.publish_raw(&scene.dead_queue(), [Default::default()])).await;
        let depth = r#"queue_messages{input="default",queue="dead"}"#;
        within(PROMPTLY, "it has tried again", async || {
            worker.metric(depth).await == tries
        })
        .await;
    }

    let (channel, name) = (scene.channel().await, || scene.name.as_str().into());
    let kind = lapin::ExchangeKind::Direct;
    let declared = channel.exchange_declare(name(), kind, Default::default(), Default::default());
    declared.await.unwrap();
    worker.recovers().await;
    let (options, body) = (Default::default(), br#"{"name": "a"}"#);
    let sent = channel.basic_publish(name(), name(), options, body, Default::default());
    sent.await.unwrap();
    worker.acks(1).await;
    assert_eq!(worker.metric("reconnects_total").await, 0);
}
