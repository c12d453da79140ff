//! A store in memory that fails as it is told to, for tests.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use mongodb::bson::RawBson;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::{Control, Scheduler, Submission, Verdict, Writer};
use crate::merge::tests::Company;
use crate::merge::{Key, Record, Rules};
use crate::store::{Batch, Class, Failure, Outcome, Report};

/// The code with which it fails a record that has the source `odd`.
pub const ODD_CODE: i32 = 987_654;

/// Which writes the server fails, whatever they hold.
#[derive(Clone, Copy, Debug, Default)]
pub enum Pattern {
    #[default]
    Never,
    /// This share of the statements.
    Random(f64),
    /// The same, but no control.
    RealChanges(f64),
    /// All statements, for the first 90% of each such period.
    Bursts(Duration),
    EverySecondCommand,
}

/// Refuses the sources `refused`, `odd`, `huge` and `poison`, each in its own way.
pub struct Script {
    rules: Rules,
    random: Rng,
    began: Instant,
    pub pattern: Pattern,
    /// The code of the pattern's failures, which is on no list.
    pub code: i32,
    /// The share of the writes that end somewhere, lose their reply or are slow.
    pub outage_share: f64,
    pub may_refuse: bool,
    pub documents: HashMap<Key, Company>,
    under_way: HashSet<Key>,
    pub writes: usize,
    commands: usize,
}

pub fn has_source(value: Option<&RawBson>, source: &str) -> bool {
    let entries = value.and_then(RawBson::as_array).into_iter().flatten();
    (entries.flatten()).any(|entry| entry.as_str() == Some(source))
}

fn mentions(record: &Record, source: &str) -> bool {
    has_source(record.update(Rules::SOURCE_ROW).map(|u| &u.value), source)
}

fn failed(class: Class, code: i32) -> Outcome {
    Outcome::Failed(Failure::new(class, code, "scripted").into())
}

impl Script {
    pub fn new(rules: &Rules, seed: u64) -> Arc<Mutex<Self>> {
        // For the coin of each round, and the jitter.
        fastrand::seed(seed);
        Arc::new(Mutex::new(Self {
            rules: rules.clone(),
            random: Rng::with_seed(seed),
            began: Instant::now(),
            pattern: Pattern::Never,
            code: 123_456,
            outage_share: 0.0,
            may_refuse: false,
            documents: HashMap::new(),
            under_way: HashSet::new(),
            writes: 0,
            commands: 0,
        }))
    }

    fn strikes(&mut self, is_control: bool) -> bool {
        match self.pattern {
            Pattern::Never => false,
            Pattern::Random(share) => self.random.f64() < share,
            Pattern::RealChanges(share) => !is_control && self.random.f64() < share,
            Pattern::Bursts(period) => self.began.elapsed().div_duration_f64(period).fract() < 0.9,
            Pattern::EverySecondCommand => self.commands.is_multiple_of(2),
        }
    }

    fn apply(&mut self, record: &Record) -> Outcome {
        if self.strikes(false) {
            return failed(Class::Unknown, self.code);
        } else if self.random.f64() < self.outage_share / 4.0 {
            return failed(Class::Server, 112);
        } else if mentions(record, "refused") {
            return failed(Class::Permanent, 121);
        } else if mentions(record, "odd") {
            return failed(Class::Unknown, ODD_CODE);
        }
        let old = self.documents.remove(&record.key);
        let new = (old.unwrap_or(Company::new(&self.rules))).after([record], &self.rules);
        self.documents.insert(record.key.clone(), new);
        Outcome::Updated
    }

    fn answer(&mut self, batch: &Batch) -> Vec<Outcome> {
        let (count, is_alone) = (batch.changes.len(), usize::from(batch.is_single_record));
        self.commands += 1;
        if batch.changes.iter().any(|c| mentions(&c.record, "huge")) {
            return vec![failed([Class::Batch, Class::Permanent][is_alone], 10334); count];
        } else if batch.changes.iter().any(|c| mentions(&c.record, "poison")) {
            return vec![failed([Class::Batch, Class::Unknown][is_alone], ODD_CODE); count];
        }
        let is_cut = self.random.f64() < self.outage_share;
        let end = if is_cut {
            self.random.usize(..=2 * count)
        } else {
            count
        };
        let (mut outcomes, mut has_ordered_error) = (Vec::new(), false);
        for of_key in (batch.changes).chunk_by(|a, b| a.record.key == b.record.key) {
            let is_ordered = of_key.len() > 1 && !of_key[0].is_independent;
            for change in of_key {
                let outcome = match () {
                    () if is_ordered && has_ordered_error => Outcome::Deferred,
                    () if outcomes.len() >= end => failed(Class::Server, 11602),
                    () => self.apply(&change.record),
                };
                has_ordered_error |= is_ordered && !outcome.is_stored();
                outcomes.push(outcome);
            }
        }
        match self.random.u8(..3) {
            0 if is_cut => vec![failed(Class::Server, 0); count],
            1 if is_cut => vec![failed([Class::Batch, Class::Server][is_alone], 50); count],
            _ => outcomes,
        }
    }
}

impl Scheduler {
    /// A message with these records, outside any budget.
    pub fn submit(&self, input: usize, records: Vec<Record>) -> Verdict {
        let (reply, verdict) = oneshot::channel();
        self.submit_jobs(Submission::new(input, records.len(), false, reply).jobs(records, None));
        verdict
    }

    /// Shows `see` each record on its way to this scheduler.
    pub fn watched(self, see: impl Fn(&Arc<Record>) + Send + 'static) -> Self {
        let (sender, mut inbox) = mpsc::unbounded_channel::<Vec<super::Job>>();
        tokio::spawn(async move {
            while let Some(jobs) = inbox.recv().await {
                jobs.iter().for_each(|job| see(&job.record));
                self.submit_jobs(jobs);
            }
        });
        Self(sender)
    }
}

impl Writer for Arc<Mutex<Script>> {
    fn may_refuse(&self) -> bool {
        self.lock().unwrap().may_refuse
    }

    fn is_far(&self) -> bool {
        true
    }

    async fn write(&self, batch: Batch) -> Report {
        let keys: HashSet<_> = batch.changes.iter().map(|c| c.record.key.clone()).collect();
        let delay = {
            let mut script = self.lock().unwrap();
            assert!(
                script.under_way.is_disjoint(&keys),
                "a key is in two writes"
            );
            script.under_way.extend(keys.clone());
            script.writes += 1;
            let is_slow = script.random.f64() < script.outage_share / 4.0;
            script.random.u64(1..if is_slow { 20_000 } else { 20 })
        };
        sleep(Duration::from_millis(delay)).await;
        let mut script = self.lock().unwrap();
        script.under_way.retain(|key| !keys.contains(key));
        Report {
            outcomes: script.answer(&batch),
            races: 0,
        }
    }

    async fn control(&self, _: &[Key]) -> Control {
        sleep(Duration::from_millis(5)).await;
        let mut script = self.lock().unwrap();
        script.commands += 1;
        match script.strikes(true) {
            true => Err("the control failed".into()),
            false => Ok(()),
        }
    }
}
