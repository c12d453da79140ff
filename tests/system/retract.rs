//! `retract`.

use std::cell::Cell;

use itertools::Itertools;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::{DateTime, Document, doc};
use serde_json::{Value, json};

use crate::dedupe::{COPY, REMOVE, REPLACE, all, backups, restore};
use crate::merge_rules::{at, configured};
use crate::racing::Racers;
use crate::sources::{SETTINGS, comparable, one_by_one};
use crate::support::{Mongod, Scene, assert_mentions};

const JOBS: &str = "jobs.example";
const REGISTRY: &str = "registry.example";

pub fn said(name: &str, source: &str, time: u32, value: &str) -> Value {
    json!({"name": name, "source": source, "observed_at": time, "abbs": value, "city": value,
        "phones": value, "tags": value, "contact": {"email": value}})
}

/// For `--since`. It lies between two workers' writes if one has stopped and the next not started.
pub fn now() -> String {
    DateTime::now().try_to_rfc3339_string().unwrap()
}

pub async fn retract(scene: &Scene, arguments: &[&str]) -> Value {
    let arguments = [&["retract", "--apply", "--json"], arguments].concat();
    scene.run(&arguments).await.exits(0).rows().remove(0)
}

#[tokio::test]
async fn a_bad_crawl_is_reported_taken_back_and_can_be_restored_or_sent_again() {
    let [scene, never] = [Scene::new().await, Scene::new().await].map(|s| configured(s, SETTINGS));
    let good = [
        said("both", REGISTRY, 1, "good"),
        said("unseen", REGISTRY, 1, "good"),
    ];
    let bad =
        ["both", "invented", "annotated", "edited"].map(|name| said(name, JOBS, 2, "\u{1b}[2Jbad"));
    one_by_one(&never, good.clone()).await;
    one_by_one(&scene, good.into_iter().chain(bad)).await;
    for (name, edit) in [
        ("annotated", doc! {"$set": {"contact.owner": "us"}}),
        (
            "edited",
            doc! {"$set": {"city": "by hand"}, "$push": {"phones": "by hand"}},
        ),
        ("both", doc! {"$set": {"updated_at": at(1)}}),
    ] {
        scene
            .companies()
            .update_one(doc! {"name": name}, edit)
            .await
            .unwrap();
    }
    let before = all(&scene, "companies").await;

    let report = scene.run(&["retract", JOBS]).await.exits(0).stdout;
    let lines = [
        "would be taken back from 4 companies",
        "city: 1 value replaced, 2 removed",
        r#""both"  city: "\u001b[2Jbad" -> "good""#,
        "1 company moved to the backup, for lack of any other source\n    \"invented\"",
    ];
    assert_mentions(&report, &lines);
    assert!(!report.contains('\u{1b}'));
    assert_eq!(all(&scene, "companies").await, before);
    assert!(backups(&scene).await.is_empty());

    let summary = retract(&scene, &[JOBS]).await;
    assert_eq!([&summary["changed"], &summary["removed"]], [3, 1]);
    let mut expected = comparable(&never, false).await;
    expected.extend([
        doc! {"name": "annotated", "abbs": [], "source": [], "contact": {"owner": "us"}, "by_source": {}},
        doc! {"name": "edited", "abbs": [], "source": [], "city": "by hand", "phones": ["by hand"], "by_source": {}},
    ]);
    expected.sort_by_key(|document| document.get_str("name").unwrap().to_owned());
    assert_eq!(comparable(&scene, false).await, expected);
    let unmoved = scene
        .companies()
        .count_documents(doc! {"updated_at": at(1)})
        .await;
    assert_eq!(unmoved.unwrap(), 0);
    let again = scene.run(&["retract", JOBS, "--apply"]).await.exits(0);
    assert_mentions(&again.stdout, &["Nothing to take back"]);

    one_by_one(&scene, [said("both", JOBS, 2, "fixed")]).await;
    assert_eq!(scene.documents().await[1].get_str("city").unwrap(), "fixed");
    restore(&scene).await;
    assert_eq!(all(&scene, "companies").await, before);
}

