//! The writes for one company, each of which applies only if its document is still as it was read.

use anyhow::Context;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::backup::Backup;
use super::sample::brief;
use crate::merge::document::get;
use crate::mongo::{DefaultCollation, Error, Verb};
use crate::store::Store;

pub struct Step {
    /// A document and what replaces it.
    pub replacement: Option<(RawDocumentBuf, RawDocumentBuf)>,
    /// Documents to delete, but only once the replacement has been made.
    pub removals: Vec<RawDocumentBuf>,
    /// Whether the company is done once this step is.
    pub finishes: bool,
    /// Whether the copy from an earlier try already holds all that this step takes away.
    pub is_backed_up: bool,
}

impl Step {
    pub(super) fn originals(&self) -> impl Iterator<Item = &RawDocumentBuf> {
        (self.replacement.iter().map(|(old, _)| old)).chain(&self.removals)
    }
}

/// Makes the steps' writes, and returns whether every one applied.
pub(super) async fn take(
    steps: &[Step],
    store: &Store,
    collation: DefaultCollation,
    backup: &mut Backup,
) -> anyhow::Result<bool> {
    let statement = |copy: &RawDocument, name: &CStr, action: RawBsonRef| {
        let mut statement = rawdoc! {"q": while_it_equals(copy, store)};
        statement.append(name, action);
        collation.make_raw_simple(statement)
    };
    let replacements = || steps.iter().filter_map(|step| step.replacement.as_ref());
    let updates = replacements().map(|(old, new)| statement(old, cstr!("u"), new.into()));
    let written = (store.mongo.bulk(Verb::Update, store.name(), updates)).await?;
    backup.changed += written.n;
    // A duplicate in the key's index means that a worker took the key, which the next try will see.
    let mut errors = written.errors.into_iter();
    if let Some(error) = errors.find(|error| !error.is_duplicate_in(&store.rules.key)) {
        let old = replacements().nth(error.index).map(|(old, _)| old);
        let id = old.and_then(|old| get(old, "_id")).map(brief);
        return Err(Error::from(error)).context(format!(
            "cannot fix the document {}; if a validator or another unique index is in the way, \
             lift it for this run",
            id.unwrap_or_default()
        ));
    }

    // The reply does not say which replacement failed, so one failure holds up all their removals.
    let has_replaced = written.n == replacements().count();
    let ready = (steps.iter()).filter(|step| has_replaced || step.replacement.is_none());
    let removals = ready.flat_map(|step| &step.removals);
    let deletes = (removals.clone()).map(|old| statement(old, cstr!("limit"), 1.into()));
    let written = (store.mongo.bulk(Verb::Delete, store.name(), deletes)).await?;
    let removed = written.without_errors()?.n;
    backup.removed += removed;
    Ok(has_replaced && removed == removals.count())
}

fn while_it_equals(copy: &RawDocument, store: &Store) -> RawDocumentBuf {
    let mut filter = rawdoc! {"$expr": {"$eq": ["$$ROOT", {"$literal": copy.to_owned()}]}};
    if let Some(id) = get(copy, "_id") {
        filter.append(cstr!("_id"), id);
    }
    // The key leads the statement to one shard.
    for name in &store.rules.key_names {
        if let Ok(part) = copy.get_str(name.as_str()) {
            filter.append(name, part);
        }
    }
    filter
}
