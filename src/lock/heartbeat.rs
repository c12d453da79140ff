//! A document in the locks collection that the replicas of one set of rules keep changing.
//!
//! It shows which rules are in use, and what each replica does. It is also the control in a trial
//! of a record that keeps failing, because it is a real write that holds nothing of any record.

use std::time::Duration;

use mongodb::bson::{self, DateTime, doc};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{DEADLINE, Locks};
use crate::merge::Rules;
use crate::mongo::{self, MongoConfig, UNAUTHORIZED, Verb};

pub const BEAT_INTERVAL: Duration = Duration::from_secs(10);
/// An earlier release lists no replicas and does not say when it stops, so it counts as consuming
/// until it has missed a beat.
pub const UNLISTED_LAPSE: Duration = Duration::from_secs(13);
/// Each change of the rules leaves a document, of which only the latest matter.
const MAX_READ: i32 = 20;
/// Codes that mean that we may not write the collection: Unauthorized, DocumentValidationFailure,
/// CommandNotSupportedOnView, and AtlasError, with which Atlas denies access on some tiers.
const NOT_WRITABLE: [i32; 4] = [UNAUTHORIZED, 121, 166, 8000];

/// A replica that has not beaten for this long counts as gone.
pub const LAPSE: Duration = Duration::from_secs(45);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub id: String,
    /// Its host and process id, for a person to read.
    pub name: String,
    /// It writes to the collection by these rules, or is about to.
    pub claims: bool,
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
    pub fingerprint: String,
    has_default_rules: bool,
    /// Whether the locks collection may be written, and when that was found.
    may_write: Mutex<Option<(bool, Instant)>>,
}

