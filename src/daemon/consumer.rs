//! A consumer task: subscribes again after any loss.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Intake;
use super::hold_off::{HoldOff, Precautions};
use super::role::{Seat, Turn};
use super::session::Session;
use super::turns::Leave;
use crate::amqp::{self, Connection, Queue, Subscription};
use crate::backoff::Backoff;
use crate::daemon::telemetry::Condition;
use crate::finding::Status;

/// A subscription that is lost sooner does not reset the backoff.
const STABLE: Duration = Duration::from_secs(5);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

struct Consumer<'a> {
    intake: &'a Intake,
    binding: Condition,
    subscribed: &'a Condition,
    seat: &'a Seat<'a>,
    hold_off: HoldOff,
    /// Each input's warnings are logged once, by its first task.
    has_warned: bool,
}

pub async fn run(
    intake: Arc<Intake>,
    task: usize,
    subscribed: Condition,
    binding: Condition,
) -> anyhow::Result<()> {
    let seat = Seat::new(&intake, task);
    seat.vacate();
    let mut consumer = Consumer {
        subscribed: &subscribed,
        seat: &seat,
        intake: &intake,
        binding,
        hold_off: HoldOff::default(),
        has_warned: task > 0,
    };
    let (stop, input) = (&intake.shared.stop, intake.input().name.as_str());
    let (mut backoff, mut starting) = (Backoff::new(), true);
    let mut was_lost = false;
    while let Some(outcome) = stop.run_until_cancelled(consumer.subscribe()).await {
        // A task that has stood by has started too.
        starting &= !subscribed.is_holding();
        match outcome {
            Ok((subscription, precautions, turn)) => {
                let queue = intake.broker().queue_name(Queue::Work).as_str();
                info!(input, queue, shared = turn == Turn::Invited, "consuming");
                if precautions.is_one_at_a_time {
                    info!(input, "taking the messages that went back one at a time");
                }
                subscribed.holds();
                intake
                    .totals()
                    .reconnects
                    .inc_by(std::mem::take(&mut was_lost).into());
                starting = false;

                let began = Instant::now();
                let mut session = Session::new(&intake, &subscription, precautions);
                let leave = stop.child_token();
                let ended = tokio::select! {
                    ended = session.run(&leave, &seat.times) => ended,
                    () = intake.shared.roster.until_blocked() => Err(anyhow!("gave the queue up to a replica with other rules")),
                    error = end_turn(&intake, seat.watch(turn, &subscription.connection), &leave) => Err(error),
                    never = upkeep(&intake, &subscription.connection, &consumer.binding) => match never {},
                };
                match ended {
                    Ok(()) => consumer.hold_off.after_drain(),
                    Err(error) if stop.is_cancelled() => {
                        return Err(error)
                            .context("the drain failed; the rest will be redelivered");
                    }
                    Err(error) => {
                        (consumer.hold_off).after_loss(error.downcast_ref(), session.into_oldest());
                        was_lost = true;
                        subscribed.fails(error);
                    }
                }
                if began.elapsed() > STABLE {
                    backoff = Backoff::new();
                }
            }
            Err(error) if starting && error.stops_a_start() => return Err(error.into()),
            Err(error) => subscribed.fails(error),
        }
        seat.vacate();
        stop.run_until_cancelled(backoff.wait()).await;
    }
    Ok(())
}

/// Starts a drain when the turn is over. It returns only if the subscription must end without one.
async fn end_turn(
    intake: &Intake,
    over: impl Future<Output = Leave>,
    leave: &CancellationToken,
) -> anyhow::Error {
    if over.await == Leave::CutOff {
        return anyhow!(
            "gave the queue up to another replica, since MongoDB takes no writes from this one"
        );
    }
    leave.cancel();
    tokio::time::sleep(intake.settings().drain_timeout).await;
    anyhow!("gave the queue up to another task; what was still held will be redelivered")
}

impl Consumer<'_> {
    async fn subscribe(&mut self) -> Result<(Subscription, Precautions, Turn), amqp::Error> {
        let intake = self.intake;
        let connection = Connection::open(intake.broker(), "consumer").await?;
        // First of all, so that what producers send is kept even while MongoDB is down.
        connection.ensure(Queue::Work).await?;
        report_binding(connection.bind().await, &self.binding);

        let queue = connection.describe(Queue::Work).await;
        for finding in queue
            .diagnose()
            .into_iter()
            .chain(intake.broker().diagnose_names())
        {
            let (input, remedy) = (&intake.input().name, finding.remedy.unwrap_or_default());
            match finding.status {
                Status::Fail => {
                    return Err(amqp::Error::Unusable(format!(
                        "{}; {remedy}",
                        finding.detail
                    )));
                }
                Status::Warn if !self.has_warned => warn!(input, remedy, "{}", finding.detail),
                _ => {}
            }
        }
        // The dead-letter task reports a dead queue that cannot be declared.
        if !self.has_warned && connection.ensure(Queue::Dead).await.is_ok() {
            for finding in connection.describe(Queue::Dead).await.diagnose() {
                let (input, remedy) = (&intake.input().name, finding.remedy);
                warn!(input, remedy, "{}", finding.detail);
            }
        }
        self.has_warned = true;

        let waiting = async {
            let inspect =
                || async { Ok(connection.inspect(Queue::Work).await?.unwrap_or_default()) };
            let admission = &intake.shared.admission;
            let write = |message| {
                admission.write_alone(intake.index, &intake.decoder, &self.seat.times, message)
            };
            let has_limit = queue.may_have_delivery_limit();
            let precautions = self.hold_off.wait(has_limit, write, inspect).await?;
            // Deliveries that cannot be written would time out again and again, each time counting
            // towards the queue's delivery limit.
            admission.until_there_is_room().await;
            intake.shared.writable.until_it_holds().await;
            intake.shared.roster.until_claimed().await;
            let turn = if queue.is_single_active() {
                Turn::SingleActive
            } else {
                self.seat.wait(&connection, self.subscribed).await?
            };
            Ok::<_, amqp::Error>((precautions, turn))
        };
        let (precautions, turn) = tokio::select! {
            biased;
            waited = waiting => waited?,
            never = upkeep(intake, &connection, &self.binding) => match never {},
        };
        let prefetch = if precautions.is_one_at_a_time {
            1
        } else {
            intake.prefetch()
        };
        let subscription = connection.subscribe(&queue, prefetch, intake.shared.spool.clone());
        Ok((subscription.await?, precautions, turn))
    }
}

/// Exports the queues' depths, and binds again: deleting an exchange takes its bindings with it,
/// and tells no consumer. What is already in the queue is consumed all the same.
async fn upkeep(intake: &Intake, connection: &Connection, binding: &Condition) -> Infallible {
    let metrics = &intake.metrics;
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        report_binding(connection.bind().await, binding);
        for (queue, gauge) in [
            (Queue::Work, &metrics.work_depth),
            (Queue::Dead, &metrics.dead_depth),
        ] {
            if let Ok(state) = connection.inspect(queue).await {
                gauge.set(state.unwrap_or_default().ready.into());
            }
        }
    }
}

fn report_binding(outcome: Result<(), amqp::Error>, binding: &Condition) {
    match outcome {
        Ok(()) => binding.holds(),
        Err(refusal @ amqp::Error::Broker { .. }) => binding.fails(refusal),
        // The answer can be behind large deliveries, and a lost connection is reported elsewhere.
        Err(_) => {}
    }
}
