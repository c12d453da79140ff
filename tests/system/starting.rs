use lapin::types::AMQPValue;
use mongodb::bson::doc;
use serde_json::json;

use crate::support::{Load, Mongod, Scene, assert_mentions, until};

#[tokio::test]
async fn duplicates_stop_the_start_and_name_the_remedy() {
    let scene = Scene::new().await;
    scene
        .companies()
        .insert_many(vec![doc! {"name": "双胞胎"}; 2])
        .await
        .unwrap();
    scene.publish([json!({"name": "a"})]).await;
    assert_mentions(
        &scene.run(&["run"]).await.exits(1).stderr,
        &["双胞胎", "dedupe"],
    );
    assert_eq!(scene.depth(&scene.name).await, Some(1));
    assert_eq!(scene.documents().await.len(), 2);
}

#[tokio::test]
async fn indexes_that_do_not_guard_every_name_get_a_unique_one_beside_them() {
    let partial = doc! {"unique": true, "partialFilterExpression": {"listed": true}};
    for mut index in [doc! {}, partial] {
        let scene = Scene::new().await;
        index.extend(doc! {"key": {"name": 1}, "name": "name_1"});
        scene
            .database
            .run_command(doc! {"createIndexes": "companies", "indexes": [index]})
            .await
            .unwrap();
        scene.ingest([json!({"name": "a"})]).await;
        assert!(
            scene
                .companies()
                .insert_one(doc! {"name": "a"})
                .await
                .is_err()
        );
    }
}

#[tokio::test]
async fn an_index_that_is_still_being_built_does_not_count() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    scene
        .companies()
        .insert_one(doc! {"name": "a"})
        .await
        .unwrap();
    mongod
        .fail("hangAfterStartingIndexBuildUnlocked", Some(doc! {}))
        .await;
    let first = scene.spawn(&["run"]);
    until("the build shows", async || {
        scene.companies().list_index_names().await.unwrap().len() == 2
    })
    .await;

    let second = scene.spawn(&["run"]);
    until("the second waits too", async || {
        second.log().contains("building the unique index")
    })
    .await;
    assert_eq!(second.get("/readyz").await.0, 503);
    mongod
        .fail("hangAfterStartingIndexBuildUnlocked", None)
        .await;
    scene
        .drain([first.ready().await, second.ready().await])
        .await;
}

#[tokio::test]
async fn an_existing_queue_is_used_whatever_its_arguments() {
    let scene = Scene::new().await.with("amqp.queue_type", "quorum");
    let arguments = [
        ("x-max-priority", AMQPValue::LongInt(5)),
        ("x-max-length", 999.into()),
    ];
    scene.declare(&scene.name, &arguments).await;
    scene.declare(&scene.dead_queue(), &arguments).await;
    Load::of(&scene, 10)
        .await
        .verify(&scene, scene.worker().await)
        .await;
}

#[tokio::test]
async fn missing_queues_are_declared_as_documented() {
    let plain = Scene::new().await;
    plain.worker().await.stop().await;
    assert_eq!(plain.depth(&plain.dead_queue()).await, Some(0));
    // Each of these fails if the queue has other arguments.
    plain.declare(&plain.name, &[]).await;
    plain.declare_quorum(&plain.dead_queue(), i32::MAX).await;

    let quorum = Scene::new().await.with("amqp.queue_type", "quorum");
    quorum.worker().await.stop().await;
    assert_eq!(quorum.depth(&quorum.name).await, Some(0));
    quorum.declare_quorum(&quorum.name, i32::MAX).await;
}

