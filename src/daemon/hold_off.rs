//! Keeps messages that cannot be finished from using up their queue's delivery limit.
//!
//! A consumer loses its messages when one is held past the broker's `consumer_timeout`, or when it
//! has no room for the next. A quorum queue deletes a message that has come back too often. So the
//! consumer goes on trying the oldest message, which it can no longer ack, and subscribes again
//! when that shows the obstacle to be gone.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::dead_letters::Confirmation;
use super::scheduler::Verdict;
use crate::amqp::{self, Message, QueueState};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The oldest message of a lost subscription.
pub struct Held {
    pub message: Message,
    pub wait: Wait,
    pub held_for: Duration,
}

pub enum Wait {
    Write(Verdict),
    DeadLetter(Confirmation),
}

/// How the next subscription must go.
pub struct Precautions {
    /// A consumer that holds no other message always has room for one. So after a lack of room, it
    /// takes the messages that went back one at a time, and none goes back for that again.
    pub is_one_at_a_time: bool,
    /// The fingerprint of a message whose dead letter was confirmed after its channel was lost.
    pub already_rejected: Option<u64>,
}

#[derive(Default)]
pub struct HoldOff {
    held: Option<Held>,
    lacked_room: bool,
}

impl HoldOff {
    pub fn after_loss(&mut self, error: Option<&amqp::Error>, oldest: Option<Held>) {
        let lacks_room = matches!(error, Some(amqp::Error::NoRoom(_)));
        self.lacked_room |= lacks_room;
        let would_recur = lacks_room || error.is_some_and(amqp::Error::may_be_consumer_timeout);
        self.held = oldest.filter(|_| would_recur);
    }

    /// The subscription has ended with nothing going back.
    pub fn after_drain(&mut self) {
        self.lacked_room = false;
    }

    /// Returns when it is safe to subscribe. `write` admits a message and waits for its verdict, and
    /// `inspect` asks the broker about the work queue.
    pub async fn wait<W: Future, F: Future<Output = Result<QueueState, amqp::Error>>>(
        &mut self,
        may_have_limit: bool,
        write: impl FnOnce(Message) -> W,
        inspect: impl Fn() -> F,
    ) -> Result<Precautions, amqp::Error> {
        let mut already_rejected = None;
        if let Some(held) = &mut self.held
            && (may_have_limit || self.lacked_room)
        {
            let fingerprint = held.message.fingerprint().await.ok();
            match &mut held.wait {
                // There is no timeout, because a server that works gives each record a verdict.
                Wait::Write(verdict) => {
                    // With no verdict, some of its records were still waiting for memory.
                    if verdict.is_terminated() || verdict.await.is_err() {
                        write(held.message.clone()).await;
                    }
                }
                Wait::DeadLetter(confirmation) => tokio::select! {
                    confirmed = confirmation => already_rejected = fingerprint.filter(|_| confirmed == Ok(true)),
                    gone = leaves_queue(inspect, held.held_for) => gone?,
                },
            }
        }
        self.held = None;
        self.lacked_room &= may_have_limit;
        Ok(Precautions {
            is_one_at_a_time: self.lacked_room,
            already_rejected,
        })
    }
}

/// Ends when a message whose dead letter the broker refuses is evidently gone from the queue, as
/// after a purge.
async fn leaves_queue<F: Future<Output = Result<QueueState, amqp::Error>>>(
    inspect: impl Fn() -> F,
    timeout: Duration,
) -> Result<(), amqp::Error> {
    let (mut last, mut since) = (None, Instant::now());
    loop {
        sleep(POLL_INTERVAL).await;
        let queue = inspect().await?;
        // Another consumer may hold the message. It would lose it within `timeout` too, which
        // changes the number of consumers and starts the wait again.
        let seems_gone = (queue.consumers > 0 || queue.ready == 0).then_some(queue.consumers);
        if seems_gone != last {
            (last, since) = (seems_gone, Instant::now());
        }
        // A queue counts the messages of a closed channel as ready only after a moment.
        let long_enough = if last == Some(0) {
            POLL_INTERVAL
        } else {
            2 * timeout
        };
        if last.is_some() && since.elapsed() >= long_enough {
            return Ok(());
        }
    }
}
