//! Reads a stored field as a record would bring it: in its rule's type, and corrected.

use itertools::Itertools;
use mongodb::bson::{DateTime, RawArrayBuf, RawBson, RawBsonRef, RawDocument};

use super::document::entries;
use super::rule::distinct;
use super::{Field, Rules, Update};
use crate::text;

pub enum Reading {
    Gap,
    Value {
        value: RawBson,
        is_corrected: bool,
    },
    /// The corrections remove the value.
    Removed,
    /// The value or one of its parents has a type that the rule cannot use, so it is left as it is.
    Unconvertible,
}

impl Reading {
    /// Whether the corrections leave nothing of the value.
    pub fn is_lost(&self) -> bool {
        match self {
            Self::Value {
                value,
                is_corrected,
            } => *is_corrected && value.as_array().is_some_and(|list| list.is_empty()),
            other => matches!(other, Self::Removed),
        }
    }
}

pub fn read(document: &RawDocument, row: usize, rules: &Rules) -> Reading {
    let field = &rules.table[row];
    let reading = uncorrected(document, field);
    let value = match &reading {
        Reading::Value { value, .. } => Some(value.as_raw_bson_ref()),
        Reading::Unconvertible => field.value(document),
        Reading::Gap | Reading::Removed => None,
    };
    let value = match value.and_then(|value| rules.corrections.value(row, value)) {
        None => return reading,
        Some(None) if !field.is_list() => return Reading::Removed,
        Some(value) => value.unwrap_or_else(|| RawArrayBuf::new().into()),
    };
    Reading::Value {
        value,
        is_corrected: true,
    }
}

pub fn uncorrected(document: &RawDocument, field: &Field) -> Reading {
    let stored = match field.path.get(document) {
        Ok(Some(stored)) => stored,
        Ok(None) => return Reading::Gap,
        Err(_) => return Reading::Unconvertible,
    };
    let is_blank = (stored.as_str()).is_some_and(|text| text::clean(text).is_empty());
    // An empty list is a value, unless the rule says otherwise: a crawler may have emptied it.
    let is_list = stored.as_array().is_some() && !field.ignores_empty;
    if is_blank || field.is_gap(Some(stored)) && !is_list {
        return Reading::Gap;
    }
    convert(field, stored).map_or(Reading::Unconvertible, |value| Reading::Value {
        value,
        is_corrected: false,
    })
}

fn convert(field: &Field, stored: RawBsonRef) -> Option<RawBson> {
    let typed = |value: RawBsonRef| match &field.value_type {
        Some(value_type) => value_type.convert(value),
        None => Some(value.into()),
    };
    if !field.is_list() {
        return typed(stored);
    }
    let entry = |entry: RawBsonRef| typed(entry).unwrap_or_else(|| entry.into());
    let list: RawArrayBuf = match stored {
        RawBsonRef::Array(_) => entries(stored).map(entry).collect(),
        scalar if !field.is_built_in() => [entry(scalar)].into_iter().collect(),
        RawBsonRef::String(text) => [&*text::clean(text)].into_iter().collect(),
        RawBsonRef::Int32(number) => [&*number.to_string()].into_iter().collect(),
        RawBsonRef::Int64(number) => [&*number.to_string()].into_iter().collect(),
        other => [other].into_iter().collect(),
    };
    Some(list.into())
}

/// The field's own stamp.
pub fn stamp(document: &RawDocument, field: &Field) -> Option<DateTime> {
    field.own_stamp()?.get(document).ok()??.as_datetime()
}

/// Merges each document's value as if it came in a record, except that a value that would overwrite
/// for lack of a stamp only fills a gap. So where arrival would decide, the first document wins.
pub fn combine(documents: &[&RawDocument], row: usize, rules: &Rules) -> Option<Update> {
    let field = &rules.table[row];
    let updates = documents.iter().filter_map(|document| {
        let reading = read(document, row, rules);
        let is_emptied = reading.is_lost();
        let Reading::Value { value, .. } = reading else {
            return None;
        };
        Some((rules.update(row, value, stamp(document, field)), is_emptied))
    });
    // A list that the corrections empty counts as absent, as it does in a record.
    let updates = updates.min_set_by_key(|(_, is_emptied)| *is_emptied);
    if field.rule.collects() && updates.len() > 1 {
        let lists = updates.iter().map(|(list, _)| list.value.as_raw_bson_ref());
        return Some(rules.update(row, distinct(lists.flat_map(entries)).into(), None));
    }
    let updates = updates.into_iter().map(|(update, _)| update);
    updates.reduce(|best, next| match field.merge(best.as_stored(), &next) {
        Ok(Some(value)) if !field.rule.overwrites(&next) => Update { value, ..next },
        _ => Update {
            stamp_to_store: best.stamp_to_store.max(next.stamp_to_store),
            ..best
        },
    })
}

/// The first of the documents' values that its rule cannot use.
pub fn unconvertible<'a>(
    documents: &[&'a RawDocument],
    row: usize,
    rules: &Rules,
) -> Option<RawBsonRef<'a>> {
    let is_odd =
        |document: &&&RawDocument| matches!(read(document, row, rules), Reading::Unconvertible);
    let mut odd = documents.iter().filter(is_odd);
    odd.find_map(|document| rules.table[row].value(document))
}
