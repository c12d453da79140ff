//! Publishes dead letters, each until the broker confirms it.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::{Ingest, Tasks};
use crate::amqp::{self, Message, Outgoing, Publisher, Queue};
use crate::backoff::Backoff;
use crate::record::{Rejection, text};
use crate::telemetry::Condition;

const BATCH_SIZE: usize = 200;

struct Letter {
    outgoing: Outgoing,
    rejection: Rejection,
    confirmed: oneshot::Sender<()>,
}

/// Unbounded, because prefetch limits the messages under way.
pub struct DeadLetters(mpsc::UnboundedSender<Letter>);

impl DeadLetters {
    /// The receiver yields once the broker has confirmed the dead letter.
    pub fn submit(&self, message: &Message, rejection: Rejection) -> oneshot::Receiver<()> {
        let (confirmed, receiver) = oneshot::channel();
        let _ = self.0.send(Letter {
            outgoing: amqp::dead_letter(message, &rejection),
            rejection,
            confirmed,
        });
        receiver
    }
}

pub fn start(ingest: &Arc<Ingest>, condition: Condition, services: &mut Tasks) -> DeadLetters {
    let (sender, mut queue) = mpsc::unbounded_channel();
    let ingest = ingest.clone();
    services.spawn(async move {
        let mut publisher = None;
        let mut letters = Vec::new();
        // The first pass has no letters, and only declares the queue.
        loop {
            let mut backoff = Backoff::new();
            while let Err(error) = publish(&ingest, &mut publisher, &mut letters, &condition).await
            {
                condition.fails(error);
                ingest
                    .metrics
                    .retries
                    .inc_by(u64::from(!letters.is_empty()));
                backoff.wait().await;
            }
            condition.holds();
            if queue.recv_many(&mut letters, BATCH_SIZE).await == 0 {
                return Ok(());
            }
        }
    });
    DeadLetters(sender)
}

/// Leaves the unconfirmed in `letters`, and the publisher in `kept` only after a success.
async fn publish(
    ingest: &Ingest,
    kept: &mut Option<Publisher>,
    letters: &mut Vec<Letter>,
    condition: &Condition,
) -> Result<(), amqp::Error> {
    let publisher = match kept.take().filter(Publisher::is_open) {
        Some(publisher) => publisher,
        None => Publisher::open(&ingest.broker, Queue::Dead).await?,
    };
    // Those of a lost channel will be delivered, and rejected, again.
    letters.retain(|letter| !letter.confirmed.is_closed());
    let outgoing: Vec<_> = letters.iter().map(|letter| &letter.outgoing).collect();
    let taken = publisher
        .publish(&outgoing, |blocked| condition.fails(blocked))
        .await?;

    let mut taken = taken.into_iter();
    for letter in letters.extract_if(.., |_| taken.next() == Some(true)) {
        let (reason, detail) = (letter.rejection.reason.as_str(), &letter.rejection.detail);
        warn!(
            reason,
            detail = text::excerpt(detail, 300),
            "message rejected"
        );
        ingest.metrics.rejected.with_label_values(&[reason]).inc();
        let _ = letter.confirmed.send(());
    }
    if !letters.is_empty() {
        return Err(publisher.not_taken());
    }
    *kept = Some(publisher);
    Ok(())
}
