//! Merges and corrects a group's subdocuments, and makes the company follow from them. No I/O.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::raw::{CStr, CString, cstr};
use mongodb::bson::{DateTime, RawBsonRef, RawDocumentBuf};

use super::merge::merge_fields;
use crate::merge::document::{NOTHING, Value, View};
use crate::merge::extra::STAMP_SUFFIX;
use crate::merge::history::{self, Before, Change, HISTORY, History, Past};
use crate::merge::sources::{BY_SOURCE, CHANGED_AT, Subdocument, values_of};
use crate::merge::{
    Edit, Edits, Field, FieldPath, Rule, Rules, Stamped, adopted, combine, follow, stored,
};

const OTHER: &CStr = cstr!("other");

/// `merged` with the group's merged `by_source`, and each field as the rules make it of that.
/// `None` if the group has no use for it.
pub fn merge_sources(
    merged: &RawDocumentBuf,
    group: &[&View],
    in_use: Option<usize>,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    if !rules.sources.is_on() || matches!(group, [alone] if alone.object(BY_SOURCE).is_none()) {
        return None;
    }
    let mut before = Vec::new();
    for &company in group {
        before.extend(rules.sources.subdocuments(company));
        if company.object(BY_SOURCE).is_none() {
            before.push(Subdocument::of_all(company));
        }
    }
    let old_stamps = old_stamps(&before, rules);
    let mut edits = Edits::default();
    let by_source = merged_by_source(group, in_use, &old_stamps, rules);
    edits.put(BY_SOURCE, Edit::Set(Value::owned(by_source)));
    let merged = edits.apply(&rules.view(merged));

    let (company, mut edits) = (rules.view(&merged), Edits::default());
    let (after, extra) = (
        rules.sources.subdocuments(&company),
        rules.extra_fields_in(&[&company]),
    );
    for field in rules
        .fields_with(&extra)
        .filter(|field| field.is_remembered())
    {
        let stored = field.stamped(&company);
        let result = follow(
            field,
            &stored,
            &values_of(field, &before),
            &values_of(field, &after),
            rules,
        );
        field.write(&mut edits, &stored, result);
    }
    for stamp in &old_stamps {
        edits.put_at(&stamp.names, Edit::Remove);
    }
    Some(edits.apply(&company))
}

/// The stamps that the subdocuments have of fields whose rule no longer uses one.
fn old_stamps(subdocuments: &[Subdocument], rules: &Rules) -> Vec<FieldPath> {
    let mut stamps = Vec::new();
    for field in rules
        .table
        .iter()
        .filter(|field| field.is_remembered() && field.stamp.is_none())
    {
        let Ok(path) = FieldPath::new(&format!("{}{STAMP_SUFFIX}", field.path)) else {
            continue;
        };
        let has_it =
            |own: &Subdocument| matches!(path.get(own.fields), Ok(Some(RawBsonRef::DateTime(_))));
        if subdocuments.iter().any(has_it) && rules.table.iter().all(|other| other.path != path) {
            stamps.push(path);
        }
    }
    stamps
}

/// Merges the subdocuments of each source, under its corrected name. A document with no `by_source`
/// counts as `other`'s.
fn merged_by_source(
    group: &[&View],
    in_use: Option<usize>,
    old_stamps: &[FieldPath],
    rules: &Rules,
) -> RawDocumentBuf {
    let mut by_name = IndexMap::<CString, Vec<_>>::new();
    for (index, company) in group.iter().enumerate() {
        let Some(by_source) = company.object(BY_SOURCE) else {
            let copy = adopted(company, rules, DateTime::now()).apply(&NOTHING);
            by_name
                .entry(OTHER.into())
                .or_default()
                .push((index, Value::owned(copy)));
            continue;
        };
        for (name, value) in by_source.fields() {
            let values = by_name
                .entry(corrected_name(name, rules).into())
                .or_default();
            values.push((index, Value::Borrowed(value)));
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
                subdocuments.push(without_lost(&rules.view(subdocument), old_stamps, rules));
            }
        }
        match merge_subdocuments(&subdocuments, own_in_use, rules) {
            Some(subdocument) => merged.append(name, subdocument),
            None => merged.append(name, values[0].1.get()),
        }
    }
    merged
}

/// A source that is renamed to one that is not listed belongs to `other`, as its new records do.
fn corrected_name<'a>(stored: &'a CStr, rules: &'a Rules) -> &'a CStr {
    match rules.corrections.renamed_source(stored.as_str()) {
        Some(name) if stored != OTHER => rules
            .sources
            .named(name)
            .map_or(OTHER, |source| &source.stored_name),
        _ => stored,
    }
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
    let extra = rules.extra_fields_in(&views.iter().collect_vec());
    let fields = rules
        .fields_with(&extra)
        .filter(|field| field.is_remembered());
    // A union's history names the entries that were added, which a correction may have changed.
    let is_corrected =
        |field: &Field| field.rule == Rule::Union && field.differs(&views[0], &rules.view(&merged));
    if rules.history == 0 {
        edits.put(HISTORY, Edit::Remove);
    } else if views.iter().any(|view| view.get(HISTORY).is_some())
        && (views.len() > 1 || fields.clone().any(is_corrected))
    {
        let history = merged_history(&views, &rules.view(&merged), fields, rules);
        edits.put(HISTORY, Edit::Set(Value::owned(history)));
    }
    Some(edits.apply(&rules.view(&merged)))
}

