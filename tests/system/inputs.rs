//! Several queues in one process, each with its own way to find records in a message.

use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use mongodb::bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::merge_rules::configured;
use crate::odd_records::good;
use crate::support::{Rabbit, Scene, assert_mentions, until};

/// `QUEUE` stands for the scene's own name.
fn with_inputs(scene: Scene, toml: &str) -> Scene {
    let toml = toml.replace("QUEUE", &scene.name);
    configured(scene, &toml)
}

async fn send(scene: &Scene, route: [&str; 2], body: Value, properties: BasicProperties) {
    let channel = scene.channel().await;
    channel.confirm_select(Default::default()).await.unwrap();
    let ([exchange, key], body) = (route.map(Into::into), body.to_string());
    let sent = channel.basic_publish(
        exchange,
        key,
        Default::default(),
        body.as_bytes(),
        properties,
    );
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn declare_exchange(scene: &Scene) {
    let (channel, name) = (scene.channel().await, scene.name.as_str().into());
    let declared = channel.exchange_declare(
        name,
        ExchangeKind::Topic,
        Default::default(),
        Default::default(),
    );
    declared.await.unwrap();
}

fn with_header(name: &str, value: &str) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert(name.into(), AMQPValue::LongString(value.into()));
    BasicProperties::default().with_headers(headers)
}

const TWO_INPUTS: &str = r#"
[record.fields]
abbs = "short"

[inputs.registry]
queue = "QUEUE.registry"
exchange = "QUEUE"
routing_keys = ["registry.*", "gov.#"]
root = "data"
source = "registry.example"
fields = { name = ["company_name", "title"], abbs = "names.short", observed_at = "@timestamp" }

[inputs.tasks]
queue = "QUEUE.tasks"
root = "0.0"
fields = { source = ["@headers.site", "@app_id", "@routing_key"] }
"#;

#[tokio::test]
async fn each_input_has_its_own_bindings_and_mapping_and_a_missing_exchange_stops_no_other() {
    let scene = with_inputs(Scene::new().await, TWO_INPUTS);
    let (exchange, tasks) = (scene.name.as_str(), &format!("{}.tasks", scene.name));
    let worker = scene.spawn(&["run"]);
    worker
        .turns_unready("binding (input registry): RabbitMQ error 404")
        .await;
    scene.reaches_depth(tasks, 0).await;
    let task = json!([[{"name": "a", "short": "T"}], {}, {}]);
    let plain = BasicProperties::default;
    for properties in [
        with_header("site", "header"),
        plain().with_app_id("app".into()),
        plain(),
    ] {
        send(&scene, ["", tasks], task.clone(), properties).await;
    }
    worker.acks(3).await;
    let check = scene.run(&["check", "--json"]).await.exits(1).rows();
    let failures: Vec<_> = check.iter().filter(|row| row["status"] == "fail").collect();
    assert_eq!(
        (failures.len(), &failures[0]["input"]),
        (1, &json!("registry"))
    );

    declare_exchange(&scene).await;
    worker.recovers().await;
    // Later than the tasks, which have the worker's time.
    let seconds = DateTime::now().timestamp_millis() / 1000 + 200;
    let records = json!({"data": [{"company_name": " ", "title": "a", "names": {"short": "R"}}, {"company_name": "b"}]});
    send(
        &scene,
        [exchange, "gov.cn.x"],
        records,
        plain().with_timestamp(seconds as u64),
    )
    .await;
    scene.publish([json!({"name": "b", "short": "D"})]).await;
    worker.acks(5).await;
    let sources = ["header", tasks, "app", "registry.example"];
    let stamp = DateTime::from_millis(seconds * 1000);
    assert_eq!(
        scene.documents().await,
        [
            doc! {"name": "a", "abbs": ["R"], "source": &sources[..], "abbs_observed_at": stamp},
            doc! {"name": "b", "abbs": ["D"], "source": ["registry.example"]},
        ]
    );
    assert_eq!(
        worker
            .metric("input_messages_acked_total{input=\"tasks\"}")
            .await,
        3
    );
    let status = scene
        .run(&["status", "--json"])
        .await
        .exits(0)
        .rows()
        .remove(0);
    assert_eq!(
        (&status["queue"], &status["inputs"][2]["queue"]),
        (&json!(scene.name), &json!(tasks))
    );
}

