//! A document in the locks collection that the replicas of one set of rules keep changing.
//!
//! It shows which rules are in use. And as a real write that holds nothing of any record, it is the
//! control when a record is suspected of causing an error.

use std::time::Duration;

use mongodb::bson::doc;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{DEADLINE, Locks};
use crate::mongo::{self, MongoConfig, UNAUTHORIZED, Verb};

/// Several beats fall into the minute for which a replica counts as running.
pub const BEAT_INTERVAL: Duration = Duration::from_secs(20);
/// Unauthorized, DocumentValidationFailure and CommandNotSupportedOnView
const NOT_OURS: [i32; 3] = [UNAUTHORIZED, 121, 166];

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
        // the unique index from being built. No lock can have a tab in its name.
        let name = format!("rules\t{collection}\t{fingerprint}");
        let fields = doc! {
            "name": {"$literal": &name},
            "locked": false,
            "collection": {"$literal": collection},
            "fingerprint": {"$literal": fingerprint},
            "seen_at": "$$NOW",
            // Without it, two beats in one millisecond would change nothing.
            "beats": {"$add": [{"$ifNull": ["$beats", 0_i64]}, 1]},
        };
        let upsert = [doc! {"q": {"_id": name}, "u": [{"$set": fields}], "upsert": true}];
        let written =
            mongo.bulk_within(DEADLINE, Verb::Update, self.locks.collection_name(), upsert);
        written.await?.without_errors().map(drop)
    }
}
