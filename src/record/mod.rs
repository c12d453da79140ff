//! The record and its merge rule. No I/O.

mod fold;
mod rejection;
mod rules;
pub mod text;

use indexmap::IndexSet;
use jiff::Timestamp;
use serde_json::{Map, Value};

pub use fold::{Change, Folding, fold};
pub use rejection::{Reason, Rejection};
pub use rules::{AbbsRule, FieldNames, RecordSettings, Rules};

pub const NAME: &str = "name";
pub const ABBS: &str = "abbs";
pub const SOURCE: &str = "source";
pub const STAMP: &str = "abbs_observed_at";

/// The values of the fields in `record.key`, in that order.
pub type Key = Vec<String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub key: Key,
    pub source: Option<Vec<String>>,
    /// The record's `abbs` under the union rule; under the replace rule they are in `edit`.
    pub added_abbs: Option<Vec<String>>,
    pub edit: Edit,
}

/// The part of a record that overwrites, and so depends on order or on its stamp.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edit {
    pub abbs: Option<Vec<String>>,
    pub observed_at: Option<Timestamp>,
    pub kept: Map<String, Value>,
}

/// What a document holds besides its key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Company<'a> {
    pub abbs: Vec<&'a str>,
    pub source: Vec<&'a str>,
    pub observed_at: Option<Timestamp>,
    pub kept: Vec<(&'a str, &'a Value)>,
}

impl<'a> Company<'a> {
    /// The merge rule. `store::statements` says the same in MongoDB's terms.
    pub fn merge(&mut self, change: &Change<'a>) {
        unite(&mut self.source, &change.source);
        unite(&mut self.abbs, &change.added_abbs);
        for edit in &change.edits {
            self.overwrite(edit);
        }
    }

    fn overwrite(&mut self, edit: &'a Edit) {
        let stamp = edit.observed_at;
        if stamp.is_some() && stamp < self.observed_at {
            return;
        }
        for (field, value) in &edit.kept {
            self.kept.retain(|(known, _)| known != field);
            self.kept.push((field, value));
        }
        if let Some(abbs) = &edit.abbs {
            let abbs: Vec<_> = abbs.iter().map(String::as_str).collect();
            if stamp.is_none() || (stamp, &abbs) > (self.observed_at, &self.abbs) {
                self.abbs = abbs;
                self.observed_at = stamp.or(self.observed_at);
            }
        }
    }
}

fn unite<'a>(list: &mut Vec<&'a str>, more: &IndexSet<&'a str>) {
    let mut is_known = vec![false; more.len()];
    for place in list.iter().filter_map(|entry| more.get_index_of(entry)) {
        is_known[place] = true;
    }
    list.extend(
        more.iter()
            .zip(is_known)
            .filter(|(_, known)| !known)
            .map(|(entry, _)| entry),
    );
}

impl Record {
    /// Roughly the bytes that it takes in memory on its way to the database.
    pub fn weight(&self) -> usize {
        const OF_A_RECORD: usize = 1000;
        const OF_A_VALUE: usize = 100;
        fn of(value: &Value) -> usize {
            OF_A_VALUE
                + match value {
                    Value::String(text) => text.len(),
                    Value::Array(entries) => entries.iter().map(of).sum(),
                    Value::Object(fields) => fields
                        .iter()
                        .map(|(name, value)| name.len() + of(value))
                        .sum(),
                    _ => 0,
                }
        }
        let lists = [&self.source, &self.added_abbs, &self.edit.abbs]
            .into_iter()
            .flatten();
        let texts = lists
            .flatten()
            .chain(&self.key)
            .map(|text| OF_A_VALUE + text.len());
        OF_A_RECORD + texts.chain(self.edit.kept.values().map(of)).sum::<usize>()
    }

    /// The record as a message, with its fields called by `names`.
    pub fn to_json(&self, rules: &Rules, names: &FieldNames) -> Value {
        let mut fields = Map::new();
        for (field, part) in rules.key.iter().zip(&self.key) {
            fields.insert(names.of_key(field).into(), part.as_str().into());
        }
        if let Some(abbs) = self.edit.abbs.as_ref().or(self.added_abbs.as_ref()) {
            fields.insert(names.abbs.clone(), abbs.as_slice().into());
        }
        if let Some(source) = &self.source {
            fields.insert(names.source.clone(), source.as_slice().into());
        }
        if let Some(time) = self.edit.observed_at {
            fields.insert(names.observed_at.clone(), time.to_string().into());
        }
        fields.extend(self.edit.kept.clone());
        fields.into()
    }
}

#[cfg(test)]
mod tests;
