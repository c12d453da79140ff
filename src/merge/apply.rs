//! Merges a record into a document in memory, as the server would.

use itertools::Itertools;
use mongodb::bson::{DateTime, RawDocument, RawDocumentBuf, rawdoc};

use super::document::Indexed;
use super::rule::Conflict;
use super::sources::{BY_SOURCE, CHANGED_AT, derived};
use super::{Field, Record, Rules, Update, document, stored};

impl Update {
    fn is_stored_in(&self, document: &Indexed, field: &Field) -> bool {
        field.read_indexed(document).is_ok_and(|stored| {
            field.merge(stored, self) == Ok(None) && self.stamp_to_store <= stored.stamp
        })
    }

    fn apply(
        &self,
        field: &Field,
        before: &RawDocument,
        after: &mut RawDocumentBuf,
    ) -> Result<(), Conflict> {
        let stored = field.read(before)?;
        if let Some(value) = field.merge(stored, self)? {
            document::set(after, &field.path.names, &value);
        }
        if let Some((path, time)) = field.own_stamp().zip(self.stamp_to_store.max(stored.stamp)) {
            document::set(after, &path.names, time);
        }
        Ok(())
    }
}

impl Record {
    /// Whether merging it would leave the document as it is.
    pub fn is_stored_in(&self, company: &RawDocument, rules: &Rules) -> bool {
        let updates = || (self.updates.iter()).map(|update| (update, &rules.table[update.row]));
        let indexed = Indexed::new(company);
        let is_in_company = |(update, field): (&Update, &Field)| match derived::value(
            company,
            field,
            &rules.sources,
        ) {
            None => update.is_stored_in(&indexed, field),
            Some(value) => {
                field.value(company) == Some((&value).into())
                    && update.stamp_to_store <= stored::stamp(company, field)
            }
        };
        let is_in = |said| {
            let said = Indexed::new(said);
            updates().all(|(u, f)| !f.is_remembered() || u.is_stored_in(&said, f))
        };
        let mut speakers = rules.sources.speaking(self.speakers);
        updates().all(is_in_company) && speakers.all(|s| s.said(company).is_some_and(is_in))
    }

    /// Whether the document holds something that one of its rules must not overwrite.
    pub fn conflicts_with(&self, company: &RawDocument, rules: &Rules) -> bool {
        let conflicts = |document, is_subdocument: bool| {
            self.updates.iter().any(|update| {
                let field = &rules.table[update.row];
                (field.is_remembered() || !is_subdocument)
                    && (field.read(document))
                        .and_then(|old| field.merge(old, update))
                        .is_err()
            })
        };
        let mut targets = (rules.sources.speaking(self.speakers)).map(|s| s.target(company));
        conflicts(company, false) || targets.any(|said| said.map_or(true, |s| conflicts(s, true)))
    }

    /// The document after the record, but for `record.timestamps`.
    pub fn apply(&self, before: &RawDocument, rules: &Rules) -> Result<RawDocumentBuf, Conflict> {
        let (mut after, sources) = (before.to_owned(), &rules.sources);
        let updates = || (self.updates.iter()).map(|update| (update, &rules.table[update.row]));
        if sources.is_new_to(before) {
            document::set(&mut after, &[BY_SOURCE], &adopted(before, rules));
        }
        for source in sources.speaking(self.speakers) {
            source.target(&after)?;
            let old = source
                .said(&after)
                .map(ToOwned::to_owned)
                .unwrap_or_default();
            let mut said = old.clone();
            for (update, field) in updates().filter(|(_, field)| field.is_remembered()) {
                update.apply(field, &old, &mut said)?;
            }
            if old.is_empty() || updates().any(|(_, field)| field.differs(&old, &said)) {
                document::set(&mut said, &[CHANGED_AT], DateTime::now());
            }
            document::set(&mut after, &source.path(), &said);
        }
        for (update, field) in updates() {
            update.apply(field, before, &mut after)?;
            let is_released = update.stamp.is_some()
                && derived::may_release(field, sources.speaking(self.speakers))
                && derived::pinned(before, field, sources).is_some();
            let newest = || {
                let all = sources.iter().filter_map(|source| source.said(&after));
                stored::combine(&all.collect_vec(), update.row, rules).map(|best| best.value)
            };
            let value = derived::value(&after, field, sources);
            if let Some(value) = value.or_else(|| is_released.then(newest)?) {
                document::set(&mut after, &field.path.names, &value);
            }
        }
        Ok(after)
    }
}

/// The `by_source` with which a company starts that was stored without the setting.
pub fn adopted(company: &RawDocument, rules: &Rules) -> RawDocumentBuf {
    let mut other = RawDocumentBuf::new();
    for path in rules.remembered_paths() {
        document::put(&mut other, &path.names, path.get(company).ok().flatten());
    }
    other.append(CHANGED_AT, DateTime::now());
    rawdoc! {"other": other}
}
