//! Fixes each group: updates the survivor, and only then deletes the twins.

use mongodb::bson::{DateTime, RawDocumentBuf};

use super::key;
use super::merge::merge;
use super::parts::{self, Part};
use super::sorter::Sorter;
use super::unique;
use crate::merge::document::{Value, View};
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Edit, Edits, Rules, UPDATED_AT};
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
        let unique = unique::names(&indexes);
        repair::batch(store, batch.iter().collect(), backup, async |some| {
            let groups = parts::read(store, some, is_indexed).await?;
            let step = |(&part, group)| Some((part, step(part, group, &unique, rules)?));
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
    unique: &[&str],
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
    let is_indexed = rules.key.iter().any(|part| unique.contains(&part.as_str()));
    let is_key_taken = is_indexed && group.iter().any(|twin| key::is_in(twin, &part.key, rules));
    let before = rules.view(&survivor);
    if is_key_taken {
        let mut edits = Edits::default();
        for name in &rules.key_names {
            let own = before.get(name.as_str()).map(Value::Borrowed);
            edits.put(name, own.map_or(Edit::Remove, Edit::Set));
        }
        merged = edits.apply(&rules.view(&merged));
    }
    let mut finishes = !is_key_taken;
    if !group.is_empty()
        && let Some(deferring) = unique::defer(&merged, &survivor, unique, rules)
    {
        (merged, finishes) = (deferring, false);
    }
    let differs = merged != survivor;
    let after = rules.view(&merged);
    if rules.timestamps && without_sources(&before, rules) != without_sources(&after, rules) {
        let mut edits = Edits::default();
        edits.put(UPDATED_AT, Edit::Set(Value::owned(DateTime::now())));
        merged = edits.apply(&after);
    }
    (differs || !group.is_empty()).then(|| Step {
        replacement: differs.then_some((survivor, merged)),
        removals: group,
        finishes,
        is_backed_up: false,
    })
}

fn without_sources(company: &View, rules: &Rules) -> RawDocumentBuf {
    let is_kept = |name| !rules.sources.is_on() || name != BY_SOURCE;
    company
        .fields()
        .filter(|(name, _)| is_kept(*name))
        .collect()
}
