//! Properties of the merge under random rules, sources and records.

use fastrand::Rng;
use itertools::Itertools;
use mongodb::bson::{
    Bson, DateTime, Document, RawArrayBuf, RawBson, RawDocumentBuf, rawbson, rawdoc,
};
use serde_json::{Value, json};

use super::order::Ordered;
use super::*;

const LISTED: [&str; 3] = ["a.example", "b", "c"];
const FIELDS: [&str; 4] = ["abbs", "x", "y.z", "y.w"];
/// In milliseconds, and ahead of any clock.
const AHEAD: i64 = 1 << 50;

pub fn rules(settings: Value) -> Rules {
    let settings: RecordSettings = serde_json::from_value(settings).unwrap();
    settings.validate().unwrap()
}

/// The document after one write of these records.
pub fn written(
    stored: Option<&RawDocumentBuf>,
    records: &[&Record],
    rules: &Rules,
) -> RawDocumentBuf {
    let Some(stored) = stored else {
        return new_document(records, rules, DateTime::now())
            .unwrap()
            .edits
            .apply(&document::NOTHING);
    };
    let view = rules.view(stored);
    merge(&view, records, rules, DateTime::now())
        .unwrap()
        .edits
        .apply(&view)
}

/// The document after a write for each record.
pub fn after<'a>(records: impl IntoIterator<Item = &'a Record>, rules: &Rules) -> RawDocumentBuf {
    let mut stored = rawdoc! {"abbs": [], "source": []};
    if rules.sources.is_on() {
        stored.append(sources::BY_SOURCE, RawDocumentBuf::new());
    }
    for record in records {
        stored = written(Some(&stored), &[record], rules);
    }
    stored
}

/// Without the key and the worker's clock. With `sorts`, also without the order of any list.
pub fn comparable(stored: &RawDocumentBuf, sorts: bool) -> Document {
    fn clean(fields: &mut Document, sorts: bool) {
        for name in ["_id", "name", "changed_at", "_history"] {
            fields.remove(name);
        }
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

/// Settings under which any rule can come up but those that are `left_out`.
fn random_settings(random: &mut Rng, may_prefer: bool, left_out: &[Rule]) -> Value {
    let mut merge = json!({});
    for name in FIELDS {
        let is_fit =
            |rule: &Rule| !(left_out.contains(rule) || name == "abbs" && rule.needs_type());
        let rule = random
            .choice(Rule::ALL.into_iter().filter(is_fit).collect_vec())
            .unwrap();
        merge[name] = json!({"rule": rule.name()});
        if rule.needs_type() {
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
fn random_record(random: &mut Rng, rules: &Rules) -> Record {
    let mut record = Record::default();
    for field in rules.table.iter().filter(|field| field.is_remembered()) {
        let mut words = ["p", "q", "万"];
        random.shuffle(&mut words);
        let list: RawArrayBuf = words[random.usize(1..=3)..].iter().copied().collect();
        let value = if field.is_list() || field.value_type.is_none() && random.bool() {
            list.into()
        } else {
            random.i32(0..3).into()
        };
        if random.bool() {
            record.set(field.row, value);
        }
    }
    let source = random.choice(["a.example", "b", "c", "unlisted"]).unwrap();
    record.add_sources(&[source.into()]);
    record.find_sources(rules);
    record
}

#[derive(Clone, Copy)]
enum Times {
    /// Each record has its own, and no two are equal.
    Distinct,
    /// The worker's alone, which never go back and are often equal.
    Workers,
    /// Own, broker's and worker's times, with ties, and some ahead of the clock.
    Mixed,
}

fn random_records(random: &mut Rng, rules: &Rules, times: Times, is_shared: bool) -> Vec<Record> {
    let mut records = Vec::new();
    for number in 0..10 {
        let mut record = random_record(random, rules);
        let mut arrival = Arrival {
            time: DateTime::from_millis(number / 2),
            is_by_worker: true,
            is_shared,
        };
        let base = if random.u8(..8) == 0 { AHEAD } else { 0 };
        let sent = DateTime::from_millis(base + random.i64(0..5));
        match (times, random.u8(..3)) {
            (Times::Distinct, _) => {
                record.observed_at = Some(DateTime::from_millis(random.i64(0..4) * 10 + number));
            }
            (Times::Mixed, 0) => record.observed_at = Some(sent),
            (Times::Mixed, 1) => (arrival.time, arrival.is_by_worker) = (sent, false),
            _ => {}
        }
        record.arrival = Some(arrival);
        records.push(record);
    }
    records
}

fn without_stamps(fields: Document) -> Document {
    let mut left = Document::new();
    for (name, value) in fields {
        match value {
            Bson::Document(inner) => _ = left.insert(name, without_stamps(inner)),
            _ if name.ends_with("_observed_at") => {}
            value => _ = left.insert(name, value),
        }
    }
    left
}

fn for_many_seeds(check: impl Fn(&mut Rng, u64)) {
    for seed in 0..300 {
        check(&mut Rng::with_seed(seed), seed);
    }
}

/// The document after a write for each of the first few records and then one for the rest, and
/// after that write again.
fn once_and_twice(random: &mut Rng, records: &[Record], rules: &Rules) -> [RawDocumentBuf; 2] {
    let (earlier, run) = records.split_at(random.usize(..records.len()));
    let stored = (!earlier.is_empty()).then(|| after(earlier, rules));
    let once = written(stored.as_ref(), &run.iter().collect_vec(), rules);
    let twice = written(Some(&once), &run.iter().collect_vec(), rules);
    [once, twice]
}

#[test]
fn a_run_applied_twice_equals_once() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[]));
        for times in [Times::Distinct, Times::Workers, Times::Mixed] {
            for is_shared in [false, true] {
                let records = random_records(random, rules, times, is_shared);
                let [once, twice] = once_and_twice(random, &records, rules);
                assert_eq!(twice, once, "seed {seed}");
            }
        }
    });
}

