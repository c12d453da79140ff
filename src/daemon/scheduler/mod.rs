//! Decides what is written when. The key is the unit of order, outcome and retry.

mod codes;
mod job;
mod key_queue;
mod policy;
mod queues;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::mpsc;
use tokio::task::{self, JoinSet};
use tokio::time::{Instant, interval, sleep_until};

pub use self::job::{Job, Reply, Submission, Verdict};
pub use self::policy::Control;

use self::queues::{Queues, Write};
use super::WorkerSettings;
use crate::daemon::telemetry::{Condition, Metrics};
use crate::merge::{Key, Rules};
use crate::store::{Batch, Report};

/// Up to so many writes start with whatever is ready, so a lone message never waits.
const EAGER_WRITES: usize = 2;
/// Writes beyond the eager ones need a full batch and a distant database, or they cost speed.
const MAX_WRITES: usize = 5;
/// A write that takes longer no longer keeps an eager one from starting.
const SLOW: Duration = Duration::from_secs(1);
/// A write that takes longer counts as an outage, well before it is given up.
const TOO_SLOW: Duration = Duration::from_secs(10);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// Where the scheduler's batches go: the store, or a script in tests.
///
/// `write` applies the records of a run in their order, and returns a report for each run. Each
/// call must return in bounded time. It does not promise that a record that failed was not applied,
/// nor that it will not be applied later.
pub trait Writer: Send + Sync + 'static {
    /// Whether the database checks values, so that it must see each one.
    fn may_refuse(&self) -> bool;

    /// Whether a write spends much of its time on the network.
    fn is_far(&self) -> bool;

    fn write(&self, batch: Batch) -> impl Future<Output = Report> + Send;

    /// Makes writes that hold nothing of any record, and that a fault of the server would strike as
    /// it does the writes of these keys. A fault that strikes only real changes may spare them.
    fn control(&self, keys: &[Key]) -> impl Future<Output = Control> + Send;
}

/// Stores the records of each key in the order of their submission, and holds them for as long as
/// that takes. Records of different keys have no order, and never wait for each other's retries.
pub struct Scheduler(mpsc::UnboundedSender<Vec<Job>>);

impl Scheduler {
    /// The future does the work. It ends when the scheduler is dropped.
    pub fn new<W: Writer>(
        writer: W,
        settings: &WorkerSettings,
        rules: Rules,
        metrics: Arc<Metrics>,
        condition: Condition,
    ) -> (Self, impl Future<Output = anyhow::Result<()>> + use<W>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let driver = Driver {
            writer: Arc::new(writer),
            queues: Queues::new(settings.clone(), rules, metrics),
            under_way: HashMap::new(),
            tasks: JoinSet::new(),
            condition,
        };
        (Self(sender), driver.run(inbox))
    }

    /// The caller bounds memory.
    pub fn submit_jobs(&self, jobs: Vec<Job>) {
        // If the task is gone, the jobs are dropped and their verdict says so.
        let _ = self.0.send(jobs);
    }
}

struct Driver<W> {
    writer: Arc<W>,
    queues: Queues,
    /// The writes in progress, by their tasks.
    under_way: HashMap<task::Id, Write>,
    tasks: JoinSet<(Report, Option<Control>)>,
    condition: Condition,
}

impl<W: Writer> Driver<W> {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Vec<Job>>) -> anyhow::Result<()> {
        let mut reviews = interval(REVIEW_INTERVAL);
        loop {
            let next_retry = self.queues.next_retry();
            tokio::select! {
                biased;
                _ = reviews.tick() => self.review(),
                Some(ended) = self.tasks.join_next_with_id() => {
                    let (id, (report, control)) = ended?;
                    if let Some(write) = self.under_way.remove(&id) {
                        self.queues.finish(write, report, control);
                    }
                }
                Some(()) = OptionFuture::from(next_retry.map(sleep_until)) => {}
                jobs = inbox.recv() => match jobs {
                    Some(jobs) => self.queues.add(jobs),
                    None => return Ok(()),
                },
            }
            while let Ok(jobs) = inbox.try_recv() {
                self.queues.add(jobs);
            }
            self.queues.wake_due();
            self.start_writes();
        }
    }

    fn start_writes(&mut self) {
        while self.under_way.len() < MAX_WRITES {
            let now = Instant::now();
            let writes = self.under_way.values();
            let recent = writes.filter(|write| now - write.started < SLOW).count();
            let is_far = self.writer.is_far();
            if recent >= EAGER_WRITES && !(is_far && self.queues.has_full_batch()) {
                return;
            }
            let Some((write, batch)) = self.queues.next_write(self.writer.may_refuse(), is_far)
            else {
                return;
            };
            let (writer, on_trial) = (self.writer.clone(), write.on_trial.clone());
            let task = self
                .tasks
                .spawn(async move { round(&*writer, batch, &on_trial).await });
            self.under_way.insert(task.id(), write);
        }
    }

    fn review(&self) {
        self.queues.export_waiting();
        let is_slow = (self.under_way.values()).any(|write| write.started.elapsed() > TOO_SLOW);
        let slowness = is_slow.then(|| "MongoDB is slow to answer a write".into());
        match self.queues.why_held().or(slowness) {
            Some(cause) => self.condition.fails(cause),
            None => self.condition.holds(),
        }
    }
}

/// Writes the batch, and beside it a control if it has keys that are on trial.
async fn round(writer: &impl Writer, batch: Batch, on_trial: &[Key]) -> (Report, Option<Control>) {
    if on_trial.is_empty() {
        return (writer.write(batch).await, None);
    }
    // In a fixed order, a throttle that passes every second write would always fail the records.
    if fastrand::bool() {
        let control = writer.control(on_trial).await;
        (writer.write(batch).await, Some(control))
    } else {
        let report = writer.write(batch).await;
        (report, Some(writer.control(on_trial).await))
    }
}

#[cfg(test)]
pub mod script;
#[cfg(test)]
mod tests;
