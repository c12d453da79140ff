//! Decides whether an unknown error is a record's own fault, or may be the server's.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use tokio::time::Instant;

use crate::record::Key;
use crate::store::{Failure, Scope};

/// How long after a refusal the same error code skips the wait of `worker.stuck_after`.
const MEMORY: Duration = Duration::from_mins(10);
const MAX_REMEMBERED_KEYS: usize = 10_000;
/// Longer than the time between two retries.
const EVIDENCE_WANTED_FOR: Duration = Duration::from_secs(40);

/// The first records of a key's queue failed together with an unknown error.
pub struct Suspicion {
    /// How many of them are left.
    pub records: usize,
    /// The failure that started the suspicion.
    pub failure: Arc<Failure>,
    /// The failures of one record in a statement of its own.
    pub repeats: u32,
    since: Instant,
}

/// What has been written and refused lately.
pub struct Evidence {
    stuck_after: Duration,
    /// For each scope, when the last command that changed a document there was sent.
    written: HashMap<Scope, Instant>,
    wanted_until: Instant,
    refused_codes: HashMap<i32, Instant>,
    /// By the hash of a key and a code.
    refused_keys: IndexMap<u64, Instant>,
    hasher: RandomState,
}

/// The circumstances of a failure.
pub struct Trial {
    pub records: usize,
    pub started: Instant,
    /// Nothing else was in the write.
    pub was_alone: bool,
}

impl Evidence {
    pub fn new(stuck_after: Duration) -> Self {
        Self {
            stuck_after,
            written: HashMap::new(),
            wanted_until: Instant::now(),
            refused_codes: HashMap::new(),
            refused_keys: IndexMap::new(),
            hasher: RandomState::new(),
        }
    }

    pub fn is_wanted(&self) -> bool {
        Instant::now() < self.wanted_until
    }

    pub fn add(&mut self, writes: Vec<(Scope, Instant)>) {
        for (scope, sent) in writes {
            let last = self.written.entry(scope).or_insert(sent);
            *last = sent.max(*last);
        }
    }

    /// Whether another record was written where this one failed, in the same command or since.
    pub fn exists_for(&self, suspicion: &Suspicion) -> bool {
        let failed = suspicion.failure.scope.as_ref();
        failed.is_some_and(|(scope, sent)| self.written.get(scope) >= Some(sent))
    }

    /// When the wait of a record that has evidence against it is over.
    pub fn due(&self, suspicion: &Suspicion) -> Option<Instant> {
        let wait = match self.knows_code(suspicion.failure.code) {
            true => Duration::ZERO,
            false => self.stuck_after,
        };
        (self.exists_for(suspicion)).then(|| suspicion.since + wait)
    }

    fn knows_code(&self, code: i32) -> bool {
        (self.refused_codes.get(&code)).is_some_and(|time| time.elapsed() < MEMORY)
    }

    pub fn knows_key(&self, key: &Key, code: i32) -> bool {
        let time = self.refused_keys.get(&self.hasher.hash_one((key, code)));
        time.is_some_and(|time| time.elapsed() < MEMORY)
    }

    /// Takes note of an unknown error. `true` means that it is one record's, which is refused.
    pub fn judge(
        &mut self,
        key: &Key,
        slot: &mut Option<Suspicion>,
        failure: &Arc<Failure>,
        trial: &Trial,
    ) -> bool {
        self.wanted_until = Instant::now() + EVIDENCE_WANTED_FOR;
        let kind =
            |failure: &Failure| (failure.code, failure.scope.clone().map(|(scope, _)| scope));
        slot.take_if(|earlier| kind(&earlier.failure) != kind(failure));
        let suspicion = slot.get_or_insert_with(|| Suspicion {
            records: 0,
            failure: failure.clone(),
            repeats: 0,
            since: Instant::now(),
        });
        suspicion.records = trial.records;
        if trial.records > 1 {
            return false;
        }
        suspicion.repeats += 1;
        // The last try is alone, because mongos reports a shard's error for a whole command as
        // one for each of its statements.
        let is_final = trial.was_alone && self.due(suspicion).is_some_and(|t| t <= trial.started);
        if is_final || failure.has_evidence && self.knows_code(failure.code) {
            self.remember(key, failure.code);
            return true;
        }
        self.knows_key(key, failure.code)
    }

    fn remember(&mut self, key: &Key, code: i32) {
        self.refused_codes.insert(code, Instant::now());
        if self.refused_keys.len() >= MAX_REMEMBERED_KEYS {
            self.refused_keys.drain(..MAX_REMEMBERED_KEYS / 2);
        }
        (self.refused_keys).insert(self.hasher.hash_one((key, code)), Instant::now());
    }
}
