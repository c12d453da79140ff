//! Finds the values that merging a group drops. No I/O.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;
use mongodb::bson::RawBsonRef;

use super::merge::OwnPaths;
use crate::merge::document::{View, entries, is_identical};
use crate::merge::order::Ordered;
use crate::merge::stored::{self, Reading};
use crate::merge::{FORMER_NAMES, Field, MERGED_IDS, Rules};

/// Receives a field's path, its value in each document of the group, and its merged value.
type Found<'f> = &'f mut dyn FnMut(&str, &mut dyn Iterator<Item = RawBsonRef>, RawBsonRef);

/// Calls `found` for each field for which some document of the group has a value that `merged` lacks.
pub fn dropped(group: &[&View], merged: &View, rules: &Rules, found: Found) {
    let extra = rules.extra_fields_in(&[merged]);
    for field in rules.fields_with(&extra) {
        let result = field.value(merged).unwrap_or(RawBsonRef::Null);
        let kept: BTreeSet<_> = entries(result).map(Ordered).collect();
        if group
            .iter()
            .any(|document| is_dropped(document, field, result, &kept, rules))
        {
            let mut values = group
                .iter()
                .map(|document| field.value(document).unwrap_or(RawBsonRef::Null));
            found(field.path.as_str(), &mut values, result);
        }
    }
    let stored = rules.stored_fields().into_iter().map(|(path, _)| path);
    let own = OwnPaths::new(stored.chain([FORMER_NAMES.as_str(), MERGED_IDS.as_str()]));
    without_rule(group, merged, "", &own, found);
}

/// `kept` has the entries of `result`.
fn is_dropped(
    document: &View,
    field: &Field,
    result: RawBsonRef,
    kept: &BTreeSet<Ordered>,
    rules: &Rules,
) -> bool {
    match stored::read(document, field, rules) {
        Reading::Gap | Reading::Removed => false,
        Reading::Unconvertible => field
            .value(document)
            .is_some_and(|value| loses(value, result)),
        Reading::Value { value, .. } => match value.as_raw_bson_ref() {
            RawBsonRef::Array(list) if list.is_empty() => false,
            list if field.rule.takes_list() => {
                entries(list).any(|entry| !kept.contains(&Ordered(entry)))
            }
            value => Ordered(value) != Ordered(result),
        },
    }
}

fn loses(value: RawBsonRef, result: RawBsonRef) -> bool {
    value != RawBsonRef::Null && !is_identical(Some(value), Some(result))
}

/// `dropped` for the fields under `parent` that have no rule.
fn without_rule(group: &[&View], merged: &View, parent: &str, own: &OwnPaths, found: Found) {
    for (name, _) in merged.fields() {
        let path = format!("{parent}{name}");
        if let Some(inner) = merged.object(name).filter(|_| own.parents.contains(&*path)) {
            let objects = group.iter().filter_map(|document| document.object(name));
            without_rule(
                &objects.collect_vec(),
                inner,
                &format!("{path}."),
                own,
                found,
            );
        }
    }
    let mut reported = HashSet::new();
    for (name, value) in group.iter().flat_map(|document| document.fields()) {
        let Some(result) = merged.get(name).filter(|result| loses(value, *result)) else {
            continue;
        };
        let path = format!("{parent}{name}");
        let is_parent =
            value.as_document().and(result.as_document()).is_some() && own.parents.contains(&*path);
        if !is_parent && !own.fields.contains(&*path) && reported.insert(name) {
            let mut values = group
                .iter()
                .map(|document| document.get(name).unwrap_or(RawBsonRef::Null));
            found(&path, &mut values, result);
        }
    }
}
