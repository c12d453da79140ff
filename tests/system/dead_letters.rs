use lapin::BasicProperties;
use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::support::{Scene, assert_mentions, until};

async fn list(scene: &Scene, options: &[&str]) -> Vec<Value> {
    scene
        .run(&[&["dead", "list", "--json"], options].concat())
        .await
        .exits(0)
        .rows()
}

/// Each would be good if the name were read from `title`.
async fn reject(scene: &Scene, count: usize) {
    scene
        .ingest((0..count).map(|number| json!({"title": number.to_string()})))
        .await;
}

#[tokio::test]
async fn the_listing_is_readable_and_safe_for_a_terminal() {
    let scene = Scene::new().await;
    assert_eq!(list(&scene, &[]).await, [""; 0]);
    let gbk = encoding_rs::GBK
        .encode("{\"name\": \"示例\"}")
        .0
        .into_owned();
    let bodies = [
        br#"{"abbs": "\u4e07\u79d1"}"#.to_vec(),
        gbk,
        b"\x1b[2Jcleared".to_vec(),
    ];
    scene
        .publish_raw(
            &scene.name,
            bodies.map(|body| (body, BasicProperties::default())),
        )
        .await;
    scene.ingest([]).await;

    let scene = scene.with("record.fallback_encoding", "gbk");
    let text = scene.run(&["dead", "list"]).await.exits(0).stdout;
    assert_mentions(
        &text,
        &[
            "万科",
            "示例",
            "\\u{1b}[2Jcleared",
            "invalid",
            "fallback_encoding",
        ],
    );
    assert!(!text.contains('\x1b'));
    let rows = list(&scene, &["--reason", "malformed", "--limit", "1"]).await;
    let fields: Vec<_> = rows[0].as_object().unwrap().keys().collect();
    assert_eq!((rows.len(), fields.len()), (1, 12));
    assert_eq!(
        fields[..7],
        [
            "id",
            "reason",
            "detail",
            "time",
            "body",
            "body_base64",
            "input"
        ]
    );
}

#[tokio::test]
async fn listing_never_consumes_reorders_or_ages_out_a_letter() {
    for (foreign_limit, count) in [(None, 450), (Some(2), 210)] {
        let scene = Scene::new().await;
        if let Some(limit) = foreign_limit {
            scene.declare_quorum(&scene.dead_queue(), limit).await;
        }
        reject(&scene, count).await;
        let first = list(&scene, &[]).await;
        assert_eq!(first.len(), count);
        for _ in 0..12 {
            assert_eq!(list(&scene, &["--limit", "1"]).await, first[..1]);
            assert!(list(&scene, &[]).await == first);
        }
    }
}

#[tokio::test]
async fn a_limit_leaves_the_rest_unread_and_all_in_order() {
    let scene = Scene::new().await;
    reject(&scene, 1500).await;
    let bodies = async |limit: usize| {
        let rows = list(&scene, &["--limit", &limit.to_string()]).await;
        Vec::from_iter(
            rows.iter()
                .map(|row| row["body"].as_str().unwrap().to_owned()),
        )
    };
    let all = Vec::from_iter((0..1500).map(|n| json!({"title": n.to_string()}).to_string()));
    // A shorter pass after a longer one must go on to the end of what that one requeued.
    for limit in [1, 450, 1, 2] {
        assert_eq!(bodies(limit).await, all[..limit]);
    }
    scene.run(&["dead", "drop", "--limit", "3"]).await.exits(0);

    let left = scene.take(&scene.dead_queue()).await;
    assert!(
        left.iter()
            .map(|letter| &letter.data[..])
            .eq(all[3..].iter().map(String::as_bytes))
    );
    assert!(!left.last().unwrap().redelivered);
}

