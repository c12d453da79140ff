use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::support::{Output, Scene, assert_mentions};

/// The findings that are not fine, as `status check`.
fn complaints(output: &Output) -> Vec<String> {
    let rows = output
        .rows()
        .into_iter()
        .filter(|row| row["status"] != "ok");
    let complaint = |row: serde_json::Value| {
        assert!(row["remedy"].is_string(), "{row}");
        format!("{} {}", row["status"], row["check"]).replace('"', "")
    };
    rows.map(complaint).collect()
}

async fn check(scene: &Scene) -> Output {
    scene.run(&["check", "--json"]).await
}

#[tokio::test]
async fn what_run_would_create_is_no_failure_and_is_not_created() {
    let scene = Scene::new().await;
    assert_eq!(
        complaints(&check(&scene).await.exits(0)),
        ["warn queue", "warn dead queue", "warn unique index"]
    );
    assert_eq!(scene.depth(&scene.name).await, None);
    assert_eq!(
        scene.database.list_collection_names().await.unwrap(),
        [""; 0]
    );

    scene.worker().await.stop().await;
    scene.publish([json!({"name": "a"})]).await;
    assert_eq!(complaints(&check(&scene).await.exits(0)), [""; 0]);
    assert!(!scene.take(&scene.name).await[0].redelivered);
}

#[tokio::test]
async fn each_fault_has_its_finding() {
    let mut scene = Scene::new().await;
    scene.worker().await.stop().await;
    scene.companies().drop_indexes().await.unwrap();
    scene
        .companies()
        .insert_many(vec![doc! {"name": "twin"}; 2])
        .await
        .unwrap();
    let networks = [scene.proxy_mongo().await, scene.proxy_rabbit().await];
    scene.set(
        "mongo.url",
        &format!(
            "mongodb://127.0.0.1:{}/?directConnection=true&w=1",
            networks[0].port
        ),
    );
    scene.set("amqp.exchange", "absent");
    let output = check(&scene).await.exits(1);
    assert_eq!(
        complaints(&output),
        ["fail exchange", "warn write concern", "fail duplicates"]
    );
    assert_mentions(&output.stdout, &["twin", "dedupe"]);

    networks.iter().for_each(|network| network.cut());
    assert_eq!(
        complaints(&check(&scene).await.exits(1)),
        ["fail rabbitmq", "fail mongodb"]
    );
}

#[tokio::test]
async fn a_validator_that_forbids_a_field_of_the_workers_stops_check_and_run() {
    let mut scene = Scene::new().await;
    scene.set_config("[record.merge]\n\"contact.email\" = \"newest\"");
    scene.database.create_collection("companies").await.unwrap();
    let validate = async |properties: &Document| {
        let schema = doc! {"additionalProperties": false, "properties": properties};
        let command = doc! {"collMod": "companies", "validator": {"$jsonSchema": schema}};
        scene.database.run_command(command).await.unwrap();
    };
    let contact = doc! {"additionalProperties": false, "properties": {"email": {}}};
    let mut properties = doc! {"_id": {}, "name": {}, "abbs": {}, "source": {}, "contact": contact};
    validate(&properties).await;
    let (run, checked) = (scene.run(&["run"]).await, check(&scene).await);
    for text in [run.exits(1).stderr, checked.exits(1).stdout] {
        assert_mentions(
            &text,
            &["forbids abbs_observed_at, contact.email_observed_at,"],
        );
    }

    properties.insert("abbs_observed_at", doc! {"bsonType": "date"});
    properties.insert("contact", doc! {"bsonType": "object"});
    validate(&properties).await;
    assert_mentions(
        &check(&scene).await.exits(1).stdout,
        &["forbids extra,", "record.extra"],
    );
    properties.insert("extra", doc! {"bsonType": "object"});
    validate(&properties).await;
    check(&scene).await.exits(0);
    scene
        .ingest([json!({"name": "a", "abbs": ["b"], "contact": {"email": "c"}})])
        .await;
    assert_eq!(scene.documents().await.len(), 1);
}

#[tokio::test]
async fn missing_permissions_and_wrong_passwords_are_named() {
    let (scene, _mongod, rabbit) = crate::security::guarded_scene().await;
    check(&scene).await.exits(0);
    rabbit
        .control(&["set_permissions", "worker", "^$", "^$", ".*"])
        .await;
    scene
        .database
        .run_command(doc! {"updateUser": "worker", "roles": ["read"]})
        .await
        .unwrap();
    let findings = check(&scene).await.exits(1).stdout;
    assert_mentions(
        &findings,
        &[
            "configure on",
            "queue lock",
            "write on amq.default",
            "insert, update, createIndex",
        ],
    );
    scene.declare_quorum(&scene.dead_queue(), 2).await;
    scene
        .publish_raw(&scene.dead_queue(), [Default::default()])
        .await;
    assert_mentions(
        &scene.run(&["dead", "list"]).await.exits(1).stderr,
        &["delivery limit", "ACCESS_REFUSED"],
    );
    assert!(!scene.take(&scene.dead_queue()).await[0].redelivered);
    rabbit
        .control(&["set_permissions", "worker", ".*", ".*", "^$"])
        .await;
    assert_mentions(&check(&scene).await.exits(1).stdout, &["lacks read on"]);

    rabbit
        .control(&["change_password", "worker", "other"])
        .await;
    scene
        .database
        .run_command(doc! {"updateUser": "worker", "pwd": "other"})
        .await
        .unwrap();
    assert_eq!(
        complaints(&check(&scene).await.exits(1)),
        ["fail rabbitmq login", "fail mongodb login"]
    );
}
