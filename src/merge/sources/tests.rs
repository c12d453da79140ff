//! Properties of `by_source` under random rules, sources and records, in memory.

use fastrand::Rng;
use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, Document, RawArrayBuf, RawDocumentBuf, rawdoc};
use serde_json::{Value, json};

use super::Retraction;
use crate::merge::order::Ordered;
use crate::merge::tests::rules;
use crate::merge::{Record, Rules, fold, rule};

const LISTED: [&str; 3] = ["a.example", "b", "c"];
const FIELDS: [&str; 4] = ["abbs", "x", "y.z", "y.w"];

/// Settings under which any of `rule::ALL` can come up that `is_wanted`.
fn random_settings(
    random: &mut Rng,
    may_prefer: bool,
    is_wanted: fn(&rule::Rule) -> bool,
) -> Value {
    let mut merge = json!({});
    for name in FIELDS {
        let is_fit = |rule: &&rule::Rule| !(name == "abbs" && rule.compares_by_type());
        let choices = rule::ALL
            .iter()
            .filter(is_fit)
            .filter(|rule| is_wanted(rule));
        let rule = random.choice(choices.collect_vec()).unwrap();
        merge[name] = json!({"rule": rule.name()});
        if rule.compares_by_type() {
            merge[name]["type"] = "number".into();
        }
        let mut prefer = LISTED;
        random.shuffle(&mut prefer);
        if may_prefer && random.bool() {
            merge[name]["prefer"] = json!(prefer[..random.usize(1..3)]);
        }
    }
    json!({"merge": merge, "sources": LISTED})
}

/// Few values, so that ties, repeats and empty lists are common.
fn random_records(random: &mut Rng, rules: &Rules, stamped_share: f64) -> Vec<Record> {
    let mut record = |_| {
        let is_stamped = random.f64() < stamped_share;
        let observed_at = is_stamped.then(|| DateTime::from_millis(random.i64(0..4)));
        let mut record = Record::default();
        for (row, field) in rules.table.iter().enumerate() {
            let mut words = ["p", "q", "万"];
            random.shuffle(&mut words);
            let list: RawArrayBuf = words[random.usize(1..=3)..].iter().copied().collect();
            let value = match field.is_list() || field.value_type.is_none() && random.bool() {
                true => list.into(),
                false => random.i32(0..3).into(),
            };
            if field.is_remembered() && random.bool() {
                record.put(rules.update(row, value, observed_at));
            }
        }
        let source = random.choice(["a.example", "b", "c", "unlisted"]).unwrap();
        record.add_sources(&[source.into()], rules);
        record.find_speakers(rules);
        record
    };
    (0..10).map(&mut record).collect()
}

fn after<'a>(records: impl IntoIterator<Item = &'a Record>, rules: &Rules) -> RawDocumentBuf {
    let mut new = rawdoc! {"abbs": [], "source": []};
    if rules.sources.is_on() {
        new.append(super::BY_SOURCE, RawDocumentBuf::new());
    }
    let apply = |stored: RawDocumentBuf, record: &Record| record.apply(&stored, rules).unwrap();
    records.into_iter().fold(new, apply)
}

/// Without the worker's clock. With `sorts`, also without the order of any list.
fn comparable(stored: &RawDocumentBuf, sorts: bool) -> Document {
    fn clean(fields: &mut Document, sorts: bool) {
        fields.remove("changed_at");
        for (_, value) in fields.iter_mut() {
            match value {
                Bson::Document(inner) => clean(inner, sorts),
                Bson::Array(list) if sorts => list.sort_by_key(Bson::to_string),
                _ => {}
            }
        }
    }
    let mut fields = Document::try_from(stored).unwrap();
    clean(&mut fields, sorts);
    fields
}

fn for_many_seeds(check: impl Fn(&mut Rng, u64)) {
    (0..300).for_each(|seed| check(&mut Rng::with_seed(seed), seed));
}

fn ignores_arrival(rule: &rule::Rule) -> bool {
    rule.name() != "first"
}

#[test]
fn the_setting_alone_changes_no_other_field() {
    for_many_seeds(|random, seed| {
        let mut settings = random_settings(random, false, |rule| !rule.joins_sources);
        let with = rules(settings.clone());
        settings["sources"] = json!([]);
        let records = random_records(random, &with, 0.5);
        let mut stored = comparable(&after(&records, &with), false);
        stored.remove("by_source");
        let without = comparable(&after(&records, &rules(settings)), false);
        assert_eq!(stored, without, "seed {seed}");
    });
}

