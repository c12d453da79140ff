use serde_json::json;

use crate::support::{PROMPTLY, Scene, assert_mentions};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/companies.jsonl");

#[tokio::test]
async fn publish_status_and_show_tell_the_story_of_the_example() {
    let scene = Scene::new().await;
    assert_mentions(
        &scene.run(&["status"]).await.exits(0).stdout,
        &["not declared"],
    );
    let published = scene.run(&["publish", "--json", EXAMPLE]).await.exits(0);
    assert_eq!(published.rows()[0]["published"], 6);
    assert_eq!(
        scene.run(&["status", "--json"]).await.rows()[0]["queue_depth"],
        6
    );
    scene.ingest([json!("bad")]).await;

    let status = json!({"queue": scene.name, "queue_depth": 0, "consumers": 0, "dead_letters": 1, "companies": 3});
    assert_eq!(scene.run(&["status", "--json"]).await.rows(), [status]);
    let shown = scene
        .run(&["show", "--json", " 示例科技股份有限公司"])
        .await
        .exits(0)
        .rows();
    assert_eq!(shown[0]["abbs"], json!(["示例科技", "示例A"]));
    assert_eq!(
        shown[0]["source"],
        json!(["exchange.example", "jobs.example", "news.example"])
    );
    scene.run(&["show", "nobody"]).await.exits(1);
    scene.run(&["show", "two", "words"]).await.exits(2);

    let one = scene.file("one.jsonl", r#"{"name": "a"}"#);
    let published = scene.run(&["publish", &one]).await.exits(0).stdout;
    assert_mentions(&published, &["published 1 record to", "0 bad rows"]);
    let checked = scene.run(&["check"]).await.stdout;
    assert_mentions(&checked, &["holds 1 message\n", "holds 1 dead letter "]);
}

#[tokio::test]
async fn published_messages_are_persistent_and_a_full_queue_is_an_error() {
    let scene = Scene::new().await;
    let reject = lapin::types::AMQPValue::LongString("reject-publish".into());
    scene
        .declare(
            &scene.name,
            &[("x-max-length", 2.into()), ("x-overflow", reject)],
        )
        .await;
    assert_mentions(
        &scene.run(&["publish", EXAMPLE]).await.exits(1).stderr,
        &["after 2", "full"],
    );
    assert_eq!(
        scene.take(&scene.name).await[0].properties.delivery_mode(),
        &Some(2)
    );
}

#[tokio::test]
async fn tools_do_not_wait_for_a_server_that_is_down() {
    let mut scene = Scene::new().await;
    let networks = [scene.proxy_mongo().await, scene.proxy_rabbit().await];
    scene.set("http.listen", &format!("127.0.0.1:{}", networks[0].port));
    networks.iter().for_each(|network| network.cut());
    for (command, cause) in [
        (&["status"][..], "cannot reach RabbitMQ"),
        (&["show", "a"], "MongoDB"),
        (&["publish", EXAMPLE], "cannot reach RabbitMQ"),
        (&["health"], ""),
    ] {
        let before = networks[1].connections();
        // A limit that is shorter than any of the deadlines that a tool could wait out.
        let output = tokio::time::timeout(PROMPTLY, scene.run(command)).await;
        assert_mentions(&output.unwrap().exits(1).stderr, &[cause]);
        assert!(networks[1].connections() <= before + 1, "it tried again");
    }
}
