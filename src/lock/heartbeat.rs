//! A document in the locks collection that the replicas of one set of rules keep changing.
//!
//! It shows which rules are in use. It is also the control in a trial of a record that keeps
//! failing, because it is a real write that holds nothing of any record.

use std::time::Duration;

use mongodb::bson::{Document, doc};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{DEADLINE, Locks};
use crate::mongo::{self, MongoConfig, UNAUTHORIZED, Verb};

pub const BEAT_INTERVAL: Duration = Duration::from_secs(10);
/// How old the last beat can be of a replica that was still running a minute ago.
const RECENT: Duration = BEAT_INTERVAL.saturating_add(Duration::from_mins(1));
/// Codes that mean that we may not write the collection: Unauthorized, DocumentValidationFailure,
/// CommandNotSupportedOnView, and AtlasError, with which Atlas denies access on some tiers.
const NOT_WRITABLE: [i32; 4] = [UNAUTHORIZED, 121, 166, 8000];

pub struct Heartbeat {
    locks: Locks,
    fingerprint: String,
    /// Whether the locks collection may be written, and when that was found.
    may_write: Mutex<Option<(bool, Instant)>>,
}

impl Heartbeat {
    pub fn new(config: &MongoConfig, fingerprint: String) -> Self {
        Self {
            locks: Locks::new(config),
            fingerprint,
            may_write: Mutex::default(),
        }
    }

    /// Changes the document durably. It succeeds without writing if the locks collection is
    /// another program's, or forbidden.
    pub async fn beat(&self) -> Result<(), mongo::Error> {
        match self.write_if_allowed().await {
            Err(error) if error.code().is_some_and(|c| NOT_WRITABLE.contains(&c)) => {
                *self.may_write.lock().await = Some((false, Instant::now()));
                Ok(())
            }
            written => written,
        }
    }

    async fn write_if_allowed(&self) -> Result<(), mongo::Error> {
        let known = *self.may_write.lock().await;
        let may_write = match known.filter(|(_, found)| found.elapsed() < BEAT_INTERVAL) {
            Some((may_write, _)) => may_write,
            None => {
                let may_write = self.locks.find_obstacle().await?.is_none();
                *self.may_write.lock().await = Some((may_write, Instant::now()));
                may_write
            }
        };
        if !may_write {
            return Ok(());
        }
        let (mongo, fingerprint) = (&self.locks.mongo, &self.fingerprint);
        let collection = &mongo.config.collection;
        // It has the shape of a free lock, since a document without a name of its own would keep
        // the unique index from being built.
        let name = name(collection, fingerprint);
        let fields = doc! {
            "name": {"$literal": &name},
            "locked": false,
            "collection": {"$literal": collection},
            "fingerprint": {"$literal": fingerprint},
            "seen_at": "$$NOW",
            // Without it, two beats in one millisecond would change nothing.
            "beats": {"$add": [{"$ifNull": ["$beats", 0_i64]}, 1]},
        };
        let upsert =
            [doc! {"q": {"_id": &name, "name": &name}, "u": [{"$set": fields}], "upsert": true}];
        let written =
            mongo.bulk_within(DEADLINE, Verb::Update, self.locks.collection_name(), upsert);
        written.await?.without_errors().map(drop)
    }
}

/// The document's name. It cannot clash with a lock's, which never holds a tab.
fn name(collection: &str, fingerprint: &str) -> String {
    format!("rules\t{collection}\t{fingerprint}")
}

impl Locks {
    /// The fingerprints of the replicas that have run on the collection in the last minute, each
    /// with the time since its latest beat.
    pub async fn recent_fingerprints(&self) -> Result<Vec<(String, Duration)>, mongo::Error> {
        let collection = &self.mongo.config.collection;
        let command = doc! {
            "aggregate": self.collection_name(),
            "pipeline": [
                {"$match": {
                    "_id": {"$gt": name(collection, ""), "$lt": name(collection, "~")},
                    "seen_at": {"$type": "date"},
                }},
                {"$project": {"fingerprint": 1, "age": {"$subtract": ["$$NOW", "$seen_at"]}}},
                {"$match": {"age": {"$lte": RECENT.as_millis() as i64}}},
            ],
            "cursor": {},
        };
        let command = self.with_simple_collation(command).await?;
        let read = |beat: &Document| {
            let age = beat.get_i64("age").ok()?.try_into().unwrap_or(0);
            let fingerprint = beat.get_str("fingerprint").ok()?;
            Some((fingerprint.into(), Duration::from_millis(age)))
        };
        let beats = self.mongo.list(command, DEADLINE).await?;
        Ok(beats.iter().filter_map(read).collect())
    }
}
