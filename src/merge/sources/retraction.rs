//! Computes a document as it would be if one source's records had never come.

use std::collections::BTreeSet;

use itertools::Itertools;
use mongodb::bson::{DateTime, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::derived::{self, listed};
use super::list::{BY_SOURCE, Source};
use crate::merge::document::{self, entries};
use crate::merge::order::Ordered;
use crate::merge::rule::distinct;
use crate::merge::{Field, Rules, SOURCE, UPDATED_AT, stored};

pub struct Retraction<'a> {
    pub rules: &'a Rules,
    pub source: &'a Source,
    /// The rows of the table to take back. If empty, the whole source is taken back.
    pub rows: Vec<usize>,
    /// Only from companies in which the source has changed something at this time or later.
    pub since: Option<DateTime>,
}

impl Retraction<'_> {
    /// Whether the source has a subdocument that `since` selects. Reads only its `changed_at`.
    pub fn concerns(&self, company: &RawDocument) -> bool {
        self.source.said(company).is_some() && self.source.last_change(company) >= self.since
    }

    /// The document afterwards, or `None` if it stays as it is.
    pub fn apply(&self, before: &RawDocument) -> Option<RawDocumentBuf> {
        let said = self.source.said(before).filter(|_| self.concerns(before))?;
        let table = &self.rules.table;
        let is_meant = |row: &usize| self.rows.is_empty() || self.rows.contains(row);
        let rows = (0..table.len()).filter(|&row| table[row].is_remembered());
        let rows = rows.filter(is_meant).collect_vec();

        let mut left = said.to_owned();
        for &row in &rows {
            table[row].remove_from(&mut left);
        }
        let mut by_source = before.get_document(BY_SOURCE).ok()?.to_owned();
        let left = (!self.rows.is_empty()).then_some((&left).into());
        document::put(&mut by_source, &[&self.source.stored_name], left);
        // An empty `by_source` stays. Without it, the next write would copy the values to `other`.
        let mut rest = before.to_owned();
        document::set(&mut rest, &[BY_SOURCE], &by_source);

        let mut after = rest.clone();
        for row in rows {
            self.take_back(row, said, before, &rest, &mut after);
        }
        if self.rows.is_empty()
            && let Ok(labels) = before.get_array(SOURCE)
        {
            let is_kept = |label: &RawBsonRef| label.as_str() != Some(&self.source.name);
            let kept: RawArrayBuf = entries(labels.into()).filter(is_kept).collect();
            document::set(&mut after, &table[Rules::SOURCE_ROW].path.names, &kept);
        }
        if self.rules.timestamps && table.iter().any(|field| field.differs(before, &after)) {
            document::set(&mut after, &[UPDATED_AT], DateTime::now());
        }
        (*after != *before).then_some(after)
    }

    /// Sets one field of `after` to what the other sources give. `said` is the source's
    /// subdocument, and `rest` is `before` without the source's values in `by_source`.
    fn take_back(
        &self,
        row: usize,
        said: &RawDocument,
        before: &RawDocument,
        rest: &RawDocument,
        after: &mut RawDocumentBuf,
    ) {
        let (rules, field) = (self.rules, &self.rules.table[row]);
        let others = rules.sources.subdocuments(rest);
        let next_best = || {
            (derived::value(rest, field, &rules.sources))
                .or_else(|| stored::combine(&others, row, rules).map(|best| best.value))
                .or_else(|| stored::unconvertible(&others, row, rules).map(RawBson::from))
        };
        // An earlier retraction may have put this source's value here, converted or corrected.
        let is_theirs_as_read = |ours| match stored::read(said, row, rules) {
            stored::Reading::Value { value, .. } => Ordered((&value).into()) == Ordered(ours),
            _ => false,
        };
        // `None` leaves the field as it is, and `Some(None)` removes it.
        let replacement = match (field.value(before), field.value(said)) {
            (Some(list @ RawBsonRef::Array(_)), Some(theirs)) if field.rule.takes_list() => {
                let next_best = next_best();
                let is_derived = derived::value(before, field, &rules.sources).is_some();
                let derived_anew = next_best.as_ref().filter(|_| is_derived);
                let left = entries_left(field, list, theirs, &others, derived_anew);
                Some((!left.is_empty() || next_best.is_some()).then(|| left.into()))
            }
            (Some(ours), Some(theirs)) if Ordered(ours) == Ordered(theirs) => Some(next_best()),
            (Some(ours), _) if is_theirs_as_read(ours) => Some(next_best()),
            _ => None,
        };
        let their_stamp = stored::stamp(said, field);
        let has_their_stamp = their_stamp.is_some() && their_stamp == stored::stamp(before, field);
        if let Some(path) = field.own_stamp()
            && (replacement.is_some() || has_their_stamp)
        {
            let latest = others.iter().filter_map(|o| stored::stamp(o, field)).max();
            document::put(after, &path.names, latest.map(Into::into));
        }
        if let Some(value) = replacement {
            let value = value.or(field.is_built_in().then(|| RawArrayBuf::new().into()));
            document::put(after, &field.path.names, value.as_ref().map(Into::into));
        }
    }

    /// Whether the document that `apply` gave exists only because of this source.
    pub fn leaves_nothing(&self, after: &RawDocument) -> bool {
        let rules = self.rules;
        let is_empty = |by_source: &RawDocument| by_source.is_empty();
        if !after.get_document(BY_SOURCE).is_ok_and(is_empty) {
            return false;
        }
        // Values that remain are edits by hand, or came from a replica that ran without the
        // setting.
        let has_value = |field: &Field| field.is_remembered() && !field.is_gap(field.value(after));
        let mut labels = document::get(after, SOURCE).into_iter().flat_map(entries);
        let is_listed =
            |label: RawBsonRef| rules.sources.listed().any(|n| Some(n) == label.as_str());
        let created = after.get_object_id("_id").ok().map(|id| id.timestamp());
        if rules.table.iter().any(has_value) || labels.any(is_listed) || created < self.since {
            return false;
        }
        let mut foreign = after.to_owned();
        for field in &rules.table {
            field.remove_from(&mut foreign);
        }
        let own = rules.stored_fields();
        (foreign.iter().flatten()).all(|(name, _)| own.iter().any(|(path, _)| name == *path))
    }
}

/// The list without the entries that only this source holds. For a derived field, `derived_anew` is
/// what the others now give, and the result is that plus the entries that no source held.
fn entries_left(
    field: &Field,
    list: RawBsonRef,
    theirs: RawBsonRef,
    others: &[&RawDocument],
    derived_anew: Option<&RawBson>,
) -> RawArrayBuf {
    let mut gone: BTreeSet<_> = listed(field, theirs).map(Ordered).collect();
    let held = others.iter().filter_map(|said| field.value(said));
    for entry in held.flat_map(|value| listed(field, value)).map(Ordered) {
        match derived_anew {
            Some(_) => gone.insert(entry),
            None => gone.remove(&entry),
        };
    }
    let kept = entries(list).filter(|entry| !gone.contains(&Ordered(*entry)));
    match derived_anew {
        Some(derived_anew) => distinct(listed(field, derived_anew.into()).chain(kept)),
        None => kept.collect(),
    }
}
