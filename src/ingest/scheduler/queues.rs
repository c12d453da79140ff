//! A queue for each key that has records. A key is ready, in one write, or waiting for a retry,
//! and that alone keeps its records in order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;
use tracing::{debug, warn};

use super::job::{Job, Submission};
use super::ready::{Ready, ReadyKeys};
use super::run::{Folding, Run};
use super::suspicion::{Evidence, Suspicion, Trial};
use crate::backoff::Backoff;
use crate::ingest::WorkerSettings;
use crate::record::{Key, Reason, Rules};
use crate::store::{Batch, Class, Failure, Outcome, Report};
use crate::telemetry::Metrics;

const MAX_WRITE_WEIGHT: usize = 2 << 20;
/// A failed batch is cut into this many parts. Halving would take nine timeouts to find a record.
const PARTS: usize = 8;

pub struct Queues {
    settings: WorkerSettings,
    rules: Rules,
    metrics: Arc<Metrics>,
    keys: HashMap<Key, KeyQueue>,
    ready: ReadyKeys,
    waiting: BTreeMap<Instant, Vec<Ready>>,
    evidence: Evidence,
    next_write: u64,
    all_were_new: bool,
}

#[derive(Default)]
struct KeyQueue {
    /// The key's jobs that are not in a write.
    jobs: VecDeque<Job>,
    retry: Option<Box<Retry>>,
}

/// What a key's last write showed.
#[derive(Default)]
struct Retry {
    failures: u32,
    server_fault: Option<Arc<Failure>>,
    suspicion: Option<Suspicion>,
    /// The most records in a write that this key joins.
    max_batch: Option<usize>,
    has_refusals: bool,
    /// The records that were waiting after it failed.
    held: usize,
}

/// A batch that is under way.
pub struct Write {
    pub number: u64,
    pub started: Instant,
    runs: Vec<Run>,
    records: usize,
}

/// What follows from a failure.
enum Next {
    Refuse,
    RetryNow,
    RetryLater,
}

impl Queues {
    pub fn new(settings: WorkerSettings, rules: Rules, metrics: Arc<Metrics>) -> Self {
        Self {
            evidence: Evidence::new(settings.stuck_after),
            settings,
            rules,
            metrics,
            keys: HashMap::new(),
            ready: ReadyKeys::default(),
            waiting: BTreeMap::new(),
            next_write: 0,
            all_were_new: false,
        }
    }