impl Heartbeat {
    pub fn new(config: &MongoConfig, rules: &Rules) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let own = Replica {
            id: uuid::Uuid::new_v4().to_string(),
            name: format!("{}:{}", host.to_string_lossy(), std::process::id()),
            ..Replica::default()
        };
        Self {
            own,
            locks: Locks::new(config),
            fingerprint: rules.fingerprint(),
            has_default_rules: rules.are_defaults(),
            may_write: Mutex::default(),
        }
    }

    pub fn replica(&self, claims: bool, tasks: Vec<Task>) -> Replica {
        Replica {
            claims,
            tasks,
            ..self.own.clone()
        }
    }

    pub async fn read(&self) -> Result<Heartbeats, mongo::Error> {
        self.locks.heartbeats().await
    }

    /// Changes the document durably, and this replica's entry in it, which `None` removes. It
    /// succeeds without writing if the locks collection is another program's, or forbidden.
    /// `is_writer` records that these rules were the last to write to the collection.
    pub async fn beat(&self, own: Option<Replica>, is_writer: bool) -> Result<(), mongo::Error> {
        match self.write_if_allowed(own, is_writer).await {
            Err(error) if error.code().is_some_and(|c| NOT_WRITABLE.contains(&c)) => {
                *self.may_write.lock().await = Some((false, Instant::now()));
                Ok(())
            }
            written => written,
        }
    }

    /// Connects, and finds out what the first read and beat must know. Those report any failure.
    pub async fn prepare(&self) {
        let topology = self.locks.mongo.topology(DEADLINE);
        let _ = tokio::join!(topology, self.read(), self.may_write());
    }

    async fn may_write(&self) -> Result<bool, mongo::Error> {
        let known = *self.may_write.lock().await;
        if let Some((may_write, found)) = known
            && found.elapsed() < BEAT_INTERVAL
        {
            return Ok(may_write);
        }
        let may_write = self.locks.find_obstacle().await?.is_none();
        *self.may_write.lock().await = Some((may_write, Instant::now()));
        Ok(may_write)
    }

    async fn write_if_allowed(
        &self,
        own: Option<Replica>,
        is_writer: bool,
    ) -> Result<(), mongo::Error> {
        if !self.may_write().await? {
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
            "default_rules": self.has_default_rules,
            "wrote_at": if is_writer { "$$NOW" } else { "$wrote_at" },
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

/// The documents of the sets of rules that have lately been used on the collection.
#[derive(Default)]
pub struct Heartbeats(Vec<Beats>);

#[derive(Deserialize)]
struct Beats {
    fingerprint: String,
    /// The server's time of the read.
    now: DateTime,
    seen_at: DateTime,
    wrote_at: Option<DateTime>,
    default_rules: Option<bool>,
    /// `None` from an earlier release.
    replicas: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    seen_at: DateTime,
    #[serde(flatten)]
    replica: Replica,
}

/// Rules by which a replica consumes, other than the reader's own.
pub struct OtherRules {
    pub fingerprint: String,
    pub is_of_earlier_release: bool,
}

impl std::fmt::Display for OtherRules {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let release = if self.is_of_earlier_release {
            " of an earlier release"
        } else {
            ""
        };
        write!(
            out,
            "a replica{release} is consuming with other rules ({})",
            self.fingerprint
        )
    }
}

impl Beats {
    fn running(&self) -> impl Iterator<Item = Replica> {
        self.replicas.iter().flatten().filter_map(|entry| {
            let age = self.now.saturating_duration_since(entry.seen_at);
            (age < LAPSE).then(|| Replica {
                age,
                ..entry.replica.clone()
            })
        })
    }
}

impl Heartbeats {
    /// The one that has beaten last comes first.
    pub fn replicas(&self) -> Vec<Replica> {
        let mut replicas: Vec<_> = self.0.iter().flat_map(Beats::running).collect();
        replicas.sort_by_key(|replica| replica.age);
        replicas
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An earlier release comes first, since it waits for no one. It may have missed its beats
    /// during an `outage` that the reader has just seen.
    pub fn other_rules(&self, fingerprint: &str, outage: Duration) -> Option<OtherRules> {
        let is_consuming = |beats: &&Beats| match beats.replicas {
            Some(_) => beats.running().any(|replica| replica.claims),
            None => beats.now.saturating_duration_since(beats.seen_at) < UNLISTED_LAPSE + outage,
        };
        let others = self
            .0
            .iter()
            .filter(|beats| beats.fingerprint != fingerprint);
        let beats = others
            .filter(is_consuming)
            .min_by_key(|beats| beats.replicas.is_some())?;
        Some(OtherRules {
            fingerprint: beats.fingerprint.clone(),
            is_of_earlier_release: beats.replicas.is_none(),
        })
    }

    /// Whether the last writer has recorded that its rules were not its defaults.
    pub fn need_settings(&self) -> bool {
        let wrote_at = |beats: &&Beats| {
            beats
                .wrote_at
                .or(beats.replicas.is_none().then_some(beats.seen_at))
        };
        let last = self
            .0
            .iter()
            .filter(|beats| wrote_at(beats).is_some())
            .max_by_key(wrote_at);
        last.is_some_and(|beats| beats.default_rules == Some(false))
    }
}

impl Locks {
    /// Finds none in a locks collection that the user may not read.
    pub async fn heartbeats(&self) -> Result<Heartbeats, mongo::Error> {
        let collection = &self.mongo.config.collection;
        let command = doc! {
            "aggregate": self.collection_name(),
            "pipeline": [
                {"$match": {"_id": {"$gt": name(collection, ""), "$lt": name(collection, "~")}}},
                {"$sort": {"seen_at": -1}},
                {"$limit": MAX_READ},
                {"$set": {"now": "$$NOW"}},
            ],
            "cursor": {},
        };
        let command = self.with_simple_collation(command).await?;
        let documents = match self.mongo.list(command, DEADLINE).await {
            Err(error)
                if error
                    .code()
                    .is_some_and(|code| NOT_WRITABLE.contains(&code)) =>
            {
                Vec::new()
            }
            documents => documents?,
        };
        let beats = documents.into_iter().map(bson::deserialize_from_document);
        Ok(Heartbeats(beats.flatten().collect()))
    }
}
