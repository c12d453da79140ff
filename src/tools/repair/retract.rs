//! Takes back what one source has said, from the whole collection.

use std::collections::HashMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use indexmap::IndexMap;
use mongodb::bson::{Bson, Document, RawDocument, RawDocumentBuf};
use serde::Serialize;
use serde_json::Value;

use crate::merge::Retraction;
use crate::merge::SOURCE;
use crate::merge::document::{View, entries};
use crate::merge::extra::EXTRA;
use crate::merge::history::{HISTORY, LAST_AT};
use crate::merge::sources::BY_SOURCE;
use crate::store::Store;
use crate::tools::repair::{
    self, BATCH_BYTES, BATCH_DOCUMENTS, Backup, Change, Progress, SAMPLES, Step,
};
use crate::tools::repair::{key_of, scan};

const MAX_FIELDS: usize = 200;

#[derive(Default, Serialize)]
pub struct Summary {
    /// The companies from which something is taken back.
    pub companies: u64,
    /// Those of them that move to the backup.
    pub companies_removed: Removed,
    pub fields: IndexMap<String, FieldSummary>,
    /// Companies that have the source in `source`, but no subdocument of it to take back.
    pub not_remembered: u64,
    /// Companies that other writers changed during every try. No other count includes them.
    pub given_up: u64,
}

#[derive(Default, Serialize)]
pub struct Removed {
    pub count: u64,
    pub samples: Vec<Vec<Value>>,
}

#[derive(Default, Serialize)]
pub struct FieldSummary {
    /// The company has the source's earlier value back.
    pub restored: u64,
    /// It has another value.
    pub replaced: u64,
    pub removed: u64,
    /// The source's value of that time is no longer known, so it is taken away. No other count
    /// includes these.
    pub unknown: u64,
    pub samples: Vec<Change>,
}

/// Goes once through the companies that match `filter`. Without a `backup`, it writes nothing.
///
/// `summary` counts each batch when it ends, so a run that fails may have changed one batch more.
pub async fn retract(
    store: &Store,
    retraction: &Retraction<'_>,
    filter: Document,
    mut backup: Option<&mut Backup>,
    summary: &mut Summary,
    progress: &mut impl Progress,
) -> anyhow::Result<()> {
    let total = if filter.is_empty() {
        store.count().await?
    } else {
        1
    };
    progress.begin(
        if backup.is_some() {
            "retracting"
        } else {
            "reading"
        },
        Some(total),
    );
    // Filtered here, because a server that scans for a rare match could exceed the read's deadline.
    let source = retraction.source;
    let last_at = format!("{BY_SOURCE}.{}.{HISTORY}.{LAST_AT}", source.stored_name);
    let fields = [source.changed_at.to_string(), last_at, SOURCE.into()];
    let mut found = pin!(scan::projected(store, filter, fields.into_iter()).await?);
    let (mut ids, mut bytes) = (Vec::new(), 0);
    loop {
        let next = found.try_next().await?;
        if let Some((company, size)) = &next {
            progress.advance(1);
            let view = retraction.rules.view(company);
            if retraction.concerns(&view) {
                ids.push(scan::id_of(company)?);
                bytes += size;
            } else if source.subdocument(&view).is_none() {
                let mut labels = view.get(SOURCE).into_iter().flat_map(entries);
                summary.not_remembered +=
                    u64::from(labels.any(|label| label.as_str() == Some(&source.name)));
            }
        }
        let is_due = next.is_none() || ids.len() >= BATCH_DOCUMENTS || bytes >= BATCH_BYTES;
        if is_due && !ids.is_empty() {
            match backup.as_deref_mut() {
                Some(backup) => apply_batch(store, retraction, &ids, backup, summary).await?,
                None => count_batch(store, retraction, &ids, summary).await?,
            }
            (ids, bytes) = (Vec::new(), 0);
        }
        if next.is_none() {
            return Ok(());
        }
    }
}

async fn count_batch(
    store: &Store,
    retraction: &Retraction<'_>,
    ids: &[Bson],
    summary: &mut Summary,
) -> anyhow::Result<()> {
    let mut companies = pin!(scan::whole(store, scan::with_ids(ids)).await?);
    while let Some(company) = companies.try_next().await? {
        summary.add(&company, retraction);
    }
    Ok(())
}