#[tokio::test]
async fn field_name_and_since_narrow_it_and_what_is_unknown_exits_2() {
    let scene = configured(Scene::new().await, SETTINGS);
    let old = |name: &str, by_source: Option<Document>| {
        let id = ObjectId::from_parts(1000, [0; 5], [0, 0, name.len() as u8]);
        let mut old = doc! {"_id": id, "name": name, "abbs": [], "source": [JOBS], "city": "old"};
        old.extend(
            by_source.map(|said| ("by_source".to_owned(), doc! {"jobs_example": said}.into())),
        );
        old
    };
    let remembered = || Some(doc! {"city": "old", "changed_at": at(1000)});
    let stored = [
        old("adopted", None),
        old("before", None),
        old("calm", remembered()),
        old("recrawled", remembered()),
    ];
    scene.companies().insert_many(stored).await.unwrap();
    let names = ["adopted", "invented", "recrawled"];
    one_by_one(&scene, names.map(|name| said(name, JOBS, 2, "bad"))).await;
    let cities = async || {
        let documents = scene.documents().await;
        documents
            .iter()
            .map(|d| d.get_str("city").unwrap_or("-"))
            .join(" ")
    };
    assert_eq!(cities().await, "bad old old bad bad");

    for (arguments, known) in [
        (
            &["news.example"][..],
            "manual, registry.example, jobs.example, other",
        ),
        (&[JOBS, "--field", "note"], "abbs, industry, phones"),
        (&["other"], "--field"),
        (&[JOBS, "--since", "2999-01-01"], "future"),
        (&[JOBS, "--since", "yesterday"], "2026-03-01T14:00:00Z"),
    ] {
        let refusal = scene
            .run(&[&["retract", "--apply"], arguments].concat())
            .await;
        assert_mentions(&refusal.exits(2).stderr, &[known]);
    }
    retract(&scene, &[JOBS, "--field", "city", "--name", " invented "]).await;
    assert_eq!(cities().await, "bad old old - bad");
    let invented = &scene.documents().await[3];
    assert_eq!(invented.get_array("source").unwrap(), &[JOBS.into()]);
    assert_eq!(invented.get_array("tags").unwrap(), &["bad".into()]);

    let summary = retract(&scene, &[JOBS, "--since", "2020-01-01"]).await;
    assert_eq!([&summary["removed"], &summary["not_remembered"]], [1, 1]);
    assert_eq!(cities().await, "old old old old");
    retract(&scene, &["other", "--field", "city"]).await;
    assert_eq!(cities().await, "- old old old");
}

#[tokio::test]
async fn what_another_source_says_at_any_write_is_kept_also_after_a_kill() {
    for (write, is_killed) in [COPY, REPLACE, REMOVE]
        .into_iter()
        .cartesian_product([false, true])
    {
        let [mut scene, never] =
            [Scene::new().await, Scene::new().await].map(|s| configured(s, SETTINGS));
        let first = said("both", "manual", 1, "good");
        let bad = ["both", "invented"].map(|name| said(name, JOBS, 5, "bad"));
        let worker = scene.worker().await;
        scene.publish([json!([first, bad[0], bad[1]])]).await;
        worker.acks(1).await;

        let network = scene.proxy_mongo().await;
        network.hold(write);
        let mut running = scene.spawn(&["retract", JOBS, "--apply"]);
        network.is_holding().await;
        // The company has these values already, but from the source that is being retracted.
        let meanwhile = ["both", "invented"].map(|name| said(name, REGISTRY, 2, "bad"));
        scene.publish([json!(meanwhile)]).await;
        worker.acks(2).await;
        if is_killed {
            running.kill().await;
            network.heal();
            let unlock = scene.run(&["lock", "break", "company-worker/dedupe/companies"]);
            unlock.await.exits(0);
            running = scene.spawn(&["retract", JOBS, "--apply"]);
        }
        network.heal();
        running.output().await.exits(0);
        one_by_one(&never, [first, json!(meanwhile)]).await;
        assert_eq!(
            comparable(&scene, true).await,
            comparable(&never, true).await
        );
    }
}

#[tokio::test]
async fn a_company_is_copied_again_only_if_the_source_itself_has_said_more() {
    for (source, copies) in [(REGISTRY, &["bad"][..]), (JOBS, &["bad", "later"])] {
        let mut scene = configured(Scene::new().await, SETTINGS);
        let worker = scene.worker().await;
        let first = [said("a", "manual", 1, "good"), said("a", JOBS, 2, "bad")];
        scene.publish([json!(first)]).await;
        worker.acks(1).await;

        let network = scene.proxy_mongo().await;
        network.hold(REPLACE);
        let running = scene.spawn(&["retract", JOBS, "--apply"]);
        network.is_holding().await;
        scene.publish([said("a", source, 3, "later")]).await;
        worker.acks(2).await;
        network.heal();
        running.output().await.exits(0);

        let city = |company: &Document| company.get_str("city").unwrap().to_owned();
        let left = if source == JOBS { "good" } else { "later" };
        assert_eq!(city(&scene.documents().await[0]), left);
        let mut copied = Vec::new();
        for backup in backups(&scene).await.iter().sorted() {
            copied.extend(all(&scene, backup).await.iter().map(city));
        }
        assert_eq!(copied, copies);
    }
}

