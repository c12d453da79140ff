//! `record.merge` and `record.timestamps`, as the server applies them.

use fastrand::Rng;
use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, Document, doc};
use serde_json::{Value, json};

use crate::multi_updates::{start_profiling, statements};
use crate::racing::Racers;
use crate::support::{Scene, assert_mentions};

pub const RULES: &str = r#"
[record.merge]
phones = "union"
address = "newest"
credit_code = "first"
"contact.email" = "newest"
first_seen = { rule = "min", type = "date" }
staff = { rule = "max", type = "number" }
abbs = { rule = "newest", empty = "ignore" }
"#;

pub fn configured(mut scene: Scene, toml: &str) -> Scene {
    scene.set_config(toml);
    scene
}

pub fn at(seconds: i64) -> DateTime {
    DateTime::from_millis(seconds * 1000)
}

pub fn day(text: &str) -> DateTime {
    DateTime::parse_rfc3339_str(format!("{text}T00:00:00Z")).unwrap()
}

#[tokio::test]
async fn each_field_follows_its_rule_folded_or_one_by_one() {
    for batch_size in ["1", "500"] {
        let scene = configured(Scene::new().await, RULES).with("worker.batch_size", batch_size);
        let records = json!([
            {"name": "a", "observed_at": 20, "abbs": ["x"], "phones": "1", "address": "$source",
             "contact": {"email": "new@a"}, "first_seen": "2023/5/1", "staff": "9"},
            {"name": "a", "observed_at": 10, "phones": ["2", 3, "1", null], "address": "old",
             "credit_code": "first", "first_seen": {"$date": "2020-01-02T00:00:00Z"}, "staff": 10},
            {"name": "a", "observed_at": 30, "abbs": [], "address": " ", "credit_code": "second",
             "contact": {"email": null}, "first_seen": "2999-01-01", "staff": 9.5},
            {"name": "b", "contact.email": "flat@b"},
        ]);
        let bad = [
            ("first_seen", json!("01/02/2023")),
            ("first_seen", json!(20_230_501)),
            ("staff", json!("1,000")),
        ];
        let bad = bad.map(|(field, value)| json!({"name": "c", field: value}));
        scene.ingest([records].into_iter().chain(bad)).await;
        let a = doc! {
            "name": "a", "abbs": ["x"], "source": [], "abbs_observed_at": at(20),
            "phones": ["1", "2", 3], "address": "$source", "address_observed_at": at(20),
            "credit_code": "first", "contact": {"email": "new@a", "email_observed_at": at(20)},
            "first_seen": day("2020-01-02"), "staff": 10,
        };
        let b = doc! {"name": "b", "abbs": [], "source": [], "contact": {"email": "flat@b"}};
        assert_eq!(scene.documents().await, [a, b]);
        let rejects = scene.rejects().await;
        for ((_, why), field) in rejects.iter().zip_eq(["first_seen", "first_seen", "staff"]) {
            assert_mentions(why, &["invalid", field]);
        }
    }
}

