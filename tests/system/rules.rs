//! The `record.*` settings and `observed_at`, as the server applies them.

use itertools::Itertools;
use mongodb::bson::{DateTime, Document, doc};
use serde_json::{Value, json};

use crate::merge_rules::at;
use crate::racing::Racers;
use crate::support::{Scene, assert_mentions};

/// Few values, so that ties, stale records and repeats are common. The last two words sort
/// differently in UTF-8 and UTF-16.
fn random_record(random: &mut fastrand::Rng, name: usize) -> Value {
    let mut list = || -> Vec<_> {
        let words = ["a", "B", "$abbs", "\u{ff5e}", "\u{1f600}"];
        (0..random.usize(..3))
            .map(|_| words[random.usize(..words.len())])
            .collect()
    };
    json!({"name": format!("{name:03}"), "abbs": list(), "source": list(), "observed_at": random.u32(1..4)})
}

#[tokio::test]
async fn the_servers_update_agrees_with_the_fold_in_memory() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut untimed = 0;
    let mut record = |name| {
        let mut record = random_record(&mut random, name);
        record["city"] = [json!("$name"), json!(1), json!({"$ne": [1]})][random.usize(..3)].clone();
        record["size"] = random.u8(..2).into();
        let fields = record.as_object_mut().unwrap();
        fields.retain(|field, _| field == "name" || random.u8(..3) > 0);
        // With nothing new, its stamps would be written only along with another record's.
        if record["observed_at"].is_null() {
            untimed += 1;
            record["source"] = untimed.into();
        }
        record
    };
    let steps: Vec<Vec<_>> = (0..6)
        .map(|_| (0..150).map(&mut record).collect())
        .collect();

    for rule in ["newest", "union"] {
        let mut results = Vec::new();
        // All at once is mostly folded into inserts; step by step is all done by the server.
        for steps_at_once in [6, 3, 1] {
            let scene = Scene::new()
                .await
                .with("record.merge.city", "newest")
                .with("record.merge.size", "newest")
                .with("record.merge.abbs", rule);
            let worker = scene.worker().await;
            for (sent, chunk) in steps.chunks(steps_at_once).enumerate() {
                scene.publish([json!(chunk.concat())]).await;
                worker.acks(sent + 1).await;
            }
            assert_eq!(scene.rejects().await, []);
            results.push(scene.documents().await);
        }
        assert_eq!(results[0].len(), 150);
        assert_eq!(results[0], results[1]);
        assert_eq!(results[0], results[2]);
    }
}

#[tokio::test]
async fn stamped_records_shuffled_and_repeated_over_three_replicas_give_the_newest() {
    let mut random = fastrand::Rng::with_seed(3);
    // A name's times all differ, since arrival would decide a tie.
    let record = |n: usize| {
        let mut record = random_record(&mut random, n / 6);
        record["observed_at"] = (n + 1).into();
        record
    };
    let records: Vec<_> = (0..600).map(record).collect();
    let mut messages = [&records[..], &records, &records].concat();
    random.shuffle(&mut messages);
    let scene = Scene::new().await.with("worker.prefetch", "20");
    let racers = Racers::start(&scene).await;
    racers.publish(messages).await;
    racers.drain().await;

    let list = |record: &Value, field| -> Vec<String> {
        let entries: Vec<String> =
            serde_json::from_value(record.get(field).unwrap().clone()).unwrap();
        entries.into_iter().unique().collect()
    };
    let expected = records.chunks(6).map(|records| {
        let stamped = records
            .iter()
            .map(|r| (r["observed_at"].as_i64().unwrap(), list(r, "abbs")));
        let (seconds, abbs) = stamped.max().unwrap();
        let source = records
            .iter()
            .flat_map(|r| list(r, "source"))
            .sorted()
            .dedup()
            .collect_vec();
        let (name, stamp) = (
            records[0]["name"].as_str(),
            DateTime::from_millis(seconds * 1000),
        );
        doc! {"name": name, "abbs": abbs, "source": source, "abbs_observed_at": stamp}
    });
    let mut stored = scene.documents().await;
    for document in &mut stored {
        document
            .get_array_mut("source")
            .unwrap()
            .sort_by_key(|entry| entry.as_str().map(str::to_owned));
    }
    assert_eq!(stored, expected.collect_vec());
}

