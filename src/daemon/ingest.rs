//! From deliveries to acks: consumer tasks feed one scheduler, and each input's dead-letter task.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::admission::Admission;
use super::budget::Budget;
use super::dead_letters::DeadLetters;
use super::field_watch::FieldWatch;
use super::roster::Roster;
use super::scheduler::Scheduler;
use super::{Input, WorkerSettings, consumer, dead_letters, index_monitor};
use crate::amqp::{Broker, Spool};
use crate::daemon::telemetry::{Condition, Health, InputMetrics, Metrics};
use crate::decode::Decoder;
use crate::store::{Store, is_overload};

pub type Tasks = JoinSet<anyhow::Result<()>>;

pub struct Ingest {
    pub settings: WorkerSettings,
    pub inputs: Vec<Input>,
    pub store: Store,
    pub roster: Arc<Roster>,
    pub metrics: Arc<Metrics>,
}

/// What all inputs share.
pub struct Shared {
    pub ingest: Arc<Ingest>,
    pub roster: Arc<Roster>,
    pub spool: Arc<Spool>,
    pub admission: Admission,
    /// What is left of the dead letters' share of the budget.
    pub room_for_letters: Semaphore,
    /// Holds while MongoDB takes writes.
    pub writable: Condition,
    /// No further messages are asked for.
    pub stop: CancellationToken,
    /// Half of the drain's time has passed, so work that has not begun goes back to the queue.
    pub wind_down: CancellationToken,
}

/// One input at work.
pub struct Intake {
    pub shared: Arc<Shared>,
    /// The input's index in `Ingest::inputs`.
    pub index: usize,
    pub decoder: Arc<Decoder>,
    pub metrics: InputMetrics,
    pub dead_letters: DeadLetters,
}

impl Intake {
    pub fn input(&self) -> &Input {
        &self.shared.ingest.inputs[self.index]
    }

    pub fn broker(&self) -> &Broker {
        &self.input().broker
    }

    pub fn settings(&self) -> &WorkerSettings {
        &self.shared.ingest.settings
    }

    pub fn prefetch(&self) -> u16 {
        let Ingest { store, inputs, .. } = &*self.shared.ingest;
        self.settings().prefetch(store.mongo.is_far(), inputs.len())
    }

    /// The metrics of all inputs together.
    pub fn totals(&self) -> &Metrics {
        &self.shared.ingest.metrics
    }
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
        let (settings, rules) = (&ingest.settings, &ingest.store.rules);
        for code in settings.permanent_codes.iter().filter(|c| is_overload(**c)) {
            warn!(
                code,
                "worker.permanent_codes: ignoring a code that means a busy server"
            );
        }
        let writable = health.pending("mongodb");
        let store = index_monitor::start(
            &ingest,
            writable.clone(),
            health.holding("lookups"),
            services,
        );
        let (scheduler, scheduling) = Scheduler::new(
            store.clone(),
            settings,
            rules.clone(),
            ingest.metrics.clone(),
            health.holding("writes"),
        );
        services.spawn(scheduling);
        let rules_agree = health.holding("rules");
        let (beating, condition) = (ingest.clone(), writable.clone());
        services.spawn(async move { beating.roster.keep_current(condition, rules_agree).await });
        let shared = Arc::new(Shared {
            ingest: ingest.clone(),
            roster: ingest.roster.clone(),
            spool: settings.spool(),
            admission: Admission::new(
                Budget::DEFAULT,
                scheduler,
                Some(store),
                ingest.metrics.clone(),
            ),
            room_for_letters: Semaphore::new(Budget::DEFAULT.letters),
            writable,
            stop: stop.clone(),
            wind_down: CancellationToken::new(),
        });
        let (tokens, half) = (shared.clone(), settings.drain_timeout / 2);
        tokio::spawn(async move {
            tokens.stop.cancelled().await;
            tokio::time::sleep(half).await;
            tokens.wind_down.cancel();
        });

        let mut consumers = Tasks::new();
        for (index, input) in ingest.inputs.iter().enumerate() {
            let (dead_letters, inbox) = DeadLetters::new();
            let decoder = Decoder::new(
                rules.clone(),
                input.mapping.clone(),
                settings.max_message_bytes,
            );
            let watch = FieldWatch::new(&input.name, &ingest.metrics, rules);
            let intake = Arc::new(Intake {
                shared: shared.clone(),
                index,
                decoder: decoder.watched_by(watch).into(),
                metrics: ingest.metrics.of_input(&input.name),
                dead_letters,
            });
            let condition = health.pending(&input.label("dead letters"));
            services.spawn(dead_letters::run(intake.clone(), inbox, condition));
            for task in 0..settings.consumers {
                let subscribed = health.pending(&input.label("rabbitmq"));
                let bound = health.holding(&input.label("binding"));
                consumers.spawn(consumer::run(intake.clone(), task, subscribed, bound));
            }
        }
        consumers
    }
}
