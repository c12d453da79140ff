//! Merges the fields of several documents, by their rules or else by age. No I/O.

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use crate::record::stored::{self, Reading};
use crate::record::{Field, Rules, document};

/// `in_use` is the place of the document that workers have been writing to.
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
            // Its stamp would keep an older, good value from taking its place.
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

/// Whether the document in use has the value that came last, for a rule under which that wins.
/// The `[]` that `abbs` gets on insert came in no record.
fn has_latest(in_use: &RawDocument, field: &Field) -> bool {
    field.stamp.is_some() && !field.is_gap(field.value(in_use))
}

/// Whether a field that the worker writes lies inside the one at `path`.
pub fn holds_own(own: &[&str], path: &str) -> bool {
    let mut rests = own.iter().filter_map(|field| field.strip_prefix(path));
    rests.any(|rest| rest.starts_with('.'))
}

/// The survivor, with the twins' fields that have no rule where it has none, or null.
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
