//! `record.sources`, `prefer`, the rule `current` and `show --why`.

use itertools::Itertools;
use mongodb::bson::{Bson, Document, doc};
use serde_json::{Value, json};

use crate::merge_rules::{at, configured, day};
use crate::multi_updates::{start_profiling, statements};
use crate::support::{Scene, assert_mentions};

pub const SETTINGS: &str = r#"
[record]
sources = ["manual", "registry.example", "jobs.example"]
timestamps = true

[record.merge]
industry = { rule = "newest", prefer = ["manual", "registry.example"] }
phones = "current"
tags = "union"
city = "newest"
"contact.email" = "newest"
founded = { rule = "min", type = "date" }
"#;

/// The documents without the times that come from a worker's clock. With `sorts`, lists are sorted.
pub async fn comparable(scene: &Scene, sorts: bool) -> Vec<Document> {
    fn clean(fields: &mut Document, sorts: bool) {
        for time in ["changed_at", "created_at", "updated_at"] {
            fields.remove(time);
        }
        for (_, value) in fields.iter_mut() {
            match value {
                Bson::Document(inner) => clean(inner, sorts),
                Bson::Array(list) if sorts => list.sort_by_key(Bson::to_string),
                _ => {}
            }
        }
    }
    let mut documents = scene.documents().await;
    documents.iter_mut().for_each(|each| clean(each, sorts));
    documents
}

/// Has a worker store each message before it gets the next, so that the server does the merging.
pub async fn one_by_one(scene: &Scene, messages: impl IntoIterator<Item = Value>) {
    let worker = scene.worker().await;
    for (message, sent) in messages.into_iter().zip(1..) {
        scene.publish([message]).await;
        worker.acks(sent).await;
    }
    worker.stop().await;
    assert_eq!(scene.rejects().await, []);
}

#[tokio::test]
async fn a_preferred_source_supplies_a_field_and_current_lists_what_is_listed_now() {
    let scene = configured(Scene::new().await, SETTINGS);
    let from = |source: Value, mut record: Value| {
        (record["name"], record["source"]) = ("a".into(), source);
        record
    };
    let (jobs, registry) = (json!("jobs.example"), json!("registry.example"));
    let messages = [
        from(
            jobs.clone(),
            json!({"industry": "IT", "phones": ["9", "2"], "tags": "t"}),
        ),
        from(registry, json!({"industry": "Freight", "phones": "1"})),
        from(jobs, json!({"industry": "IT", "phones": ["2", "1"]})),
        from(
            json!("news.example"),
            json!({"phones": "3", "city": "X", "observed_at": 5}),
        ),
        from(json!(["manual", "news.example"]), json!({})),
    ];
    one_by_one(&scene, messages.clone()).await;
    let expected = doc! {
        "name": "a", "abbs": [], "source": ["jobs.example", "registry.example", "news.example", "manual"],
        "industry": "Freight", "phones": ["1", "2", "3"], "tags": ["t"],
        "city": "X", "city_observed_at": at(5),
        "by_source": {
            "jobs_example": {"industry": "IT", "phones": ["2", "1"], "tags": ["t"]},
            "registry_example": {"industry": "Freight", "phones": ["1"]},
            "other": {"phones": ["3"], "phones_observed_at": at(5), "city": "X", "city_observed_at": at(5)},
            "manual": {},
        },
    };
    assert_eq!(comparable(&scene, false).await, [expected]);

    let before = scene.documents().await;
    scene.ingest([json!(messages[1..])]).await;
    one_by_one(&scene, messages[1..].to_vec()).await;
    assert_eq!(scene.documents().await, before);

    let shown = scene.run(&["show", "a"]).await.exits(0).stdout;
    assert!(shown.contains("Freight") && !shown.contains("by_source"));
    let why = scene.run(&["show", "a", "--why"]).await.exits(0).stdout;
    let lines = [
        "industry  \"Freight\"  (prefers registry.example)\n  * registry.example  \"Freight\"  observed 2",
        "[\"t\"]  source last changed 2",
        "\n    jobs.example      \"IT\"",
        "\n  * other             \"X\"  observed 1970-01-01T00:00:05Z",
    ];
    assert_mentions(&why, &lines);

    let file = scene.file(
        "new.jsonl",
        r#"{"name": "a", "industry": "Retail", "phones": []}"#,
    );
    let diff = scene
        .run(&[
            "publish",
            "--diff",
            "--json",
            "--source",
            "jobs.example",
            &file,
        ])
        .await;
    let fields = &diff.exits(0).rows()[0]["fields"];
    assert_ne!(fields["industry"]["changed"], 1);
    assert_eq!(fields["phones"]["changed"], 1);
}

