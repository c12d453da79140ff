//! Decides which records of one key can go to the database together.
//!
//! A write whose outcome is unknown is sent again, so applying it twice must equal applying it
//! once. That fails for an unstamped value followed by a stamped one: the second time, the first
//! overwrites again, and the second is no longer newer than the stamp that it left itself.

use mongodb::bson::DateTime;

use super::{Record, Rules, Update};

/// Folds as many of the first records as it can into one with their effect, and counts them.
///
/// With `may_refuse` the database validates values, so the fold ends before a value that would
/// replace an earlier one: if that one is invalid, its record must still be refused.
/// Records that speak for different sources are not folded, since each source keeps its own values.
pub fn fold(records: &[&Record], rules: &Rules, may_refuse: bool) -> (Record, usize) {
    let mut runs = records.chunk_by(|a, b| a.speakers == b.speakers);
    let records = runs.next().unwrap_or_default();
    let mut folded = Record {
        key: records.first().map(|r| r.key.clone()).unwrap_or_default(),
        speakers: records.first().map(|r| r.speakers).unwrap_or_default(),
        ..Record::default()
    };
    // An unstamped value and then a stamped one cannot be said as one update, because the result
    // depends on the stored stamp. The fold cannot end while a field is in such a state, which
    // lasts until another unstamped value overwrites both.
    let mut is_ambiguous = vec![false; rules.table.len()];
    let mut count = 0;
    for (record, number) in records.iter().zip(1..) {
        for later in &record.updates {
            let (field, earlier) = (&rules.table[later.row], folded.update(later.row));
            let hides = !field.rule.collects() && earlier.is_some_and(|e| e.value != later.value);
            if may_refuse && hides {
                return fold(&records[..count], rules, may_refuse);
            }
            let is_ambiguous = &mut is_ambiguous[later.row];
            *is_ambiguous = !field.rule.overwrites(later)
                && (*is_ambiguous || number > 1 && !field.rule.folds(earlier));
            let Some(earlier) = earlier else {
                folded.put(later.clone());
                continue;
            };
            let stamp_to_store = earlier.stamp_to_store.max(later.stamp_to_store);
            match (field.rule.merge)(field, earlier.as_stored(), later) {
                Ok(Some(value)) => folded.put(Update {
                    value,
                    stamp_to_store,
                    ..*later
                }),
                _ if stamp_to_store == earlier.stamp_to_store => {}
                _ => folded.put(Update {
                    stamp_to_store,
                    ..earlier.clone()
                }),
            }
        }
        if !is_ambiguous.contains(&true) {
            count = number;
        }
    }
    match count == records.len() {
        true => (folded, count),
        false => fold(&records[..count], rules, may_refuse),
    }
}

/// How many of the first records can be sent in one command, as a statement each.
///
/// A value can overwrite a field and leave its stamp as it was, as an unstamped one does. The run
/// ends before an older stamped value for that field, which would lose if the run were sent again.
pub fn repeatable_prefix(records: &[&Record], rules: &Rules) -> usize {
    let mut overwrites_until = vec![DateTime::MIN; rules.table.len()];
    let is_repeatable = |record: &&&Record| {
        record.updates.iter().all(|&Update { row, stamp, .. }| {
            let path = rules.table[row].stamp.as_ref();
            let moves_it = |update: &Update| rules.table[update.row].own_stamp() == path;
            let is_older = stamp.is_some_and(|time| time < overwrites_until[row]);
            if stamp.is_none() || !record.updates.iter().any(moves_it) {
                overwrites_until[row] = overwrites_until[row].max(stamp.unwrap_or(DateTime::MAX));
            }
            !is_older
        })
    };
    records.iter().take_while(is_repeatable).count()
}
