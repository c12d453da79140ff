//! Puts a message that has come back too often into its queue as a fresh copy, before a delivery
//! limit deletes it. The copy keeps the message's time, so later messages still win.

use std::time::Duration;

use mongodb::bson::DateTime;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{info, warn};

use super::Intake;
use super::budget::Budget;
use super::scheduler::Reply;
use crate::amqp::{self, Message, Publisher, Queue, WINDOW_BYTES};

/// Longer than a confirm takes, unless the broker blocks publishing.
const DEADLINE: Duration = Duration::from_secs(5);

type Request = (Message, Reply);

/// Replies `Ok` to each message whose copy is confirmed. The others go to `admission` after all,
/// since storing them is then the way to keep them. So does the message whose fingerprint is
/// `already_rejected`, since its copy would get a second dead letter.
pub async fn run(
    intake: &Intake,
    mut requests: mpsc::UnboundedReceiver<Request>,
    admission: mpsc::UnboundedSender<Request>,
    mut already_rejected: Option<u64>,
) -> anyhow::Result<()> {
    let (input, mut publisher, mut has_failed) = (&intake.input().name, None, false);
    while let Some(first) = requests.recv().await {
        if already_rejected.is_some() && already_rejected == first.0.fingerprint().await.ok() {
            already_rejected = None;
            let _ = admission.send(first);
            continue;
        }
        let (mut bytes, mut batch) = (first.0.size, vec![first]);
        while bytes < WINDOW_BYTES
            && let Ok(next) = requests.try_recv()
        {
            bytes += next.0.size;
            batch.push(next);
        }
        // Copied or not, they fall behind the messages that came with them, and must lose a tie.
        for (message, _) in &mut batch {
            message.received = DateTime::from_millis(message.received.timestamp_millis() - 1);
        }
        let mut results = Vec::new();
        if !has_failed {
            let share = bytes.min(Budget::DEFAULT.letters) as u32;
            let published = timeout(DEADLINE, publish(intake, &mut publisher, &batch, share)).await;
            match published.unwrap_or(Err(amqp::Error::Unanswered)) {
                Ok(confirmed) => results = confirmed,
                Err(error) => {
                    warn!(input, %error, "cannot renew messages that are near the queue's delivery limit");
                    has_failed = true;
                }
            }
        }
        let count = results.iter().filter(|result| result.is_ok()).count();
        if count > 0 {
            info!(
                input,
                count, "renewed messages that were near the queue's delivery limit"
            );
        }
        let mut results = results.into_iter();
        for (message, reply) in batch {
            if let Some(Ok(())) = results.next() {
                let _ = reply.send(Ok(()));
            } else {
                let _ = admission.send((message, reply));
            }
        }
    }
    Ok(())
}

async fn publish(
    intake: &Intake,
    publisher: &mut Option<Publisher>,
    batch: &[Request],
    share: u32,
) -> Result<Vec<Result<(), amqp::Error>>, amqp::Error> {
    let publisher = match publisher {
        Some(publisher) => publisher,
        None => publisher.insert(Publisher::open(intake.broker(), Queue::Work).await?),
    };
    let _share = intake.shared.room_for_letters.acquire_many(share).await;
    let mut copies = Vec::new();
    for (message, _) in batch {
        copies.push(message.renewed(publisher).await?);
    }
    Ok(publisher.publish(&copies, drop).await)
}
