use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::*;

fn list() -> impl Strategy<Value = Vec<String>> {
    let words = ["a", "b", "c", "万"].map(String::from).to_vec();
    sample::subsequence(words, 0..3).prop_shuffle()
}

fn stamp() -> impl Strategy<Value = Timestamp> {
    (0..4i64).prop_map(|second| Timestamp::from_second(second).unwrap())
}

prop_compose! {
    fn record()(
        name in 0..2u8,
        source in option::of(list()),
        abbs in option::of(list()),
        observed_at in option::of(stamp()),
        kept in collection::vec((0..2u8, 0..3u8), 0..2),
    ) -> Record {
        let kept = kept.iter().map(|(field, value): &(u8, u8)| (field.to_string(), Value::from(*value))).collect();
        let edit = Edit { abbs, observed_at, kept };
        Record { key: vec![name.to_string()], source, added_abbs: None, edit }
    }
}

prop_compose! {
    fn stamped()(mut record in record(), time in stamp()) -> Record {
        record.edit.observed_at = Some(time);
        record.edit.kept.clear();
        record
    }
}

type Collection<'a> = BTreeMap<&'a Key, Company<'a>>;

fn apply<'a>(changes: impl Iterator<Item = Change<'a>>) -> Collection<'a> {
    let mut collection = Collection::new();
    for change in changes {
        let company = collection.entry(change.key).or_default();
        company.merge(&change);
        company.kept.sort_by_key(|(field, _)| *field);
    }
    collection
}

fn one_by_one(records: &[Record]) -> impl Iterator<Item = Change<'_>> {
    records.iter().map(|record| Change::of(0, record))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1000,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn folding_equals_applying_in_order(
        union in any::<bool>(),
        mut before in collection::vec(record(), 0..4),
        mut batch in prop_oneof![9 => collection::vec(record(), 0..8), 1 => collection::vec(record(), 150)],
        folding in sample::select(vec![Folding::Full, Folding::Additive, Folding::None]),
    ) {
        for record in before.iter_mut().chain(&mut batch).filter(|_| union) {
            record.added_abbs = record.edit.abbs.take();
        }
        let rounds = fold(batch.iter().enumerate(), folding);
        let mut positions: Vec<_> = rounds.iter().flatten().flat_map(|c| c.positions.clone()).collect();
        positions.sort_unstable();
        prop_assert_eq!(positions, (0..batch.len()).collect::<Vec<_>>());
        prop_assert_eq!(
            apply(one_by_one(&before).chain(rounds.into_iter().flatten())),
            apply(one_by_one(&before).chain(one_by_one(&batch)))
        );
    }

    #[test]
    fn stamped_records_give_one_result_in_any_order_and_number(
        (records, shuffled) in collection::vec(stamped(), 1..8).prop_flat_map(|records| {
            let twice = [records.clone(), records.clone()].concat();
            (Just(records), Just(twice).prop_shuffle())
        })
    ) {
        let [mut first, mut second] = [&records, &shuffled].map(|order| apply(one_by_one(order)));
        for company in first.values_mut().chain(second.values_mut()) {
            company.source.sort_unstable();
        }
        prop_assert_eq!(first, second);
    }
}