/// What merging the subdocuments would have given before each of their writes.
fn merged_history<'f>(
    views: &[View],
    merged: &View,
    fields: impl Iterator<Item = &'f Field>,
    rules: &Rules,
) -> RawDocumentBuf {
    let histories = views.iter().map(History::of).collect_vec();
    let mut history = History::of_merged(&histories);
    for field in fields {
        let path = field.path.as_str();
        let mut times = BTreeSet::new();
        for own in &histories {
            let changes = own
                .changes(path)
                .iter()
                .flat_map(|change| [change.from, Some(change.at)]);
            times.extend(changes.chain([own.began_at]).flatten());
        }
        times.retain(|at| Some(*at) > history.began_at.max(history.unknown_until));
        let mut later = field.stamped(merged);
        for at in times.into_iter().rev() {
            let past = |(view, own): (&View<'_>, &History<'_>)| {
                let now = field.stamped(view);
                let past = match own.past(path, &now, at) {
                    Past::Unchanged => now,
                    Past::Known(past) => past,
                    Past::Unknown => return None,
                };
                Some(Stamped::new(
                    past.get().map(|value| Value::Owned(value.into())),
                    past.stamp,
                ))
            };
            let Some(pasts) = views
                .iter()
                .zip(&histories)
                .map(past)
                .collect::<Option<Vec<_>>>()
            else {
                history.push(
                    path,
                    Change {
                        at,
                        from: None,
                        stamp: None,
                        before: Before::Unknown,
                    },
                );
                break;
            };
            let earlier = combine(field, pasts.iter(), rules);
            if !earlier.is_identical(&later) {
                let before = if earlier.differs(&later) {
                    Before::Value(earlier.value.clone())
                } else {
                    Before::Same
                };
                history.push(
                    path,
                    Change {
                        at,
                        from: None,
                        stamp: earlier.stamp,
                        before,
                    },
                );
            }
            later = earlier;
        }
    }
    history.trim(rules.history);
    history::shrink(&mut [&mut history], history::MAX_BYTES);
    history.to_document()
}

/// The subdocument without the values that the corrections remove, and without their stamps.
fn without_lost(subdocument: &View, old_stamps: &[FieldPath], rules: &Rules) -> RawDocumentBuf {
    let mut edits = Edits::default();
    for field in &rules.table {
        if stored::read(subdocument, field, rules).is_lost() {
            field.remove(&mut edits);
        }
    }
    for stamp in old_stamps {
        edits.put_at(&stamp.names, Edit::Remove);
    }
    edits.apply(subdocument)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use mongodb::bson::RawBson;
    use serde_json::json;

    use super::super::merge::merge;
    use super::*;
    use crate::merge::history_tests::{LISTED, random_list, random_rule, record, written};
    use crate::merge::tests::{comparable, rules};
    use crate::merge::{Key, Rule};

    /// Each source sends one record, so the subdocuments tell all that was sent.
    #[test]
    fn under_new_rules_a_company_is_as_if_it_had_had_them_all_along() {
        let lists = [Rule::Newest, Rule::Current, Rule::Union, Rule::First];
        let numbers = [Rule::Newest, Rule::First, Rule::Min, Rule::Max];
        for seed in 0..1000 {
            let random = &mut Rng::with_seed(seed);
            let (mut old, mut new) = (json!({}), json!({}));
            for (name, choices) in [("list", lists), ("number", numbers)] {
                old[name] = random_rule(random, &choices);
                // A rule with no stamps has kept none for the next one.
                let has_stamps =
                    ["newest", "current"].contains(&old[name]["rule"].as_str().unwrap());
                let choices = choices
                    .into_iter()
                    .filter(|rule| has_stamps || !rule.has_stamp());
                new[name] = random_rule(random, &choices.collect_vec());
            }
            let [old, new] =
                [old, new].map(|merge| rules(json!({"merge": merge, "sources": LISTED})));
            let (mut sources, mut stamps) = (["a.example", "b", "c", "unlisted"], [1, 2, 3, 4]);
            random.shuffle(&mut sources);
            random.shuffle(&mut stamps);
            let mut writes = Vec::new();
            for (time, (source, stamp)) in (1..).zip(sources.into_iter().zip(stamps)) {
                let mut values = vec![
                    (2, random_list(random, 1)),
                    (3, RawBson::from(random.i32(0..4))),
                ];
                values.retain(|_| random.u8(..4) > 0);
                writes.push((time, record(source, stamp, values, &old)));
            }
            let fixed = merge(
                &[written(None, &writes, &old)],
                &Key::from(["a".into()]),
                true,
                &new,
            )
            .unwrap();
            assert_eq!(
                comparable(&fixed, true),
                comparable(&written(None, &writes, &new), true),
                "seed {seed}"
            );
            let view = new.view(&fixed);
            assert_eq!(
                merge_sources(&fixed, &[&view], None, &new).as_ref(),
                Some(&fixed),
                "seed {seed}"
            );
        }
    }
}
