//! Documents of the first release and of other writers, under the merge rules.

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use serde_json::{Value, json};

use crate::merge_rules::{RULES, at, configured, day};
use crate::support::{Scene, assert_mentions};

const KEPT: [&str; 6] = [
    "phones",
    "address",
    "credit_code",
    "contact",
    "first_seen",
    "staff",
];

fn lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap())
}

/// What the first release wrote for `first-release-messages.jsonl`, with `KEPT` in `record.keep`.
/// The file is canonical extended JSON, except that a `$date` subdocument is written as `#date`.
fn first_release_documents() -> Vec<Document> {
    fn read(value: Value) -> Bson {
        let Value::Object(fields) = &value else {
            return serde_json::from_value(value).unwrap();
        };
        if fields.keys().any(|name| name.starts_with('$')) {
            return serde_json::from_value(value).unwrap();
        }
        let fields = fields
            .iter()
            .map(|(f, v)| (f.replace('#', "$"), read(v.clone())));
        fields.collect::<Document>().into()
    }
    let lines = lines(include_str!("../data/first-release-documents.jsonl"));
    lines
        .map(|line| read(line).as_document().unwrap().clone())
        .collect()
}

#[tokio::test]
async fn without_extra_documents_have_the_bytes_of_the_first_release_but_for_new_stamps() {
    let scene = Scene::new()
        .await
        .with("worker.batch_size", "1")
        .with("record.extra", "false");
    scene
        .ingest(lines(include_str!("../data/first-release-messages.jsonl")))
        .await;
    // Raw, because the driver would read a `$date` subdocument as a date.
    let companies = scene.companies().clone_with_type::<RawDocumentBuf>();
    let found = companies
        .find(doc! {})
        .projection(doc! {"_id": 0})
        .sort(doc! {"name": 1});
    let stored: Vec<_> = found.await.unwrap().try_collect().await.unwrap();
    let without_new_stamps = |raw: &RawDocumentBuf| {
        let mut document = Document::try_from(raw).unwrap();
        scene.remove_clock_stamps(&mut document);
        RawDocumentBuf::try_from(document).unwrap()
    };
    let stored = stored.iter().map(without_new_stamps).collect_vec();
    let without_kept = |document: Document| {
        let fields = document
            .into_iter()
            .filter(|(name, _)| !KEPT.contains(&name.as_str()));
        RawDocumentBuf::try_from(fields.collect::<Document>()).unwrap()
    };
    let expected = first_release_documents().into_iter().map(without_kept);
    assert_eq!(stored, expected.collect_vec());
}

#[tokio::test]
async fn documents_written_under_record_keep_work_as_they_are_under_newest() {
    let mut scene = Scene::new().await;
    for field in KEPT {
        scene.set(&format!("record.merge.{field}"), "newest");
    }
    let companies = scene.companies().clone_with_type::<RawDocumentBuf>();
    companies.insert_many(first_release_bytes()).await.unwrap();
    let mut expected = scene.documents().await;
    scene
        .ingest([
            // A value with no stamp loses even to a record that is older than the stamp of `abbs`.
            json!({"name": "dated", "address": "new", "observed_at": 1}),
            json!({"name": "odd", "phones": 7, "contact": "call us"}),
            json!({"name": "text", "staff": 121}),
        ])
        .await;
    expected[1].extend(doc! {"address": "new", "address_observed_at": at(1)});
    expected[3].insert("staff", 121);
    assert_eq!(scene.documents().await, expected);
    assert_eq!(scene.rejects().await, []);
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
}

fn first_release_bytes() -> Vec<RawDocumentBuf> {
    let documents = first_release_documents().into_iter();
    documents
        .map(|document| document.try_into().unwrap())
        .collect()
}

