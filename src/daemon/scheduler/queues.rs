//! A queue for each key that has records. A key is ready, in one write, or waiting for a retry,
//! and that alone keeps its records in order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::codes::{Codes, Fault};
use super::job::Job;
use super::key_queue::KeyQueue;
use super::policy::{Attempt, Cause, Control, Directive, Trial};
use crate::backoff::Backoff;
use crate::daemon::WorkerSettings;
use crate::daemon::message_log::DroppedFields;
use crate::daemon::telemetry::Metrics;
use crate::merge::{Key, Reason, Rules};
use crate::store::{Batch, Failure, Outcome, Report, Rest, Statements};

const MAX_WRITE_WEIGHT: usize = 2 << 20;

pub struct Queues {
    settings: WorkerSettings,
    rules: Rules,
    metrics: Arc<Metrics>,
    keys: HashMap<Key, KeyQueue>,
    ready: ReadyKeys,
    waiting: BTreeMap<Instant, Vec<Ready>>,
    codes: Codes,
    dropped: DroppedFields,
    all_were_new: bool,
}

/// A batch that is under way.
pub struct Write {
    pub started: Instant,
    /// The keys that are on trial. If there are any, the write needs a control.
    pub on_trial: Vec<Key>,
    parts: Vec<Part>,
    records: usize,
}

/// One key's jobs in a write.
struct Part {
    key: Key,
    jobs: VecDeque<Job>,
    statements: Statements,
}

impl Queues {
    pub fn new(settings: WorkerSettings, rules: Rules, metrics: Arc<Metrics>) -> Self {
        Self {
            settings,
            rules,
            metrics,
            keys: HashMap::default(),
            ready: ReadyKeys::default(),
            waiting: BTreeMap::new(),
            codes: Codes::default(),
            dropped: DroppedFields::default(),
            all_were_new: false,
        }
    }

    pub fn add(&mut self, jobs: Vec<Job>) {
        for job in jobs {
            let queue = match self.keys.entry(job.record.key.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    self.ready.push((job.input, entry.key().clone()));
                    entry.insert(KeyQueue::default())
                }
            };
            // The key's backoff was for a lost channel's job, and must not delay this one.
            if queue.jobs.front().is_some_and(Job::is_abandoned) {
                for key in std::mem::take(&mut self.waiting).into_values().flatten() {
                    self.ready.push(key);
                }
            }
            queue.jobs.push_back(job);
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.waiting.keys().next().copied()
    }

    pub fn wake_due(&mut self) {
        while let Some(due) = self.waiting.first_entry()
            && *due.key() <= Instant::now()
        {
            for key in due.remove() {
                self.ready.push(key);
            }
        }
    }

    /// Whether the ready keys would fill a batch of the size for a nearby database.
    pub fn has_full_batch(&self) -> bool {
        self.ready.len() >= self.settings.batch_size(false)
    }

    /// Takes ready keys until the batch is full.
    pub fn next_write(&mut self, may_refuse: bool, is_far: bool) -> Option<(Write, Batch)> {
        let mut write = Write {
            started: Instant::now(),
            on_trial: Vec::new(),
            parts: Vec::new(),
            records: 0,
        };
        let (mut runs, mut weight, mut limit) = (Vec::new(), 0, self.settings.batch_size(is_far));
        while let Some((input, key)) = self.ready.pop() {
            let Some(queue) = self.keys.get_mut(&key) else {
                continue;
            };
            if !queue.drop_abandoned() {
                self.keys.remove(&key);
                continue;
            }
            let with_key = limit.min(queue.max_batch());
            if write.records >= with_key || weight >= MAX_WRITE_WEIGHT {
                self.ready.put_back((input, key));
                break;
            }
            limit = with_key;
            if queue.needs_control() {
                write.on_trial.push(key.clone());
            }
            let (jobs, run) = queue.take(limit - write.records, may_refuse, &self.rules);
            write.records += jobs.len();
            weight += jobs.iter().map(|job| job.weight).sum::<usize>();
            let statements = run.statements;
            write.parts.push(Part {
                key,
                jobs,
                statements,
            });
            runs.push(run);
        }
        if runs.is_empty() {
            return None;
        }
        self.metrics.batch_size.observe(write.records as f64);
        let expects_new_keys = self.all_were_new;
        Some((
            write,
            Batch {
                runs,
                expects_new_keys,
            },
        ))
    }