#[test]
fn a_repeat_changes_nothing_and_is_skipped_and_a_skip_loses_nothing() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, |_| true));
        let mut stored = after([], rules);
        for record in random_records(random, rules, 0.7) {
            let once = record.apply(&stored, rules).unwrap();
            let is_skipped = record.is_stored_in(&stored, rules);
            assert_eq!(is_skipped, once == stored, "seed {seed}");
            assert_eq!(record.apply(&once, rules).unwrap(), once, "seed {seed}");
            assert!(record.is_stored_in(&once, rules), "seed {seed}");
            stored = once;
        }
    });
}

#[test]
fn stamped_records_give_one_result_in_any_order_and_number_folded_or_not() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, ignores_arrival));
        let records = random_records(random, rules, 1.0);
        let mut shuffled = records.iter().chain(&records).collect_vec();
        random.shuffle(&mut shuffled);
        let (mut folded, mut rest) = (Vec::new(), &shuffled[..]);
        while !rest.is_empty() {
            let (record, count) = fold(rest, rules, false);
            folded.push(record);
            rest = &rest[count..];
        }
        let [ours, theirs] = [&records, &folded].map(|order| after(order, rules));
        assert_eq!(
            comparable(&ours, true),
            comparable(&theirs, true),
            "seed {seed}"
        );
    });
}

#[test]
fn a_retraction_equals_never_having_sent_those_records() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, ignores_arrival));
        let mut records = random_records(random, rules, 1.0);
        let stored = after(&records, rules);
        let name = random.choice(LISTED).unwrap();
        let row = random
            .choice([None, None, Some(0), Some(2), Some(3)])
            .unwrap();
        let retraction = Retraction {
            rules,
            source: rules.sources.named(name).unwrap(),
            rows: Vec::from_iter(row),
            since: None,
        };
        let retracted = retraction.apply(&stored).unwrap_or(stored);
        assert_eq!(retraction.apply(&retracted), None, "seed {seed}");

        let speakers = rules.sources.speakers([name].into_iter());
        records.retain(|record| record.speakers != speakers || row.is_some());
        for record in records.iter_mut().filter(|r| r.speakers == speakers) {
            record.updates.retain(|update| Some(update.row) != row);
        }
        let [ours, theirs] = [retracted, after(&records, rules)];
        assert_eq!(
            comparable(&ours, true),
            comparable(&theirs, true),
            "seed {seed}"
        );
        for field in rules.table.iter().filter(|field| field.rule.joins_sources) {
            assert!(!field.differs(&ours, &theirs), "seed {seed}");
        }
    });
}

#[test]
fn where_arrival_would_decide_a_stamp_wins_and_then_trust() {
    let merge = json!({"x": "newest", "y": "newest", "z": "first", "edited": "newest"});
    let rules = &rules(json!({"merge": merge, "sources": LISTED}));
    let time = DateTime::from_millis(1);
    let stored = rawdoc! {
        "x": "b", "y": "b", "z": "b", "edited": "by hand", "source": ["b", "unlisted"],
        "by_source": {
            "other": {"x": "other", "x_observed_at": time, "y": "other", "z": "other"},
            "b": {"x": "b", "y": "b", "z": "b", "edited": "b"},
            "c": {"x": "c", "y": "c", "z": "c", "edited": "c"},
        },
    };
    let retraction = Retraction {
        rules,
        source: rules.sources.named("b").unwrap(),
        rows: Vec::new(),
        since: None,
    };
    let mut left = comparable(&retraction.apply(&stored).unwrap(), false);
    left.remove("by_source");
    let expected = mongodb::bson::doc! {
        "x": "other", "x_observed_at": time, "y": "c", "z": "c", "edited": "by hand", "source": ["unlisted"],
    };
    assert_eq!(left, expected);
}

#[test]
fn a_value_that_came_back_converted_can_be_taken_back_too() {
    let merge = json!({"x": {"rule": "min", "type": "number"}});
    let rules = &rules(json!({"merge": merge, "sources": LISTED}));
    let without = |name, stored: &RawDocumentBuf| {
        let retraction = Retraction {
            rules,
            source: rules.sources.named(name).unwrap(),
            rows: Vec::from_iter(rules.table.iter().position(|f| f.path.as_str() == "x")),
            since: None,
        };
        retraction.apply(stored).unwrap()
    };
    let stored = rawdoc! {"x": 1, "by_source": {"other": {"x": "2"}, "b": {"x": 1}}};
    let stored = without("b", &stored);
    assert!(stored.get("x").unwrap().map(Ordered) == Some(Ordered(2.into())));
    assert_eq!(without("other", &stored).get("x").unwrap(), None);
}
