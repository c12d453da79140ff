//! From deliveries to acks: consumer tasks feed writer lanes and the dead-letter task.

mod consumer;
mod dead_letters;
mod lanes;
mod session;
mod settings;
mod watcher;

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use settings::WorkerSettings;

use crate::amqp::Broker;
use crate::input::Decoder;
use crate::store::Store;
use crate::telemetry::{Condition, Health, Metrics};

pub type Tasks = JoinSet<anyhow::Result<()>>;

pub struct Ingest {
    pub settings: WorkerSettings,
    pub broker: Broker,
    pub decoder: Decoder,
    pub store: Store,
    pub metrics: Arc<Metrics>,
}

/// What the consumer tasks share.
struct Pipeline {
    ingest: Arc<Ingest>,
    lanes: lanes::Lanes,
    dead_letters: dead_letters::DeadLetters,
    /// All hold while MongoDB takes writes.
    writable: Vec<Condition>,
}

impl Ingest {
    /// Returns the consumer tasks, which drain and end at `stop`. The tasks put in `services`
    /// end only on a fatal error.
    pub fn start(
        self,
        health: &mut Health,
        services: &mut Tasks,
        stop: &CancellationToken,
    ) -> Tasks {
        let ingest = Arc::new(self);
        let mut writable = vec![health.pending("mongodb")];
        let target = watcher::start(&ingest, writable[0].clone(), services);
        writable.extend((0..lanes::COUNT).map(|_| health.holding("writes")));
        let pipeline = Arc::new(Pipeline {
            lanes: lanes::start(&ingest, &target, &writable[1..], services),
            dead_letters: dead_letters::start(&ingest, health.pending("dead letters"), services),
            writable,
            ingest,
        });

        let mut consumers = Tasks::new();
        for _ in 0..pipeline.ingest.settings.consumers {
            let condition = health.pending("rabbitmq");
            consumers.spawn(consumer::run(pipeline.clone(), condition, stop.clone()));
        }
        consumers
    }
}
