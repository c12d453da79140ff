//! Finds the values that merging a group drops. No I/O.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use mongodb::bson::{RawBsonRef, RawDocument};

use super::fields::holds_own;
use crate::merge::Rules;
use crate::merge::document::{self, entries, is_identical};
use crate::merge::order::Ordered;
use crate::merge::stored::{self, Reading};

/// Receives a field's path, its value in each document of the group, and its merged value.
type Found<'f> = &'f mut dyn FnMut(&str, &mut dyn Iterator<Item = RawBsonRef>, RawBsonRef);

/// Calls `found` for each field for which some document of the group has a value that `merged` lacks.
pub fn dropped(group: &[&RawDocument], merged: &RawDocument, rules: &Rules, found: Found) {
    for (row, field) in rules.table.iter().enumerate() {
        let value = |of| field.value(of).unwrap_or(RawBsonRef::Null);
        let result = value(merged);
        let kept: BTreeSet<_> = entries(result).map(Ordered).collect();
        let is_dropped = |document| match stored::read(document, row, rules) {
            Reading::Gap | Reading::Removed => false,
            Reading::Unconvertible => loses(value(document), result),
            Reading::Value { value, .. } => match value.as_raw_bson_ref() {
                RawBsonRef::Array(list) if list.is_empty() => false,
                list if field.rule.takes_list() => {
                    entries(list).any(|e| !kept.contains(&Ordered(e)))
                }
                value => Ordered(value) != Ordered(result),
            },
        };
        if group.iter().copied().any(is_dropped) {
            let mut values = group.iter().copied().map(value);
            found(field.path.as_str(), &mut values, result);
        }
    }
    let own = rules.stored_fields().into_iter().map(|(path, _)| path);
    without_rule(group, merged, "", &own.collect_vec(), found);
}

fn loses(value: RawBsonRef, result: RawBsonRef) -> bool {
    value != RawBsonRef::Null && !is_identical(value, result)
}

/// `dropped` for the fields under `parent` that have no rule. `own` are the paths that the worker
/// writes.
fn without_rule(
    group: &[&RawDocument],
    merged: &RawDocument,
    parent: &str,
    own: &[&str],
    found: Found,
) {
    let mut unreported: HashMap<_, _> = merged.iter().flatten().collect();
    for (name, result) in merged.iter().flatten() {
        let path = format!("{parent}{name}");
        if own.contains(&path.as_str()) {
            unreported.remove(name);
        } else if let Some(inner) = result.as_document().filter(|_| holds_own(own, &path)) {
            let objects = group.iter().filter_map(|d| d.get_document(name).ok());
            without_rule(
                &objects.collect_vec(),
                inner,
                &format!("{path}."),
                own,
                found,
            );
        }
    }
    for (name, value) in group.iter().flat_map(|document| document.iter().flatten()) {
        let Some(result) = unreported.get(name).copied().filter(|&l| loses(value, l)) else {
            continue;
        };
        let path = format!("{parent}{name}");
        if !(value.as_document().and(result.as_document()).is_some() && holds_own(own, &path)) {
            let value = |d| document::get(d, name).unwrap_or(RawBsonRef::Null);
            found(&path, &mut group.iter().copied().map(value), result);
            unreported.remove(name);
        }
    }
}
