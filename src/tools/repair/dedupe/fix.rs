//! Fixes each group: updates the survivor, and only then deletes the twins.

use mongodb::bson::{DateTime, RawDocumentBuf};

use super::key;
use super::merge::merge;
use super::parts::{self, Part};
use super::sorter::Sorter;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Rules, UPDATED_AT, document};
use crate::store::Store;
use crate::tools::repair::{self, Backup, Progress, Step};

/// Groups that other writers keep changing are left to the next survey.
pub async fn fix(
    store: &Store,
    entries: &mut Sorter,
    backup: &mut Backup,
    progress: &mut impl Progress,
) -> anyhow::Result<()> {
    let rules = &store.rules;
    for batch in parts::batches(entries, |part| !part.is_clean)? {
        let (batch, scanned) = batch?;
        let indexes = store.indexes().await?;
        let is_indexed = indexes.iter().any(|i| i.unique && i.is_on(&rules.key));
        repair::batch(store, batch.iter().collect(), backup, async |some| {
            let groups = parts::read(store, some, is_indexed).await?;
            let step = |(&part, group)| Some((part, step(part, group, is_indexed, rules)?));
            Ok(some.iter().zip(groups).filter_map(step).collect())
        })
        .await?;
        progress.advance(scanned);
    }
    Ok(())
}

fn step(
    part: &Part,
    mut group: Vec<RawDocumentBuf>,
    is_indexed: bool,
    rules: &Rules,
) -> Option<Step> {
    if part.key.is_empty() {
        return (!group.is_empty()).then_some(Step {
            replacement: None,
            removals: group,
            finishes: true,
            is_backed_up: false,
        });
    }
    let mut merged = merge(&group, &part.key, part.is_last, rules)?;
    let survivor = group.remove(0);
    // Under the unique index, the survivor can take the key only once no twin has it.
    let is_key_taken = is_indexed && group.iter().any(|twin| key::is_in(twin, &part.key, rules));
    if is_key_taken {
        for name in &rules.key_names {
            document::put(
                &mut merged,
                &[name],
                document::get(&survivor, name.as_str()),
            );
        }
    }
    let differs = merged != survivor;
    if differs && rules.timestamps && differs_outside_by_source(&survivor, &merged, rules) {
        document::set(&mut merged, &[UPDATED_AT], DateTime::now());
    }
    (differs || !group.is_empty()).then(|| Step {
        replacement: differs.then_some((survivor, merged)),
        removals: group,
        finishes: !is_key_taken,
        is_backed_up: false,
    })
}

fn differs_outside_by_source(a: &RawDocumentBuf, b: &RawDocumentBuf, rules: &Rules) -> bool {
    let [mut a, mut b] = [a, b].map(Clone::clone);
    if rules.sources.is_on() {
        document::remove(&mut a, &[BY_SOURCE]);
        document::remove(&mut b, &[BY_SOURCE]);
    }
    a != b
}
