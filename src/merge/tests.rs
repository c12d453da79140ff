use std::collections::BTreeSet;

use fastrand::Rng;
use mongodb::bson::{RawArrayBuf, RawDocumentBuf};
use serde_json::{Value, json};

use super::order::Ordered;
use super::rule::Stored;
use super::*;

pub fn rules(settings: Value) -> Rules {
    let settings: RecordSettings = serde_json::from_value(settings).unwrap();
    settings.validate().unwrap()
}

/// A document in memory: the value and the stamp of each row of the table.
#[derive(Clone, Debug, PartialEq)]
pub struct Company(pub Vec<(Option<RawBson>, Option<DateTime>)>);

impl Company {
    pub fn new(rules: &Rules) -> Self {
        Self(vec![(None, None); rules.table.len()])
    }

    pub fn after<'a>(
        mut self,
        records: impl IntoIterator<Item = &'a Record>,
        rules: &Rules,
    ) -> Self {
        for record in records {
            let before = self.clone();
            for update in &record.updates {
                let field = &rules.table[update.row];
                let owns_it = |owner: &Field| owner.own_stamp() == field.stamp.as_ref();
                let owner = rules.table.iter().position(owns_it);
                let stored = Stored {
                    value: before.0[update.row]
                        .0
                        .as_ref()
                        .map(RawBson::as_raw_bson_ref),
                    stamp: owner.and_then(|row| before.0[row].1),
                };
                let (value, stamp) = &mut self.0[update.row];
                *value = field.merge(stored, update).unwrap().or(value.take());
                *stamp = update.stamp_to_store.max(*stamp);
            }
        }
        self
    }
}

fn random_rules(random: &mut Rng) -> Rules {
    let mut merge = json!({"abbs": random.choice(["newest", "union", "first"])});
    for name in ["a", "b.c", "b.d"].iter().take(random.usize(..4)) {
        // Those that need `record.sources` are tested with it.
        let alone = rule::ALL.iter().filter(|rule| !rule.joins_sources);
        let rule = random.choice(Vec::from_iter(alone)).unwrap();
        merge[name] = match rule.compares_by_type() {
            true => json!({"rule": rule.name(), "type": "number"}),
            false => json!({"rule": rule.name()}),
        };
    }
    rules(json!({"merge": merge, "keep": random.choice(["", "city, size"])}))
}

/// Few values, so that ties, stale records and repeats are common.
fn random_records(random: &mut Rng, rules: &Rules, stamped_share: f64) -> Vec<Record> {
    let mut record = |_| {
        let is_stamped = random.f64() < stamped_share;
        let observed_at = is_stamped.then(|| DateTime::from_millis(random.i64(0..4)));
        let mut updates = Vec::new();
        for (row, field) in rules.table.iter().enumerate() {
            let mut words = ["a", "b", "万"];
            random.shuffle(&mut words);
            let list: RawArrayBuf = words[random.usize(1..=3)..].iter().copied().collect();
            let value = match field.is_list() {
                true => list.into(),
                false => random.i32(0..3).into(),
            };
            updates.extend(random.bool().then(|| rules.update(row, value, observed_at)));
        }
        Record {
            key: ["a".into()].into(),
            observed_at,
            updates,
            ..Record::default()
        }
    };
    (0..12).map(&mut record).collect()
}

/// Calls `check` with random rules, a document, and records for it.
fn for_many_cases(stamped_share: &[f64], check: impl Fn(&Rules, Company, &[&Record], &mut Rng)) {
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let rules = random_rules(&mut random);
        let share = *random.choice(stamped_share).unwrap();
        let records = random_records(&mut random, &rules, share);
        let (before, records) = records.split_at(random.usize(..4));
        let stored = Company::new(&rules).after(before, &rules);
        check(&rules, stored, &Vec::from_iter(records), &mut random);
    }
}

#[test]
fn folding_equals_applying_in_order_and_twice_equals_once() {
    for_many_cases(&[0.0, 0.5, 1.0], |rules, stored, records, random| {
        let (folded, count) = fold(records, rules, random.bool());
        let expected = stored
            .clone()
            .after(records[..count].iter().copied(), rules);
        assert!(count >= 1);
        assert_eq!(stored.clone().after([&folded], rules), expected);
        assert_eq!(stored.after([&folded, &folded], rules), expected);
    });
}

#[test]
fn a_repeatable_run_can_be_applied_again_from_its_start() {
    for_many_cases(&[0.5, 1.0], |rules, stored, records, random| {
        let run = &records[..repeatable_prefix(records, rules)];
        let first_try = &run[..random.usize(1..=run.len())];
        let twice = first_try.iter().chain(run).copied();
        let once = stored.clone().after(run.iter().copied(), rules);
        assert_eq!(stored.after(twice, rules), once);
    });
}

#[test]
fn stamped_records_give_one_result_in_any_order_and_number() {
    for_many_cases(&[1.0], |rules, stored, records, random| {
        let mut shuffled = [records, records].concat();
        random.shuffle(&mut shuffled);
        let [first, second] = [records, &shuffled].map(|order| {
            let mut company = stored.clone().after(order.iter().copied(), rules);
            for (field, (value, _)) in rules.table.iter().zip(&mut company.0) {
                match (field.rule.name(), &value) {
                    ("keep" | "first", _) => *value = None,
                    ("union", Some(RawBson::Array(list))) => {
                        let set: BTreeSet<_> = list.into_iter().flatten().map(Ordered).collect();
                        *value = Some(RawArrayBuf::from_iter(set.iter().map(|e| e.0)).into());
                    }
                    _ => {}
                }
            }
            company
        });
        assert_eq!(first, second);
    });
}

#[test]
fn a_hot_name_goes_in_one_write_unless_it_ends_unstamped_then_stamped() {
    let rules = rules(json!({}));
    let record = |(number, stamp): (i32, Option<i64>)| Record {
        updates: vec![rules.update(0, rawbson!([number]), stamp.map(DateTime::from_millis))],
        ..Record::default()
    };
    for (stamps, folded, separate) in [
        ([Some(2), Some(1), Some(3), Some(3)], 4, 4),
        ([Some(2), Some(1), None, None], 4, 4),
        ([None, Some(1), None, Some(2)], 3, 1),
    ] {
        let records = Vec::from_iter((0..).zip(stamps).map(record));
        let records = Vec::from_iter(&records);
        assert_eq!(fold(&records, &rules, false).1, folded);
        assert_eq!(fold(&records, &rules, true).1, 1);
        assert_eq!(repeatable_prefix(&records, &rules), separate);
    }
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
