//! A queue for each key that has records. A key is ready, in one write, or waiting for a retry,
//! and that alone keeps its records in order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, warn};

use super::blame::{Blame, Blames};
use super::job::Job;
use super::policy::{Attempt, Control, Fate, Next, Retry, Trouble, decide};
use super::ready::{Ready, ReadyKeys};
use super::run::Run;
use crate::backoff::Backoff;
use crate::daemon::WorkerSettings;
use crate::daemon::telemetry::Metrics;
use crate::merge::{Key, Reason, Rules};
use crate::store::{Batch, Outcome, Report};

const MAX_WRITE_WEIGHT: usize = 2 << 20;

pub struct Queues {
    settings: WorkerSettings,
    rules: Rules,
    metrics: Arc<Metrics>,
    keys: HashMap<Key, KeyQueue>,
    ready: ReadyKeys,
    waiting: BTreeMap<Instant, Vec<Ready>>,
    blames: Blames,
    next_write: u64,
    all_were_new: bool,
}

#[derive(Default)]
struct KeyQueue {
    /// The key's jobs that are not in a write.
    jobs: VecDeque<Job>,
    /// `None` until one of its writes fails.
    setback: Option<Box<Setback>>,
}

#[derive(Default)]
struct Setback {
    retry: Retry,
    /// Why it backs off now.
    trouble: Option<Trouble>,
    /// How often it has backed off since one of its records was settled.
    failures: u32,
    /// The records that had to wait after its last write.
    held: usize,
}

/// A batch that is under way.
pub struct Write {
    pub number: u64,
    pub started: Instant,
    /// The keys that are on trial. If there are any, the write needs a control.
    pub suspects: Vec<Key>,
    runs: Vec<Run>,
    records: usize,
}