#[tokio::test]
async fn documents_of_the_first_release_take_every_rule_or_refuse_without_harm() {
    let scene = configured(Scene::new().await, RULES);
    let before = first_release_documents();
    let companies = scene.companies().clone_with_type::<RawDocumentBuf>();
    companies.insert_many(first_release_bytes()).await.unwrap();
    let record = |name| {
        json!({"name": name, "phones": ["2"], "address": "new", "credit_code": "new", "observed_at": 1,
            "contact": {"email": "new@example"}, "first_seen": "2021-01-01", "staff": 50})
    };
    let misfits = [
        json!({"contact": {"email": "e"}}),
        json!({"first_seen": "2021-01-01"}),
        json!({"staff": 1}),
    ];
    let misfits = misfits.map(|mut record| {
        record["name"] = "odd".into();
        record
    });
    // Twice, so that they go both as updates by `_id` and as upserts.
    scene
        .ingest([
            record("bare"),
            json!([record("dated"), record("dated")]),
            record("text"),
        ])
        .await;
    scene.ingest(misfits).await;

    let [bare, dated, odd, text] = &scene.documents().await[..] else {
        panic!("four documents are due");
    };
    let has = |document: &Document, fields: Document| {
        assert!(
            fields.iter().all(|(f, v)| document.get(f) == Some(v)),
            "{document}"
        );
    };
    has(
        bare,
        doc! {"phones": ["2"], "credit_code": "new", "first_seen": day("2021-01-01"), "staff": 50},
    );
    has(
        dated,
        doc! {"phones": ["1", "2"], "first_seen": day("2021-01-01"), "staff": 50, "address": "new"},
    );
    has(
        text,
        doc! {"phones": ["1", "2"], "credit_code": "old", "first_seen": "2019-05-01", "staff": "120"},
    );
    has(
        text,
        doc! {"contact": {"fax": "3", "email": "new@example", "email_observed_at": at(1)}},
    );
    assert_eq!(odd, &before[2]);
    let rejects = scene.rejects().await;
    for ((_, why), field) in rejects
        .iter()
        .zip_eq(["`contact`", "`first_seen`", "`staff`"])
    {
        assert_mentions(why, &["refused", field, "type string"]);
    }

    let applied = scene
        .run(&["dedupe", "--apply", "--json"])
        .await
        .exits(0)
        .rows();
    assert_eq!(applied[0]["unconvertible"]["samples"][0]["name"], "odd");
    let documents = scene.documents().await;
    has(
        &documents[3],
        doc! {"first_seen": day("2019-05-01"), "staff": 120},
    );
    has(
        &documents[2],
        doc! {"contact": "call us", "first_seen": "last spring", "phones": [7]},
    );
}

#[tokio::test]
async fn dedupe_converts_a_date_look_alike_and_keeps_one_that_has_no_rule() {
    let scene = configured(Scene::new().await, RULES);
    let stored = |name| {
        rawdoc! {"name": name, "abbs": [], "source": [], "other": {"$oid": "x"},
        "first_seen": {"$date": "2022-01-01T00:00:00Z"}}
    };
    let companies = scene.companies().clone_with_type::<RawDocumentBuf>();
    companies
        .insert_many(["lone", "twin", "twin"].map(stored))
        .await
        .unwrap();
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let found: Vec<_> = companies
        .find(doc! {})
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap();
    assert_eq!(found.len(), 2);
    for document in found {
        assert_eq!(
            document.get_datetime("first_seen").unwrap(),
            day("2022-01-01")
        );
        assert_eq!(
            document.get_document("other").unwrap(),
            &*rawdoc! {"$oid": "x"}
        );
    }
}

#[tokio::test]
async fn an_empty_source_list_is_no_conflict_with_a_stored_text() {
    let scene = Scene::new().await;
    let stored = doc! {"name": "a", "abbs": [], "source": "site"};
    scene.companies().insert_one(stored).await.unwrap();
    scene
        .ingest([json!({"name": "a", "abbs": ["x"], "source": []})])
        .await;
    assert_eq!(scene.rejects().await, []);
    assert_eq!(
        scene.documents().await[0].get("abbs"),
        Some(&vec!["x"].into())
    );
}

#[tokio::test]
async fn show_tells_a_date_from_a_look_alike() {
    let scene = Scene::new().await;
    let stored = doc! {"name": "a", "real": at(0), "fake": {"$date": "1970-01-01T00:00:00Z"}};
    scene.companies().insert_one(stored).await.unwrap();
    let row = scene.run(&["show", "--json", "a"]).await.rows().remove(0);
    assert_eq!(row["real"], json!({"$date": "1970-01-01T00:00:00Z"}));
    assert_eq!(row["fake"], json!({"$literal": row["real"]}));
}
