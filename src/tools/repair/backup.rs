//! Backs up whole documents under their own `_id`. A backup is never overwritten.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use mongodb::bson::RawDocumentBuf;

use super::scan::id_bytes;
use crate::mongo::{DUPLICATE_KEY, Error, Verb};
use crate::store::Store;

/// The backup collections of one run, and how many documents the run changed and removed.
pub struct Backup {
    pub(super) prefix: String,
    /// The collections' names, which sort from the oldest copy to the newest.
    pub collections: BTreeSet<String>,
    pub changed: usize,
    pub removed: usize,
}

/// For the `_id` of each document of a batch, the number of the collection with its latest copy.
pub(super) type Copies = HashMap<Vec<u8>, usize>;

impl Backup {
    pub fn of(collection: &str) -> Self {
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        Self {
            prefix: format!("{collection}_backup_{time}"),
            collections: BTreeSet::new(),
            changed: 0,
            removed: 0,
        }
    }

    /// Backs the documents up. One that has a copy already gets its new one in the next collection.
    pub(super) async fn copy(
        &mut self,
        store: &Store,
        documents: impl Iterator<Item = &RawDocumentBuf>,
        copies: &mut Copies,
    ) -> Result<(), Error> {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for document in documents {
            let number = copies.get(&id_bytes(document)).map_or(1, |last| last + 1);
            waiting.entry(number).or_default().push(document);
        }
        while let Some((number, documents)) = waiting.pop_first() {
            let collection = format!("{}_{number:03}", self.prefix);
            let inserts = documents.iter().copied().cloned();
            let written = store.mongo.bulk(Verb::Insert, &collection, inserts).await?;
            self.collections.insert(collection);
            copies.extend(
                documents
                    .iter()
                    .map(|document| (id_bytes(document), number)),
            );
            for error in written.errors {
                if error.code != DUPLICATE_KEY {
                    return Err(error.into());
                }
                let next = waiting.entry(number + 1).or_default();
                next.push(documents[error.index]);
            }
        }
        Ok(())
    }
}