impl Queues {
    pub fn new(settings: WorkerSettings, rules: Rules, metrics: Arc<Metrics>) -> Self {
        Self {
            blames: Blames::default(),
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

    pub fn add(&mut self, jobs: Vec<Job>) {
        for job in jobs {
            match self.keys.entry(job.record.key.clone()) {
                Entry::Occupied(queue) => {
                    let jobs = &mut queue.into_mut().jobs;
                    // The key's backoff was for a lost channel's job, and must not delay this one.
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
                        setback: None,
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

    /// Whether the ready keys would fill a batch of the size for a nearby database.
    pub fn has_full_batch(&self) -> bool {
        self.ready.len() >= self.settings.batch_size(false)
    }

    /// Takes ready keys until the batch is full.
    pub fn next_write(&mut self, may_refuse: bool, is_far: bool) -> Option<(Write, Batch)> {
        let started = Instant::now();
        let (mut runs, mut changes, mut suspects) = (Vec::new(), Vec::new(), Vec::new());
        let (mut records, mut weight, mut limit) = (0, 0, self.settings.batch_size(is_far));
        while let Some((input, key)) = self.ready.pop() {
            let Some(queue) = self.keys.get_mut(&key) else {
                continue;
            };
            if !queue.drop_abandoned() {
                self.keys.remove(&key);
                continue;
            }
            let fresh = Retry::default();
            let retry = (queue.setback.as_ref()).map_or(&fresh, |setback| &setback.retry);
            let limits = retry.limits();
            if records >= limit.min(limits.max_batch) || weight >= MAX_WRITE_WEIGHT {
                self.ready.put_back((input, key));
                break;
            }
            suspects.extend(retry.trial().map(|_| key.clone()));
            limit = limit.min(limits.max_batch);
            let how = (limits.max_run.min(limit - records), limits.statements);
            let folding = (&self.rules, may_refuse);
            let run = Run::take(key, &mut queue.jobs, how, folding, &mut changes);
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
            changes,
        };
        let number = self.next_write;
        self.next_write += 1;
        let write = Write {
            number,
            started,
            suspects,
            runs,
            records,
        };
        Some((write, batch))
    }

    /// Settles what the report allows, and puts each key that still has records back.
    pub fn finish(&mut self, write: Write, report: Report, control: Option<Control>) {
        let now = Instant::now();
        (self.metrics.write_seconds).observe((now - write.started).as_secs_f64());
        self.metrics.races.inc_by(report.races);
        let mut outcomes = report.outcomes.as_slice();
        if (outcomes.iter()).any(|o| matches!(o, Outcome::Inserted | Outcome::Updated)) {
            self.blames.note_change(write.started);
        }
        self.all_were_new = outcomes.iter().all(|o| matches!(o, Outcome::Inserted));
        debug!(records = write.records, "batch written");

        // Keys that failed alike wait alike, so that they share their next write too.
        let (mut delays, mut has_retries) = (HashMap::new(), false);
        for mut run in write.runs {
            let changes = if run.is_folded { 1 } else { run.jobs.len() };
            let theirs = outcomes.split_off(..changes).unwrap_or_default();
            debug_assert_eq!(theirs.len(), changes, "each change has an outcome");
            let Some(mut queue) = self.keys.remove(&run.key) else {
                continue;
            };
            let stored = theirs.iter().take_while(|outcome| outcome.is_stored());
            let per_change = if run.is_folded { run.jobs.len() } else { 1 };
            stored
                .clone()
                .for_each(|o| self.count(o, per_change as u64));
            let mut delay = Duration::ZERO;
            if queue.setback.is_none() && stored.count() == changes {
                run.jobs.drain(..).for_each(|job| job.settle(Ok(())));
            } else {
                let each = theirs
                    .iter()
                    .flat_map(|o| std::iter::repeat_n(o.clone(), per_change));
                let setback = queue.setback.get_or_insert_default();
                let attempt = Attempt {
                    outcomes: &Vec::from_iter(each),
                    is_folded: run.is_folded,
                    batch_records: write.records,
                    control: control.as_ref(),
                    refusable: self.refusable(&setback.retry, &run, now),
                    now,
                };
                let next = self.settle(&mut run, &mut setback.retry, &attempt);
                if run.jobs.len() < attempt.outcomes.len() {
                    setback.failures = 0;
                }
                (delay, setback.trouble) = match next {
                    Next::After(delay) => (delay, None),
                    Next::BackOff(trouble) => {
                        setback.failures += 1;
                        let shared = delays.entry(setback.failures);
                        let delay = *shared.or_insert_with_key(|count| Backoff::after(*count));
                        (delay, Some(trouble))
                    }
                };
                let left = run.jobs.len() + queue.jobs.len();
                setback.held = if delay.is_zero() { 0 } else { left };
                has_retries |= !run.jobs.is_empty();
            }
            for mut job in run.jobs.into_iter().rev() {
                job.may_have_landed = true;
                queue.jobs.push_front(job);
            }
            let Some(ready) = queue.jobs.front().map(|job| (job.input, run.key.clone())) else {
                continue;
            };
            match delay.is_zero() {
                true => self.ready.extend([ready]),
                false => self.waiting.entry(now + delay).or_default().push(ready),
            }
            self.keys.insert(run.key, queue);
        }
        self.metrics.retries.inc_by(has_retries.into());
    }

    /// The limit on refusals counts messages, so further records of a rejected one are free.
    fn refusable(&self, retry: &Retry, run: &Run, now: Instant) -> usize {
        let left = (retry.trial()).map_or(0, |trial| self.blames.refusals_left(trial.since, now));
        let (mut messages, mut last) = (0, None);
        let is_within = |job: &'_ &Job| {
            let is_new = last.replace(job.message_id()) != Some(job.message_id());
            messages += usize::from(is_new && !job.is_of_rejected_message());
            messages <= left
        };
        run.jobs.iter().take_while(is_within).count()
    }

    /// Carries out the policy's decision. The jobs that are held stay in the run.
    fn settle(&mut self, run: &mut Run, retry: &mut Retry, attempt: &Attempt) -> Next {
        let trial = retry.trial();
        let decision = decide(std::mem::take(retry), attempt, &self.blames, &self.settings);
        *retry = decision.retry;
        if let Some((code, blame)) = decision.blame {
            self.blames.set(code, blame, attempt.now);
        }
        let is_trial_over = matches!(decision.blame, Some((_, Blame::Record)));
        let fates = (decision.fates.into_iter()).chain(std::iter::repeat(Fate::Held));
        for (job, fate) in std::mem::take(&mut run.jobs).into_iter().zip(fates) {
            match fate {
                Fate::Stored => job.settle(Ok(())),
                Fate::Held => run.jobs.push_back(job),
                Fate::Refused(failure) => {
                    if let Some(trial) = trial.filter(|_| is_trial_over)
                        && !job.is_of_rejected_message()
                    {
                        self.blames.note_refusal(trial.since, attempt.now);
                    }
                    job.settle(Err(Reason::Refused.because(&failure.detail)));
                }
            }
        }
        // Once for each trial that takes its time, after a round has shown that the server works.
        if retry.trial().is_some_and(|trial| trial.rounds == 1)
            && matches!(decision.next, Next::After(delay) if !delay.is_zero())
            && let Some(failure) = attempt.outcomes.first().and_then(Outcome::failure)
        {
            let (key, code, cause) = (run.key.join(", "), failure.code, &failure.detail);
            warn!(key, code, cause, "a record waits on an unknown error");
        }
        decision.next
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
        let setbacks = self.keys.values().filter_map(|q| q.setback.as_ref());
        (self.metrics.waiting).set(setbacks.map(|setback| setback.held as i64).sum());
    }

    /// Why records are held with no end in sight, if any are. A fault of the server comes first.
    pub fn trouble(&self) -> Option<String> {
        let troubles = (self.keys.iter())
            .filter_map(|(key, queue)| Some((key, queue.setback.as_ref()?.trouble.as_ref()?)));
        let is_limit = |trouble: &Trouble| matches!(trouble, Trouble::RefusalLimit(_));
        let first = troubles.min_by_key(|(key, trouble)| (is_limit(trouble), *key));
        Some(match first? {
            (_, Trouble::Server(error)) => error.clone(),
            (key, Trouble::RefusalLimit(failure)) => format!(
                "the record for {:?} is held, since many records fail alike and no other is being \
                 written; if the fault is theirs, add {} to worker.permanent_codes: {:?}",
                key.join(", "),
                failure.code,
                failure.detail,
            ),
        })
    }
}

impl KeyQueue {
    /// Drops the leading jobs of lost channels, and says whether any job is left.
    fn drop_abandoned(&mut self) -> bool {
        while self.jobs.pop_front_if(|job| job.is_abandoned()).is_some() {
            self.setback = None;
        }
        !self.jobs.is_empty()
    }
}