#[tokio::test]
async fn the_queue_is_bound_whenever_its_exchange_exists() {
    let mut scene = Scene::new().await.with("amqp.routing_keys", "company.*");
    scene.set("amqp.exchange", &scene.name.clone());
    let worker = scene.spawn(&["run"]);
    worker.turns_unready("no exchange").await;

    let (channel, exchange) = (scene.channel().await, || scene.name.as_str().into());
    let topic = lapin::ExchangeKind::Topic;
    channel
        .exchange_declare(exchange(), topic, Default::default(), Default::default())
        .await
        .unwrap();
    worker.recovers().await;
    let (key, body) = ("company.new".into(), br#"{"name": "a"}"#);
    channel
        .basic_publish(
            exchange(),
            key,
            Default::default(),
            body,
            Default::default(),
        )
        .await
        .unwrap();
    worker.acks(1).await;
    assert_eq!(scene.documents().await.len(), 1);

    channel
        .exchange_delete(exchange(), Default::default())
        .await
        .unwrap();
    worker.turns_unready("no exchange").await;
    scene.publish([serde_json::json!({"name": "b"})]).await;
    worker.acks(2).await;

    let topic = lapin::ExchangeKind::Topic;
    channel
        .exchange_declare(exchange(), topic, Default::default(), Default::default())
        .await
        .unwrap();
    worker.recovers().await;
    let (key, options) = ("company.new".into(), Default::default());
    let sent = channel.basic_publish(exchange(), key, options, body, Default::default());
    sent.await.unwrap();
    worker.acks(3).await;
    assert_eq!(worker.metric("reconnects_total").await, 0);
}

#[tokio::test]
async fn bad_settings_exit_2_and_name_the_key_but_no_secret() {
    for (key, value, mention) in [
        ("amqp.ulr", "amqp://u:hunter2@127.0.0.1", "ulr"),
        ("amqp", "amqp://u:hunter2@127.0.0.1", "COMPANY_WORKER__AMQP"),
        ("record", "hunter2", "record"),
        ("amqp.url", "http://u:hunter2@127.0.0.1", "amqp.url"),
        (
            "amqp.url",
            "amqp://localhost:1/hunter2@127.0.0.1",
            "amqp.url",
        ),
        ("amqp.url_file", "absent", "amqp.url_file"),
        ("amqp.queue", &"q".repeat(256), "amqp.queue"),
        ("amqp.queue_type", "stream", "amqp.queue_type"),
        ("amqp.routing_keys", "k", "amqp.exchange"),
        ("amqp.cert_file", "c.pem", "amqp.key_file"),
        ("mongo.url", "mongodb://u:hunter2/x@127.0.0.1", "mongo.url"),
        ("mongo.url", "mongodb://127.0.0.1:1/?w=0", "w=0"),
        ("mongo.locks_collection", "companies", "must differ"),
        ("worker.consumers", "0", "worker.consumers"),
        ("worker.prefetch", "70000", "worker.prefetch"),
        (
            "worker.permanent_codes",
            "17262, 13",
            "13 is a fault of the server",
        ),
        ("worker.permanent_codes", "many", "worker.permanent_codes"),
        ("worker.drain_timeout", "soon", "worker.drain_timeout"),
        ("record.key", "region", "record.key"),
        ("record.merge.name", "newest", "twice"),
        ("record.key", "name,a.b", "record.key"),
        ("record.key", "name,source", "record.key"),
        ("record.fields.abbs", "source", "twice"),
        ("record.merge.abbs", "merge", "record.merge.abbs"),
        ("record.timezone", "Mars/Base", "record.timezone"),
        (
            "record.fallback_encoding",
            "ebcdic",
            "record.fallback_encoding",
        ),
        ("inputs.a.root", "data", "inputs.a.queue"),
        ("inputs.default.queue", "q", "inputs.default"),
        ("record.fields.city", "town", "record.merge"),
        (
            "amqp.management_url",
            "http://u:hunter2/x@host",
            "amqp.management_url",
        ),
        ("http.listen", "8080", "http.listen"),
        ("log.level", "loud", "log.level"),
    ] {
        let scene = Scene::new().await.with(key, value);
        let stderr = scene.run(&["run"]).await.exits(2).stderr;
        assert!(
            stderr.contains(mention) && !stderr.contains("hunter2"),
            "{key}: {stderr}"
        );
    }
    let scene = Scene::new().await;
    let broken = scene.file(
        "broken.toml",
        "[amqp]\nurl = \"amqp://u:hunter2@127.0.0.1\n",
    );
    let stderr = scene
        .run(&["--config", &broken, "run"])
        .await
        .exits(2)
        .stderr;
    assert!(
        stderr.contains("line 2") && !stderr.contains("hunter2"),
        "{stderr}"
    );
}

#[tokio::test]
async fn the_environment_overrides_the_file() {
    let scene = Scene::new().await.with("record.fields.name", "env");
    let file = scene.file("w.toml", "record.fields = {name = 'file', abbs = 'short'}");
    scene.file("in", r#"{"file": "a", "env": "b", "short": "c"}"#);
    let mut command = scene.command(&["publish", "--dry-run", "in"]);
    // Kubernetes makes such variables for a Service.
    command
        .env("COMPANY_WORKER_CONFIG", file)
        .env("COMPANY_WORKER_PORT", "tcp://x");
    let output = crate::support::Process::spawn(command)
        .output()
        .await
        .exits(0);
    assert_eq!(
        output.rows(),
        [json!({"name": "b", "abbs": ["c"], "extra": {"file": "a"}})]
    );
}

#[tokio::test]
async fn a_removed_setting_or_option_is_unknown_and_exits_2() {
    for (section, name, value) in [
        ("record", "keep", "city"),
        ("record", "abbs", "union"),
        ("amqp", "routing_key", "company.*"),
    ] {
        let scene = Scene::new().await.with("amqp.exchange", "amq.topic");
        let scene = scene.with(&format!("{section}.{name}"), value);
        let stderr = scene.run(&["check"]).await.exits(2).stderr;
        assert_mentions(&stderr, &["unknown", name]);
    }
    let scene = Scene::new().await;
    let file = scene.file("in.jsonl", r#"{"name": "a"}"#);
    for option in ["--name-field", "--abbs-field", "--source-field"] {
        let output = scene
            .run(&["publish", "--dry-run", option, "name", &file])
            .await;
        assert_mentions(&output.exits(2).stderr, &["unexpected argument", option]);
    }
}
