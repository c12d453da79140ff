//! A document in the locks collection that the replicas of one set of rules keep changing.
//!
//! It shows which rules are in use, and what each replica does. It is also the control in a trial
//! of a record that keeps failing, because it is a real write that holds nothing of any record.

use std::time::Duration;

use mongodb::bson::{self, Document, doc};
use serde::{Deserialize, Serialize};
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

/// A replica that has not beaten for this long counts as gone.
pub const LAPSE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub id: String,
    /// Its host and process id, for a person to read.
    pub name: String,
    pub tasks: Vec<Task>,
    /// The time since its last beat.
    #[serde(skip)]
    pub age: Duration,
}

/// A consumer task that is connected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub queue: String,
    pub role: Role,
    /// It asks the others to share its queue.
    pub invites: bool,
    /// It has had a record that brought a time.
    pub has_times: bool,
    /// The Unix time of the last record that brought none.
    pub untimed_at: Option<i64>,
    /// Which of the queue's locks is in use.
    pub lock: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Active,
    Sharing,
    Standby,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Active, Self::Sharing, Self::Standby];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Sharing => "sharing",
            Self::Standby => "standby",
        }
    }
}

impl Replica {
    /// How many queues it has.
    pub fn load(&self) -> usize {
        self.tasks
            .iter()
            .filter(|task| task.role == Role::Active)
            .count()
    }
}

pub struct Heartbeat {
    own: Replica,
    locks: Locks,
    fingerprint: String,
    /// Whether the locks collection may be written, and when that was found.
    may_write: Mutex<Option<(bool, Instant)>>,
}

impl Heartbeat {
    pub fn new(config: &MongoConfig, fingerprint: String) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let own = Replica {
            id: uuid::Uuid::new_v4().to_string(),
            name: format!("{}:{}", host.to_string_lossy(), std::process::id()),
            ..Replica::default()
        };
        Self {
            own,
            locks: Locks::new(config),
            fingerprint,
            may_write: Mutex::default(),
        }
    }

    pub fn replica(&self, tasks: Vec<Task>) -> Replica {
        Replica {
            tasks,
            ..self.own.clone()
        }
    }

    pub async fn replicas(&self) -> Result<Vec<Replica>, mongo::Error> {
        self.locks.replicas().await
    }

    /// Changes the document durably, and this replica's entry in it, which `None` removes. It
    /// succeeds without writing if the locks collection is another program's, or forbidden.
    pub async fn beat(&self, own: Option<Replica>) -> Result<(), mongo::Error> {
        match self.write_if_allowed(own).await {
            Err(error) if error.code().is_some_and(|c| NOT_WRITABLE.contains(&c)) => {
                *self.may_write.lock().await = Some((false, Instant::now()));
                Ok(())
            }
            written => written,
        }
    }

    async fn write_if_allowed(&self, own: Option<Replica>) -> Result<(), mongo::Error> {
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
        let others = doc! {"$filter": {"input": {"$ifNull": ["$replicas", []]}, "cond": {"$and": [
            {"$ne": ["$$this.id", &self.own.id]},
            {"$gt": ["$$this.seen_at", {"$subtract": ["$$NOW", LAPSE.as_millis() as i64]}]},
        ]}}};
        let mut entry = Vec::new();
        if let Some(own) = own {
            let own = bson::serialize_to_document(&own)?;
            entry.push(doc! {"$mergeObjects": [{"$literal": own}, {"seen_at": "$$NOW"}]});
        }
        let fields = doc! {
            "replicas": {"$concatArrays": [others, entry]},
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
    /// The replicas that run on the collection, the one that has beaten last first.
    pub async fn replicas(&self) -> Result<Vec<Replica>, mongo::Error> {
        let collection = &self.mongo.config.collection;
        let command = doc! {
            "aggregate": self.collection_name(),
            "pipeline": [
                {"$match": {"_id": {"$gt": name(collection, ""), "$lt": name(collection, "~")}}},
                {"$unwind": "$replicas"},
                {"$project": {"replicas": 1, "age": {"$subtract": ["$$NOW", "$replicas.seen_at"]}}},
                {"$match": {"age": {"$lt": LAPSE.as_millis() as i64}}},
                {"$sort": {"age": 1}},
            ],
            "cursor": {"batchSize": i32::MAX},
        };
        let command = self.with_simple_collation(command).await?;
        let mut replicas = Vec::new();
        for entry in self.mongo.list(command, DEADLINE).await? {
            let replica: Replica =
                bson::deserialize_from_document(entry.get_document("replicas")?.clone())?;
            let age = Duration::from_millis(entry.get_i64("age")?.try_into().unwrap_or(0));
            replicas.push(Replica { age, ..replica });
        }
        Ok(replicas)
    }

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
