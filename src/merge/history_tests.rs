//! Properties of the history, and of a company that follows from its sources.

use fastrand::Rng;
use itertools::Itertools;
use mongodb::bson::{DateTime, RawArrayBuf, RawBson, RawDocumentBuf, rawbson, rawdoc};
use serde_json::{Value, json};

use super::history::{HISTORY, MAX_BYTES};
use super::tests::{comparable, rules};
use super::*;

pub const LISTED: [&str; 3] = ["a.example", "b", "c"];

fn at(millis: i64) -> DateTime {
    DateTime::from_millis(millis)
}

/// Writes each record at its own time by the worker's clock.
pub fn written<'a>(
    start: Option<RawDocumentBuf>,
    writes: impl IntoIterator<Item = &'a (i64, Record)>,
    rules: &Rules,
) -> RawDocumentBuf {
    let mut stored = start.unwrap_or(rawdoc! {"abbs": [], "source": [], "by_source": {}});
    for (time, record) in writes {
        let view = rules.view(&stored);
        stored = merge(&view, &[record], rules, at(*time))
            .unwrap()
            .edits
            .apply(&view);
    }
    stored
}

pub fn record(source: &str, stamp: i64, values: Vec<(usize, RawBson)>, rules: &Rules) -> Record {
    let mut record = Record {
        observed_at: Some(at(stamp)),
        ..Record::default()
    };
    for (row, value) in values {
        record.set(row, value);
    }
    record.add_sources(&[source.into()]);
    record.find_sources(rules);
    record
}

fn since<'a>(source: &str, time: i64, rules: &'a Rules) -> Retraction<'a> {
    Retraction {
        rules,
        source: rules.sources.named(source).unwrap(),
        fields: Vec::new(),
        since: Some(at(time)),
    }
}

pub fn random_rule(random: &mut Rng, choices: &[Rule]) -> Value {
    let rule = *random.choice(choices).unwrap();
    let mut setting = json!({"rule": rule.name()});
    if rule.needs_type() {
        setting["type"] = "number".into();
    }
    if random.bool() {
        let mut prefer = LISTED;
        random.shuffle(&mut prefer);
        setting["prefer"] = json!(prefer[..random.usize(1..3)]);
    }
    setting
}

pub fn random_list(random: &mut Rng, least: usize) -> RawBson {
    let mut words = ["p", "q", "r", "万"];
    random.shuffle(&mut words);
    RawArrayBuf::from_iter(words[..random.usize(least..3)].iter().copied()).into()
}

fn random_writes(random: &mut Rng, rules: &Rules) -> Vec<(i64, Record)> {
    let mut stamps = (1..=24).collect_vec();
    random.shuffle(&mut stamps);
    let mut writes = Vec::new();
    for (number, stamp) in (1..).zip(stamps) {
        let mut values = Vec::new();
        for field in rules.table.iter().filter(|field| field.is_remembered()) {
            let value = match random.u8(..8) {
                0..3 => continue,
                3 if field.rule.has_stamp() => RawBson::Null,
                _ if field.is_list() => random_list(
                    random,
                    usize::from(field.is_built_in() && !field.rule.has_stamp()),
                ),
                _ => random.i32(0..3).into(),
            };
            values.push((field.row, value));
        }
        let source = random.choice(["a.example", "b", "c", "unlisted"]).unwrap();
        let mut record = record(source, stamp, values, rules);
        if random.bool() {
            let (field, value) = (rules.extra_field("city").unwrap(), random.i32(0..3).into());
            record.extra.push(extra::ExtraUpdate { field, value });
        }
        writes.push((number * 10, record));
    }
    writes
}

#[test]
fn retracting_since_a_time_equals_never_having_sent_what_the_source_wrote_after_it() {
    let mut unknown = 0;
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let lists = [Rule::Newest, Rule::Union, Rule::Current];
        let merge = json!({
            "abbs": random_rule(random, &lists),
            "x": random_rule(random, &Rule::ALL),
            "y.z": random_rule(random, &Rule::ALL),
            "y.w": random_rule(random, &Rule::ALL),
        });
        let history = if seed % 3 == 0 { 1 } else { 24 };
        let rules = &rules(json!({"merge": merge, "sources": LISTED, "history": history}));
        let writes = random_writes(random, rules);
        let (stored, time) = (written(None, &writes, rules), random.i64(0..250));
        let retraction = since(random.choice(LISTED).unwrap(), time, rules);
        let retracted = retraction.apply(&rules.view(&stored));
        let is_known = retracted
            .as_ref()
            .is_none_or(|retracted| retracted.unknown.is_empty());
        let after = retracted.map_or(stored, |retracted| retracted.document);
        assert_eq!(retraction.apply(&rules.view(&after)), None, "seed {seed}");
        unknown += usize::from(!is_known);
        if history == 1 {
            continue;
        }
        let kept = writes
            .iter()
            .filter(|(at, record)| *at < time || !record.sources.contains(retraction.source));
        let never = written(None, kept, rules);
        assert!(is_known, "seed {seed}");
        assert_eq!(
            comparable(&after, true),
            comparable(&never, true),
            "seed {seed}"
        );
    }
    assert!(unknown > 0, "no seed has used up its history");
}

fn two_fields() -> Rules {
    rules(json!({"merge": {"city": "newest", "zip": "newest"}, "sources": LISTED}))
}

fn crawl(time: i64, city: &str, rules: &Rules) -> (i64, Record) {
    (
        time,
        record("b", time, vec![(2, city.into()), (3, "1".into())], rules),
    )
}

