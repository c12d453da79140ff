//! Computes the merged document of a group. No I/O.
//!
//! Merging the result with the same twins again changes nothing, so a killed run can be repeated.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{RawBsonRef, RawDocumentBuf};

use super::extra::out_of_extra;
use super::key;
use super::lineage::Lineage;
use super::sources::merge_sources;
use super::unique::with_deferred;
use crate::merge::document::{Value, View};
use crate::merge::stored::{self, Reading};
use crate::merge::{CREATED_AT, Edit, Edits, Field, Key, Rules, Stamped, combine};

/// `group` is oldest first. Unless it `is_last`, more twins will be merged into the result.
pub fn merge(
    group: &[RawDocumentBuf],
    key: &Key,
    is_last: bool,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let in_use = group
        .iter()
        .position(|document| key::is_in(document, key, rules));
    let lineage = Lineage::of(group, key, rules);
    let moved = group
        .iter()
        .map(|document| {
            let whole = with_deferred(document, rules);
            out_of_extra(&rules.view(whole.as_ref().unwrap_or(document)), rules).or(whole)
        })
        .collect_vec();
    let views = group
        .iter()
        .zip(&moved)
        .map(|(document, moved)| rules.view(moved.as_ref().unwrap_or(document)))
        .collect_vec();
    let group = views.iter().collect_vec();
    let merged = merge_fields(&group, in_use, rules)?;
    let merged = merge_sources(&merged, &group, in_use, rules).unwrap_or(merged);

    let (merged, mut edits) = (rules.view(&merged), Edits::default());
    // Having the key marks the document in use. So the result does not get it while that document
    // may still be among the twins to come.
    if is_last || in_use.is_some() {
        for (name, part) in rules.key_names.iter().zip(key.iter()) {
            edits.put(name, Edit::Set(Value::owned(part.as_str())));
        }
    }
    for field in rules.table.iter().filter(|field| field.is_built_in()) {
        if is_last && matches!(stored::read(&merged, field, rules), Reading::Gap) {
            edits.put_at(&field.path.names, Edit::Set(Value::empty_list()));
        }
    }
    let created = group
        .iter()
        .filter_map(|document| document.get(CREATED_AT)?.as_datetime());
    if let Some(first) = created.min().filter(|_| rules.timestamps) {
        edits.put(CREATED_AT, Edit::Set(Value::owned(first)));
    }
    lineage.write(&mut edits);
    Some(edits.apply(&merged))
}

/// Merges the fields by their rules, or else by age. `in_use` is the index of the document that
/// already has the final key: workers have been writing to that one, so its values count as the
/// latest to arrive.
pub fn merge_fields(
    group: &[&View],
    in_use: Option<usize>,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let survivor = *group.first()?;
    let extra = rules.extra_fields_in(group);
    let paths = rules.fields_with(&extra).flat_map(Field::paths);
    let filled = match group {
        [_] => survivor.raw()?.to_owned(),
        _ => fill_gaps(group, "", &OwnPaths::new(paths.map(|path| path.as_str()))),
    };
    let mut edits = Edits::default();
    for field in rules.fields_with(&extra) {
        let mut before = field.stamped(survivor);
        match stored::read(survivor, field, rules) {
            Reading::Unconvertible => continue,
            Reading::Removed => {
                // The stamp goes too, or it would keep an older, good value from taking the place.
                field.remove(&mut edits);
                before = Stamped::default();
            }
            Reading::Gap | Reading::Value { .. } => {}
        }
        let mut values = group
            .iter()
            .map(|document| field.stamped(document))
            .collect_vec();
        // The `[]` that `abbs` gets on insert did not arrive.
        if let Some(index) = in_use
            && field.rule.has_stamp()
            && !field.is_gap(values[index].get())
        {
            values[..=index].rotate_right(1);
        }
        let mut after = combine(field, values.iter(), rules);
        if after.value.is_some() || after.is_unset() {
            after.stamp = after.stamp.or(before.stamp);
            field.write(&mut edits, &before, after);
        }
    }
    Some(edits.apply(&rules.view(&filled)))
}

/// The paths that the worker writes, and their parents.
pub struct OwnPaths<'a> {
    pub fields: HashSet<&'a str>,
    pub parents: HashSet<&'a str>,
}

impl<'a> OwnPaths<'a> {
    pub fn new(paths: impl Iterator<Item = &'a str>) -> Self {
        let fields: HashSet<_> = paths.collect();
        let mut parents = HashSet::new();
        for path in &fields {
            parents.extend(path.match_indices('.').map(|(end, _)| &path[..end]));
        }
        Self { fields, parents }
    }
}

/// The survivor, in which each missing or null field that has no rule is filled from the twins.
fn fill_gaps(group: &[&View], parent: &str, own: &OwnPaths) -> RawDocumentBuf {
    let mut fields = IndexMap::new();
    for (index, document) in group.iter().enumerate() {
        for (name, value) in document.fields() {
            if index == 0 || !own.fields.contains(&*format!("{parent}{name}")) {
                let kept = fields.entry(name).or_insert(value);
                if *kept == RawBsonRef::Null {
                    *kept = value;
                }
            }
        }
    }
    let mut merged = RawDocumentBuf::new();
    for (name, value) in fields {
        let path = format!("{parent}{name}");
        if value.as_document().is_some() && own.parents.contains(&*path) {
            let objects = group.iter().filter_map(|document| document.object(name));
            merged.append(
                name,
                fill_gaps(&objects.collect_vec(), &format!("{path}."), own),
            );
        } else {
            merged.append(name, value);
        }
    }
    merged
}