    /// Settles what the report allows, and puts each key that still has records back.
    pub fn finish(&mut self, write: Write, report: Report, control: Option<Control>) {
        let now = Instant::now();
        self.metrics
            .write_seconds
            .observe((now - write.started).as_secs_f64());
        self.metrics.races.inc_by(report.races);
        if report.left_out > 0 {
            self.metrics.dropped_fields.inc_by(report.left_out);
            self.dropped.log_once(&report.left_out_sample);
        }
        let has_failed = report
            .runs
            .iter()
            .any(|run| matches!(run.rest, Rest::Failed { .. }));
        self.metrics.retries.inc_by(has_failed.into());
        let mut outcomes = report.runs.iter().flat_map(|run| &run.outcomes);
        if outcomes.any(|outcome| matches!(outcome, Outcome::Inserted | Outcome::Updated)) {
            self.codes.note_change(write.started);
        }
        self.all_were_new = report
            .runs
            .iter()
            .all(|run| run.outcomes.first() == Some(&Outcome::Inserted));
        debug!(records = write.records, "batch written");

        // Keys that failed alike wait alike, so that they share their next write too.
        let mut delays = HashMap::default();
        for (mut part, report) in write.parts.into_iter().zip(&report.runs) {
            let Some(mut queue) = self.keys.remove(&part.key) else {
                continue;
            };
            let records = part.jobs.len();
            let mut refused_at = None;
            let settled = part.jobs.drain(..report.outcomes.len().min(records));
            for (job, outcome) in settled.zip(&report.outcomes) {
                if outcome.is_rejection() {
                    refused_at = job.record.arrival;
                }
                self.settle(job, outcome, queue.may_have_landed());
            }
            let trial = queue.trial().filter(|trial| trial.needs_control);
            let attempt = Attempt {
                report,
                records,
                batch_records: write.records,
                was_together: part.statements == Statements::Together,
                control: control.as_ref(),
                refusable: trial.map_or(0, |trial| self.refusable(&part.jobs, trial, now)),
                now,
            };
            let delay = match queue.decide(&attempt, &mut self.codes, &self.settings) {
                Directive::Retry(delay) => {
                    log_new_trial(&part.key, &queue, &attempt, delay);
                    delay
                }
                Directive::BackOff(cause) => {
                    let backoffs = queue.back_off(cause);
                    *delays
                        .entry(backoffs)
                        .or_insert_with(|| Backoff::after(backoffs))
                }
                Directive::Refuse(count, failure) => {
                    refused_at = part
                        .jobs
                        .range(..count)
                        .last()
                        .and_then(|job| job.record.arrival);
                    self.refuse(part.jobs.drain(..count), &failure, trial, now);
                    Duration::ZERO
                }
            };
            queue.put_back(part.jobs, !delay.is_zero());
            if let Some(arrival) = refused_at {
                queue.follow_refusal(arrival.time);
            }
            let Some(ready) = queue.jobs.front().map(|job| (job.input, part.key.clone())) else {
                continue;
            };
            if delay.is_zero() {
                self.ready.push(ready);
            } else {
                self.waiting.entry(now + delay).or_default().push(ready);
            }
            self.keys.insert(part.key, queue);
        }
    }

    /// A record that a read shows to be stored counts as an update if our own write may have done it.
    fn settle(&self, job: Job, outcome: &Outcome, may_have_landed: bool) {
        match outcome {
            Outcome::Inserted => self.metrics.inserted.inc(),
            Outcome::Unchanged if !may_have_landed => self.metrics.unchanged.inc(),
            Outcome::Updated | Outcome::Unchanged => self.metrics.updated.inc(),
            Outcome::Refused(why) => return job.settle(Err(Reason::Refused.because(why))),
            Outcome::Unmatched => {
                let why = job.record.unmatched("no company has", &self.rules);
                return job.settle(Err(why));
            }
        }
        job.settle(Ok(()));
    }