#[test]
fn a_run_in_one_write_equals_a_write_for_each_record() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[]));
        for times in [Times::Distinct, Times::Workers, Times::Mixed] {
            let records = random_records(random, rules, times, true);
            let [once, _] = once_and_twice(random, &records, rules);
            let expected = comparable(&after(&records, rules), false);
            assert_eq!(comparable(&once, false), expected, "seed {seed}");
        }
    });
}

#[test]
fn leaving_unchanged_records_unwritten_changes_no_value_of_an_untimed_queue() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[]));
        let [alone, shared] = [false, true]
            .map(|is_shared| random_records(&mut random.clone(), rules, Times::Workers, is_shared));
        let values = |stored| without_stamps(comparable(&stored, false));
        let expected = values(after(&shared, rules));
        let [once, _] = once_and_twice(random, &alone, rules);
        assert_eq!(values(once), expected, "seed {seed}");
        assert_eq!(values(after(&alone, rules)), expected, "seed {seed}");
    });
}

#[test]
fn the_later_time_wins_then_the_later_record_and_no_stamp_goes_back() {
    let rules = &rules(json!({}));
    let record = |value: &str, time, is_by_worker| {
        let time = DateTime::from_millis(time);
        let mut record = Record {
            arrival: Some(Arrival {
                time,
                is_by_worker,
                is_shared: false,
            }),
            ..Record::default()
        };
        record.set(0, rawbson!([value]));
        record
    };
    for (first, second, is_by_worker, winner) in [
        (1, 2, false, "second"),
        (2, 1, false, "first"),
        (2, 1, true, "first"),
        (2, 2, false, "second"),
        (AHEAD, 2, false, "first"),
        (AHEAD, 2, true, "second"),
    ] {
        // Either may be the greater value.
        for [a, b] in [["a", "b"], ["b", "a"]] {
            let stored = after(
                &[record(a, first, false), record(b, second, is_by_worker)],
                rules,
            );
            let expected = mongodb::bson::doc! {
                "abbs": [if winner == "first" { a } else { b }], "source": [],
                "abbs_observed_at": DateTime::from_millis(first.max(second)),
            };
            assert_eq!(comparable(&stored, false), expected);
        }
    }
}

#[test]
fn an_unchanged_record_with_no_time_of_its_own_is_written_only_if_its_queue_is_shared() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[]));
        let mut stored = after([], rules);
        for mut record in random_records(random, rules, Times::Workers, false) {
            stored = written(Some(&stored), &[&record], rules);
            let mut fields = record.updates.iter().map(|update| &rules.table[update.row]);
            let has_stamps = fields.any(|field| field.rule.has_stamp());
            for is_shared in [false, true] {
                record.arrival = Some(Arrival {
                    time: DateTime::from_millis(100),
                    is_by_worker: random.bool(),
                    is_shared,
                });
                let again = merge(&rules.view(&stored), &[&record], rules, DateTime::now());
                assert_eq!(
                    again.unwrap().edits.has_changes(),
                    is_shared && has_stamps,
                    "seed {seed}"
                );
            }
        }
    });
}

