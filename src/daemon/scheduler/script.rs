//! A store in memory that fails as it is told to, for tests.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use mongodb::bson::{RawBsonRef, RawDocumentBuf};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::{Control, Scheduler, Submission, Verdict, Writer};
use crate::merge::document::entries;
use crate::merge::tests::written;
use crate::merge::{Key, Record, Rules};
use crate::store::{Batch, Class, Failure, Outcome, Report, Run, RunReport, Statements};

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
    pub documents: HashMap<Key, RawDocumentBuf>,
    under_way: HashSet<Key>,
    pub writes: usize,
    commands: usize,
}

pub fn has_source(list: Option<RawBsonRef>, source: &str) -> bool {
    list.into_iter()
        .flat_map(entries)
        .any(|entry| entry.as_str() == Some(source))
}

fn mention(records: &[Arc<Record>], source: &str) -> bool {
    records
        .iter()
        .any(|record| has_source(record.value(Rules::SOURCE_ROW), source))
}

fn failure(class: Class, code: i32) -> Failure {
    Failure::new(class, code, "scripted")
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

    /// One statement.
    fn apply(&mut self, records: &[Arc<Record>]) -> Result<(), Failure> {
        if self.strikes(false) {
            return Err(failure(Class::Unknown, self.code));
        } else if self.random.f64() < self.outage_share / 4.0 {
            return Err(failure(Class::Server, 112));
        } else if mention(records, "refused") {
            return Err(failure(Class::Permanent, 121));
        } else if mention(records, "odd") {
            return Err(failure(Class::Unknown, ODD_CODE));
        }
        let key = &records[0].key;
        let records: Vec<&Record> = records.iter().map(AsRef::as_ref).collect();
        let after = written(self.documents.get(key), &records, &self.rules);
        self.documents.insert(key.clone(), after);
        Ok(())
    }

    fn answer_run(&mut self, run: &Run) -> RunReport {
        let count = run.records.len();
        let (step, known) = match run.statements {
            Statements::Together => (count, count),
            Statements::InTurn => (1, count),
            Statements::Independent => (1, 1),
        };
        let mut report = RunReport {
            outcomes: vec![Outcome::Updated; known],
            // Enough to tell whether it has changed, since each record has a source of its own.
            document: self
                .documents
                .get(&run.records[0].key)
                .map_or(0, |stored| stored.as_bytes().len() as u64),
            ..RunReport::default()
        };
        for start in (0..count).step_by(step) {
            let records = start..start + step;
            if self.random.f64() < self.outage_share / 4.0 {
                report.miss(start, true);
            } else if let Err(failure) = self.apply(&run.records[records.clone()]) {
                report.fail(records, failure.into());
            } else {
                continue;
            }
            if run.statements != Statements::Independent {
                break;
            }
        }
        report
    }

    fn answer(&mut self, batch: &Batch) -> Report {
        let alone_or_not = |alone| {
            if batch.is_single_record() {
                alone
            } else {
                Class::Batch
            }
        };
        self.commands += 1;
        if batch.runs.iter().any(|run| mention(&run.records, "huge")) {
            return Report::of_failure(batch, failure(alone_or_not(Class::Permanent), 10334));
        } else if batch.runs.iter().any(|run| mention(&run.records, "poison")) {
            return Report::of_failure(batch, failure(alone_or_not(Class::Unknown), ODD_CODE));
        }
        let is_cut = self.random.f64() < self.outage_share;
        let end = if is_cut {
            self.random.usize(..=2 * batch.runs.len())
        } else {
            usize::MAX
        };
        let mut report = Report::of_failure(batch, failure(Class::Server, 11602));
        for (report, run) in report.runs.iter_mut().zip(&batch.runs).take(end) {
            *report = self.answer_run(run);
        }
        match self.random.u8(..3) {
            0 if is_cut => Report::of_failure(batch, failure(Class::Server, 0)),
            1 if is_cut => Report::of_failure(batch, failure(alone_or_not(Class::Server), 50)),
            _ => report,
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
        let keys: HashSet<_> = batch
            .runs
            .iter()
            .map(|run| run.records[0].key.clone())
            .collect();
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
        script.answer(&batch)
    }

    async fn control(&self, _: &[Key]) -> Control {
        sleep(Duration::from_millis(5)).await;
        let mut script = self.lock().unwrap();
        script.commands += 1;
        if script.strikes(true) {
            return Err("the control failed".into());
        }
        Ok(())
    }
}