    pub fn add(&mut self, submission: Submission) {
        for job in submission.into_jobs() {
            match self.keys.entry(job.record.key.clone()) {
                Entry::Occupied(queue) => {
                    let jobs = &mut queue.into_mut().jobs;
                    // A redelivery must not sit out the wait of the copy that it replaces.
                    if jobs.front().is_some_and(Job::is_abandoned) {
                        let waiting = std::mem::take(&mut self.waiting);
                        self.ready.extend(waiting.into_values().flatten());
                    }
                    jobs.push_back(job);
                }
                Entry::Vacant(place) => {
                    self.ready.extend([(job.input, place.key().clone())]);
                    place.insert(KeyQueue {
                        jobs: [job].into(),
                        retry: None,
                    });
                }
            }
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.waiting.keys().next().copied()
    }

    pub fn wake_due(&mut self) {
        while let Some(due) = self.waiting.first_entry()
            && *due.key() <= Instant::now()
        {
            self.ready.extend(due.remove());
        }
    }

    pub fn has_full_batch(&self) -> bool {
        self.ready.len() >= self.settings.batch_size
    }

    /// Takes ready keys until the batch is full.
    pub fn next_write(&mut self, may_refuse: bool) -> Option<(Write, Batch)> {
        let started = Instant::now();
        let (mut runs, mut changes) = (Vec::new(), Vec::new());
        let (mut records, mut weight, mut limit) = (0, 0, self.settings.batch_size);
        while let Some((input, key)) = self.ready.pop() {
            let Some(queue) = self.keys.get_mut(&key) else {
                continue;
            };
            if !queue.drop_abandoned() {
                self.keys.remove(&key);
                continue;
            }
            let (max_batch, max_run, folding) = queue.limits(&self.evidence, started, may_refuse);
            if records >= limit.min(max_batch) || weight >= MAX_WRITE_WEIGHT {
                self.ready.put_back((input, key));
                break;
            }
            limit = limit.min(max_batch);
            let (room, how) = (max_run.min(limit - records), (&self.rules, folding));
            let run = Run::take(key, &mut queue.jobs, room, how, &mut changes);
            records += run.jobs.len();
            weight += run
                .jobs
                .iter()
                .map(|job| job.record.weight())
                .sum::<usize>();
            runs.push(run);
        }
        if runs.is_empty() {
            return None;
        }
        self.metrics.batch_size.observe(records as f64);
        let batch = Batch {
            expects_new_keys: self.all_were_new && changes.len() == runs.len(),
            is_single_record: records == 1,
            wants_evidence: self.evidence.is_wanted(),
            changes,
        };
        let number = self.next_write;
        self.next_write += 1;
        let write = Write {
            number,
            started,
            runs,
            records,
        };
        Some((write, batch))
    }

    /// Settles what the report allows, and puts each key that still has records back.
    pub fn finish(&mut self, mut write: Write, report: Report) {
        let now = Instant::now();
        (self.metrics.write_seconds).observe((now - write.started).as_secs_f64());
        self.metrics.races.inc_by(report.races);
        self.evidence.add(report.evidence);
        self.all_were_new = (report.outcomes.iter()).all(|o| matches!(o, Outcome::Inserted));
        debug!(records = write.records, "batch written");

        // Keys that failed alike wait alike, so that they share their next write too.
        let mut retry_times = HashMap::new();
        let (mut outcomes, mut has_retries) = (report.outcomes.as_slice(), false);
        for mut run in std::mem::take(&mut write.runs) {
            let changes = if run.is_folded { 1 } else { run.jobs.len() };
            let theirs = outcomes.split_off(..changes).unwrap_or_default();
            let Some(mut queue) = self.keys.remove(&run.key) else {
                continue;
            };
            let next = self.settle(&mut run, &mut queue, theirs, &write);
            has_retries |= !run.jobs.is_empty();
            for mut job in run.jobs.into_iter().rev() {
                job.may_have_landed = true;
                queue.jobs.push_front(job);
            }
            let Some(ready) = queue.jobs.front().map(|job| (job.input, run.key.clone())) else {
                continue;
            };
            if let Some(retry) = &mut queue.retry {
                retry.held = queue.jobs.len() * usize::from(retry.failures > 0);
            }
            match (next, &queue.retry) {
                (Some(Next::RetryLater), Some(retry)) => {
                    let time = *(retry_times.entry(retry.failures))
                        .or_insert_with(|| now + Backoff::after(retry.failures));
                    let suspicion = retry.suspicion.as_ref();
                    let suspicion = suspicion.filter(|_| retry.server_fault.is_none());
                    let due = suspicion.and_then(|suspicion| self.evidence.due(suspicion));
                    let time = due.map_or(time, |due| due.min(time));
                    self.waiting.entry(time).or_default().push(ready);
                }
                _ => self.ready.extend([ready]),
            }
            self.keys.insert(run.key, queue);
        }
        self.metrics.retries.inc_by(has_retries.into());
    }

    /// Settles the run's jobs in order, up to the first that must be tried again. That one and
    /// all after it stay in the run, even those that were written, since they must follow it.
    fn settle(
        &mut self,
        run: &mut Run,
        queue: &mut KeyQueue,
        outcomes: &[Outcome],
        write: &Write,
    ) -> Option<Next> {
        if let Some(retry) = &mut queue.retry {
            (retry.server_fault, retry.has_refusals) = (None, false);
        }
        for outcome in outcomes {
            let records = if run.is_folded { run.jobs.len() } else { 1 };
            let result = match outcome {
                Outcome::Failed(failure) => {
                    let retry = queue.retry.get_or_insert_default();
                    match self.judge(&run.key, retry, failure, records, write) {
                        Next::Refuse => Err(Reason::Refused.because(&failure.detail)),
                        retry => return Some(retry),
                    }
                }
                stored => {
                    self.count(stored, records as u64);
                    Ok(())
                }
            };
            queue.advance(records);
            (run.jobs.drain(..records)).for_each(|job| job.settle(result.clone()));
        }
        None
    }

    fn judge(
        &mut self,
        key: &Key,
        retry: &mut Retry,
        failure: &Arc<Failure>,
        records: usize,
        write: &Write,
    ) -> Next {
        let trial = Trial {
            records,
            started: write.started,
            was_alone: write.records == 1,
        };
        let is_listed = self.settings.permanent_codes.contains(&failure.code);
        let is_permanent = match failure.class {
            Class::Batch => {
                retry.max_batch = Some(write.records.div_ceil(PARTS));
                return Next::RetryNow;
            }
            Class::Server => {
                retry.server_fault = Some(failure.clone());
                false
            }
            Class::Permanent => true,
            Class::Unknown => {
                is_listed
                    || records > 1 && self.evidence.knows_key(key, failure.code)
                    || (self.evidence).judge(key, &mut retry.suspicion, failure, &trial)
            }
        };
        retry.has_refusals |= is_permanent;
        if is_permanent && records == 1 {
            return Next::Refuse;
        } else if records > 1 && failure.class != Class::Server {
            return Next::RetryNow;
        }
        if failure.class == Class::Unknown
            && retry.suspicion.as_ref().is_some_and(|s| s.repeats == 2)
        {
            let (key, code, cause) = (key.join(", "), failure.code, &failure.detail);
            warn!(key, code, cause, "a record waits on an unknown error");
        }
        retry.failures += 1;
        Next::RetryLater
    }

    /// A record that was folded into another's insert counts as an update.
    fn count(&self, outcome: &Outcome, records: u64) {
        match outcome {
            Outcome::Unchanged => self.metrics.unchanged.inc_by(records),
            Outcome::Inserted => {
                self.metrics.inserted.inc();
                self.metrics.updated.inc_by(records - 1);
            }
            _ => self.metrics.updated.inc_by(records),
        }
    }

    pub fn export_waiting(&self) {
        let retries = self.keys.values().filter_map(|queue| queue.retry.as_ref());
        (self.metrics.waiting).set(retries.map(|retry| retry.held as i64).sum());
    }

    /// Why records are held with no end in sight, if any are.
    pub fn trouble(&self) -> Option<String> {
        let retries = || (self.keys.iter()).filter_map(|(key, q)| Some((key, q.retry.as_ref()?)));
        if let Some(failure) = retries().find_map(|(_, retry)| retry.server_fault.as_ref()) {
            return Some(failure.detail.clone());
        }
        let suspects = retries().filter_map(|(key, retry)| Some((key, retry.suspicion.as_ref()?)));
        let unexplained = suspects.filter(|(_, s)| s.repeats > 1 && !self.evidence.exists_for(s));
        let (key, Suspicion { failure, .. }) = unexplained.min_by_key(|(key, _)| *key)?;
        Some(format!(
            "the record for {:?} is held, since no other write shows that the server works; if \
             the fault is the record's, add {} to worker.permanent_codes: {:?}",
            key.join(", "),
            failure.code,
            failure.detail,
        ))
    }
}

impl KeyQueue {
    /// Drops the leading jobs of lost channels, and says whether any job is left.
    fn drop_abandoned(&mut self) -> bool {
        while self.jobs.pop_front_if(|job| job.is_abandoned()).is_some() {
            self.advance(1);
        }
        !self.jobs.is_empty()
    }

