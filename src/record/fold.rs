//! Folds the records of a batch into one change for each key.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::{Edit, Key, Record};

/// Each edit becomes a stage of an update pipeline, and the server limits those.
const MAX_EDITS: usize = 32;

/// Records of one key, with the same effect as applying them in order.
#[derive(Debug)]
pub struct Change<'a> {
    pub key: &'a Key,
    pub source: IndexSet<&'a str>,
    pub added_abbs: IndexSet<&'a str>,
    pub edits: Vec<&'a Edit>,
    /// Where its records are in the batch.
    pub positions: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Folding {
    Full,
    /// No value is overwritten before the database has seen it and had the chance to refuse it.
    Additive,
    /// A change for each record, to find the one that is refused.
    None,
}

/// Rounds of changes, to be applied in order. No key is twice in a round.
pub fn fold<'a>(
    records: impl IntoIterator<Item = (usize, &'a Record)>,
    folding: Folding,
) -> Vec<Vec<Change<'a>>> {
    let records = records.into_iter();
    let mut latest: HashMap<&Key, (usize, usize)> = HashMap::with_capacity(records.size_hint().0);
    let mut rounds: Vec<Vec<Change>> = Vec::new();
    for (position, record) in records {
        let round = match latest.get(&record.key) {
            Some(&(round, slot)) if rounds[round][slot].admits(record, folding) => {
                rounds[round][slot].absorb(position, record);
                continue;
            }
            Some(&(round, _)) => round + 1,
            None => 0,
        };
        if round == rounds.len() {
            rounds.push(Vec::new());
        }
        latest.insert(&record.key, (round, rounds[round].len()));
        rounds[round].push(Change::of(position, record));
    }
    rounds
}

impl<'a> Change<'a> {
    pub fn of(position: usize, record: &'a Record) -> Self {
        let mut change = Self {
            key: &record.key,
            source: IndexSet::new(),
            added_abbs: IndexSet::new(),
            edits: Vec::new(),
            positions: Vec::new(),
        };
        change.absorb(position, record);
        change
    }

    fn admits(&self, record: &Record, folding: Folding) -> bool {
        match folding {
            Folding::Full => self.edits.len() < MAX_EDITS,
            Folding::Additive => record.edit.is_empty() || self.edits == [&record.edit],
            Folding::None => false,
        }
    }

    fn absorb(&mut self, position: usize, record: &'a Record) {
        let entries = |list: &'a Option<Vec<String>>| list.iter().flatten().map(String::as_str);
        self.positions.push(position);
        self.source.extend(entries(&record.source));
        self.added_abbs.extend(entries(&record.added_abbs));

        let edit = &record.edit;
        match self.edits.last_mut() {
            _ if edit.is_empty() => {}
            Some(last) if edit.is_stale_after(last) => {}
            Some(last) if edit.supersedes(last) => *last = edit,
            _ => self.edits.push(edit),
        }
    }
}

impl Edit {
    fn is_empty(&self) -> bool {
        self.abbs.is_none() && self.kept.is_empty()
    }

    fn is_stale_after(&self, earlier: &Self) -> bool {
        earlier.abbs.is_some()
            && self.observed_at.is_some()
            && self.observed_at < earlier.observed_at
    }

    /// Whether `earlier` leaves no trace once this follows it, whatever the document held.
    fn supersedes(&self, earlier: &Self) -> bool {
        let covers_abbs = self.abbs.is_some() || earlier.abbs.is_none();
        let covers_kept = earlier.kept.keys().all(|key| self.kept.contains_key(key));
        let wins = match (self.observed_at, earlier.observed_at) {
            (None, None) => true,
            (Some(ours), Some(theirs)) => (ours, &self.abbs) >= (theirs, &earlier.abbs),
            _ => false,
        };
        covers_abbs && covers_kept && wins
    }
}