#[tokio::test]
async fn a_repeat_is_not_written_and_each_time_moves_only_with_its_own_values() {
    let scene = configured(Scene::new().await, SETTINGS);
    let record = |source, industry, time| json!({"name": "a", "source": source, "industry": industry, "observed_at": time});
    let (registry, jobs) = ("registry.example", "jobs.example");
    one_by_one(
        &scene,
        [record(registry, "Freight", 1), record(jobs, "IT", 2)],
    )
    .await;
    let paths = [
        "updated_at",
        "by_source.registry_example.changed_at",
        "by_source.jobs_example.changed_at",
    ];
    let long_ago: Document = paths
        .iter()
        .map(|p| (p.to_string(), at(1).into()))
        .collect();
    start_profiling(&scene).await;
    for (message, is_written, moved) in [
        (record(jobs, "IT", 2), false, [false; 3]),
        (record(jobs, "IT", 3), true, [false; 3]),
        (record(jobs, "Retail", 4), true, [false, false, true]),
        (record(registry, "Rail", 2), true, [true, true, false]),
    ] {
        let reset = doc! {"$set": &long_ago};
        scene.companies().update_one(doc! {}, reset).await.unwrap();
        let before = statements(&scene, false).await;
        one_by_one(&scene, [message]).await;
        assert_eq!(statements(&scene, false).await > before, is_written);
        for (path, moved) in paths.iter().zip(moved) {
            let count = scene
                .companies()
                .count_documents(doc! {*path: {"$gt": at(1)}})
                .await;
            assert_eq!(count.unwrap() == 1, moved, "{path}");
        }
    }
}

#[tokio::test]
async fn other_gets_what_a_document_held_before() {
    // Records of one name from two sources do not fold, so they go as upserts.
    for is_upsert in [false, true] {
        let scene = configured(Scene::new().await, SETTINGS);
        let old = |n: i32| {
            doc! {"name": n.to_string(), "abbs": ["x"], "source": ["jobs.example"], "phones": "1",
            "city": "old", "city_observed_at": at(5), "contact": {"fax": "2"}, "founded": "2001-01-01"}
        };
        scene
            .companies()
            .insert_many((0..8).map(old))
            .await
            .unwrap();
        let record = |n: i32| {
            let source = ["jobs.example", "unlisted"][n as usize % 2];
            json!({"name": n.to_string(), "source": source, "observed_at": 6, "city": "new",
                "phones": "2", "founded": "2002-01-01"})
        };
        let mut records = (0..8).map(record).collect_vec();
        if is_upsert {
            records.extend((0..8).map(|n| json!({"name": n.to_string(), "source": "manual"})));
        }
        one_by_one(&scene, [json!(records)]).await;

        let new = doc! {"city": "new", "city_observed_at": at(6), "phones": ["2"], "phones_observed_at": at(6)};
        for (document, n) in comparable(&scene, false).await.iter().zip_eq(0..8) {
            let mut other = doc! {"abbs": ["x"], "phones": "1", "city": "old", "city_observed_at": at(5), "founded": "2001-01-01"};
            let mut expected = Document::new();
            if n % 2 == 0 {
                let mut own = new.clone();
                own.insert("founded", day("2002-01-01"));
                expected.insert("jobs_example", own);
            } else {
                other.extend(new.clone());
            }
            expected.insert("other", other);
            expected.extend(is_upsert.then(|| ("manual".to_owned(), doc! {}.into())));
            assert_eq!(document.get_document("by_source").unwrap(), &expected);
            let phones = [Bson::from("2"), "1".into()];
            assert_eq!(document.get_array("phones").unwrap(), &phones[..2 - n % 2]);
        }
    }
}

