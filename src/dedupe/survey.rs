//! Reads the whole collection and finds what needs fixing. Changes nothing.

use std::collections::HashSet;
use std::pin::pin;

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::{Bson, Document, RawBson, doc};
use serde_json::json;

use super::merge::{dropped, merge};
use super::sorter::{Entry, Sorter};
use super::stored::{self, Reading};
use super::{Dedupe, Progress, Summary};
use crate::record::{Key, NAME};
use crate::store::to_json;

/// A larger group is fixed in parts, to bound memory.
const MAX_PART: usize = 500;
const BATCH_DOCUMENTS: usize = 500;
/// Bounds the report's memory when documents use data as field names.
const MAX_REPORTED_FIELDS: usize = 1000;

pub struct Survey {
    pub report: Summary,
    entries: Sorter,
}

/// A group, or a slice of a large one. Every part starts with the group's oldest document.
pub struct Part {
    pub key: Key,
    pub ids: Vec<Bson>,
    pub is_last: bool,
    pub is_clean: bool,
}

impl Dedupe {
    pub(super) async fn survey(&self, progress: &mut impl Progress) -> anyhow::Result<Survey> {
        progress.begin("reading", Some(self.store.count().await?));
        let names = self.rules().top_level_names();
        let projection = names.map(|name| (name.to_string(), 1.into())).collect();
        let mut documents = pin!(self.scan(doc! {}, Some(projection)).await?);

        let (mut report, mut entries) = (Summary::default(), Sorter::default());
        while let Some(document) = documents.try_next().await? {
            let (key, is_clean) = self.examine(&document, &mut report);
            entries.push(Entry {
                key,
                age: report.documents as i64,
                id: document.get("_id").cloned().unwrap_or_default(),
                is_clean,
            })?;
            report.documents += 1;
            progress.advance(1);
        }

        entries.sorted()?.process_results(|entries| {
            for (count, key) in entries.map(|entry| entry.key).dedup_with_count() {
                if count > 1 && !key.is_empty() {
                    report
                        .duplicate_groups
                        .add(|| json!({"key": key, "documents": count}));
                    report.surplus_documents += count as u64 - 1;
                }
            }
        })?;
        Ok(Survey { report, entries })
    }

    /// The document's key, which is empty if it is to be removed, and whether it can stay as it is.
    fn examine(&self, document: &Document, report: &mut Summary) -> (Key, bool) {
        let (rules, sample) = (self.rules(), || to_json(document.clone().into()));
        let key = match self.key_of(document) {
            Ok(Some(key)) => key,
            unusable => {
                let tally = if unusable.is_ok() {
                    &mut report.blocked
                } else {
                    &mut report.keyless
                };
                tally.add(sample);
                return (Key::default(), false);
            }
        };
        let has_key = self.has_key(document, &key);
        let name = document
            .get_str(NAME)
            .map(|name| rules.clean_key_part(name));
        let is_renamed = name.is_ok_and(|name| rules.corrections.name(name.clone()) != Some(name));

        let [mut lacks_list, mut converts, mut is_odd, mut corrects] = [false; 4];
        for (row, field) in rules.table.iter().enumerate() {
            let value = stored::get(document, &field.path).ok().flatten();
            lacks_list |= field.is_built_in() && value.and_then(Bson::as_array).is_none();
            match stored::read(document, row, rules) {
                Reading::Gap => {}
                Reading::Unconvertible => is_odd = true,
                Reading::Value {
                    is_corrected: true, ..
                } => corrects = true,
                Reading::Value { value: read, .. }
                    if field.value_type.is_some() || field.rule.collects() =>
                {
                    let is_same = |value| doc! {"": value}.to_vec().ok() == Some(as_bytes(read));
                    converts |= !field.is_built_in() && !is_same(value);
                }
                Reading::Value { .. } => {}
            }
        }
        for (applies, tally) in [
            (is_renamed, &mut report.renamed),
            (!has_key && !is_renamed, &mut report.unclean_keys),
            (lacks_list, &mut report.not_lists),
            (converts, &mut report.convertible),
            (is_odd, &mut report.unconvertible),
            (corrects, &mut report.corrected_lists),
        ] {
            if applies {
                tally.add(sample);
            }
        }
        (key, has_key && !(lacks_list || converts || corrects))
    }

