//! Properties of `record.sources` under random rules and records, on a real server.

use fastrand::Rng;
use itertools::Itertools;
use mongodb::bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::merge_rules::random_value;
use crate::multi_updates::{start_profiling, statements};
use crate::retract::{now, retract};
use crate::sources::{comparable, one_by_one};
use crate::support::{Scene, assert_mentions};

const LISTED: [&str; 3] = ["a.example", "58", "c"];

/// Rules for eight fields. With `derives`, some have `prefer`, and two are `current`.
fn random_table(random: &mut Rng, derives: bool) -> Vec<(&'static str, Value)> {
    let last = json!({"rule": if derives { "current" } else { "first" }});
    let mut kinds = [
        json!({"rule": "newest"}),
        json!({"rule": "newest"}),
        json!({"rule": "newest", "empty": "ignore"}),
        json!({"rule": "union"}),
        json!({"rule": "min", "type": "date"}),
        json!({"rule": "max", "type": "number"}),
        last.clone(),
        last,
    ];
    for kind in &mut kinds {
        let mut prefer = LISTED;
        random.shuffle(&mut prefer);
        if derives && random.bool() {
            kind["prefer"] = prefer[..random.usize(1..3)].join(",").into();
        }
    }
    random.shuffle(&mut kinds);
    ["a", "b", "c", "d", "e.f", "e.g", "e.h.i", "j"]
        .into_iter()
        .zip(kinds)
        .collect()
}

/// Six records for each of 70 names. Every seventh name has the same source and fields in a step,
/// so that some share a multi-update. A name's times all differ, since arrival would decide a tie.
fn random_steps(random: &mut Rng, table: &[(&str, Value)], stamped_share: f64) -> Vec<Vec<Value>> {
    let base = random.u32(..) as u64;
    let mut record = |name: u64, step: u64| {
        let mut shape = Rng::with_seed(base + step * 7 + name % 7);
        let stamp = (shape.f64() < stamped_share).then(|| random.u64(1..4) * 10 + step);
        let source = shape.choice(LISTED.iter().chain(&["unlisted"]).collect_vec());
        let mut record = json!({"name": name.to_string(), "observed_at": stamp, "source": source});
        for (field, rule) in table.iter().filter(|_| shape.bool()) {
            record[field] = match rule["type"].is_null() && random.u8(..5) == 0 {
                true => json!([]),
                false => random_value(random, rule),
            };
        }
        record
    };
    (0..6)
        .map(|step| (0..70).map(|name| record(name, step)).collect())
        .collect()
}

async fn with_table(table: &[(&str, Value)], sources: &[&str]) -> Scene {
    let mut scene = Scene::new()
        .await
        .with("record.sources", &sources.join(","));
    scene.set("record.timestamps", "true");
    for (field, rule) in table {
        for (option, value) in rule.as_object().unwrap() {
            scene.set(
                &format!("record.merge.{field}.{option}"),
                value.as_str().unwrap(),
            );
        }
    }
    scene
}

#[tokio::test]
async fn under_random_rules_the_setting_alone_changes_no_other_field() {
    for seed in 0..2 {
        let random = &mut Rng::with_seed(seed);
        let table = random_table(random, false);
        let mut steps = random_steps(random, &table, 0.6);
        // An untimed record that is news only to its source moves stamps only under the setting.
        // So each is news to the company, but in the last step, which is to have repeats.
        for (step, records) in steps.iter_mut().enumerate() {
            for record in records.iter_mut().filter(|r| r["observed_at"].is_null()) {
                match step {
                    5 => record["observed_at"] = 20.into(),
                    _ => record["steps"] = step.into(),
                }
            }
        }
        let mut results = Vec::new();
        for sources in [&LISTED[..], &[]] {
            let scene = with_table(&table, sources)
                .await
                .with("record.merge.steps", "union");
            one_by_one(&scene, steps[..5].iter().map(|step| json!(step))).await;
            let reset = doc! {"$set": {"updated_at": DateTime::MIN}};
            scene.companies().update_many(doc! {}, reset).await.unwrap();
            one_by_one(&scene, [json!(steps[5])]).await;
            let unmoved = scene
                .companies()
                .distinct("name", doc! {"updated_at": DateTime::MIN})
                .await;
            let mut documents = comparable(&scene, false).await;
            documents.iter_mut().for_each(|d| _ = d.remove("by_source"));
            results.push((documents, unmoved.unwrap()));
        }
        assert_eq!(results[0], results[1], "seed {seed}");
    }
}

