//! Cuts the collection's groups into batches that fit in memory, and reads their documents.

use std::collections::HashMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::{Bson, RawDocumentBuf, doc};

use super::key;
use super::sorter::{Entry, Sorter};
use crate::merge::Key;
use crate::merge::identity::folded;
use crate::mongo::Error;
use crate::store::Store;
use crate::tools::repair::{BATCH_BYTES, BATCH_DOCUMENTS, scan};

/// A group, or a slice of a large one. Every part starts with the group's oldest document.
pub struct Part {
    /// Empty for documents that are to be removed.
    pub key: Key,
    pub ids: Vec<Bson>,
    bytes: usize,
    /// Whether no further part of its group follows.
    pub is_last: bool,
    /// Whether it is a single document that needs no change.
    pub is_clean: bool,
}

/// The wanted parts in batches, none of which has two parts of one group. Each batch comes with the
/// number of documents scanned for it, wanted or not, for the progress bar.
pub fn batches(
    entries: &mut Sorter,
    is_wanted: impl Fn(&Part) -> bool,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<(Vec<Part>, u64)>>> {
    Ok(parts(entries)?.batching(move |parts| {
        let (mut batch, mut documents, mut bytes, mut scanned) = (Vec::new(), 0, 0, 0);
        for part in parts {
            let part = match part {
                Ok(part) => part,
                Err(error) => return Some(Err(error)),
            };
            scanned += part.ids.len() as u64;
            if is_wanted(&part) {
                (documents, bytes) = (documents + part.ids.len(), bytes + part.bytes);
                let is_full = documents >= BATCH_DOCUMENTS || bytes >= BATCH_BYTES || !part.is_last;
                batch.push(part);
                if is_full {
                    break;
                }
            }
        }
        (!batch.is_empty()).then_some(Ok((batch, scanned)))
    }))
}

fn parts(entries: &mut Sorter) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Part>>> {
    let mut entries = entries.sorted()?.peekable();
    let mut oldest_of_unfinished: Option<Entry> = None;
    Ok(std::iter::from_fn(move || {
        let oldest = match (oldest_of_unfinished.take().map(Ok)).or_else(|| entries.next())? {
            Ok(entry) => entry,
            Err(error) => return Some(Err(error)),
        };
        let is_twin =
            |next: &anyhow::Result<Entry>| next.as_ref().is_ok_and(|e| e.key == oldest.key);
        // A part takes its first twin whatever the size, or a large group would never end.
        let fits = |next: &anyhow::Result<Entry>, bytes: usize| {
            bytes == 0 || next.as_ref().is_ok_and(|e| bytes + e.bytes <= BATCH_BYTES)
        };
        let (mut ids, mut bytes) = (vec![oldest.id.clone()], 0);
        while ids.len() <= BATCH_DOCUMENTS
            && let Some(Ok(twin)) = entries.next_if(|next| is_twin(next) && fits(next, bytes))
        {
            ids.push(twin.id);
            bytes += twin.bytes;
        }
        let part = Part {
            key: oldest.spelling.as_ref().unwrap_or(&oldest.key).clone(),
            is_clean: oldest.is_clean && ids.len() == 1,
            ids,
            bytes: bytes + oldest.bytes,
            is_last: !entries.peek().is_some_and(is_twin),
        };
        oldest_of_unfinished = Some(oldest).filter(|_| !part.is_last);
        Some(Ok(part))
    }))
}

/// Each part's documents as they are now, oldest first. With `by_key`, which needs an index, also
/// any that have been written under its key since the survey.
pub async fn read(
    store: &Store,
    parts: &[&Part],
    by_key: bool,
) -> Result<Vec<Vec<RawDocumentBuf>>, Error> {
    let mut filters = vec![scan::with_ids(parts.iter().flat_map(|part| &part.ids))];
    if by_key {
        filters.push(store.keys_filter(parts.iter().map(|part| &part.key)));
    }
    let indexes: HashMap<_, _> = parts
        .iter()
        .map(|part| folded(&part.key, &store.rules))
        .zip(0..)
        .collect();
    let mut groups = vec![Vec::new(); parts.len()];
    let mut documents = pin!(scan::whole(store, doc! {"$or": filters}).await?);
    while let Some(document) = documents.try_next().await? {
        let key = key::of(&document, &store.rules).ok().flatten();
        if let Some(&index) = indexes.get(&folded(&key.unwrap_or_default(), &store.rules)) {
            Vec::push(&mut groups[index], document);
        }
    }
    Ok(groups)
}