#[test]
fn listing_the_sources_changes_no_other_field() {
    for_many_seeds(|random, seed| {
        let mut settings = random_settings(random, false, &[Rule::Current]);
        let with = rules(settings.clone());
        settings["sources"] = json!([]);
        let records = random_records(random, &with, Times::Mixed, true);
        let mut stored = comparable(&after(&records, &with), false);
        stored.remove("by_source");
        let without = comparable(&after(&records, &rules(settings)), false);
        assert_eq!(stored, without, "seed {seed}");
    });
}

#[test]
fn a_repeat_is_not_written() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[]));
        let mut stored = after([], rules);
        for record in random_records(random, rules, Times::Mixed, seed % 2 == 0) {
            stored = written(Some(&stored), &[&record], rules);
            let again = merge(&rules.view(&stored), &[&record], rules, DateTime::now());
            assert!(!again.unwrap().edits.has_changes(), "seed {seed}");
        }
    });
}

#[test]
fn records_of_distinct_times_give_one_result_in_any_order_and_number() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[Rule::First]));
        let records = random_records(random, rules, Times::Distinct, false);
        let mut shuffled = records.iter().chain(&records).collect_vec();
        random.shuffle(&mut shuffled);
        let expected = comparable(&after(&records, rules), true);
        assert_eq!(
            comparable(&after(shuffled, rules), true),
            expected,
            "seed {seed}"
        );
    });
}

fn retraction<'a>(source: &str, rows: &[usize], rules: &'a Rules) -> Retraction<'a> {
    Retraction {
        rules,
        source: rules.sources.named(source).unwrap(),
        fields: rows
            .iter()
            .map(|row| rules.table[*row].path.to_string())
            .collect(),
        since: None,
    }
}

#[test]
fn a_retraction_equals_never_having_sent_those_records() {
    for_many_seeds(|random, seed| {
        let rules = &rules(random_settings(random, true, &[Rule::First]));
        let mut records = random_records(random, rules, Times::Distinct, false);
        let stored = after(&records, rules);
        let row = random
            .choice([None, None, Some(0), Some(2), Some(3)])
            .unwrap();
        let retraction = retraction(random.choice(LISTED).unwrap(), row.as_slice(), rules);
        let retracted = retraction
            .apply(&rules.view(&stored))
            .map_or(stored, |retracted| retracted.document);
        assert_eq!(
            retraction.apply(&rules.view(&retracted)),
            None,
            "seed {seed}"
        );

        records.retain(|record| !record.sources.contains(retraction.source) || row.is_some());
        for record in &mut records {
            if record.sources.contains(retraction.source) {
                record.updates.retain(|update| Some(update.row) != row);
            }
        }
        let never = after(&records, rules);
        assert_eq!(
            comparable(&retracted, true),
            comparable(&never, true),
            "seed {seed}"
        );
        for field in rules
            .table
            .iter()
            .filter(|field| field.rule == Rule::Current)
        {
            assert!(
                !field.differs(&rules.view(&retracted), &rules.view(&never)),
                "seed {seed}"
            );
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
    let left = retraction("b", &[], rules).apply(&rules.view(&stored));
    let mut left = comparable(&left.unwrap().document, false);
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
        retraction(name, &[2], rules)
            .apply(&rules.view(stored))
            .unwrap()
            .document
    };
    let stored = rawdoc! {"x": 1, "by_source": {"other": {"x": "2"}, "b": {"x": 1}}};
    let stored = without("b", &stored);
    assert!(stored.get("x").unwrap().map(Ordered) == Some(Ordered(2.into())));
    assert_eq!(without("other", &stored).get("x").unwrap(), None);
}

#[test]
fn values_sort_as_on_the_server() {
    let ascending = [
        RawBson::Null,
        f64::NAN.into(),
        (-1.5).into(),
        1.into(),
        ((1_i64 << 53) as f64).into(),
        ((1_i64 << 53) + 1).into(),
        "B".into(),
        "\u{ff5e}".into(),
        "\u{1f600}".into(),
        RawDocumentBuf::new().into(),
        rawbson!({"b": 1}),
        rawbson!({"a": "text"}),
        rawbson!([]),
        rawbson!([1, 2]),
        rawbson!([2]),
        false.into(),
        DateTime::from_millis(-1).into(),
    ];
    let ordered = ascending.each_ref().map(|v| Ordered(v.as_raw_bson_ref()));
    assert!(ordered.is_sorted_by(|a, b| a < b));
    assert!(Ordered(1.into()) == Ordered(1.0.into()));
}
