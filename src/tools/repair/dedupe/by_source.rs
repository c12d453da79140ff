//! Merges and corrects what the sources have said, and brings the fields in line with it. No I/O.

use std::borrow::Cow;

use itertools::Itertools;
use mongodb::bson::{RawBson, RawDocument, RawDocumentBuf};

use super::fields::merge_fields;
use crate::merge::order::Ordered;
use crate::merge::sources::{BY_SOURCE, CHANGED_AT, derived};
use crate::merge::{Rules, adopted, document, stored};

/// Gives `merged`, the result of `merge_fields`, the group's merged `by_source`. Then recomputes
/// from that each field that is derived, or whose value the corrections have removed.
pub fn merge(
    merged: &mut RawDocumentBuf,
    group: &[&RawDocument],
    in_use: Option<usize>,
    rules: &Rules,
) {
    let is_left_alone = matches!(group, [alone] if alone.get_document(BY_SOURCE).is_err());
    if !rules.sources.is_on() || is_left_alone {
        return;
    }
    document::set(
        merged,
        &[BY_SOURCE],
        &merged_by_source(group, in_use, rules),
    );
    let whole = merged.clone();
    let all = rules.sources.subdocuments(&whole);
    for (row, field) in rules.table.iter().enumerate() {
        let is_lost = || {
            field.is_gap(field.value(&whole))
                && group.iter().any(|d| stored::read(d, row, rules).is_lost())
        };
        if !field.is_remembered() || !field.is_derived() && !is_lost() {
            continue;
        }
        let value = derived::value(&whole, field, &rules.sources);
        if let Some(value) = value.or_else(|| among_all(&whole, &all, row, rules)) {
            document::set(merged, &field.path.names, &value);
        }
        let stamps = all.iter().copied().chain([&*whole]);
        let latest = stamps.filter_map(|said| stored::stamp(said, field)).max();
        if let Some((path, time)) = field.own_stamp().zip(latest) {
            document::set(merged, &path.names, time);
        }
    }
}

/// Merges the subdocuments of each source. A document with no `by_source` counts as said by
/// `other`.
fn merged_by_source(
    group: &[&RawDocument],
    in_use: Option<usize>,
    rules: &Rules,
) -> RawDocumentBuf {
    let of = |company| match RawDocument::get_document(company, BY_SOURCE) {
        Ok(by_source) => Cow::Borrowed(by_source),
        Err(_) => Cow::Owned(adopted(company, rules)),
    };
    let all = group.iter().copied().map(of).collect_vec();
    let entries = all.iter().flat_map(|by_source| by_source.iter().flatten());
    let mut merged = RawDocumentBuf::new();
    for (name, first) in entries.unique_by(|(name, _)| *name) {
        let theirs = all.iter().enumerate();
        let (places, theirs): (Vec<_>, Vec<_>) = theirs
            .filter_map(|(place, by_source)| Some((place, by_source.get_document(name).ok()?)))
            .map(|(place, said)| (place, without_lost(said, rules)))
            .unzip();
        let theirs = theirs.iter().map(AsRef::as_ref).collect_vec();
        let in_use = places.iter().position(|place| Some(*place) == in_use);
        let Some(mut said) = merge_fields(&theirs, in_use, rules) else {
            merged.append(name, first);
            continue;
        };
        let changes = theirs
            .iter()
            .filter_map(|d| d.get_datetime(CHANGED_AT).ok());
        if let Some(last) = changes.max() {
            document::set(&mut said, &[CHANGED_AT], last);
        }
        merged.append(name, said);
    }
    merged
}

/// The subdocument without the values that the corrections remove, and without their stamps.
fn without_lost(said: &RawDocument, rules: &Rules) -> RawDocumentBuf {
    let mut left = said.to_owned();
    for (row, field) in rules.table.iter().enumerate() {
        if stored::read(said, row, rules).is_lost() {
            field.remove_from(&mut left);
        }
    }
    left
}

/// The value that the rule picks among `all` subdocuments, for a field that no preferred source
/// supplies. `None` leaves the company's value as it is.
fn among_all(
    company: &RawDocument,
    all: &[&RawDocument],
    row: usize,
    rules: &Rules,
) -> Option<RawBson> {
    let field = &rules.table[row];
    let best = |of: &[&RawDocument]| stored::combine(of, row, rules).map(|best| best.value);
    let Some(value) = field.value(company).filter(|v| !field.is_gap(Some(*v))) else {
        return best(all);
    };
    if field.own_stamp().is_none() {
        return best(&[&[company], all].concat());
    }
    // The company's stamp is the latest of any source, so its value is judged by the sources that
    // hold it. It stays if none does (an edit by hand), or if one sent it unstamped (it came last).
    let holds_it = |said: &&&RawDocument| field.value(said).map(Ordered) == Some(Ordered(value));
    let stamps = all
        .iter()
        .filter(holds_it)
        .map(|said| stored::stamp(said, field));
    stamps.min()?.and_then(|_| best(all))
}
