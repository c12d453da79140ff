//! A document in the locks collection that the replicas of one set of rules keep changing.
//!
//! It shows which rules are in use. And as a real write that holds nothing of any record, it is the
//! control when a record is suspected of causing an error.

use std::time::Duration;

use mongodb::bson::{Document, doc};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{DEADLINE, Locks};
use crate::mongo::{self, MongoConfig, UNAUTHORIZED, Verb};

pub const BEAT_INTERVAL: Duration = Duration::from_secs(10);
/// A replica that ran a minute ago had its last beat up to an interval before that.
const RECENT: Duration = BEAT_INTERVAL.saturating_add(Duration::from_mins(1));
/// Unauthorized, DocumentValidationFailure, CommandNotSupportedOnView, and AtlasError, with which
/// Atlas denies access on some tiers
const NOT_OURS: [i32; 4] = [UNAUTHORIZED, 121, 166, 8000];

pub struct Heartbeat {
    locks: Locks,
    fingerprint: String,
    /// Whether the locks collection may be written, and when that was found.
    is_ours: Mutex<Option<(bool, Instant)>>,
}

impl Heartbeat {
    pub fn new(config: &MongoConfig, fingerprint: String) -> Self {
        Self {
            locks: Locks::new(config),
            fingerprint,
            is_ours: Mutex::default(),
        }
    }

    /// Changes the document durably. It succeeds without writing if the locks collection is
    /// another program's, or forbidden.
    pub async fn beat(&self) -> Result<(), mongo::Error> {
        match self.write_if_ours().await {
            Err(error) if error.code().is_some_and(|code| NOT_OURS.contains(&code)) => {
                *self.is_ours.lock().await = Some((false, Instant::now()));
                Ok(())
            }
            written => written,
        }
    }

    async fn write_if_ours(&self) -> Result<(), mongo::Error> {
        let known = *self.is_ours.lock().await;
        let is_ours = match known.filter(|(_, found)| found.elapsed() < BEAT_INTERVAL) {
            Some((is_ours, _)) => is_ours,
            None => {
                let is_ours = self.locks.find_obstacle().await?.is_none();
                *self.is_ours.lock().await = Some((is_ours, Instant::now()));
                is_ours
            }
        };
        if !is_ours {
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

/// No lock can have a tab in its name.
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
            Some((
                beat.get_str("fingerprint").ok()?.into(),
                Duration::from_millis(age),
            ))
        };
        let beats = self.mongo.list(command, DEADLINE).await?;
        Ok(beats.iter().filter_map(read).collect())
    }
}