async fn apply_batch(
    store: &Store,
    retraction: &Retraction<'_>,
    ids: &[Bson],
    backup: &mut Backup,
    summary: &mut Summary,
) -> anyhow::Result<()> {
    // Each company as its first try read it, to be counted once it is known not to be given up.
    let mut first_reads = Vec::new();
    // For each `_id`, the source's subdocument in the latest backup copy. While that is unchanged,
    // a retry needs no new copy, which makes it quick enough to fit between two other writes.
    let mut copied = HashMap::new();
    let plan = async |ids: &[Bson]| {
        let mut steps = Vec::new();
        let mut companies = pin!(scan::whole(store, scan::with_ids(ids)).await?);
        while let Some(before) = companies.try_next().await? {
            let view = retraction.rules.view(&before);
            let Some(after) = retraction.apply(&view).map(|retracted| retracted.document) else {
                continue;
            };
            let (id, is_removed) = (
                scan::id_of(&before)?,
                retraction.leaves_nothing(&retraction.rules.view(&after)),
            );
            let subdocument = retraction
                .source
                .subdocument(&view)
                .and_then(View::raw)
                .map(RawDocument::as_bytes);
            let earlier = copied.insert(scan::id_bytes(&before), subdocument.map(<[u8]>::to_vec));
            if earlier.is_none() {
                first_reads.push((id.clone(), before.clone()));
            }
            let is_backed_up = !is_removed && earlier.flatten().as_deref() == subdocument;
            steps.push((id, step(before, after, is_removed, is_backed_up)));
        }
        Ok(steps)
    };
    let given_up = repair::batch(store, ids.to_vec(), backup, plan).await?;
    for (id, company) in &first_reads {
        if !given_up.contains(id) {
            summary.add(company, retraction);
        }
    }
    summary.given_up += given_up.len() as u64;
    Ok(())
}

fn step(
    before: RawDocumentBuf,
    after: RawDocumentBuf,
    is_removed: bool,
    is_backed_up: bool,
) -> Step {
    let (replacement, removals) = if is_removed {
        (None, vec![before])
    } else {
        (Some((before, after)), Vec::new())
    };
    Step {
        replacement,
        removals,
        finishes: true,
        is_backed_up,
    }
}

impl Summary {
    /// Counts what the retraction does to this company, if anything.
    fn add(&mut self, company: &RawDocument, retraction: &Retraction) {
        let before = &retraction.rules.view(company);
        let Some(retracted) = retraction.apply(before) else {
            return;
        };
        let after = &retraction.rules.view(&retracted.document);
        let (rules, is_removed) = (retraction.rules, retraction.leaves_nothing(after));
        self.companies += 1;
        let removed = &mut self.companies_removed;
        removed.count += u64::from(is_removed);
        if is_removed && removed.samples.len() < SAMPLES {
            removed.samples.push(key_of(company, rules));
        }
        let extra = rules.extra_fields_in(&[before]);
        for field in rules.fields_with(&extra) {
            let is_unknown = retracted.unknown.contains(field.path.as_str());
            if !is_unknown && !field.differs(before, after) {
                continue;
            }
            // Names under `extra` are data, so there is no end to them.
            let is_listed = self.fields.len() < MAX_FIELDS
                || field.row < rules.table.len()
                || self.fields.contains_key(field.path.as_str());
            let name = if is_listed {
                field.path.as_str()
            } else {
                EXTRA.as_str()
            };
            let summary = self.fields.entry(name.into()).or_default();
            let (old, new) = (field.value(before), field.value(after));
            let own = retraction
                .source
                .subdocument(after)
                .filter(|own| !field.differs(own, after));
            if is_unknown {
                summary.unknown += 1;
            } else if retracted.restored.contains(field.path.as_str())
                && (own.is_some() || field.rule.takes_list())
            {
                summary.restored += 1;
            } else if field.is_gap(new) {
                summary.removed += 1;
            } else {
                summary.replaced += 1;
            }
            if summary.samples.len() < SAMPLES {
                let change = Change::new(company, rules, &field.path, old, new);
                summary.samples.push(change);
            }
        }
    }
}
