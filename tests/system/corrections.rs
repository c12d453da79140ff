//! `record.corrections_file`, in new records and in `dedupe`.

use itertools::Itertools;
use mongodb::bson::{Bson, Document, doc};
use serde_json::json;

use crate::merge_rules::{RULES, at, configured, day};
use crate::support::{Scene, assert_mentions};

const CORRECTIONS: &str = "\u{feff}Field;From;To\r\nname; Oldest Ltd ;Old Ltd\r\nname;Old Ltd;New Ltd\r\n\
    name;Home page;\r\nsource;bad.example;\r\nphones;1;one\r\nabbs;junk;\r\n";

fn with_corrections(scene: Scene) -> Scene {
    let file = scene.file("corrections.csv", CORRECTIONS);
    configured(scene, RULES).with("record.corrections_file", &file)
}

#[tokio::test]
async fn corrections_rename_block_and_retract_in_new_records() {
    let scene = with_corrections(Scene::new().await);
    scene
        .publish([
            json!({"name": "Oldest Ltd", "abbs": ["x"], "source": ["bad.example", "s"], "phones": [1, "one"]}),
            json!({"name": "New Ltd", "abbs": ["junk"]}),
            json!({"name": "Home page", "staff": "many"}),
        ])
        .await;
    let worker = scene.worker().await;
    worker.acks(3).await;
    assert_eq!(worker.metric("records_blocked_total").await, 1);
    assert_eq!(scene.rejects().await, []);
    let merged = doc! {"name": "New Ltd", "abbs": ["x"], "source": ["s"], "phones": ["one"]};
    assert_eq!(scene.documents().await, [merged]);
    assert_mentions(
        &scene.run(&["show", "Old Ltd"]).await.exits(1).stderr,
        &["New Ltd"],
    );
    let rules = [
        "first_seen = min date",
        "contact.email = newest",
        "corrections: 6",
    ];
    assert_mentions(&scene.run(&["check"]).await.stdout, &rules);
}

#[tokio::test]
async fn dedupe_follows_the_rules_and_the_corrections_and_reports_what_it_drops() {
    let scene = with_corrections(Scene::new().await);
    scene.worker().await.stop().await;
    let stored = [
        doc! {"_id": 1, "name": "Old Ltd", "abbs": ["o"], "source": ["bad.example", "s1"], "phones": "1",
        "address": "old", "address_observed_at": at(1), "fax": "1", "first_seen": "2021-01-01",
        "contact": {"who": "first"}},
        doc! {"_id": 2, "name": "New Ltd", "abbs": [], "source": ["s2"], "phones": ["2"],
        "address": "new", "address_observed_at": at(2), "fax": "2", "first_seen": day("2020-01-01"),
        "contact": {"email": "e", "who": "second", "floor": 3}, "credit_code": "c"},
        doc! {"_id": 3, "name": "Home page", "abbs": [], "source": []},
        doc! {"_id": 4, "name": "lone", "abbs": ["junk"], "source": ["bad.example"]},
    ];
    scene.companies().insert_many(&stored).await.unwrap();

    let report = scene
        .run(&["dedupe", "--json"])
        .await
        .exits(0)
        .rows()
        .remove(0);
    let counts =
        ["renamed", "blocked", "corrected_lists", "duplicate_groups"].map(|f| &report[f]["count"]);
    assert_eq!(json!(counts), json!([1, 1, 2, 1]));
    let dropped = report["dropped"].as_object().unwrap();
    assert_eq!(
        dropped.keys().collect_vec(),
        ["address", "contact.who", "fax", "first_seen"]
    );
    let sample = json!({"key": ["New Ltd"], "before": ["1", "2"], "after": "1"});
    assert_eq!(dropped["fax"], json!({"count": 1, "samples": [sample]}));
    assert_mentions(
        &scene.run(&["dedupe"]).await.stdout,
        &[
            "fax: a value would be dropped in 1 group\n",
            r#""Old Ltd" -> "New Ltd""#,
            r#""lone"  abbs: ["junk"] -> []"#,
            "1 correction that matched nothing\n    name: \"Oldest Ltd\"\n",
        ],
    );

    let applied = scene
        .run(&["dedupe", "--apply", "--json"])
        .await
        .exits(0)
        .rows()
        .remove(0);
    let merged = doc! {"name": "New Ltd", "abbs": ["o"], "source": ["s1", "s2"], "phones": ["one", "2"],
    "address": "new", "address_observed_at": at(2), "fax": "1", "first_seen": day("2020-01-01"),
    "contact": {"who": "first", "floor": 3, "email": "e"}, "credit_code": "c",
    "former_names": ["Old Ltd"], "merged_ids": [2]};
    assert_eq!(
        scene.documents().await,
        [merged, doc! {"name": "lone", "abbs": [], "source": []}]
    );
    let backup = scene
        .database
        .collection::<Document>(applied["backups"][0].as_str().unwrap());
    assert_eq!(backup.count_documents(doc! {}).await.unwrap(), 4);
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
}