#[tokio::test]
async fn a_reject_leads_to_its_producer_and_is_replayed_to_its_own_input() {
    let mut scene = with_inputs(Scene::new().await.with("record.extra", "false"), TWO_INPUTS)
        .with("log.level", "debug");
    declare_exchange(&scene).await;
    let worker = scene.worker().await;
    let properties = with_header("traceparent", "00-trace").with_message_id("m1".into());
    let properties = properties.with_app_id("crawler".into()).with_timestamp(5);
    for body in [
        json!({"data": {"firm": "a", "short": "x"}}),
        json!({"data": {"title": "b", "fax": 1}}),
    ] {
        send(
            &scene,
            [&scene.name, "registry.cn"],
            body,
            properties.clone(),
        )
        .await;
    }
    scene
        .publish((0..40).map(|_| json!([[{"name": "celery"}], {}, null])))
        .await;
    worker.acks(42).await;
    worker
        .reaches("queue_messages{input=\"default\",queue=\"dead\"}", 40)
        .await;
    let log = worker.stop().await.stderr;

    let letters = scene
        .run(&["dead", "list", "--json", "--input", "registry"])
        .await
        .rows();
    let trace = json!({"input": "registry", "routing_key": "registry.cn", "message_id": "m1", "app_id": "crawler", "traceparent": "00-trace"});
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let line = |message: &str| {
        let mut ours = lines.iter().filter(|line| line["input"] == "registry");
        ours.find(|line| line["message"] == message).unwrap()
    };
    for row in [
        &letters[0],
        line("message rejected"),
        line("message stored"),
    ] {
        assert!(
            trace.as_object().unwrap().iter().all(|(f, v)| row[f] == *v),
            "{row}"
        );
    }
    assert_eq!(
        (&letters[0]["id"], &letters[0]["exchange"]),
        (&line("message rejected")["id"], &json!(scene.name))
    );
    assert_mentions(
        letters[0]["detail"].as_str().unwrap(),
        &["company_name", "title", "firm", "short"],
    );
    let warnings: Vec<_> = lines
        .iter()
        .filter(|l| l["level"] == "WARN" && l["input"] == "default")
        .collect();
    let counted: u64 = warnings
        .iter()
        .map(|line| line["count"].as_u64().unwrap_or(1))
        .sum();
    assert!(warnings.len() < 20 && counted == 40, "{log}");
    assert_eq!(
        lines.iter().filter(|line| line["field"] == "fax").count(),
        1
    );

    let summary = scene
        .run(&["dead", "list", "--summary", "--json"])
        .await
        .rows();
    assert_eq!(
        (summary.len(), &summary[0]["count"], &summary[1]["input"]),
        (2, &json!(40), &json!("registry"))
    );
    assert_mentions(
        summary[0]["detail"].as_str().unwrap(),
        &["Celery", "root = \"0.0\"", "__value__"],
    );
    scene
        .run(&["dead", "list", "--input", "absent"])
        .await
        .exits(2);

    scene.set("inputs.registry.fields.name", "firm");
    scene.set("inputs.registry.fields.abbs", "@routing_key");
    let replayed = scene
        .run(&["dead", "replay", "--all", "--json"])
        .await
        .rows();
    assert_eq!(replayed, [json!({"replayed": 41})]);
    scene.worker().await.acks(41).await;
    let stamp = DateTime::from_millis(5000);
    let a = doc! {"name": "a", "abbs": ["registry.cn"], "source": ["registry.example"], "abbs_observed_at": stamp};
    assert_eq!(scene.documents().await[0], a);
}

#[tokio::test]
async fn what_publish_sends_means_the_same_whatever_the_workers_paths() {
    let toml = "[record.fields]\nname = ['data.name', 'name']\nsource = ['source', '@routing_key']";
    let scene = configured(Scene::new().await, toml);
    let file = scene.file(
        "in.jsonl",
        "{\"data\": {\"name\": \"a\"}, \"abbs\": \"x\"}\n",
    );
    scene.run(&["publish", &file]).await.exits(0);
    scene.ingest([]).await;
    assert_eq!(
        scene.documents().await,
        [doc! {"name": "a", "abbs": ["x"], "source": []}]
    );
}

