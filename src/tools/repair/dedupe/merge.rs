//! Computes the merged document of a group. No I/O.
//!
//! Merging the result with the same twins again changes nothing, so a killed run can be repeated.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::raw::cstr;
use mongodb::bson::{DateTime, RawBsonRef, RawDocumentBuf};

use super::extra::out_of_extra;
use super::key;
use crate::merge::document::{NOTHING, Value, View};
use crate::merge::sources::{BY_SOURCE, CHANGED_AT, values_of};
use crate::merge::stored::{self, Reading};
use crate::merge::{
    CREATED_AT, Edit, Edits, Field, Key, Rules, SourceValue, Stamped, adopted, combine, derive,
    resolve,
};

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
    let moved = group
        .iter()
        .map(|document| out_of_extra(&rules.view(document), rules))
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
    Some(edits.apply(&merged))
}

/// Merges the fields by their rules, or else by age. `in_use` is the index of the document that
/// already has the final key: workers have been writing to that one, so its values count as the
/// latest to arrive.
fn merge_fields(group: &[&View], in_use: Option<usize>, rules: &Rules) -> Option<RawDocumentBuf> {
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
        if after.value.is_some() {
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

/// `merged` with the group's merged `by_source`. Each field that is derived, or whose value the
/// corrections have removed, is computed from that again. `None` if the group has no use for it.
pub fn merge_sources(
    merged: &RawDocumentBuf,
    group: &[&View],
    in_use: Option<usize>,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    if !rules.sources.is_on() || matches!(group, [alone] if alone.object(BY_SOURCE).is_none()) {
        return None;
    }
    let mut edits = Edits::default();
    edits.put(
        BY_SOURCE,
        Edit::Set(Value::owned(merged_by_source(group, in_use, rules))),
    );
    let merged = edits.apply(&rules.view(merged));

    let (company, mut edits) = (rules.view(&merged), Edits::default());
    let subdocuments = rules.sources.subdocuments(&company);
    for field in rules.table.iter().filter(|field| field.is_remembered()) {
        let before = field.stamped(&company);
        let is_lost = field.is_gap(before.get())
            && group
                .iter()
                .any(|document| stored::read(document, field, rules).is_lost());
        if field.is_derived() || is_lost {
            let after = recomputed(field, &before, &values_of(field, &subdocuments), rules);
            field.write(&mut edits, &before, after);
        }
    }
    Some(edits.apply(&company))
}

/// The company's stamp is the latest of any source, so its value is judged by the sources that hold
/// it. It stays if none does (an edit by hand), or if one is as late as any (it came last).
fn recomputed<'a>(
    field: &Field,
    stored: &Stamped<'a>,
    sources: &[SourceValue<'a>],
    rules: &Rules,
) -> Stamped<'a> {
    let mut after = resolve(field, sources, rules);
    let latest = after.stamp;
    after.stamp = latest.max(stored.stamp);
    if derive(field, sources).is_none() && !field.is_gap(stored.get()) {
        let values = sources.iter().map(|source| &source.value);
        let holders = values.clone().filter(|value| !value.differs(stored));
        if !field.rule.has_stamp() {
            after.value = combine(field, [stored].into_iter().chain(values), rules).value;
        } else if holders.clone().next().is_none()
            || holders
                .clone()
                .any(|value| value.stamp.is_none() || value.stamp == latest)
        {
            after.value = None;
        }
    }
    after.value = after.value.or_else(|| stored.value.clone());
    after
}

/// Merges the subdocuments of each source. A document with no `by_source` counts as `other`'s.
fn merged_by_source(group: &[&View], in_use: Option<usize>, rules: &Rules) -> RawDocumentBuf {
    let mut by_name = IndexMap::<_, Vec<_>>::new();
    for (index, company) in group.iter().enumerate() {
        let Some(by_source) = company.object(BY_SOURCE) else {
            let copy = adopted(company, rules, DateTime::now()).apply(&NOTHING);
            by_name
                .entry(cstr!("other"))
                .or_default()
                .push((index, Value::owned(copy)));
            continue;
        };
        for (name, value) in by_source.fields() {
            by_name
                .entry(name)
                .or_default()
                .push((index, Value::Borrowed(value)));
        }
    }
    let mut merged = RawDocumentBuf::new();
    for (name, values) in by_name {
        let (mut subdocuments, mut own_in_use) = (Vec::new(), None);
        for (index, value) in &values {
            if let Some(subdocument) = value.get().as_document() {
                if in_use == Some(*index) {
                    own_in_use = Some(subdocuments.len());
                }
                subdocuments.push(without_lost(&rules.view(subdocument), rules));
            }
        }
        match merge_subdocuments(&subdocuments, own_in_use, rules) {
            Some(subdocument) => merged.append(name, subdocument),
            None => merged.append(name, values[0].1.get()),
        }
    }
    merged
}

fn merge_subdocuments(
    group: &[RawDocumentBuf],
    in_use: Option<usize>,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let views = group
        .iter()
        .map(|document| rules.view(document))
        .collect_vec();
    let merged = merge_fields(&views.iter().collect_vec(), in_use, rules)?;
    let mut edits = Edits::default();
    let changes = views
        .iter()
        .filter_map(|view| view.get(CHANGED_AT)?.as_datetime());
    if let Some(last) = changes.max() {
        edits.put(CHANGED_AT, Edit::Set(Value::owned(last)));
    }
    Some(edits.apply(&rules.view(&merged)))
}

/// The subdocument without the values that the corrections remove, and without their stamps.
fn without_lost(subdocument: &View, rules: &Rules) -> RawDocumentBuf {
    let mut edits = Edits::default();
    for field in &rules.table {
        if stored::read(subdocument, field, rules).is_lost() {
            field.remove(&mut edits);
        }
    }
    edits.apply(subdocument)
}