#[tokio::test]
async fn dedupe_corrects_and_removes_single_values_but_not_by_a_row_that_lacks_a_cell() {
    let scene = configured(Scene::new().await, RULES).with("record.corrections_file", "c.csv");
    let rows = "field,from,to\naddress,Rd,Road\naddress,none,\nstaff,many,1000\ncontact.email,@";
    let stored = [
        doc! {"name": "a", "abbs": [], "source": [], "address": "Rd", "staff": "many"},
        doc! {"name": "b", "abbs": [], "source": [], "address": "none", "address_observed_at": at(9),
        "contact": {"email": "@"}},
    ];
    scene.companies().insert_many(&stored).await.unwrap();
    scene.file("c.csv", rows);
    let refusal = scene.run(&["dedupe", "--apply"]).await.exits(2).stderr;
    assert_mentions(&refusal, &["line 5"]);
    assert_eq!(scene.documents().await, stored);

    scene.file("c.csv", format!("{rows},"));
    let report = scene.run(&["dedupe"]).await.exits(0).stdout;
    assert_mentions(&report, &[r#""Rd" -> "Road""#, r#""none" -> nothing"#]);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    assert_eq!(
        scene.documents().await,
        [
            doc! {"name": "a", "abbs": [], "source": [], "address": "Road", "staff": 1000},
            doc! {"name": "b", "abbs": [], "source": []},
        ]
    );
}

#[tokio::test]
async fn dedupe_prefers_any_list_to_one_that_the_corrections_empty() {
    let scene = Scene::new().await;
    let file = scene.file("corrections.csv", "field,from,to\nabbs,junk,\n");
    let scene = scene.with("record.corrections_file", &file);
    let stored = [("a", "junk"), ("a", "good"), ("b", "junk")];
    let stored = stored.map(|(name, abb)| doc! {"name": name, "abbs": [abb], "source": []});
    scene.companies().insert_many(stored).await.unwrap();
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let documents = scene.documents().await;
    let abbs = documents
        .iter()
        .map(|d| d.get_array("abbs").unwrap().clone());
    assert_eq!(abbs.collect_vec(), [vec![Bson::from("good")], vec![]]);
}

#[tokio::test]
async fn rules_or_corrections_that_contradict_exit_2_with_the_reason() {
    let corrections = |rows: &str| format!("field,from,to\n{rows}");
    for (toml, file, mentions) in [
        (
            "merge = { contact = 'first', 'contact.email' = 'newest' }",
            "",
            &["contact.email", "inside"][..],
        ),
        (
            "merge = { a = 'newest', a_observed_at = 'first' }",
            "",
            &["the stamp of a"],
        ),
        ("merge.name = 'first'", "", &["record.key"]),
        ("merge.'_id.a' = 'first'", "", &["_id"]),
        ("merge.source = 'newest'", "", &["cannot change"]),
        ("merge.a = 'min'", "", &["record.merge.a", "needs a type"]),
        ("merge.a = 'sum'", "", &["newest, union, first, min, max"]),
        ("merge.a = { rule = 'first', typ = 'date' }", "", &["typ"]),
        ("merge.'$a' = 'first'", "", &["$a"]),
        (
            "timestamps = true\nmerge.updated_at = 'first'",
            "",
            &["record.timestamps"],
        ),
        ("corrections_file = 'absent.csv'", "", &["absent.csv"]),
        (
            "corrections_file = 'c.csv'",
            &corrections("name,a,b\nname,b,c\nname,c,a"),
            &["line 2", "cycle"],
        ),
        (
            "corrections_file = 'c.csv'",
            &corrections("name,a,b\nname, a,"),
            &["line 3", "line 2"],
        ),
        (
            "corrections_file = 'c.csv'",
            &corrections("city,a,b"),
            &["line 2", "union"],
        ),
        (
            "corrections_file = 'c.csv'",
            &corrections("name,a,b,c"),
            &["line 2"],
        ),
        (
            "corrections_file = 'c.csv'",
            "field,from\nname,a",
            &["\"to\""],
        ),
    ] {
        let scene = configured(Scene::new().await, &format!("[record]\n{toml}"));
        scene.file("c.csv", file);
        assert_mentions(&scene.run(&["check"]).await.exits(2).stderr, mentions);
    }
}
