//! Collections that lose companies or can never hold them, and options that some servers refuse.

use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::support::{Mongod, Scene, assert_mentions};

/// Both `check` and `run` fail, and say these words.
pub async fn assert_never_works(scene: &Scene, words: &[&str]) {
    // In turn, or `check` may see a queue that `run` has just declared, and that has no leader yet.
    let check = scene.run(&["check"]).await;
    let run = scene.run(&["run"]).await;
    let findings = check.exits(1).stdout;
    let failure = findings.lines().find(|line| line.starts_with("FAIL"));
    assert_mentions(failure.unwrap(), words);
    assert_mentions(run.exits(1).stderr.lines().last().unwrap(), words);
}

/// `check` passes and `run` starts, and each warns once with these words.
pub async fn assert_warns(scene: &Scene, words: &[&str]) {
    let findings = scene.run(&["check"]).await.exits(0).stdout;
    let log = scene.worker().await.stop().await.stderr;
    for (text, mark) in [(findings, "warn "), (log, "WARN")] {
        let is_meant = |line: &&str| line.contains(mark) && words.iter().all(|w| line.contains(w));
        assert_eq!(text.lines().filter(is_meant).count(), 1, "{text}");
    }
}

fn index(spec: Document) -> Document {
    doc! {"createIndexes": "companies", "indexes": [spec]}
}

#[tokio::test]
async fn unusable_collections_are_named_even_with_the_least_privileges() {
    let (guarded, _mongod, _rabbit) = crate::security::guarded_scene().await;
    for scene in [Scene::new().await, guarded] {
        let set_up = async |command| {
            scene.companies().drop().await.unwrap();
            scene.database.run_command(command).await.unwrap();
        };
        set_up(doc! {"create": "companies", "viewOn": "other"}).await;
        assert_never_works(&scene, &["is a view", "mongo.collection"]).await;
        set_up(doc! {"create": "companies", "timeseries": {"timeField": "at"}}).await;
        assert_never_works(&scene, &["time-series", "mongo.collection"]).await;
        for field in ["name", "other"] {
            set_up(index(doc! {"key": {field: 1}, "name": "name_unique"})).await;
            assert_never_works(&scene, &["name_unique", "drop it"]).await;
        }

        set_up(doc! {"create": "companies", "capped": true, "size": 4096}).await;
        assert_warns(&scene, &["is capped", "mongo.collection"]).await;
        set_up(index(
            doc! {"key": {"at": 1}, "name": "old", "expireAfterSeconds": 9},
        ))
        .await;
        assert_warns(&scene, &["expire by old"]).await;

        set_up(doc! {"create": "companies"}).await;
        let log = scene.worker().await.stop().await.stderr;
        assert!(!log.contains("WARN"), "{log}");
    }
}

#[tokio::test]
async fn a_write_concern_that_cannot_be_met_ends_the_start() {
    let mut mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    let scene = scene.with("mongo.url", &format!("{}&w=2", mongod.url()));
    assert_never_works(&scene, &["standalone", "remove w"]).await;
    mongod.restart_as_replica_set().await;
    assert_never_works(&scene, &["cannot meet the write concern", "remove w"]).await;
}

#[tokio::test]
async fn an_ordinary_collection_is_sent_no_collation_and_no_return_key() {
    let scene = Scene::new().await;
    let twins = vec![doc! {"name": "twin"}; 2];
    scene.companies().insert_many(twins).await.unwrap();
    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();
    scene.run(&["check"]).await.exits(1);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    scene.ingest([json!({"name": "twin", "source": "s"})]).await;
    scene.run(&["show", "twin"]).await.exits(0);
    scene
        .run(&["lock", "break", "company-worker/dedupe/companies"])
        .await
        .exits(0);

    let profile = scene.database.collection::<Document>("system.profile");
    let commands = profile.distinct("command", doc! {"appName": "company-worker"});
    let commands = format!("{:?}", commands.await.unwrap());
    assert_mentions(
        &commands,
        &["findAndModify", "createIndexes", "hint", "$$ROOT"],
    );
    assert!(!commands.contains("collation") && !commands.contains("returnKey"));
}

#[tokio::test]
#[ignore = "a cluster test"]
async fn a_wrong_shard_key_is_named_and_the_manuals_commands_shard_stored_companies() {
    let at_once = "--setParameter=reshardingMinimumOperationDurationMillis=0";
    let config = Mongod::replica_set("config", 1, &["--configsvr", at_once]).await;
    let router = Mongod::router(&config[0]).await;
    let shard = Mongod::replica_set("one", 1, &["--shardsvr"]).await;
    let address = format!("one/127.0.0.1:{}", shard[0].port);
    router.admin(doc! {"addShard": address}).await;
    let shard_on = async |scene: &Scene, key: Document| {
        let namespace = format!("{}.companies", scene.name);
        router
            .admin(doc! {"shardCollection": namespace, "key": key})
            .await;
    };

    for key in [doc! {"_id": "hashed"}, doc! {"name": 1, "region": 1}] {
        let scene = Scene::on_mongo(router.url()).await;
        shard_on(&scene, key).await;
        assert_never_works(&scene, &["shard key", "reshard"]).await;
        // This does not diagnose first, so it shows the refusal that a user with fewer rights gets.
        let refused = scene.run(&["dedupe", "--apply"]).await.exits(1).stderr;
        assert_mentions(&refused, &["cannot have the unique index", "shard key"]);

        let namespace = format!("{}.companies", scene.name);
        scene
            .companies()
            .insert_one(doc! {"name": "a"})
            .await
            .unwrap();
        router.admin(doc! {"reshardCollection": namespace, "key": {"name": "hashed"}, "numInitialChunks": 1}).await;
        scene.worker().await.stop().await;
    }

    let scene = Scene::on_mongo(router.url()).await;
    scene.ingest([json!({"name": "a"})]).await;
    let hashed = index(doc! {"key": {"name": "hashed"}, "name": "name_hashed"});
    scene.database.run_command(hashed).await.unwrap();
    shard_on(&scene, doc! {"name": "hashed"}).await;
    scene.run(&["check"]).await.exits(0);
    scene
        .ingest([json!({"name": "a"}), json!({"name": "b"})])
        .await;
    assert_eq!(scene.documents().await.len(), 2);
}