#[tokio::test]
async fn a_company_that_is_given_up_is_not_counted_as_taken_back() {
    let mut scene = configured(Scene::new().await, SETTINGS);
    let records = |name| [said(name, "manual", 1, "good"), said(name, JOBS, 2, "bad")];
    one_by_one(&scene, [json!(["busy", "calm"].map(records).concat())]).await;

    let network = scene.proxy_mongo().await;
    network.hold(REPLACE);
    let running = scene.spawn(&["retract", JOBS, "--apply", "--json"]);
    let spoiling_every_try = async {
        for time in 1..1000 {
            network.is_holding().await;
            let change = doc! {"$set": {"by_source.jobs_example.changed_at": at(time)}};
            let companies = scene.companies();
            companies
                .update_one(doc! {"name": "busy"}, change)
                .await
                .unwrap();
            network.hold(REPLACE);
        }
    };
    let output = tokio::select! {
        output = running.output() => output.exits(1),
        () = spoiling_every_try => panic!("it never gives up"),
    };
    assert_mentions(&output.stderr, &["gave up on 1 company"]);
    let summary = &output.rows()[0];
    let counts = ["companies", "changed", "given_up"].map(|count| &summary[count]);
    assert_eq!(counts, [1, 1, 1]);
    let sample = json!({"key": ["calm"], "field": "city", "before": "bad", "after": "good"});
    assert_eq!(
        summary["fields"]["city"],
        json!({"restored": 0, "replaced": 1, "removed": 0, "unknown": 0, "samples": [sample]})
    );
}

#[tokio::test]
async fn a_run_that_cannot_back_up_reports_nothing_as_taken_back() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = configured(Scene::on_mongo(mongod.url()).await, SETTINGS);
    one_by_one(&scene, [said("a", JOBS, 1, "bad")]).await;
    let before = all(&scene, "companies").await;

    let denied = doc! {"failCommands": ["insert"], "errorCode": 13};
    mongod.fail("failCommand", Some(denied)).await;
    let output = scene.run(&["retract", JOBS, "--apply", "--json"]).await;
    let summary = &output.exits(1).rows()[0];
    assert_eq!([&summary["companies"], &summary["changed"]], [0, 0]);
    assert_eq!(all(&scene, "companies").await, before);
}

#[tokio::test]
async fn a_retraction_between_a_workers_read_and_its_write_takes_no_other_sources_entry() {
    let mut scene = configured(Scene::new().await, SETTINGS);
    let tagged =
        |source, tag| json!({"name": "a", "source": source, "tags": tag, "founded": "2001-01-01"});
    one_by_one(
        &scene,
        [
            tagged(JOBS, "shared"),
            json!({"name": "a", "source": REGISTRY}),
        ],
    )
    .await;
    let retract = scene.command(&["retract", JOBS, "--apply"]);
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.hold(b"shared");
    scene.publish([tagged(REGISTRY, "shared")]).await;
    network.is_holding().await;
    crate::support::Process::spawn(retract)
        .output()
        .await
        .exits(0);
    network.heal();
    worker.acks(1).await;
    let stored = &scene.documents().await[0];
    assert_eq!(stored.get_array("tags").unwrap(), &["shared".into()]);
    assert!(stored.contains_key("founded"));
}

/// Two sources go on crawling the same companies, while a third is retracted twice over. With
/// `keeps_first`, only the second of its two crawls is.
pub async fn beside_three_replicas(scene: Scene, keeps_first: bool) {
    const COMPANIES: u32 = 150;
    let scene = configured(scene, SETTINGS).with("worker.prefetch", "20");
    let never = configured(Scene::new().await, SETTINGS);
    let crawl = |source: &'static str, time: u32| {
        (0..COMPANIES).map(move |n| said(&n.to_string(), source, time, &time.to_string()))
    };
    let first = json!(crawl(JOBS, 900).collect_vec());
    scene.ingest([first.clone()]).await;
    let since = now();
    let options = [JOBS, "--since", &since];
    let options = if keeps_first {
        &options[..]
    } else {
        &options[..1]
    };
    scene.ingest([json!(crawl(JOBS, 1000).collect_vec())]).await;
    let racers = Racers::start(&scene).await;

    let (is_done, mut sent) = (
        Cell::new(false),
        Vec::from_iter(keeps_first.then_some(first)),
    );
    let crawling = async {
        for time in 1.. {
            let records = crawl([REGISTRY, "manual"][time as usize % 2], time).collect_vec();
            racers.publish(records.clone()).await;
            racers.have_taken_all().await;
            sent.push(json!(records));
            if is_done.get() {
                break;
            }
        }
    };
    let retracting = async {
        racers.workers[0].acks(1).await;
        let first = scene.spawn(&[&["retract", "--apply"], options].concat());
        crate::support::until("it has begun", async || !backups(&scene).await.is_empty()).await;
        first.kill().await;
        scene
            .run(&["lock", "break", "company-worker/dedupe/companies"])
            .await;
        retract(&scene, options).await;
        is_done.set(true);
    };
    tokio::join!(crawling, retracting);
    racers.drain().await;
    never.ingest(sent).await;
    assert_eq!(
        comparable(&scene, true).await,
        comparable(&never, true).await
    );
}

#[tokio::test]
async fn beside_three_replicas_it_loses_nothing_that_another_source_says() {
    beside_three_replicas(Scene::new().await, false).await;
}

#[tokio::test]
async fn beside_three_replicas_it_restores_and_loses_nothing_that_another_source_says() {
    beside_three_replicas(Scene::new().await, true).await;
}
