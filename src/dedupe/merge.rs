//! Computes the merged document of a group, and the values that merging drops. No I/O.
//!
//! Merging the result with the same twins again changes nothing, so a killed run can be repeated.

use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, Document, RawBson, rawbson};

use super::stored::{self, Reading};
use crate::record::order::Ordered;
use crate::record::rule::Stored;
use crate::record::{CREATED_AT, Rules, Update};

/// `twins` are oldest first. `abbs` and `source` stay absent while `more_twins` may fill them.
pub fn merge(survivor: &Document, twins: &[Document], rules: &Rules, more_twins: bool) -> Document {
    let mut merged = survivor.clone();
    let own: Vec<_> = rules.stored_paths().collect();
    for twin in twins {
        fill_gaps(&mut merged, twin, "", &own);
    }
    let group = || std::iter::once(survivor).chain(twins);
    for (row, field) in rules.table.iter().enumerate() {
        let is_unconvertible = |d| matches!(stored::read(d, row, rules), Reading::Unconvertible);
        let (value, stamp) = match merge_field(group(), row, rules) {
            _ if is_unconvertible(survivor) => continue,
            Some(Update {
                value,
                stamp_to_store,
                ..
            }) => (Bson::try_from(value).ok(), stamp_to_store),
            None if field.is_built_in() => ((!more_twins).then(|| Bson::Array(Vec::new())), None),
            None => {
                let odd = twins.iter().find(|twin| is_unconvertible(twin));
                (
                    odd.and_then(|twin| stored::get(twin, &field.path).ok()?.cloned()),
                    None,
                )
            }
        };
        for (path, value) in [
            (Some(&field.path), value),
            (field.own_stamp(), stamp.map(Into::into)),
        ] {
            if let Some((path, value)) = path.zip(value) {
                stored::set(&mut merged, &path.names, value);
            }
        }
    }
    let created = group().filter_map(|d| d.get_datetime(CREATED_AT.as_str()).ok());
    if let Some(first) = created.min().filter(|_| rules.timestamps) {
        merged.insert(CREATED_AT.as_str(), first);
    }
    merged
}

/// Merges each document's value as if it came in a record, except that a value that would overwrite
/// for lack of a stamp only fills a gap. So without stamps, the survivor's value stays.
fn merge_field<'a>(
    group: impl Iterator<Item = &'a Document>,
    row: usize,
    rules: &Rules,
) -> Option<Update> {
    let field = &rules.table[row];
    let updates = group.filter_map(|document| {
        let Reading::Value {
            value,
            is_corrected,
        } = stored::read(document, row, rules)
        else {
            return None;
        };
        let is_emptied = is_corrected && value.as_array().is_some_and(|list| list.is_empty());
        let stamp = field
            .own_stamp()
            .and_then(|path| stored::get(document, path).ok()?);
        let stamp: Option<DateTime> = stamp.and_then(Bson::as_datetime).copied();
        Some((rules.update(row, value, stamp), is_emptied))
    });
    // A list that the corrections empty counts as absent, as it does in a record.
    let mut updates = updates
        .min_set_by_key(|(_, is_emptied)| *is_emptied)
        .into_iter()
        .map(|(update, _)| update);
    let mut current = updates.next()?;
    for update in updates.filter(|update| !field.rule.overwrites(update)) {
        if let Ok(Some(value)) = field.rule.merge(field, current.as_stored(), &update) {
            current = Update { value, ..update };
        }
        if field.rule.collects() {
            // Merging into an empty list removes any duplicates within the oldest list.
            let empty = rawbson!([]);
            let nothing = Stored {
                value: Some(empty.as_raw_bson_ref()),
                stamp: None,
            };
            if let Ok(Some(value)) = field.rule.merge(field, nothing, &current) {
                current.value = value;
            }
        }
    }
    Some(current)
}

/// Whether a field that the worker writes lies inside the one at `path`.
fn holds_own(own: &[&str], path: &str) -> bool {
    let mut rests = own.iter().filter_map(|field| field.strip_prefix(path));
    rests.any(|rest| rest.starts_with('.'))
}

/// Copies the fields that have no rule where the survivor has none, or null.
fn fill_gaps(merged: &mut Document, twin: &Document, parent: &str, own: &[&str]) {
    for (name, value) in twin {
        let path = format!("{parent}{name}");
        match (merged.get_mut(name), value) {
            _ if own.contains(&path.as_str()) => {}
            (None | Some(Bson::Null), _) => _ = merged.insert(name, value),
            (Some(Bson::Document(ours)), Bson::Document(theirs)) if holds_own(own, &path) => {
                fill_gaps(ours, theirs, &format!("{path}."), own);
            }
            _ => {}
        }
    }
}

/// The fields for which some document of the group has a value that `merged` lacks, each with the
/// value of every document, and the one that is left.
pub fn dropped(
    group: &[Document],
    merged: &Document,
    rules: &Rules,
) -> Vec<(String, Vec<Bson>, Bson)> {
    let mut found = Vec::new();
    for (row, field) in rules.table.iter().enumerate() {
        let value = |d: &Document| {
            stored::get(d, &field.path)
                .ok()
                .flatten()
                .cloned()
                .unwrap_or_default()
        };
        let left = RawBson::try_from(value(merged)).unwrap_or(RawBson::Null);
        let is_dropped = |document: &Document| match stored::read(document, row, rules) {
            Reading::Gap => false,
            Reading::Unconvertible => {
                value(document) != value(merged) && value(document) != Bson::Null
            }
            Reading::Value { value, .. }
                if value.as_array().is_some_and(|list| list.is_empty()) =>
            {
                false
            }
            Reading::Value { value, .. } if field.rule.collects() => {
                let update = rules.update(row, value, None);
                field
                    .rule
                    .remainder(field, left.as_raw_bson_ref(), &update)
                    .is_some()
            }
            Reading::Value { value, .. } => {
                Ordered(value.as_raw_bson_ref()) != Ordered(left.as_raw_bson_ref())
            }
        };
        if group.iter().any(is_dropped) {
            found.push((
                field.path.to_string(),
                group.iter().map(value).collect(),
                value(merged),
            ));
        }
    }
    let own: Vec<_> = rules
        .stored_fields()
        .into_iter()
        .map(|(path, _)| path)
        .collect();
    dropped_without_rule(
        &group.iter().map(Some).collect_vec(),
        merged,
        "",
        &own,
        &mut found,
    );
    found
}

fn dropped_without_rule(
    group: &[Option<&Document>],
    merged: &Document,
    parent: &str,
    own: &[&str],
    found: &mut Vec<(String, Vec<Bson>, Bson)>,
) {
    for (name, left) in merged {
        let path = format!("{parent}{name}");
        let mut values = group
            .iter()
            .map(|document| (*document)?.get(name))
            .collect_vec();
        if let Some(inner) = left.as_document().filter(|_| holds_own(own, &path)) {
            let objects = values
                .iter()
                .map(|value| (*value)?.as_document())
                .collect_vec();
            dropped_without_rule(&objects, inner, &format!("{path}."), own, found);
            values
                .iter_mut()
                .for_each(|value| _ = value.take_if(|v| v.as_document().is_some()));
        }
        // Compared as text, because NaN differs from itself.
        let is_dropped =
            |value: &&Bson| **value != Bson::Null && value.to_string() != left.to_string();
        if !own.contains(&path.as_str()) && values.iter().flatten().any(is_dropped) {
            let before = values
                .into_iter()
                .map(|value| value.cloned().unwrap_or_default());
            found.push((path, before.collect(), left.clone()));
        }
    }
}
