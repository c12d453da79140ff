//! Records that go by an identifier, and names whose brackets differ in width.

use itertools::Itertools;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::{Document, doc};
use serde_json::{Value, json};

use crate::support::{Mongod, Scene, assert_mentions};

pub fn with_code(scene: Scene) -> Scene {
    scene
        .with("record.identifiers", "code")
        .with("record.merge.code.rule", "newest")
}

/// Each company's name and short names.
async fn abbs(scene: &Scene) -> Value {
    let documents = scene.documents().await;
    documents
        .iter()
        .map(|d| (d.get_str("name").unwrap(), json!(d.get("abbs"))))
        .collect()
}

#[tokio::test]
async fn a_record_with_no_name_goes_to_the_company_that_has_its_code_by_then() {
    for batch_size in ["1", "500"] {
        let scene = with_code(Scene::new().await).with("worker.batch_size", batch_size);
        scene
            .publish([
                json!({"code": "1", "abbs": "too early"}),
                json!({"name": "a", "code": "1"}),
                json!({"code": 1, "abbs": "first"}),
                json!({"name": "b", "code": "1"}),
                json!({"name": "-", "code": "1", "abbs": "several"}),
                json!({"name": "a", "code": "2"}),
                json!({"code": "1", "abbs": "second"}),
                json!({"name": "b", "code": "3"}),
                json!({"code": "1", "abbs": "too late"}),
                json!({"abbs": "neither"}),
                json!({"name": "c", "code": "3"}),
                json!({"name": "b", "$unset": ["code"]}),
                json!({"code": "3", "abbs": "third"}),
            ])
            .await;
        scene
            .drain([scene.worker().await, scene.worker().await])
            .await;
        assert_eq!(
            abbs(&scene).await,
            json!({"a": ["first"], "b": ["second"], "c": ["third"]})
        );
        let rejects = scene.rejects().await;
        let why = |abb: &str| {
            let has_it =
                |(body, _): &&(Vec<u8>, String)| String::from_utf8_lossy(body).contains(abb);
            &rejects.iter().find(has_it).unwrap().1
        };
        for abb in ["too early", "too late"] {
            assert_mentions(why(abb), &["unmatched", "no company has `code` \"1\""]);
        }
        assert_mentions(why("several"), &["unmatched", "several", r#""a", "b""#]);
        assert_mentions(why("neither"), &["invalid", "`name` or `code` is missing"]);
        assert_eq!(rejects.len(), 4);
    }
}

#[tokio::test]
async fn an_unmatched_record_is_stored_by_a_replay_and_no_lookup_scans_the_collection() {
    let scene = with_code(Scene::new().await);
    let file = scene.file("codes.csv", "code,abbs\n000002,A\n");
    scene.run(&["publish", &file]).await.exits(0);
    scene.ingest([json!({"name": "a", "code": "000002"})]).await;
    assert_mentions(
        &scene.run(&["check"]).await.exits(0).stdout,
        &["identifier code", "indexed"],
    );
    let both = scene.file("both.csv", "code,abbs\n000002,A\n000003,B\n");
    let diff = scene
        .run(&["publish", &both, "--diff", "--json"])
        .await
        .rows()
        .remove(0);
    assert_eq!(
        [
            &diff["new"],
            &diff["unmatched"],
            &diff["fields"]["abbs"]["filled"]
        ],
        [0, 1, 1]
    );

    scene
        .run(&["dead", "replay", "--reason", "unmatched"])
        .await
        .exits(0);
    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();
    scene.ingest([]).await;
    assert_eq!(abbs(&scene).await, json!({"a": ["A"]}));
    let profile = scene.database.collection::<Document>("system.profile");
    let plans = profile
        .distinct("planSummary", doc! {"command.aggregate": "companies"})
        .await;
    assert_eq!(plans.unwrap(), ["IXSCAN { code: 1 }".into()]);
}

#[tokio::test]
async fn a_write_by_identifier_does_not_land_once_the_company_has_lost_it() {
    for (rule, other) in [("newest", json!("2")), ("union", json!(["2"]))] {
        let scene = with_code(Scene::new().await).with("record.merge.code.rule", rule);
        let mut scene = scene.with("record.sources", "site");
        scene.ingest([json!({"name": "a", "code": "1"})]).await;
        let network = scene.proxy_mongo().await;
        let worker = scene.worker().await;
        network.hold(b"held back");
        scene
            .publish([json!({"code": "1", "source": "site", "abbs": "held back"})])
            .await;
        network.is_holding().await;
        let change = doc! {"$set": {"code": mongodb::bson::serialize_to_bson(&other).unwrap()}};
        scene.companies().update_one(doc! {}, change).await.unwrap();
        network.heal();
        scene.reaches_depth(&scene.dead_queue(), 1).await;
        worker.stop().await;
        assert_eq!(abbs(&scene).await, json!({"a": []}));
    }
}

pub async fn brackets(scene: Scene) {
    let stored = ["mix（a)", "both(a)", "both（a）", "(a)(b)（c）."];
    let stored = stored.map(|name| doc! {"name": name, "abbs": [], "source": []});
    scene.companies().insert_many(stored).await.unwrap();
    let sent = [
        "new（a）",
        "new(a)",
        "mix(a）",
        "both(a)",
        "both（a）",
        "（a)(b）(c).",
        "(a)(b)（c）x",
    ];
    scene
        .ingest(sent.map(|name| json!({"name": name, "abbs": name})))
        .await;
    let expected = json!({
        "new（a）": ["new(a)"], "mix（a)": ["mix(a）"], "both(a)": ["both(a)"], "both（a）": ["both（a）"],
        "(a)(b)（c）.": ["（a)(b）(c)."], "(a)(b)（c）x": ["(a)(b)（c）x"],
    });
    assert_eq!(abbs(&scene).await, expected);
}

#[tokio::test]
async fn a_name_keeps_the_brackets_with_which_it_was_first_stored() {
    brackets(Scene::new().await).await;
}

#[tokio::test]
async fn brackets_match_within_the_other_parts_of_the_key_and_dedupe_merges_both_spellings() {
    let scene = Scene::new().await.with("record.key", "region,name");
    let record = |name, region| json!({"name": name, "region": region, "source": name});
    scene
        .ingest([
            record("a（1）", "n"),
            record("a(1)", "s"),
            record("a(1)", "n"),
            record("a（1）", "s"),
        ])
        .await;
    let latest = ObjectId::from_bytes([0xff; 12]);
    let racing =
        doc! {"_id": latest, "name": "a(1)", "region": "n", "abbs": [], "source": ["race"]};
    scene.companies().insert_one(racing).await.unwrap();
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let describe = |d: &Document| {
        json!([
            d.get("name"),
            d.get("region"),
            d.get_array("source").unwrap().len()
        ])
    };
    let companies = scene.documents().await.iter().map(describe).collect_vec();
    assert_eq!(
        companies,
        [json!(["a(1)", "s", 2]), json!(["a（1）", "n", 3])]
    );
    assert_mentions(
        &scene.run(&["show", "n", "a(1)"]).await.exits(0).stdout,
        &["race"],
    );
}

#[tokio::test]
async fn show_finds_a_company_by_a_former_name_a_code_or_a_short_name() {
    let scene = with_code(Scene::new().await).with("record.merge.code.extract", "([0-9]{6})");
    let mut scene = scene.with("record.sources", "site");
    let old =
        json!({"name": "old", "code": "sz.000002", "abbs": ["short", "same"], "source": "site"});
    scene
        .ingest([old, json!({"name": "other", "abbs": ["same", "new"]})])
        .await;
    let file = scene.file("c.csv", "field,from,to\nname,old,new\n");
    scene.set("record.corrections_file", &file);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    for text in ["new", "old", "000002", "000002.SZ", "short"] {
        let company = scene
            .run(&["show", text, "--json"])
            .await
            .exits(0)
            .rows()
            .remove(0);
        assert_eq!(
            json!([company["name"], company["former_names"]]),
            json!(["new", ["old"]])
        );
    }
    assert_mentions(
        &scene.run(&["show", "same"]).await.exits(1).stderr,
        &["several", "\"new\"", "\"other\""],
    );
    let retracted = scene
        .run(&["retract", "site", "--name", "old", "--json"])
        .await;
    assert_eq!(retracted.exits(0).rows()[0]["companies"], 1);
}

#[tokio::test]
async fn a_pair_that_one_source_tells_apart_is_not_suggested() {
    let scene = with_code(Scene::new().await).with("record.sources", "exchange,jobs");
    let record = |name, source, code, time| json!({"name": name, "source": source, "code": code, "observed_at": time});
    scene
        .ingest([
            record("a", "exchange", "1", 1),
            record("b", "exchange", "2", 1),
            record("b", "jobs", "1", 2),
            record("old", "jobs", "3", 1),
            record("new", "exchange", "3", 2),
        ])
        .await;
    let output = scene.run(&["dedupe", "--suggest", "code"]).await.exits(0);
    assert_eq!(output.stdout, "field,from,to\nname,old,new\n");
    assert_mentions(
        &output.stderr,
        &[
            "left out 1 rename",
            "old name: jobs \"3\" at 1970-01-01T00:00:01Z",
        ],
    );
}

#[tokio::test]
async fn a_message_is_split_and_extracted_once_and_gives_its_key() {
    let mut scene = Scene::new().await;
    let toml = format!(
        "[record.merge]
        code = {{ rule = 'newest', extract = '^no ([0-9]+)' }}
        phones = {{ rule = 'union', split = '、;' }}
        [inputs.keyed]
        queue = '{}.keyed'
        root = '*'
        fields = {{ code = '@key', phones = ['tel', 'fax'], abbs = [] }}",
        scene.name
    );
    scene.set_config(&toml);
    let file = scene.file("b.jsonl", r#"{"name": "b", "code": "no 8"}"#);
    scene.run(&["publish", &file]).await.exits(0);
    let body = json!({"no 7": {"name": "a", "tel": "1、2", "fax": "2;3", "abbs": "ignored"}});
    let message = (body.to_string().into_bytes(), Default::default());
    scene
        .publish_raw(&format!("{}.keyed", scene.name), [message])
        .await;
    scene.worker().await.acks(2).await;
    let expected = [
        doc! {"name": "a", "abbs": [], "source": [], "code": "7", "phones": ["1", "2", "3"]},
        doc! {"name": "b", "abbs": [], "source": [], "code": "8"},
    ];
    assert_eq!(scene.documents().await, expected);
}

#[tokio::test]
async fn a_lookup_that_keeps_failing_shows_in_readiness_and_loses_nothing() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    let scene = with_code(scene);
    scene.ingest([json!({"name": "a", "code": "1"})]).await;
    let worker = scene.worker().await;
    let namespace = scene.companies().namespace().to_string();
    let fault = doc! {"failCommands": ["aggregate"], "namespace": namespace, "errorCode": 987_654};
    mongod.fail("failCommand", Some(fault)).await;
    scene.publish([json!({"code": "1", "abbs": "A"})]).await;
    worker.turns_unready("lookups: ").await;

    mongod.fail("failCommand", None).await;
    worker.acks(1).await;
    worker.recovers().await;
    assert_eq!(abbs(&scene).await, json!({"a": ["A"]}));
}
