//! Writer lanes. A key always takes the same lane, and a lane writes one batch at a time, so
//! records keep their order and the batches in flight share no key.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tracing::debug;

use super::{Ingest, Tasks};
use crate::backoff::Backoff;
use crate::record::{Record, Rejection};
use crate::store::{Batch, Target};
use crate::telemetry::Condition;

pub const COUNT: usize = 2;
/// A write that takes longer counts as an outage, well before it is given up.
const PATIENCE: Duration = Duration::from_secs(10);

/// `Ok` once the record is durably stored.
pub type Verdict = oneshot::Receiver<Result<(), Rejection>>;

struct Job {
    record: Record,
    redelivered: bool,
    verdict: oneshot::Sender<Result<(), Rejection>>,
}

pub struct Lanes {
    /// Unbounded, because each consumer limits the records that it has under way.
    queues: Vec<mpsc::UnboundedSender<Job>>,
    hasher: RandomState,
}

struct Lane {
    ingest: Arc<Ingest>,
    target: watch::Receiver<Option<Target>>,
    condition: Condition,
    all_were_new: bool,
}

/// Starts a lane for each condition.
pub fn start(
    ingest: &Arc<Ingest>,
    target: &watch::Receiver<Option<Target>>,
    conditions: &[Condition],
    services: &mut Tasks,
) -> Lanes {
    let start_lane = |condition: &Condition| {
        let (queue, jobs) = mpsc::unbounded_channel();
        let lane = Lane {
            ingest: ingest.clone(),
            target: target.clone(),
            condition: condition.clone(),
            all_were_new: false,
        };
        services.spawn(lane.run(jobs));
        queue
    };
    Lanes {
        queues: conditions.iter().map(start_lane).collect(),
        hasher: RandomState::new(),
    }
}

impl Lanes {
    pub fn submit(&self, record: Record, redelivered: bool) -> Verdict {
        let lane = self.hasher.hash_one(&record.key) as usize % self.queues.len();
        let (verdict, receiver) = oneshot::channel();
        // If the lane is gone, the job is dropped and the receiver says so.
        let _ = self.queues[lane].send(Job {
            record,
            redelivered,
            verdict,
        });
        receiver
    }
}

impl Lane {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Job>) -> anyhow::Result<()> {
        let mut jobs = Vec::new();
        // No timer: a batch is whatever arrived during the last write.
        while queue
            .recv_many(&mut jobs, self.ingest.settings.batch_size)
            .await
            > 0
        {
            // Those of a lost channel will be delivered again.
            jobs.retain(|job| !job.verdict.is_closed());
            let refusals = self.write(&jobs).await?;
            for (job, refusal) in jobs.drain(..).zip(refusals) {
                let _ = job.verdict.send(refusal.map_or(Ok(()), Err));
            }
        }
        Ok(())
    }

    /// Holds the batch until it is written: a requeue would use up the queue's delivery limit.
    async fn write(&mut self, jobs: &[Job]) -> anyhow::Result<Vec<Option<Rejection>>> {
        let ingest = self.ingest.clone();
        let Ingest { store, metrics, .. } = &*ingest;
        let _timer = metrics.write_seconds.start_timer();
        metrics.batch_size.observe(jobs.len() as f64);

        let records = jobs.iter().map(|job| (&job.record, job.redelivered));
        let mut batch = Batch::new(records, &self.target().await?, self.all_were_new);
        let mut backoff = Backoff::new();
        loop {
            let target = self.target().await?;
            match self.watch(store.write(&mut batch, &target, metrics)).await {
                Ok(()) => break,
                Err(error) => self.condition.fails(error),
            }
            metrics.retries.inc();
            backoff.wait().await;
        }
        self.all_were_new = batch.expects_new_names();
        self.condition.holds();
        debug!(records = jobs.len(), "batch written");
        Ok(batch.into_refusals())
    }

    async fn target(&mut self) -> anyhow::Result<Target> {
        loop {
            if let Some(target) = self.target.borrow_and_update().clone() {
                return Ok(target);
            }
            self.target.changed().await?;
        }
    }

    async fn watch<T>(&self, write: impl Future<Output = T>) -> T {
        let mut write = pin!(write);
        if let Ok(outcome) = timeout(PATIENCE, &mut write).await {
            return outcome;
        }
        self.condition.fails("MongoDB is slow to answer a write");
        write.await
    }
}