    /// The limit on refusals counts messages, so further records of a rejected one are free.
    fn refusable(&self, jobs: &VecDeque<Job>, trial: Trial, now: Instant) -> usize {
        let left = self.codes.refusals_left(trial.since, now);
        let (mut messages, mut last) = (0, None);
        for (index, job) in jobs.iter().enumerate() {
            let is_new = last.replace(job.message_id()) != Some(job.message_id());
            messages += usize::from(is_new && !job.is_of_rejected_message());
            if messages > left {
                return index;
            }
        }
        jobs.len()
    }

    fn refuse(
        &mut self,
        jobs: impl Iterator<Item = Job>,
        failure: &Failure,
        trial: Option<Trial>,
        now: Instant,
    ) {
        for job in jobs {
            if let Some(trial) = trial {
                self.codes.set(failure.code, Fault::Record, now);
                if !job.is_of_rejected_message() {
                    self.codes.note_refusal(trial.since, now);
                }
            }
            job.settle(Err(Reason::Refused.because(&failure.detail)));
        }
    }

    pub fn export_waiting(&self) {
        let waiting: usize = self.keys.values().map(KeyQueue::waiting).sum();
        self.metrics.waiting.set(waiting as i64);
    }

    /// Why records are held with no end in sight, if any are. A fault of the server comes first.
    pub fn why_held(&self) -> Option<String> {
        let causes = self
            .keys
            .iter()
            .filter_map(|(key, queue)| Some((key, queue.cause()?)));
        let (key, cause) =
            causes.min_by_key(|(key, cause)| (!matches!(cause, Cause::Server(_)), *key))?;
        let key = key.join(", ");
        Some(match cause {
            Cause::Server(error) => error.clone(),
            Cause::OtherWriters => {
                format!(
                    "the record for {key:?} is held, since other writers keep changing its fields"
                )
            }
            Cause::RefusalLimit(failure) => format!(
                "the record for {key:?} is held, since many records fail alike and no other is being \
                 written; if the fault is theirs, add {} to worker.permanent_codes: {:?}",
                failure.code, failure.detail,
            ),
        })
    }
}

/// Once for each trial that takes its time, after a round has shown that the server works.
fn log_new_trial(key: &Key, queue: &KeyQueue, attempt: &Attempt, delay: Duration) {
    if let Rest::Failed { failure, .. } = &attempt.report.rest
        && queue.trial().is_some_and(|trial| trial.rounds == 1)
        && !delay.is_zero()
    {
        let (key, code, cause) = (key.join(", "), failure.code, &failure.detail);
        warn!(key, code, cause, "a record waits on an unknown error");
    }
}

/// A key, with the input of its first record.
type Ready = (usize, Key);

/// Each input has a line of its own and the lines take turns, so a backlog delays only its input.
#[derive(Default)]
struct ReadyKeys {
    lines: Vec<VecDeque<Key>>,
    turn: usize,
}

impl ReadyKeys {
    fn len(&self) -> usize {
        self.lines.iter().map(VecDeque::len).sum()
    }

    fn push(&mut self, (input, key): Ready) {
        if self.lines.len() <= input {
            self.lines.resize_with(input + 1, VecDeque::new);
        }
        self.lines[input].push_back(key);
    }

    fn pop(&mut self) -> Option<Ready> {
        for step in 0..self.lines.len() {
            let input = (self.turn + step) % self.lines.len();
            if let Some(key) = self.lines[input].pop_front() {
                self.turn = input + 1;
                return Some((input, key));
            }
        }
        None
    }

    /// Undoes the last `pop`.
    fn put_back(&mut self, (input, key): Ready) {
        self.lines[input].push_front(key);
        self.turn = input;
    }
}
