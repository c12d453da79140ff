//! Reads the whole collection and finds what needs mending. Changes nothing.

use std::pin::pin;

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::{Bson, doc};
use serde::Serialize;
use serde_json::{Value, json};

use super::sorter::{Entry, Sorter};
use crate::record::{ABBS, Key, SOURCE};
use crate::store::{Store, to_json};

const SAMPLES: usize = 5;
/// A larger group is mended in parts, to bound memory.
const MAX_PART: usize = 500;

#[derive(Default, Serialize)]
pub struct Report {
    pub documents: u64,
    pub duplicate_groups: Finding,
    /// Documents that merging the groups would remove.
    pub surplus_documents: u64,
    pub unclean_keys: Finding,
    pub not_lists: Finding,
    pub keyless: Finding,
}

#[derive(Default, Serialize)]
pub struct Finding {
    pub count: u64,
    pub samples: Vec<Value>,
}

impl Finding {
    fn add(&mut self, sample: impl FnOnce() -> Value) {
        self.count += 1;
        if self.samples.len() < SAMPLES {
            self.samples.push(sample());
        }
    }
}

impl Report {
    pub fn is_clean(&self) -> bool {
        let findings = [
            &self.duplicate_groups,
            &self.unclean_keys,
            &self.not_lists,
            &self.keyless,
        ];
        findings.iter().all(|finding| finding.count == 0)
    }
}

pub struct Survey {
    pub report: Report,
    entries: Sorter,
}

/// The documents of one key, or some of them, always with the oldest first.
pub struct Part {
    pub key: Key,
    pub ids: Vec<Bson>,
    pub is_last: bool,
    pub is_clean: bool,
}

impl Store {
    /// Calls `progress` for each document.
    pub async fn survey(&self, progress: impl Fn()) -> anyhow::Result<Survey> {
        let fields = self
            .rules
            .key
            .iter()
            .map(String::as_str)
            .chain([ABBS, SOURCE]);
        let projection = fields.map(|field| (field.to_owned(), 1.into())).collect();
        let mut documents = pin!(self.scan(doc! {}, Some(projection)).await?);

        let (mut report, mut entries) = (Report::default(), Sorter::default());
        while let Some(document) = documents.try_next().await? {
            let key = self.clean_key(&document).unwrap_or_default();
            let has_key = self.has_key(&document, &key);
            let has_lists = [ABBS, SOURCE]
                .iter()
                .all(|field| document.get_array(field).is_ok());
            let sample = || to_json(document.clone().into());
            match (key.is_empty(), has_key) {
                (true, _) => report.keyless.add(sample),
                (false, false) => report.unclean_keys.add(sample),
                (false, true) => {}
            }
            if !has_lists && !key.is_empty() {
                report.not_lists.add(sample);
            }
            entries.push(Entry {
                key,
                age: report.documents as i64,
                id: document.get("_id").cloned().unwrap_or_default(),
                is_clean: has_key && has_lists,
            })?;
            report.documents += 1;
            progress();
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
}

impl Survey {
    /// Documents with no usable key come first, as parts with an empty key.
    pub(super) fn parts(&mut self) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Part>>> {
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