#[tokio::test]
async fn a_record_speaks_for_its_source_after_renames_and_before_removals_also_through_publish() {
    let scene = configured(Scene::new().await, SETTINGS).with("record.corrections_file", "c.csv");
    scene.file(
        "c.csv",
        "field,from,to\nsource,jobs.old,jobs.example\nsource,jobs.example,\n",
    );
    let export = json!({"name": "b", "source": "jobs.old", "city": "X", "city_observed_at": 1,
        "industry": "IT", "industry_observed_at": 2});
    let file = scene.file("rows.jsonl", export.to_string());
    scene.run(&["publish", &file]).await.exits(0);
    scene
        .ingest([json!({"name": "a", "source": "jobs.old"})])
        .await;
    for document in scene.documents().await {
        let speakers = document.get_document("by_source").unwrap().keys();
        assert_eq!(speakers.collect_vec(), ["jobs_example"]);
        assert_eq!(document.get_array("source").unwrap(), &[]);
    }

    for export in [
        r#"{"name": "c", "by_source": {"other": {}}}"#,
        "name,by_source\nc,{}",
    ] {
        let file = scene.file("export", export);
        let refusal = scene.run(&["publish", &file]).await.exits(1).stderr;
        assert_mentions(&refusal, &["line ", "by_source", "mongorestore"]);
    }
}

#[tokio::test]
async fn settings_that_cannot_work_exit_2_with_the_reason() {
    let many = format!(
        "sources = {:?}",
        (0..33).map(|n| n.to_string()).collect_vec()
    );
    for (toml, mention) in [
        ("sources = ['a.b', 'a_b']", "clash"),
        ("sources = ['other']", "clash"),
        ("sources = ['$a']", "cannot be stored"),
        (&many, "at most 32"),
        ("sources = ['a']\nmerge.by_source = 'first'", "by_source"),
        ("sources = ['a']\nmerge.changed_at = 'first'", "changed_at"),
        ("merge.x = 'current'", "record.sources"),
        (
            "merge.x = { rule = 'first', prefer = ['a'] }",
            "record.sources",
        ),
        (
            "sources = ['a']\nmerge.x = { rule = 'first', prefer = ['b'] }",
            "(a)",
        ),
        ("sources = ['a']\nmerge.source = 'current'", "cannot change"),
    ] {
        let scene = configured(Scene::new().await, &format!("[record]\n{toml}"));
        assert_mentions(&scene.run(&["check"]).await.exits(2).stderr, &[mention]);
    }
    let scene = Scene::new().await;
    for command in [&["show", "a", "--why"][..], &["retract", "a"]] {
        assert_mentions(
            &scene.run(command).await.exits(2).stderr,
            &["record.sources"],
        );
    }
}

#[tokio::test]
async fn a_validator_that_forbids_by_source_stops_check_and_run() {
    let scene = Scene::new().await;
    let fields =
        doc! {"_id": {}, "name": {}, "abbs": {}, "abbs_observed_at": {}, "source": {}, "extra": {}};
    let schema = doc! {"additionalProperties": false, "properties": fields};
    let create = doc! {"create": "companies", "validator": {"$jsonSchema": schema}};
    scene.database.run_command(create).await.unwrap();
    scene.run(&["check"]).await.exits(0);
    let scene = scene.with("record.sources", "a");
    assert_mentions(&scene.run(&["check"]).await.exits(1).stdout, &["by_source"]);
    assert_mentions(&scene.run(&["run"]).await.exits(1).stderr, &["by_source"]);
}