    /// The first `records` jobs are done with.
    fn advance(&mut self, records: usize) {
        if let Some(retry) = &mut self.retry {
            (retry.failures, retry.max_batch) = (0, None);
            retry.suspicion.take_if(|suspicion| {
                suspicion.records = suspicion.records.saturating_sub(records);
                suspicion.records == 0
            });
        }
    }

    /// The most records in this key's next write, the most of its own, and how they may fold.
    fn limits(
        &self,
        evidence: &Evidence,
        now: Instant,
        may_refuse: bool,
    ) -> (usize, usize, Folding) {
        let retry = self.retry.as_deref();
        let folding = match retry {
            Some(retry) if retry.has_refusals => Folding::None,
            _ if may_refuse => Folding::Visible,
            _ => Folding::Full,
        };
        let max_batch = retry.and_then(|r| r.max_batch).unwrap_or(usize::MAX);
        match retry.and_then(|retry| retry.suspicion.as_ref()) {
            None => (max_batch, usize::MAX, folding),
            // Halving finds the record at fault without writing any that come after it.
            Some(Suspicion { records, .. }) if *records > 1 => (max_batch, records / 2, folding),
            Some(suspicion) if evidence.due(suspicion).is_some_and(|t| t <= now) => (1, 1, folding),
            Some(_) => (max_batch, 1, folding),
        }
    }
}