/// `retract` and `dedupe` compute in memory, so this also shows that the server agrees with them.
#[tokio::test]
async fn under_random_rules_order_does_not_matter_and_a_retraction_equals_never_sending() {
    for seed in 0..3 {
        let random = &mut Rng::with_seed(seed);
        let table = random_table(random, true);
        let mut steps = random_steps(random, &table, 1.0);
        let assert_same = async |ours: &Scene, theirs: &Scene| {
            let theirs = comparable(theirs, true).await;
            for (ours, theirs) in comparable(ours, true).await.iter().zip_eq(&theirs) {
                assert_eq!(ours, theirs, "seed {seed}");
            }
        };
        let scene = with_table(&table, &LISTED).await;
        start_profiling(&scene).await;
        one_by_one(&scene, steps.iter().map(|step| json!(step))).await;
        assert!(statements(&scene, true).await > 0);
        assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);

        let mut shuffled = [steps.concat(), steps.concat()].concat();
        random.shuffle(&mut shuffled);
        let at_once = with_table(&table, &LISTED).await;
        one_by_one(&at_once, [json!(shuffled)]).await;
        assert_same(&scene, &at_once).await;

        let source = LISTED[seed as usize];
        scene.run(&["retract", source, "--apply"]).await.exits(0);
        steps
            .iter_mut()
            .for_each(|step| step.retain(|record| record["source"] != source));
        let never = with_table(&table, &LISTED).await;
        one_by_one(&never, steps.iter().map(|step| json!(step))).await;
        assert_same(&scene, &never).await;
    }
}

/// `dedupe` derives `prefer` and `current` in memory, and a repeat is skipped by the merge in memory.
#[tokio::test]
async fn under_random_rules_the_server_agrees_with_memory_on_unstamped_records() {
    let random = &mut Rng::with_seed(7);
    let mut table = random_table(random, true);
    table.push(("k", json!({"rule": "first", "prefer": "c,58"})));
    let steps = random_steps(random, &table, 0.0);
    let scene = with_table(&table, &LISTED).await;
    one_by_one(&scene, steps.iter().map(|step| json!(step))).await;
    assert_mentions(&scene.run(&["dedupe"]).await.stdout, &["Nothing to fix"]);
    start_profiling(&scene).await;
    one_by_one(&scene, [json!(steps[5])]).await;
    assert_eq!(
        statements(&scene, true).await + statements(&scene, false).await,
        0
    );
}

#[tokio::test]
async fn under_random_rules_retracting_since_a_time_equals_never_sending_what_came_after() {
    for (seed, source) in (10..).zip(LISTED) {
        let random = &mut Rng::with_seed(seed);
        let table = random_table(random, true);
        let mut steps = random_steps(random, &table, 1.0);
        let scene = with_table(&table, &LISTED).await;
        one_by_one(&scene, steps[..3].iter().map(|step| json!(step))).await;
        let since = now();
        one_by_one(&scene, steps[3..].iter().map(|step| json!(step))).await;
        let summary = retract(&scene, &[source, "--since", &since]).await;
        assert!(summary["companies"].as_u64().unwrap() > 0, "seed {seed}");
        assert_eq!(
            retract(&scene, &[source, "--since", &since]).await["companies"],
            0
        );

        for step in &mut steps[3..] {
            step.retain(|record| record["source"] != source);
        }
        let never = with_table(&table, &LISTED).await;
        one_by_one(&never, steps.iter().map(|step| json!(step))).await;
        let expected = comparable(&never, true).await;
        for (ours, theirs) in comparable(&scene, true).await.iter().zip_eq(&expected) {
            assert_eq!(ours, theirs, "seed {seed}");
        }
    }
}
