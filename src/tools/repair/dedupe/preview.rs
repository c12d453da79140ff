//! Merges each group in memory, to find what `--apply` would drop.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use serde_json::json;

use super::dropped;
use super::merge::merge;
use super::parts;
use super::report::Tally;
use super::sorter::Sorter;
use crate::store::Store;
use crate::tools::repair::{Progress, SAMPLES, brief};

/// These bound the report's memory, also when documents use data as field names.
const MAX_REPORTED_FIELDS: usize = 1000;
const MAX_SAMPLE_BYTES: usize = 2 << 20;
const MAX_SAMPLED_VALUES: usize = 50;

/// For each field, the groups in which merging drops a value.
pub async fn dropped(
    store: &Store,
    entries: &mut Sorter,
    progress: &mut impl Progress,
) -> anyhow::Result<BTreeMap<String, Tally>> {
    let (mut tallies, mut sample_bytes) = (BTreeMap::<String, Tally>::new(), 0);
    // For a group in several parts: the merge so far, and the fields already counted.
    let (mut survivor, mut counted) = (None, HashSet::new());
    for batch in parts::batches(entries, |part| part.ids.len() > 1 && !part.key.is_empty())? {
        let (batch, scanned) = batch?;
        let groups = parts::read(store, &batch.iter().collect_vec(), false).await?;
        for (part, mut group) in batch.iter().zip(groups) {
            if let Some((first, so_far)) = group.first_mut().zip(survivor.take()) {
                *first = so_far;
            }
            let Some(merged) = merge(&group, &part.key, part.is_last, &store.rules) else {
                continue;
            };
            let views = group
                .iter()
                .map(|document| store.rules.view(document))
                .collect_vec();
            dropped::dropped(
                &views.iter().collect_vec(),
                &store.rules.view(&merged),
                &store.rules,
                &mut |field, before, after| {
                    let has_room =
                        tallies.len() < MAX_REPORTED_FIELDS || tallies.contains_key(field);
                    if !has_room || !counted.insert(field.to_owned()) {
                        return;
                    }
                    let tally = tallies.entry(field.into()).or_default();
                    tally.count += 1;
                    if tally.samples.len() < SAMPLES && sample_bytes < MAX_SAMPLE_BYTES {
                        let before = before.take(MAX_SAMPLED_VALUES).map(brief).collect_vec();
                        let sample =
                            json!({"key": part.key, "before": before, "after": brief(after)});
                        sample_bytes += sample.to_string().len();
                        tally.samples.push(sample);
                    }
                },
            );
            survivor = Some(merged).filter(|_| !part.is_last);
            if part.is_last {
                counted.clear();
            }
        }
        progress.advance(scanned);
    }
    Ok(tallies)
}
