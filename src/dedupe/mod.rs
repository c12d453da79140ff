//! Brings an existing collection in line with the rules and the corrections, so that its unique
//! index can be built.
//!
//! A group is the documents that share a clean key. Its oldest document by `_id` is the survivor.
//! The others are its twins, which are merged into it and then deleted.

mod apply;
mod backup;
mod merge;
mod report;
mod sorter;
mod stored;
mod survey;

use anyhow::{bail, ensure};
use futures_util::{Stream, TryStreamExt};
use mongodb::bson::{Document, RawDocumentBuf, doc};
use mongodb::options::{Collation, FindOptions, ReadConcern};

pub use backup::Backup;
pub use report::{Summary, Tally};

use crate::input::fields;
use crate::mongo::{DefaultCollation, Error, MongoConfig, WRITE_DEADLINE};
use crate::record::text::counted;
use crate::record::{Key, Rejection, Rules};
use crate::store::{Obstacle, Store, to_json};

/// Several passes may be needed, because other writers can change documents during one.
const MAX_PASSES: usize = 5;

/// Reports on a collection, or fixes it while others go on writing.
///
/// It can be killed at any point and run again, and it copies each document before it changes or
/// removes it. It does not keep two runs apart: the caller takes a lock for that.
pub struct Dedupe {
    store: Store,
}

/// Receives progress reports: the start of each stage, and the documents done in it.
pub trait Progress {
    fn begin(&mut self, stage: &'static str, documents: Option<u64>);
    fn advance(&mut self, documents: u64);
}

impl Dedupe {
    pub fn new(config: &MongoConfig, rules: Rules) -> Self {
        let store = Store::new(config.with_majority_writes(), rules);
        Self { store }
    }

    fn rules(&self) -> &Rules {
        &self.store.rules
    }

    /// Reports what `apply` would do, without writing to the database.
    pub async fn report(&self, progress: &mut impl Progress) -> anyhow::Result<Summary> {
        let mut survey = self.survey(progress).await?;
        self.preview(&mut survey, progress).await?;
        Ok(survey.report)
    }

    /// Ends with the unique index in place. Returns the values that could not be converted.
    pub async fn apply(
        &self,
        backup: &mut Backup,
        move_keyless: bool,
        progress: &mut impl Progress,
    ) -> anyhow::Result<Tally> {
        // Fail before any change if the collection has an index that would stop the worker.
        self.store.inspect().await?;
        for _ in 0..MAX_PASSES {
            let mut survey = self.survey(progress).await?;
            let keyless = survey.report.keyless.count;
            ensure!(
                move_keyless || keyless == 0,
                "found {} with no usable key; see them with `company-worker dedupe`, then fix \
                 them or add --move-keyless",
                counted(keyless, "document")
            );
            if !survey.report.is_clean() {
                self.fix(&mut survey, backup, progress).await?;
                continue;
            }
            if self.store.inspect().await?.is_none() {
                progress.begin("building the unique index", None);
                match self.store.build_index().await {
                    Err(Obstacle::Duplicates(_)) => continue,
                    built => built?,
                }
            }
            return Ok(survey.report.unconvertible);
        }
        bail!("other writers keep changing what was fixed; pause them and run this again")
    }

    /// The key that a message with this document's fields would get. `None` if it is blocked.
    fn key_of(&self, document: &Document) -> Result<Option<Key>, Rejection> {
        let names = self.rules().key.iter().map(String::as_str);
        let part = |name| to_json(document.get(name).cloned().unwrap_or_default()).into();
        let parts: Vec<_> = names.clone().map(part).collect();
        fields::key(names.zip(&parts), self.rules())
    }

    fn has_key(&self, document: &Document, key: &Key) -> bool {
        let stored = (self.rules().key.iter()).map(|field| document.get_str(field).ok());
        stored.eq(key.iter().map(|part| Some(part.as_str())))
    }

    /// Streams the matching documents in `_id` order, which is taken for their age.
    async fn scan(
        &self,
        filter: Document,
        projection: Option<Document>,
    ) -> Result<impl Stream<Item = Result<Document, Error>>, Error> {
        let is_collated = self.store.default_collation().await? == DefaultCollation::Other;
        let options = FindOptions::builder()
            .projection(projection)
            .sort(doc! {"_id": 1})
            .collation(is_collated.then(|| Collation::builder().locale("simple").build()))
            .read_concern(ReadConcern::majority())
            .allow_disk_use(true)
            .batch_size(2000)
            .build();
        let collection = self
            .store
            .mongo
            .database()
            .await?
            .collection(self.store.name());
        let cursor = in_time(collection.find(filter).with_options(options).into_future()).await?;
        // Raw, because the driver would take a subdocument such as `{"$date": ...}` for a date.
        let next = async |mut cursor: mongodb::Cursor<RawDocumentBuf>| {
            let Some(raw) = in_time(cursor.try_next()).await? else {
                return Ok(None);
            };
            Ok(Some((Document::try_from(raw)?, cursor)))
        };
        Ok(futures_util::stream::try_unfold(cursor, next))
    }
}

/// Applies `WRITE_DEADLINE`. Cancelling a driver future is safe here only because a timeout ends
/// the command.
async fn in_time<T>(call: impl Future<Output = mongodb::error::Result<T>>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(WRITE_DEADLINE, call).await;
    Ok(outcome.map_err(|_| Error::Unanswered(WRITE_DEADLINE))??)
}
