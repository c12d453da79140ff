//! Earlier values, `$unset`, and companies that follow from their sources.

use mongodb::bson::{Document, doc};
use serde_json::{Value, json};

use crate::merge_rules::{at, configured};
use crate::retract::{now, retract, said};
use crate::sources::{SETTINGS, comparable, one_by_one};
use crate::support::{Scene, assert_mentions};

const JOBS: &str = "jobs.example";
const REGISTRY: &str = "registry.example";

async fn only_company(scene: &Scene) -> Document {
    let mut companies = scene.documents().await;
    assert_eq!(companies.len(), 1);
    companies.remove(0)
}

#[tokio::test]
async fn eighteen_recrawls_of_garbage_still_bring_the_good_values_back() {
    let scene = configured(Scene::new().await, SETTINGS);
    one_by_one(&scene, [said("a", JOBS, 1, "good")]).await;
    let (before, since) = (comparable(&scene, false).await, now());
    one_by_one(&scene, (2..20).map(|time| said("a", JOBS, time, "bad"))).await;
    let why = scene.run(&["show", "a", "--why"]).await.exits(0).stdout;
    assert_mentions(&why, &["\"good\"  until 20"]);

    let report = scene.run(&["retract", JOBS, "--since", &since]).await;
    let counts = "city: 0 values replaced, 0 removed, 1 restored, 0 no longer known";
    assert_mentions(
        &report.exits(0).stdout,
        &[counts, r#"city: "bad" -> "good""#],
    );
    retract(&scene, &[JOBS, "--since", &since]).await;
    assert_eq!(comparable(&scene, false).await, before);
}

#[tokio::test]
async fn a_value_that_is_no_longer_known_is_taken_away_and_counted_apart() {
    let scene = configured(Scene::new().await, SETTINGS).with("record.history", "1");
    one_by_one(
        &scene,
        [said("a", REGISTRY, 1, "theirs"), said("a", JOBS, 2, "good")],
    )
    .await;
    let since = now();
    one_by_one(
        &scene,
        [said("a", JOBS, 3, "bad"), said("a", JOBS, 4, "worse")],
    )
    .await;
    let city = &retract(&scene, &[JOBS, "--since", &since]).await["fields"]["city"];
    assert_eq!(
        [&city["unknown"], &city["restored"], &city["replaced"]],
        [1, 0, 0]
    );
    assert_eq!(
        only_company(&scene).await.get_str("city").unwrap(),
        "theirs"
    );
}

#[tokio::test]
async fn a_bad_crawl_on_documents_of_each_format_is_undone_exactly() {
    let scene = configured(Scene::new().await, SETTINGS);
    let first = doc! {"name": "1", "abbs": ["good"], "source": [JOBS], "city": "good"};
    let mut second = first.clone();
    second.extend(doc! {"name": "2", "city_observed_at": at(1), "tags": ["good"]});
    let mut third = second.clone();
    let own = doc! {"abbs": ["good"], "city": "good", "city_observed_at": at(1), "tags": ["good"], "changed_at": at(1)};
    third.extend(doc! {"name": "3", "by_source": {"jobs_example": own}});
    scene
        .companies()
        .insert_many([first, second, third])
        .await
        .unwrap();
    let companies = async || {
        let mut companies = comparable(&scene, false).await;
        for company in &mut companies {
            company.remove("by_source");
        }
        companies
    };
    let (before, since) = (companies().await, now());
    one_by_one(
        &scene,
        ["1", "2", "3"].map(|name| said(name, JOBS, 5, "bad")),
    )
    .await;
    assert_ne!(companies().await, before);
    retract(&scene, &[JOBS, "--since", &since]).await;
    assert_eq!(companies().await, before);
}

#[tokio::test]
async fn unset_removes_a_field_until_a_newer_record_and_is_invalid_under_other_rules() {
    for sources in ["", JOBS] {
        let scene = Scene::new().await.with("record.sources", sources);
        let scene = scene
            .with("record.merge.city", "newest")
            .with("record.merge.tags", "union");
        let record = |time: u32, field: &str, value: Value| json!({"name": "a", "source": JOBS, "observed_at": time, field: value});
        let unset = record(3, "$unset", json!(["city", "note"]));
        let (old, note) = (
            record(2, "city", "old".into()),
            record(2, "note", "old".into()),
        );
        one_by_one(&scene, [old.clone(), note.clone(), unset, old, note]).await;
        let company = only_company(&scene).await;
        assert!(!company.contains_key("city"), "{company}");
        assert!(!company.get_document("extra").unwrap().contains_key("note"));

        scene
            .ingest([
                record(4, "city", "new".into()),
                record(5, "$unset", json!(["tags"])),
            ])
            .await;
        assert_eq!(only_company(&scene).await.get_str("city").unwrap(), "new");
        assert_mentions(&scene.rejects().await[0].1, &["invalid", "tags"]);
    }
}

#[tokio::test]
async fn dedupe_makes_a_company_follow_changed_rules_but_leaves_an_edit_by_hand() {
    let mut scene = Scene::new()
        .await
        .with("record.sources", "manual,site")
        .with("record.prefer", "manual");
    for field in ["city", "staff", "owner"] {
        scene.set(&format!("record.merge.{field}.rule"), "newest");
    }
    let record = |source, time: u32, staff: u32| json!({"name": "a", "source": source, "observed_at": time, "city": source, "owner": source, "staff": staff});
    one_by_one(
        &scene,
        [
            record("manual", 1, 1),
            record("site", 2, 9),
            record("unlisted", 3, 5),
        ],
    )
    .await;
    assert_eq!(
        only_company(&scene).await.get_str("city").unwrap(),
        "manual"
    );
    let edit = doc! {"$set": {"owner": "by hand"}};
    scene.companies().update_one(doc! {}, edit).await.unwrap();

    scene.set("record.prefer", "");
    scene.set("record.merge.staff.rule", "max");
    scene.set("record.merge.staff.type", "number");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let company = scene.run(&["show", "a", "--json"]).await.rows().remove(0);
    assert_eq!(
        json!([company["city"], company["staff"], company["owner"]]),
        json!(["unlisted", 9, "by hand"])
    );
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
}

#[tokio::test]
async fn a_renamed_source_takes_its_subdocument_along() {
    let mut scene = configured(Scene::new().await, SETTINGS);
    one_by_one(
        &scene,
        [said("a", "manual", 1, "good"), said("a", JOBS, 2, "bad")],
    )
    .await;
    let file = scene.file(
        "c.csv",
        format!("field,from,to\nsource,{JOBS},{REGISTRY}\n"),
    );
    scene.set("record.corrections_file", &file);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    retract(&scene, &[REGISTRY]).await;
    let company = only_company(&scene).await;
    assert_eq!(company.get_str("city").unwrap(), "good");
    assert_eq!(company.get_document("by_source").unwrap().len(), 1);
}

#[tokio::test]
async fn a_merge_and_a_correction_before_the_retraction_keep_the_earlier_values() {
    let mut scene = configured(Scene::new().await, SETTINGS);
    one_by_one(&scene, [said("a", JOBS, 1, "good")]).await;
    let since = now();
    let tagged = json!({"name": "a", "source": JOBS, "tags": "typo"});
    one_by_one(&scene, [tagged, said("a - Home", JOBS, 2, "bad")]).await;
    let file = scene.file("c.csv", "field,from,to\nname,a - Home,a\ntags,typo,fixed\n");
    scene.set("record.corrections_file", &file);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
    retract(&scene, &[JOBS, "--since", &since]).await;
    let company = only_company(&scene).await;
    assert_eq!(company.get_str("city").unwrap(), "good");
    assert_eq!(company.get_array("tags").unwrap(), &["good".into()]);
}

#[tokio::test]
async fn a_removed_pin_gives_way_when_its_source_says_something_else() {
    let mut scene = configured(Scene::new().await, SETTINGS).with("record.prefer", "manual");
    one_by_one(
        &scene,
        [said("a", "manual", 1, "pin"), said("a", JOBS, 9, "newest")],
    )
    .await;
    scene.set("record.prefer", "");
    one_by_one(&scene, [said("a", "manual", 5, "another")]).await;
    assert_eq!(
        only_company(&scene).await.get_str("city").unwrap(),
        "newest"
    );
}