#[tokio::test]
async fn the_summary_has_a_line_for_each_cause_whatever_the_bad_values() {
    let mut scene = Scene::new().await;
    scene.set_config(
        r#"[record.merge]
        staff = { rule = "max", type = "number" }
        listed = { rule = "min", type = "date" }"#,
    );
    let words = (0..30).map(|length| "x".repeat(3 * length + 1));
    let messages = words.flat_map(|word| {
        [
            json!({"name": "a", "staff": word}),
            json!([{"name": "b"}, {"name": "a", "staff": {&word: 1}}]),
            json!({"name": "a", "listed": word}),
            json!({&word: 1}),
        ]
    });
    scene.ingest(messages).await;
    let rows = list(&scene, &["--summary"]).await;
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["count"])),
        [60, 30, 30]
    );
    assert_mentions(rows[0]["detail"].as_str().unwrap(), &["`staff`", r#""x""#]);
}

#[tokio::test]
async fn listing_the_largest_letters_stays_within_the_memory_bound() {
    let scene = Scene::new().await;
    // The fallback spares the slow guess at a charset.
    let scene = scene.with("record.fallback_encoding", "gbk");
    let body = format!("[{}0]", "0,".repeat(8_300_000)).into_bytes();
    let letters = vec![(body, BasicProperties::default()); 3];
    scene.publish_raw(&scene.dead_queue(), letters).await;
    let listing = scene.spawn(&["dead", "list"]);
    let (peak, output) = crate::dedupe::peak_mib_and_output(listing).await;
    assert_eq!(output.exits(0).stdout.matches("[0,0,").count(), 3);
    assert!(peak < 256, "{peak} MiB");
    scene.delete(&scene.dead_queue()).await;
}

#[tokio::test]
async fn drop_and_replay_take_only_what_is_chosen() {
    let scene = Scene::new().await;
    reject(&scene, 5).await;
    let letters = list(&scene, &[]).await;
    let id = letters[1]["id"].as_str().unwrap();
    for verb in ["drop", "replay"] {
        scene.run(&["dead", verb]).await.exits(2);
        scene.run(&["dead", verb, "--id", "absent"]).await.exits(1);
        scene
            .run(&["dead", verb, "--reason", "refused"])
            .await
            .exits(0);
    }
    assert_eq!(
        scene
            .run(&["dead", "drop", "--json", "--id", id])
            .await
            .rows(),
        [json!({"dropped": 1})]
    );
    scene
        .run(&["dead", "replay", "--limit", "2"])
        .await
        .exits(0);
    assert_eq!(list(&scene, &[]).await, letters[3..]);

    let replayed = scene.take(&scene.name).await;
    let bodies: Vec<_> = replayed
        .iter()
        .map(|delivery| str::from_utf8(&delivery.data).unwrap())
        .collect();
    assert_eq!(bodies, [r#"{"title":"0"}"#, r#"{"title":"2"}"#]);
    let headers = replayed[0].properties.headers().as_ref().unwrap().inner();
    let names: Vec<_> = headers.keys().map(|name| name.as_str()).collect();
    assert_eq!(names, ["x-origin", "x-replay-id", "x-time-ms"]);
}

#[tokio::test]
async fn letters_with_priorities_are_each_replayed_once() {
    // The first release kept the priority as a property of the letter.
    for is_from_first_release in [false, true] {
        let mut scene = Scene::new().await;
        scene.worker().await.stop().await;
        let body = |n: usize| json!({"title": n.to_string()}).to_string().into_bytes();
        let priority = |level| BasicProperties::default().with_priority(level);
        let fixable = (0..1000).map(|n| (body(n), priority(9 * u8::from(n < 700))));
        let hopeless = (0..300).map(|_| (b"{".to_vec(), priority(9)));
        let queue = [scene.name.clone(), scene.dead_queue()];
        let queue = &queue[usize::from(is_from_first_release)];
        scene.publish_raw(queue, hopeless.chain(fixable)).await;
        scene.ingest([]).await;

        scene.set("record.fields.name", "title");
        let worker = scene.worker().await;
        let replay = scene.run(&["dead", "replay", "--all", "--json"]).await;
        assert_eq!(replay.rows(), [json!({"replayed": 1300})]);
        worker.acks(1300).await;
        scene.drain([worker]).await;
        assert_eq!(scene.documents().await.len(), 1000);

        scene.run(&["dead", "replay", "--all"]).await.exits(0);
        let replayed = scene.take(&scene.name).await;
        let priorities = replayed
            .iter()
            .map(|delivery| *delivery.properties.priority());
        assert!(priorities.eq([Some(9); 300]));
    }
}

#[tokio::test]
async fn a_replay_ends_though_all_are_rejected_again() {
    let scene = Scene::new().await;
    reject(&scene, 700).await;
    let worker = scene.worker().await;
    assert_eq!(
        scene
            .run(&["dead", "replay", "--all", "--json"])
            .await
            .rows(),
        [json!({"replayed": 700})]
    );
    worker.acks(700).await;
    scene.reaches_depth(&scene.dead_queue(), 700).await;
}

#[tokio::test]
async fn a_refused_or_killed_replay_loses_nothing() {
    let scene = Scene::new().await;
    reject(&scene, 3000).await;
    scene.delete(&scene.name).await;
    let full = [
        ("x-max-length", 10.into()),
        ("x-overflow", AMQPValue::LongString("reject-publish".into())),
    ];
    scene.declare(&scene.name, &full).await;
    assert_mentions(
        &scene
            .run(&["dead", "replay", "--all"])
            .await
            .exits(1)
            .stderr,
        &["full"],
    );
    scene.reaches_depth(&scene.dead_queue(), 2990).await;

    let scene = scene.with("record.fields.name", "title");
    scene.ingest([]).await;
    scene.delete(&scene.name).await;
    let replay = scene.spawn(&["dead", "replay", "--all"]);
    until("it is under way", async || {
        scene.depth(&scene.name).await > Some(300)
    })
    .await;
    replay.kill().await;
    // This waits for the dead process's lease to run out.
    scene.run(&["dead", "replay", "--all"]).await.exits(0);
    scene.ingest([]).await;
    assert_eq!(scene.documents().await.len(), 3000);
    assert_eq!(scene.depth(&scene.dead_queue()).await, Some(0));
}

#[tokio::test]
async fn the_brokers_own_dead_letters_are_listed_and_replayed() {
    let scene = Scene::new().await;
    let text = |value: &str| AMQPValue::LongString(value.into());
    scene.declare(&scene.dead_queue(), &[]).await;
    let to_dead_queue = [
        ("x-dead-letter-exchange", text("")),
        ("x-dead-letter-routing-key", text(&scene.dead_queue())),
    ];
    scene.declare(&scene.name, &to_dead_queue).await;
    let expiring = BasicProperties::default().with_expiration("0".into());
    scene
        .publish_raw(&scene.name, [(br#"{"name": "a"}"#.to_vec(), expiring)])
        .await;
    scene.reaches_depth(&scene.dead_queue(), 1).await;

    let letter = list(&scene, &[]).await.remove(0);
    assert!(letter["reason"] == "expired" && letter["time"].is_string());
    scene
        .run(&["dead", "replay", "--id", letter["id"].as_str().unwrap()])
        .await
        .exits(0);
    scene.ingest([]).await;
    assert_eq!(scene.documents().await.len(), 1);
}

#[tokio::test]
async fn no_ack_is_lost_when_a_drain_or_a_drop_ends_right_after_many() {
    let scene = Scene::new().await.with("amqp.queue_type", "quorum");
    scene.worker().await.stop().await;
    for (options, left) in [(&["--all"][..], 0), (&["--reason", "invalid"], 1)] {
        scene.publish_raw(&scene.name, [Default::default()]).await;
        reject(&scene, 1000).await;
        scene
            .run(&[&["dead", "drop"], options].concat())
            .await
            .exits(0);
        assert_eq!(list(&scene, &[]).await.len(), left);
        assert_eq!(scene.depth(&scene.name).await, Some(0));
    }
}
