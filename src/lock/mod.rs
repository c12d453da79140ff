//! Leases in MongoDB. Each step is one atomic, majority-confirmed update on the database's clock.

mod diagnosis;
mod guard;
mod heartbeat;
mod lease;
mod steps;
pub mod supervisor;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mongodb::bson::{Bson, Document, RawDocumentBuf, doc};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub use guard::Guard;
pub use heartbeat::{
    BEAT_INTERVAL, Heartbeat, Heartbeats, LAPSE, OtherRules, Replica, Role, Task, UNLISTED_LAPSE,
};
pub use lease::{Attempt, Claim, Lease};

use crate::backoff::Backoff;
use crate::mongo::{self, DUPLICATE_KEY, DefaultCollation, Mongo, MongoConfig, Verb, Written};

pub const DEFAULT_TTL: Duration = Duration::from_secs(30);
pub const TTLS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);
pub const MAX_TEXT_BYTES: usize = 256;
/// How the names of the locks of our own commands start.
pub const OWN_PREFIX: &str = "company-worker/";

const KEY: [&str; 1] = ["name"];
const DEADLINE: Duration = Duration::from_secs(8);
const MAX_POLL_DELAY: Duration = Duration::from_millis(50);
/// Fewer than the pool's ten connections, so that a renewal never queues behind contenders.
const PARALLEL_ATTEMPTS: usize = 4;
const USE_ANOTHER: &str = "set mongo.locks_collection to a name that nothing else uses";