    /// Merges each group in memory, to find what `--apply` would drop.
    pub(super) async fn preview(
        &self,
        survey: &mut Survey,
        progress: &mut impl Progress,
    ) -> anyhow::Result<()> {
        progress.begin("comparing", Some(survey.report.documents));
        let mut tallies = std::mem::take(&mut survey.report.dropped);
        // For a group in several parts: the merge so far, and the fields already counted.
        let (mut survivor, mut counted) = (None, HashSet::new());
        for batch in survey.batches(|part| part.ids.len() > 1 && !part.key.is_empty())? {
            let (parts, passed) = batch?;
            let ids = parts.iter().flat_map(|part| part.ids.clone()).collect_vec();
            let groups = self.regroup(&parts, &ids, false).await?;
            for part in &parts {
                let mut group = groups.get(&part.key).cloned().unwrap_or_default();
                let Some((first, twins)) = group.split_first_mut() else {
                    continue;
                };
                *first = survivor.take().unwrap_or_else(|| first.clone());
                let merged = merge(first, twins, self.rules(), !part.is_last);
                for (field, before, after) in dropped(&group, &merged, self.rules()) {
                    let has_room =
                        tallies.len() < MAX_REPORTED_FIELDS || tallies.contains_key(&field);
                    if has_room && counted.insert(field.clone()) {
                        let before = || to_json(before.into());
                        let sample = || json!({"key": part.key, "before": before(), "after": to_json(after)});
                        tallies.entry(field).or_default().add(sample);
                    }
                }
                survivor = Some(merged).filter(|_| !part.is_last);
                counted.retain(|_| !part.is_last);
            }
            progress.advance(passed);
        }
        survey.report.dropped = tallies;
        Ok(())
    }
}

/// For exact comparison: `==` ignores field order, and finds NaN unequal to itself.
fn as_bytes(value: RawBson) -> Vec<u8> {
    mongodb::bson::rawdoc! {"": value}.into_bytes()
}

impl Survey {
    /// The wanted parts in batches. Each batch comes with the number of documents scanned for it,
    /// wanted or not, for the progress bar.
    pub fn batches(
        &mut self,
        is_wanted: impl Fn(&Part) -> bool,
    ) -> anyhow::Result<impl Iterator<Item = anyhow::Result<(Vec<Part>, u64)>>> {
        Ok(self.parts()?.batching(move |parts| {
            let (mut batch, mut documents, mut passed) = (Vec::new(), 0, 0);
            while documents < BATCH_DOCUMENTS {
                let part = match parts.next() {
                    Some(Ok(part)) => part,
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                };
                passed += part.ids.len() as u64;
                if is_wanted(&part) {
                    documents += part.ids.len();
                    batch.push(part);
                }
            }
            (!batch.is_empty()).then_some(Ok((batch, passed)))
        }))
    }

    /// Documents that are to be removed come first, as parts with an empty key.
    fn parts(&mut self) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Part>>> {
        let mut entries = self.entries.sorted()?.peekable();
        let mut oldest_of_unfinished = None;
        Ok(std::iter::from_fn(move || {
            let first = match entries.next()? {
                Ok(entry) => entry,
                Err(error) => return Some(Err(error)),
            };
            let same_key =
                |next: &anyhow::Result<Entry>| next.as_ref().is_ok_and(|e| e.key == first.key);
            let mut ids: Vec<Bson> = oldest_of_unfinished
                .take()
                .into_iter()
                .chain([first.id])
                .collect();
            let others = entries
                .peeking_take_while(same_key)
                .flatten()
                .take(MAX_PART);
            ids.extend(others.map(|entry| entry.id));
            let is_last = !entries.peek().is_some_and(same_key);
            if !is_last {
                oldest_of_unfinished = ids.first().cloned();
            }
            Some(Ok(Part {
                is_clean: first.is_clean && ids.len() == 1,
                key: first.key,
                ids,
                is_last,
            }))
        }))
    }
}
