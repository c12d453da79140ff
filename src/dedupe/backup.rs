//! Backs up whole documents under their own `_id`. A backup is never overwritten.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mongodb::bson::Document;

use super::Dedupe;
use crate::mongo::{DUPLICATE_KEY, Error, Verb};

/// The backup collections of one run, and how many documents the run changed and removed.
pub struct Backup {
    prefix: String,
    /// The collections' names, which sort from the oldest copy to the newest.
    pub collections: BTreeSet<String>,
    pub changed: usize,
    pub removed: usize,
}

impl Dedupe {
    pub fn new_backup(&self) -> Backup {
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        Backup {
            prefix: format!("{}_backup_{time}", self.store.name()),
            collections: BTreeSet::new(),
            changed: 0,
            removed: 0,
        }
    }

    /// A document that has a copy already gets its new one in the next collection.
    pub(super) async fn copy_to(
        &self,
        backup: &mut Backup,
        mut documents: Vec<&Document>,
    ) -> Result<(), Error> {
        let mut generation = 1;
        while !documents.is_empty() {
            let collection = format!("{}_{generation:03}", backup.prefix);
            let copies = documents.iter().copied().cloned();
            let written = self
                .store
                .mongo
                .bulk(Verb::Insert, &collection, copies)
                .await?;
            backup.collections.insert(collection);
            let again = written.errors.into_iter().map(|error| match error.code {
                DUPLICATE_KEY => Ok(documents[error.index]),
                _ => Err(Error::from(error)),
            });
            documents = again.collect::<Result<_, Error>>()?;
            generation += 1;
        }
        Ok(())
    }
}
