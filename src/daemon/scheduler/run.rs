//! The records of one key that go into one write.

use std::collections::VecDeque;

use super::job::Job;
use crate::merge::{Field, Key, Record, Rules, fold, repeatable_prefix};
use crate::store::Change;

/// These two cap the work that one write does on one document. Each statement costs the server
/// time in proportion to the whole document.
const MAX_WEIGHT: usize = 384 << 10;
const MAX_STATEMENTS: usize = 128;
/// A statement of its own costs the server several times a share of a multi-update. So a key with
/// at most so many records sends only those that fold, and the next ones in later writes.
const SHORT_QUEUE: usize = 16;

pub struct Run {
    pub key: Key,
    pub jobs: VecDeque<Job>,
    /// Whether the jobs share one change. Otherwise each has its own.
    pub is_folded: bool,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The most records in the write.
    pub max_batch: usize,
    /// The most records of this key in it.
    pub max_run: usize,
    pub statements: Statements,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Statements {
    /// One for the records that fold. A long queue that does not fold goes as `Ordered`.
    Folded,
    /// One for each record, up to the first that fails.
    Ordered,
    /// One for each record, whatever becomes of the others. That finds many refusals in one write.
    Independent,
}

impl Run {
    /// Takes up to `room` jobs from the front of `queue`, and adds their changes to `changes`. See
    /// `fold` for `may_refuse`.
    pub fn take(
        key: Key,
        queue: &mut VecDeque<Job>,
        (room, statements): (usize, Statements),
        (rules, may_refuse): (&Rules, bool),
        changes: &mut Vec<Change>,
    ) -> Self {
        let is_independent = statements == Statements::Independent;
        let (mut count, mut folded) = (1, None);
        if queue.len() > 1 && room > 1 {
            let mut weight = 0;
            let fitting = queue.iter().take(room).take_while(|job| {
                weight += job.record.weight();
                weight <= MAX_WEIGHT && !job.is_abandoned()
            });
            let records: Vec<_> = fitting.map(|job| &*job.record).collect();
            count = repeatable_prefix(&records, rules).clamp(1, MAX_STATEMENTS);
            if is_independent {
                count = count.min(reorderable_prefix(&records, rules).max(1));
            } else if statements == Statements::Folded {
                let (record, length) = fold(&records, rules, may_refuse);
                if length >= count || queue.len() <= SHORT_QUEUE {
                    (count, folded) = (length.max(1), Some(record).filter(|_| length > 1));
                }
            }
        }

        let jobs: VecDeque<_> = queue.drain(..count).collect();
        let is_folded = folded.is_some();
        match folded {
            Some(record) => changes.push(Change {
                record: record.into(),
                may_have_landed: jobs.iter().any(|job| job.may_have_landed),
                is_independent,
            }),
            None => changes.extend(jobs.iter().map(|job| Change {
                record: job.record.clone(),
                may_have_landed: job.may_have_landed,
                is_independent,
            })),
        }
        Self {
            key,
            jobs,
            is_folded,
        }
    }
}

/// How many of the first records leave the right values even if one of them lands before an earlier
/// one, and all are then sent again. Only the order of a set's entries can differ.
fn reorderable_prefix(records: &[&Record], rules: &Rules) -> usize {
    let keeps_what_lands_first = |field: &Field| {
        field.own_stamp().is_none() && !field.rule.collects() && !field.rule.compares_by_type()
    };
    let rows = || (0..rules.table.len()).filter(|&row| keeps_what_lands_first(&rules.table[row]));
    let agrees = |record: &&&Record| {
        let value = |record: &&Record, row| record.update(row).map(|update| update.value.clone());
        rows().all(|row| value(record, row) == value(&records[0], row))
    };
    records.iter().take_while(agrees).count()
}