#[tokio::test]
async fn the_brokers_arrival_stamp_orders_records_and_survives_a_replay() {
    for overwrite in [true, false] {
        let setting =
            format!("message_interceptors.incoming.set_header_timestamp.overwrite = {overwrite}");
        let probe = Scene::new().await.run(&["check", "--json"]).await.rows();
        let version = probe
            .iter()
            .find(|row| row["check"] == "rabbitmq version")
            .unwrap();
        if version["detail"].as_str().unwrap() < "3.12" {
            // Interceptors came with 3.12.
            return;
        }
        let rabbit = Rabbit::started(&[&setting]).await;
        let mut scene = Scene::on_rabbit(rabbit.url()).await;
        scene.set("record.fields.observed_at", "@headers.timestamp_in_ms");
        scene
            .ingest([json!({"title": "a", "abbs": ["older"]})])
            .await;
        scene
            .ingest([json!({"name": "a", "abbs": ["newer"]})])
            .await;
        let before = scene.documents_with_all_stamps().await;
        assert!(before[0].get_datetime("abbs_observed_at").is_ok());
        // A letter of the first release has no record of its origin.
        let old = json!({"title": "b", "abbs": ["unstamped"]})
            .to_string()
            .into_bytes();
        scene
            .publish_raw(&scene.dead_queue(), [(old, Default::default())])
            .await;

        // Rejected a second time, the first letter must still keep its first stamp.
        scene
            .run(&["dead", "replay", "--limit", "1"])
            .await
            .exits(0);
        scene.ingest([]).await;
        scene.set("record.fields.name", "name,title");
        scene.run(&["dead", "replay", "--all"]).await.exits(0);
        scene.ingest([]).await;
        let b = doc! {"name": "b", "abbs": ["unstamped"], "source": []};
        assert_eq!(scene.documents_with_all_stamps().await[0], before[0]);
        assert_eq!(scene.documents().await[1..], [b]);
    }
}

#[tokio::test]
async fn a_single_active_consumer_keeps_strict_order_across_its_standbys() {
    let scene = Scene::new().await.with("worker.prefetch", "20");
    let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
    scene
        .declare(
            &scene.name,
            &[quorum, ("x-single-active-consumer", true.into())],
        )
        .await;
    let [active, standby] = [scene.worker().await, scene.worker().await];
    let message = |n: usize| json!({"name": "a", "abbs": n.to_string(), "source": n.to_string()});
    let stopping = async {
        active.acks(100).await;
        assert_eq!(standby.acked().await, 0);
        active.stop().await;
    };
    tokio::join!(scene.publish((0..3000).map(message)), stopping);
    scene.publish([message(3000)]).await;
    until("the standby has taken over", async || {
        standby.acked().await > 0
    })
    .await;
    scene.drain([standby]).await;
    let in_order: Vec<_> = (0..=3000).map(|n| n.to_string()).collect();
    assert!(scene.documents().await == [doc! {"name": "a", "abbs": ["3000"], "source": in_order}]);
}

#[tokio::test]
async fn a_live_message_passes_the_backlog_of_another_input() {
    let scene = with_inputs(Scene::new().await, "[inputs.live]\nqueue = 'QUEUE.live'");
    let scene = scene
        .with("worker.batch_size", "10")
        .with("worker.prefetch", "500");
    scene.publish(good(0..20_000)).await;
    let worker = scene.worker().await;
    let live = ["", &format!("{}.live", scene.name)];
    send(&scene, live, json!({"name": "live"}), Default::default()).await;
    worker
        .reaches("input_messages_acked_total{input=\"live\"}", 1)
        .await;
    assert!(worker.acked().await < 10_000);
}

#[tokio::test]
async fn half_a_surrogate_pair_is_replaced_except_in_a_key_and_a_comma_draws_a_warning() {
    let mut scene = Scene::new().await;
    let bodies = [
        r#"{"name": "a\\ud83d", "abbs": ["x\ud83d", "\ud83d\ude00", "\ude00"]}"#,
        r#"{"name": "b\ud83d"}"#,
    ];
    scene
        .publish_raw(
            &scene.name,
            bodies.map(|body| (body.into(), Default::default())),
        )
        .await;
    scene.ingest([]).await;
    let a = doc! {"name": "a\\ud83d", "abbs": ["x\u{fffd}", "😀", "\u{fffd}"], "source": []};
    assert_eq!(scene.documents().await, [a]);
    assert_mentions(&scene.rejects().await[0].1, &["invalid", "surrogate"]);

    scene.set("amqp.queue", &format!("{},other", scene.name));
    let advice = ["inputs.NAME.queue"];
    assert_mentions(&scene.worker().await.log(), &advice);
    assert_mentions(&scene.run(&["check"]).await.exits(0).stdout, &advice);
}