async fn one_by_one(scene: Scene, messages: impl IntoIterator<Item = Value>) -> Vec<Document> {
    let scene = scene.with("worker.batch_size", "1");
    scene.ingest(messages).await;
    assert_eq!(scene.rejects().await, []);
    scene.documents().await
}

#[tokio::test]
async fn only_a_value_that_is_sent_moves_its_stamp_and_stale_records_only_fill_gaps() {
    let documents = one_by_one(
        Scene::new()
            .await
            .with("record.merge.city", "newest")
            .with("record.merge.size", "newest"),
        [
            json!({"name": "a", "abbs": ["x"], "observed_at": 5, "city": "first"}),
            json!({"name": "a", "abbs": ["x"], "observed_at": 6}),
            json!({"name": "a", "observed_at": 9, "city": "newer"}),
            json!({"name": "a", "abbs": ["z"], "observed_at": 5, "city": "stale", "size": 1, "source": ["s"]}),
            json!({"name": "b", "abbs": ["x"], "observed_at": 5, "city": "first"}),
            json!({"name": "b", "abbs": ["untimed"]}),
            json!({"name": "b", "abbs": ["stale"], "observed_at": 6}),
        ],
    );
    let a = doc! {
        "name": "a", "abbs": ["x"], "source": ["s"], "abbs_observed_at": at(6),
        "city": "newer", "city_observed_at": at(9), "size": 1, "size_observed_at": at(5),
    };
    let b = doc! {"name": "b", "abbs": ["untimed"], "source": [], "city": "first", "city_observed_at": at(5)};
    assert_eq!(documents.await, [a, b]);
}

#[tokio::test]
async fn a_compound_key_with_renamed_fields_folded_width_and_united_abbs() {
    let mut scene = (Scene::new().await.with("record.key", "name, region"))
        .with("record.fields.name", "company")
        .with("record.fold_width", "true")
        .with("record.merge.abbs", "union");
    scene.file(
        "in.csv",
        "company,region,abbs\n甲（北京）,N,x\n甲(北京),Ｎ,y\n甲(北京),S,z\n",
    );
    scene.run(&["publish", "in.csv"]).await.exits(0);
    scene.set("worker.batch_size", "1");
    scene
        .ingest([
            json!({"company": "甲(北京)"}),
            json!({"company": "甲(北京)", "region": "S", "abbs": []}),
        ])
        .await;

    assert_mentions(&scene.rejects().await[0].1, &["invalid", "region"]);
    assert_eq!(scene.documents().await.len(), 2);
    for (region, abbs) in [("N", json!(["x", "y"])), ("S", json!(["z"]))] {
        assert_eq!(
            scene
                .run(&["show", "--json", "甲（北京）", region])
                .await
                .rows()[0]["abbs"],
            abbs
        );
    }
    assert!(
        scene
            .companies()
            .insert_one(doc! {"name": "甲(北京)", "region": "S"})
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_case_insensitive_collection_is_merged_exactly_and_such_an_index_refused() {
    let ignoring_case = doc! {"locale": "en", "strength": 2};
    let scene = Scene::new().await;
    scene
        .database
        .run_command(doc! {"create": "companies", "collation": &ignoring_case})
        .await
        .unwrap();
    let documents = one_by_one(
        scene,
        [
            json!({"name": "acme", "source": ["s"]}),
            json!({"name": "ACME", "source": ["s"], "abbs": ["X"], "observed_at": 1}),
            json!({"name": "acme", "source": ["S"]}),
            json!({"name": "ACME", "source": ["S"], "abbs": ["x"], "observed_at": 1}),
        ],
    );
    assert_eq!(
        documents.await,
        [
            doc! {"name": "ACME", "abbs": ["x"], "source": ["s", "S"], "abbs_observed_at": DateTime::from_millis(1000)},
            doc! {"name": "acme", "abbs": [], "source": ["s", "S"]},
        ]
    );

    let scene = Scene::new().await;
    let index =
        doc! {"key": {"name": 1}, "name": "loose", "unique": true, "collation": ignoring_case};
    scene
        .database
        .run_command(doc! {"createIndexes": "companies", "indexes": [index]})
        .await
        .unwrap();
    assert_mentions(
        &scene.run(&["run"]).await.exits(1).stderr,
        &["loose", "collation"],
    );
}