/// Few values of many types, so that ties and repeats are common. Some look like expressions.
pub fn random_value(random: &mut Rng, rule: &Value) -> Value {
    let choices = match rule["type"].as_str() {
        Some("date") => {
            json!(["2020-01-01", "2021/6/1", 1_600_000_000, {"$date": "1969-01-01T00:00:00Z"}])
        }
        Some(_) => json!([
            -1,
            "2",
            2.5,
            9_007_199_254_740_993_i64,
            "9007199254740992.0"
        ]),
        None => json!(["$source", "B", "\u{ff5e}", "\u{1f600}", 1, 2.5, true, [], [1, "a"], [[2]],
            {"$add": [1]}, {"a.b": 1}, {"a": 2, "b": null}, {"b": 1}, null]),
    };
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

#[tokio::test]
async fn under_random_rules_the_server_agrees_with_the_merge_in_memory() {
    for seed in 0..4 {
        let mut random = Rng::with_seed(seed);
        let mut kinds = [
            json!({"rule": "newest"}),
            json!({"rule": "newest", "empty": "ignore"}),
            json!({"rule": "union"}),
            json!({"rule": "union", "type": "number"}),
            json!({"rule": "first"}),
            json!({"rule": "first", "empty": "ignore"}),
            json!({"rule": "min", "type": "date"}),
            json!({"rule": "max", "type": "number"}),
        ];
        random.shuffle(&mut kinds);
        let table: Vec<_> = ["a", "b", "c", "d", "e.f", "e.g", "e.h.i", "j"]
            .into_iter()
            .zip(kinds)
            .collect();
        // Each record has a new source, or its stamps would be written only along with another's.
        // Every seventh name has the same fields, so that some share a multi-update.
        let record = |random: &mut Rng, name: usize, step| {
            let stamp = (step < name % 7).then(|| random.u32(1..4));
            let mut presence = Rng::with_seed(seed * 100 + (step * 7 + name % 7) as u64);
            let mut record =
                json!({"name": name.to_string(), "observed_at": stamp, "source": step});
            for (field, rule) in &table {
                record[field] = if presence.bool() {
                    random_value(random, rule)
                } else {
                    Value::Null
                };
            }
            record
        };
        let mut step = |step| {
            (0..280)
                .map(|name| record(&mut random, name, step))
                .collect_vec()
        };
        let steps = (0..6).map(&mut step).collect_vec();

        let mut results = Vec::new();
        // All at once is folded into inserts, and step by step is done by the server.
        for steps_at_once in [6, 1] {
            let mut scene = Scene::new()
                .await
                .with("record.timestamps", ["true", "false"][seed as usize % 2]);
            for (field, rule) in &table {
                for (option, value) in rule.as_object().unwrap() {
                    scene.set(
                        &format!("record.merge.{field}.{option}"),
                        value.as_str().unwrap(),
                    );
                }
            }
            start_profiling(&scene).await;
            let worker = scene.worker().await;
            for (sent, chunk) in steps.chunks(steps_at_once).enumerate() {
                scene.publish([json!(chunk.concat())]).await;
                worker.acks(sent + 1).await;
            }
            assert_eq!(scene.rejects().await, []);
            let inserted = worker.metric("records_total{outcome=\"inserted\"}").await;
            assert_eq!(inserted, 280);
            assert!(steps_at_once > 1 || statements(&scene, true).await > 0);
            results.push(without_timestamps(scene.documents().await));
        }
        for (in_memory, on_server) in results[0].iter().zip_eq(&results[1]) {
            assert_eq!(in_memory, on_server, "seed {seed}");
        }
    }
}

pub fn without_timestamps(mut documents: Vec<Document>) -> Vec<Document> {
    for document in &mut documents {
        document.remove("created_at");
        document.remove("updated_at");
    }
    documents
}

/// Three sites crawl the same companies, and three replicas get each record three times, shuffled.
pub async fn three_sites_on_three_replicas(scene: Scene) {
    let scene = configured(scene, RULES).with("worker.prefetch", "20");
    let record = |(number, site): (i64, i64)| {
        let mut record = json!({
            "name": format!("{number:03}"), "source": format!("site {site}"),
            "observed_at": 1 + (number + site) % 3, "abbs": [site.to_string()],
            "phones": [format!("{}", site / 2)], "first_seen": 2_000_000 - site, "staff": site,
        });
        match site {
            0 => record["credit_code"] = number.into(),
            _ => record["contact"] = json!({"email": format!("{site}@example")}),
        }
        record
    };
    let records = (0..150).cartesian_product(0..3).map(record).collect_vec();
    let mut messages = [&records[..], &records, &records].concat();
    Rng::with_seed(4).shuffle(&mut messages);
    let racers = Racers::start(&scene).await;
    racers.publish(messages).await;
    racers.drain().await;

    for (mut document, number) in scene.documents().await.into_iter().zip_eq(0..150_i32) {
        for list in ["source", "phones"] {
            document
                .get_array_mut(list)
                .unwrap()
                .sort_by_key(Bson::to_string);
        }
        let stamp = |site: &i32| at((1 + (number + site) % 3).into());
        let [newest, with_email] = [0, 1].map(|first| (first..3).max_by_key(stamp).unwrap());
        let expected = doc! {
            "name": format!("{number:03}"), "abbs": [newest.to_string()], "abbs_observed_at": at(3),
            "source": ["site 0", "site 1", "site 2"], "phones": ["0", "1"], "credit_code": number,
            "contact": {"email": format!("{with_email}@example"), "email_observed_at": stamp(&with_email)},
            "first_seen": at(1_999_998), "staff": 2,
        };
        assert_eq!(document, expected);
    }
}

#[tokio::test]
async fn shuffled_and_repeated_records_of_three_sites_give_the_same_documents() {
    three_sites_on_three_replicas(Scene::new().await).await;
}

#[tokio::test]
async fn updated_at_moves_only_when_a_value_changes() {
    let scene = configured(Scene::new().await, RULES).with("record.timestamps", "true");
    let long_ago = doc! {"name": "old", "abbs": ["x"], "source": [], "updated_at": at(1)};
    scene
        .companies()
        .insert_many([long_ago, doc! {"name": "older", "abbs": ["x"]}])
        .await
        .unwrap();
    let worker = scene.worker().await;
    let mut sent = 0;
    let mut times_after = async |message: Value, name: &str| {
        scene.publish([message]).await;
        sent += 1;
        worker.acks(sent).await;
        let document = scene
            .companies()
            .find_one(doc! {"name": name})
            .await
            .unwrap()
            .unwrap();
        ["created_at", "updated_at"]
            .map(|field| document.get(field).map(|time| *time.as_datetime().unwrap()))
    };
    let same = |name, stamp| json!({"name": name, "abbs": ["x"], "observed_at": stamp});
    assert_eq!(
        times_after(same("old", 5), "old").await,
        [None, Some(at(1))]
    );
    assert_eq!(times_after(same("older", 5), "older").await, [None, None]);
    let stale = json!({"name": "old", "abbs": ["y"], "observed_at": 4});
    assert_eq!(times_after(stale, "old").await, [None, Some(at(1))]);
    let [created, updated] = times_after(json!({"name": "old", "phones": "1"}), "old").await;
    assert!(created.is_none() && updated > Some(at(1)));

    let [created, updated] = times_after(json!({"name": "new"}), "new").await;
    assert!(created.is_some() && created == updated);
    // Under a validator, two values for one name go as upserts.
    let validator = doc! {"collMod": "companies", "validator": {"name": {"$exists": true}}};
    scene.database.run_command(validator).await.unwrap();
    worker.stop().await;
    scene
        .ingest([json!([{"name": "upsert", "abbs": "1"}, {"name": "upsert", "abbs": "2"}])])
        .await;
    let upserted = scene.documents().await.remove(3);
    assert!(
        upserted.get_datetime("created_at").unwrap()
            <= upserted.get_datetime("updated_at").unwrap()
    );
}

#[tokio::test]
async fn an_export_that_is_published_again_gives_the_same_values_types_and_stamps() {
    let scene = configured(Scene::new().await, RULES).with("record.timestamps", "true");
    scene
        .ingest([
            json!({"name": "a", "abbs": ["x"], "source": "s", "observed_at": 1, "phones": [1, {"n": 2.0}]}),
            json!({"name": "a", "address": {"no": 5_000_000_000_i64}, "observed_at": 2, "staff": 3.0}),
            json!({"name": "a", "contact": {"email": "e"}, "first_seen": "1950-01-01"}),
            json!({"name": "b", "address": "y", "observed_at": 7}),
        ])
        .await;
    let original = scene.documents_with_all_stamps().await;
    for is_canonical in [false, true] {
        let export = |document: &Document| extended_json(document.into(), is_canonical).to_string();
        let copy = configured(Scene::new().await, RULES).with("record.extra", "false");
        let file = copy.file("export.json", original.iter().map(export).join("\n"));
        assert_eq!(
            copy.run(&["publish", "--dry-run", &file])
                .await
                .exits(0)
                .rows()
                .len(),
            4
        );
        copy.run(&["publish", &file]).await.exits(0);
        copy.ingest([]).await;
        assert_eq!(
            copy.documents_with_all_stamps().await,
            without_timestamps(original.clone())
        );
    }
}

/// As mongoexport writes it, by default or with `--jsonFormat=canonical`.
fn extended_json(value: Bson, is_canonical: bool) -> Value {
    let inner = |value| extended_json(value, is_canonical);
    match value {
        Bson::Document(fields) => fields.into_iter().map(|(f, v)| (f, inner(v))).collect(),
        Bson::Array(entries) => entries.into_iter().map(inner).collect(),
        Bson::DateTime(time) if !is_canonical && time >= at(0) => {
            json!({"$date": time.try_to_rfc3339_string().unwrap()})
        }
        Bson::Int32(number) if is_canonical => json!({"$numberInt": number.to_string()}),
        Bson::Int64(number) if is_canonical => json!({"$numberLong": number.to_string()}),
        Bson::Double(number) if is_canonical => json!({"$numberDouble": format!("{number:?}")}),
        other => json!(other),
    }
}
