//! Keeps a message that cannot be finished from using up its queue's delivery limit.
//!
//! The broker takes back what is held past its `consumer_timeout`, and a quorum queue deletes a
//! message that has come back too often. So the consumer goes on trying the oldest message, which
//! it can no longer ack, and subscribes again when that shows the obstacle to be gone.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::dead_letters::Confirmation;
use super::scheduler::Verdict;
use crate::amqp::{self, Connection, Message, Queue};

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

#[derive(Default)]
pub struct HoldOff {
    held: Option<(Held, amqp::Error)>,
}

impl HoldOff {
    pub fn after(&mut self, error: &anyhow::Error, oldest: Option<Held>) {
        let would_recur = |error: &&amqp::Error| {
            error.may_be_consumer_timeout() || matches!(error, amqp::Error::NoRoom(_))
        };
        self.held = oldest.zip(error.downcast_ref().filter(would_recur).cloned());
    }

    /// Returns when it is safe to subscribe, with the message's fingerprint if its dead letter was
    /// confirmed meanwhile.
    pub async fn wait(
        &mut self,
        connection: &Connection,
        may_have_limit: bool,
    ) -> Result<Option<u64>, amqp::Error> {
        let Some((held, cause)) = &mut self.held else {
            return Ok(None);
        };
        let fingerprint = held.message.fingerprint().await.ok();
        let mut is_confirmed = false;
        if !cause.may_be_consumer_timeout() || may_have_limit {
            match &mut held.wait {
                // A server that works stores or refuses each record in the end.
                Wait::Write(verdict) => _ = verdict.await,
                Wait::DeadLetter(confirmation) => tokio::select! {
                    confirmed = confirmation => is_confirmed = confirmed == Ok(true),
                    gone = leaves_queue(connection, held.held_for) => gone?,
                },
            }
        }
        self.held = None;
        Ok(fingerprint.filter(|_| is_confirmed))
    }
}

/// Ends when the message is evidently gone from the queue.
async fn leaves_queue(connection: &Connection, timeout: Duration) -> Result<(), amqp::Error> {
    let (mut consumers, mut since) = (0, Instant::now());
    loop {
        sleep(POLL_INTERVAL).await;
        let queue = connection.inspect(Queue::Work).await?.unwrap_or_default();
        if queue.consumers != consumers {
            (consumers, since) = (queue.consumers, Instant::now());
        }
        // Another consumer that held the message would have timed out too.
        let is_gone = match consumers {
            0 => queue.ready == 0,
            _ => since.elapsed() > 2 * timeout,
        };
        if is_gone {
            return Ok(());
        }
    }
}