/// Whether `text` may be a name, an owner or a token.
pub fn is_usable(text: &str) -> bool {
    (1..=MAX_TEXT_BYTES).contains(&text.len()) && !text.contains(char::is_control)
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "several documents in the locks collection are called {0}, so no lock is safe; \
         `company-worker lock break NAME` makes them one"
    )]
    Duplicates(String),
    #[error(
        "the TTL index {0} of the locks collection could delete a held lock and reset its fence; drop it"
    )]
    Expiring(String),
    #[error(
        "the locks collection has {0} of another program, so no lock can be taken; {USE_ANOTHER}"
    )]
    Foreign(&'static str),
    /// The step may or may not have happened.
    #[error(transparent)]
    Unknown(#[from] mongo::Error),
}

/// Grants, renews and releases named locks. A lock has at most one live lease, and each grant has a
/// higher fence number than the one before.
///
/// It is not fair to waiters. It cannot stop a holder that runs past its lease, so the protected
/// resource must check the fence.
pub struct Locks {
    mongo: Mongo,
    attempts: Semaphore,
    /// The collection's collation, cached at each attempt so that a renewal need not look it up.
    collation: Mutex<Option<DefaultCollation>>,
    /// A mutex for each name, held while a waiter sleeps, so many waiters poll as often as one.
    queues: Mutex<HashMap<String, Weak<Mutex<()>>>>,
}

impl Locks {
    /// Uses its own connection pool, so that lock traffic does not compete with ingest.
    pub fn new(config: &MongoConfig) -> Self {
        Self {
            mongo: Mongo::new(config.with_majority_writes()),
            attempts: Semaphore::new(PARALLEL_ATTEMPTS),
            collation: Mutex::default(),
            queues: Mutex::default(),
        }
    }

    fn collection_name(&self) -> &str {
        &self.mongo.config.locks_collection
    }

    /// Makes a statement compare names and tokens exactly.
    async fn with_simple_collation(&self, statement: Document) -> Result<Document, mongo::Error> {
        if let Some(collation) = *self.collation.lock().await {
            return Ok(collation.make_simple(statement));
        }
        let name = self.collection_name();
        let collation = self.mongo.default_collation(name, DEADLINE).await?;
        self.collation.lock().await.get_or_insert(collation);
        Ok(collation.make_simple(statement))
    }

    /// Tries until it is granted, `wait` has passed or `give_up` is cancelled.
    pub async fn acquire(
        &self,
        claim: &Claim,
        wait: Duration,
        give_up: &CancellationToken,
    ) -> Result<Attempt, Error> {
        let began = Instant::now();
        let mut backoff = Backoff::up_to(MAX_POLL_DELAY);
        loop {
            let attempt = self.attempt(claim).await;
            // The token makes a repeat safe, so a waiter also waits out a database error.
            let is_final = !matches!(attempt, Ok(Attempt::Held(_)) | Err(Error::Unknown(_)));
            if is_final || began.elapsed() >= wait {
                return attempt;
            }
            let pause = timeout(wait.saturating_sub(began.elapsed()), async {
                let queue = self.queue_for(&claim.name).await;
                let _turn = queue.lock().await;
                backoff.wait().await;
            });
            if give_up.run_until_cancelled(pause).await.is_none() {
                return attempt;
            }
        }
    }

    async fn queue_for(&self, name: &str) -> Arc<Mutex<()>> {
        let mut queues = self.queues.lock().await;
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(name).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(name.into(), Arc::downgrade(&queue));
        queue
    }

    async fn attempt(&self, claim: &Claim) -> Result<Attempt, Error> {
        let turn = timeout(DEADLINE, self.attempts.acquire()).await;
        let _turn = turn.map_err(|_| mongo::Error::Unanswered(DEADLINE))?;
        // Checked at each attempt: without the index, two callers could each create the document.
        self.ensure_index().await?;
        let asked = Instant::now();
        let step = || self.step(doc! {"name": &claim.name}, steps::acquire(claim));
        let document = match step().await? {
            Some(document) => document,
            None => {
                self.create(&claim.name).await?;
                step().await?.unwrap_or_default()
            }
        };
        let Some(lease) = Lease::read(&document, asked) else {
            return Err(mongo::Error::Other("the lock was neither granted nor held".into()).into());
        };
        let has_our_token = document.get_str("token").ok() == Some(&claim.token);
        Ok(if has_our_token && lease.expires_at.is_some() {
            Attempt::Granted(lease)
        } else {
            Attempt::Held(lease)
        })
    }

    /// `None` once the lease has ended. With no `ttl`, the last one given applies.
    pub async fn renew(
        &self,
        name: &str,
        token: &str,
        ttl: Option<Duration>,
    ) -> Result<Option<Lease>, Error> {
        let asked = Instant::now();
        let filter = doc! {"name": name, "token": token};
        let document = self.step(filter, steps::renew(ttl)).await?;
        let lease = document.and_then(|document| Lease::read(&document, asked));
        Ok(lease.filter(|lease| lease.expires_at.is_some()))
    }

    /// `false` for another token, or a lease that ran out.
    pub async fn release(&self, name: &str, token: &str) -> Result<bool, Error> {
        let filter = doc! {"name": name, "token": token};
        let document = self.step(filter, steps::release()).await?;
        Ok(document.is_some_and(|document| document.get_bool("locked").ok() == Some(false)))
    }

    /// Frees a lock by force, and leaves one document of that name. `false` if there is none.
    pub async fn break_open(&self, name: &str) -> Result<bool, Error> {
        let command = doc! {
            "find": self.collection_name(),
            "filter": {"name": name},
            "sort": {"fence": -1, "_id": 1},
            "limit": 2,
        };
        let command = self.with_simple_collation(command).await?;
        let found = self.mongo.list(command, DEADLINE).await?;
        let Some(id) = found.first().and_then(|highest| highest.get("_id")) else {
            return Ok(false);
        };
        if found.len() > 1 {
            let others = doc! {"q": {"name": name, "_id": {"$ne": id}}, "limit": 0};
            self.write_one(Verb::Delete, others)
                .await?
                .without_errors()?;
        }
        self.step(doc! {"name": name}, steps::break_open()).await?;
        Ok(true)
    }

    /// The locks that are held, by name.
    pub async fn list(&self) -> Result<Vec<Lease>, Error> {
        let asked = Instant::now();
        let command = doc! {
            "aggregate": self.collection_name(),
            "pipeline": steps::list(),
            "cursor": {"batchSize": i32::MAX},
        };
        let held = self.mongo.list(command, DEADLINE).await?;
        let leases = held.iter().filter_map(|lock| Lease::read(lock, asked));
        Ok(leases.collect())
    }

    async fn step(
        &self,
        filter: Document,
        update: Vec<Document>,
    ) -> Result<Option<Document>, mongo::Error> {
        let command = doc! {
            "findAndModify": self.collection_name(),
            "query": filter,
            "update": update,
            "new": true,
        };
        let command = self.with_simple_collation(command).await?;
        let reply = self
            .mongo
            .write(RawDocumentBuf::try_from(&command)?, DEADLINE);
        let mut reply = Document::try_from(reply.await?)?;
        Ok(match reply.remove("value") {
            Some(Bson::Document(document)) => Some(document),
            _ => None,
        })
    }

    async fn write_one(&self, verb: Verb, statement: Document) -> Result<Written, mongo::Error> {
        let statements = vec![self.with_simple_collation(statement).await?];
        let name = self.collection_name();
        self.mongo.bulk(verb, name, statements).await
    }

    /// Creates a free lock's document. This is separate from the grant, because the server logs an
    /// error when findAndModify upserts race.
    async fn create(&self, name: &str) -> Result<(), Error> {
        let free = doc! {"$setOnInsert": {"locked": false}};
        let upsert = doc! {"q": {"name": name}, "u": free, "upsert": true};
        let written = self.write_one(Verb::Update, upsert).await?;
        let key = KEY.map(String::from);
        let mut duplicates = written.errors.iter().filter(|e| e.code == DUPLICATE_KEY);
        if duplicates.any(|error| !error.is_duplicate_in(&key)) {
            return Err(Error::Foreign("a unique index"));
        }
        Ok(written.without_errors().map(drop)?)
    }

    async fn ensure_index(&self) -> Result<(), Error> {
        let (mongo, name) = (&self.mongo, self.collection_name());
        let indexes = mongo.indexes(name, DEADLINE).await?;
        *self.collation.lock().await = Some(DefaultCollation::among(&indexes));
        if let Some(index) = indexes.iter().find(|index| index.expiring) {
            return Err(Error::Expiring(index.name.clone()));
        }
        let guard = mongo.guard_among(name, &indexes, &KEY, DEADLINE).await?;
        if guard.is_some() {
            return Ok(());
        }
        match mongo.build_unique_index(name, &KEY, DEADLINE).await {
            Err(error) if error.code() == Some(DUPLICATE_KEY) => {
                Err(self.explain_duplicates().await?)
            }
            built => Ok(built?),
        }
    }
}
