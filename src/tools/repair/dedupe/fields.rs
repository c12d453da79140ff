//! Merges the fields of several documents, by their rules or else by age. No I/O.

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use crate::merge::stored::{self, Reading};
use crate::merge::{Field, Rules, document};

/// `group` is oldest first. `in_use` is the place of the document that already has the final key:
/// workers have been writing to that one, so its values count as the latest to arrive.
pub fn merge_fields(
    group: &[&RawDocument],
    in_use: Option<usize>,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let survivor = *group.first()?;
    let mut merged = fill_gaps(group, "", &rules.stored_paths().collect_vec());
    for (row, field) in rules.table.iter().enumerate() {
        let reading = stored::read(survivor, row, rules);
        if matches!(reading, Reading::Unconvertible) {
            continue;
        } else if matches!(reading, Reading::Removed) {
            // The stamp goes too, or it would keep an older, good value from taking the place.
            field.remove_from(&mut merged);
        }
        let mut ranked = group.to_vec();
        if let Some(place) = in_use.filter(|&place| has_latest(group[place], field)) {
            ranked[..=place].rotate_right(1);
        }
        if let Some(update) = stored::combine(&ranked, row, rules) {
            document::set(&mut merged, &field.path.names, &update.value);
            if let Some((path, time)) = field.own_stamp().zip(update.stamp_to_store) {
                document::set(&mut merged, &path.names, time);
            }
        } else if let Some(odd) = stored::unconvertible(group, row, rules) {
            document::set(&mut merged, &field.path.names, odd);
        }
    }
    Some(merged)
}

/// Whether the rule lets the latest arrival win, and the document in use has a value from a record.
/// The `[]` that `abbs` gets on insert is not one.
fn has_latest(in_use: &RawDocument, field: &Field) -> bool {
    field.stamp.is_some() && !field.is_gap(field.value(in_use))
}

/// Whether a field that the worker writes lies inside the one at `path`.
pub fn holds_own(own: &[&str], path: &str) -> bool {
    let mut rests = own.iter().filter_map(|field| field.strip_prefix(path));
    rests.any(|rest| rest.starts_with('.'))
}

/// The survivor, in which each missing or null field that has no rule is filled from the twins.
fn fill_gaps(group: &[&RawDocument], parent: &str, own: &[&str]) -> RawDocumentBuf {
    if let [alone] = group {
        return (*alone).to_owned();
    }
    let mut fields = IndexMap::new();
    for (place, document) in group.iter().enumerate() {
        for (name, value) in document.iter().flatten() {
            if place == 0 || !own.contains(&&*format!("{parent}{name}")) {
                let ours = fields.entry(name).or_insert(value);
                if *ours == RawBsonRef::Null {
                    *ours = value;
                }
            }
        }
    }
    let mut merged = RawDocumentBuf::new();
    for (name, value) in fields {
        let path = format!("{parent}{name}");
        if value.as_document().is_some() && holds_own(own, &path) {
            let objects = group.iter().filter_map(|d| d.get_document(name).ok());
            let inner = fill_gaps(&objects.collect_vec(), &format!("{path}."), own);
            merged.append(name, inner);
        } else {
            merged.append(name, value);
        }
    }
    merged
}