#[tokio::test]
async fn a_stored_value_in_the_way_refuses_the_record_and_is_not_overwritten() {
    let scene = configured(Scene::new().await, SETTINGS);
    let odd = [
        Bson::from("text"),
        doc! {"manual": [1]}.into(),
        doc! {"manual": {"contact": 1}}.into(),
        doc! {"manual": {"founded": "long ago"}}.into(),
    ];
    let stored = (0..)
        .zip(odd)
        .map(|(n, odd)| doc! {"name": format!("{n}"), "by_source": odd});
    let stored = stored.collect_vec();
    scene.companies().insert_many(&stored).await.unwrap();
    let record = |n| json!({"name": format!("{n}"), "source": "manual", "contact": {"email": "e"}, "founded": "2001-01-01"});
    scene.ingest((0..4).map(record)).await;
    assert_eq!(scene.documents().await, stored);
    for ((_, why), _) in scene.rejects().await.iter().zip_eq(0..4) {
        assert_mentions(why, &["refused", "by_source"]);
    }
}

#[tokio::test]
async fn dedupe_merges_and_corrects_by_source_and_follows_a_change_of_settings() {
    let settings =
        |merge| format!("[record]\nsources = ['a', 'b']\n[record.merge]\ncity = 'newest'\n{merge}");
    let before =
        settings("phones = 'union'\nkind = 'newest'\nsize = { rule = 'newest', prefer = 'a' }");
    let mut scene = configured(Scene::new().await, &before);
    let said = |name, source, time, value: &str| {
        json!({"name": name, "source": source, "observed_at": time,
            "city": value, "phones": value, "kind": value, "size": value})
    };
    let messages = [
        said("Old", "a", 1, "1"),
        said("New", "b", 2, "2"),
        said("Solo", "a", 1, "1"),
        said("Solo", "b", 2, "junk"),
    ];
    one_by_one(&scene, messages).await;
    let untouched = doc! {"name": "Untouched", "abbs": [], "source": [], "city": "0"};
    let older = doc! {"name": "Older", "abbs": [], "source": [], "phones": ["0"]};
    scene
        .companies()
        .insert_many([&untouched, &older])
        .await
        .unwrap();

    scene.file(
        "c.csv",
        "field,from,to\nname,Old,New\nname,Older,New\ncity,junk,\nphones,junk,3\n",
    );
    scene.set("record.corrections_file", "c.csv");
    scene.set_config(&settings("phones = 'current'\nkind = { rule = 'newest', prefer = 'a' }\nsize = { rule = 'newest', prefer = 'b' }"));
    let report = scene.run(&["dedupe"]).await.exits(0).stdout;
    assert_mentions(&report, &["by_source is to be corrected"]);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let documents = comparable(&scene, false).await;
    let values = |document: &Document| {
        json!(["city", "phones", "kind", "size"].map(|field| document.get(field)))
    };
    assert_eq!(
        values(&documents[0]),
        json!(["2", ["1", "2", "0"], "1", "2"])
    );
    assert_eq!(values(&documents[1]), json!(["1", ["1", "3"], "1", "junk"]));
    assert_eq!(
        documents[1].get_datetime("city_observed_at").unwrap(),
        &at(1)
    );
    let b = documents[1]
        .get_document("by_source")
        .unwrap()
        .get_document("b")
        .unwrap();
    assert_eq!(values(b), json!([null, ["3"], "junk", "junk"]));
    assert_eq!(documents[2], untouched);
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
}

#[tokio::test]
async fn a_wide_record_of_many_sources_stays_within_the_servers_limit_on_stages() {
    let mut scene = Scene::new().await;
    let (fields, sources) = (0..120, ["a", "b", "c"]);
    let rules = fields
        .clone()
        .map(|n| format!("'p{n}.f' = 'newest'"))
        .join("\n");
    scene.set_config(&format!(
        "[record]\nsources = {sources:?}\n[record.merge]\n{rules}"
    ));
    let mut record = json!({"name": "x", "source": sources, "observed_at": 1});
    fields.for_each(|n| record[format!("p{n}")] = json!({"f": n}));
    // With other speakers they do not fold, and so many go as an upsert each.
    let others = vec![json!({"name": "x", "source": "a"}); 20];
    scene
        .ingest([[record].into_iter().chain(others).collect()])
        .await;
    assert_eq!(scene.rejects().await.len(), 0);
    let last = doc! {"p119.f": 119, "by_source.c.p119.f": 119};
    assert_eq!(scene.companies().count_documents(last).await.unwrap(), 1);
}