#[test]
fn any_number_of_recrawls_of_the_same_garbage_leaves_the_good_value_and_its_stamps() {
    let rules = &two_fields();
    let good = (1..=20)
        .map(|time| crawl(time, "Leeds", rules))
        .collect_vec();
    let garbage = (100..=118)
        .map(|time| crawl(time, "View on map", rules))
        .collect_vec();
    let stored = written(None, good.iter().chain(&garbage), rules);
    let retracted = since("b", 50, rules).apply(&rules.view(&stored)).unwrap();
    assert_eq!(
        comparable(&retracted.document, false),
        comparable(&written(None, &good, rules), false)
    );
    assert_eq!((retracted.restored.len(), retracted.unknown.len()), (1, 0));
    assert!(
        stored.as_bytes().len() < 1200,
        "{}",
        stored.as_bytes().len()
    );
}

#[test]
fn the_last_five_changes_are_known_and_an_older_value_is_taken_away() {
    let rules = &two_fields();
    let writes = (1..=7)
        .map(|time| crawl(time, &time.to_string(), rules))
        .collect_vec();
    let stored = written(None, &writes, rules);
    let city_since = |time| {
        let retracted = since("b", time, rules).apply(&rules.view(&stored)).unwrap();
        let after = retracted.document;
        assert_eq!(after.get_str("zip").unwrap(), "1");
        (
            after.get_str("city").ok().map(String::from),
            retracted.unknown.len(),
        )
    };
    assert_eq!(city_since(3), (Some("2".into()), 0));
    assert_eq!(city_since(2), (None, 1));
}

#[test]
fn an_old_value_that_was_sent_with_a_new_time_gives_way_again() {
    let rules = &two_fields();
    let newer = (5, record("c", 5, vec![(2, "York".into())], rules));
    let mut writes = vec![crawl(1, "Leeds", rules), newer];
    writes.extend((10..30).map(|time| crawl(time, "Leeds", rules)));
    let stored = written(None, &writes, rules);
    let after = since("b", 8, rules)
        .apply(&rules.view(&stored))
        .unwrap()
        .document;
    assert_eq!(
        comparable(&after, false),
        comparable(&written(None, &writes[..2], rules), false)
    );
}

#[test]
fn a_subdocument_with_no_history_is_known_from_its_last_change_on() {
    let rules = &two_fields();
    let own = rawdoc! {"city": "Leeds", "city_observed_at": at(1), "changed_at": at(10)};
    let old = rawdoc! {"abbs": [], "source": ["b"], "city": "Leeds", "city_observed_at": at(1), "by_source": {"b": own}};
    let stored = written(
        Some(old.clone()),
        &[crawl(100, "View on map", rules)],
        rules,
    );
    let retracted = |time| since("b", time, rules).apply(&rules.view(&stored)).unwrap();
    assert_eq!(
        comparable(&retracted(11).document, false),
        comparable(&old, false)
    );
    let too_early = retracted(10);
    assert!(
        too_early.unknown.contains("city") && too_early.document.get("city").unwrap().is_none()
    );
    assert_eq!(
        too_early.document.get("source").unwrap(),
        Some(rawbson!(["b"]).as_raw_bson_ref())
    );
}

#[test]
fn the_histories_of_a_document_stay_within_their_bytes_and_the_oldest_value_goes() {
    let rules = &two_fields();
    let large = |time: i64| {
        let value = time.to_string().repeat(40_000).into();
        (
            time,
            record(LISTED[time as usize % 3], time, vec![(2, value)], rules),
        )
    };
    let stored = written(None, &(10..25).map(large).collect_vec(), rules);
    let view = rules.view(&stored);
    let subdocuments = rules.sources.subdocuments(&view);
    let sizes = subdocuments
        .iter()
        .filter_map(|own| own.fields.get(HISTORY))
        .map(document::size);
    assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&sizes.sum()));
    let unknown = |time| since("b", time, rules).apply(&view).unwrap().unknown.len();
    assert_eq!((unknown(22), unknown(13)), (0, 1));
}

#[test]
fn recrawls_after_the_time_do_not_let_an_older_value_of_another_source_win() {
    let rules = &two_fields();
    for (changes, recrawls) in [(1, 7), (1, 200), (6, 1), (6, 30)] {
        let mut writes = (1..changes)
            .map(|time| crawl(time, &time.to_string(), rules))
            .collect_vec();
        writes.push(crawl(7, "Leeds", rules));
        writes.push((8, record("c", 8, vec![(2, "stale".into())], rules)));
        writes.extend((10..=10 + recrawls).map(|time| crawl(time, "Leeds", rules)));
        let stored = written(None, &writes, rules);
        let retracted = since("b", 11, rules).apply(&rules.view(&stored)).unwrap();
        assert_eq!(retracted.document.get_str("city").unwrap(), "Leeds");
    }
}

#[test]
fn an_earlier_value_that_the_present_rule_cannot_use_is_not_restored() {
    let before = &rules(json!({"merge": {"n": "newest"}, "sources": LISTED}));
    let write = |time, value: RawBson| (time, record("b", time, vec![(2, value)], before));
    let stored = written(None, &[write(1, "abc".into()), write(5, 5.into())], before);
    let rules =
        &rules(json!({"merge": {"n": {"rule": "max", "type": "number"}}, "sources": LISTED}));
    let retracted = since("b", 3, rules).apply(&rules.view(&stored)).unwrap();
    assert!(retracted.unknown.contains("n") && retracted.document.get("n").unwrap().is_none());
}
