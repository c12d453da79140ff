//! One pass over the dead queue, a page at a time, that lists, replays or drops some letters.
//!
//! AMQP cannot peek, so dead letters stay unacked until the pass ends, and are then requeued. A
//! quorum queue keeps requeued letters ahead of the others, in the order of requeueing. So a pass
//! preserves the order only if it takes every letter that an earlier pass has requeued.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lapin::Channel;
use lapin::options::{BasicCancelOptions, BasicNackOptions};
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Delivery, close_channel};
use super::deliveries::{Deliveries, ack_all};
use super::error::{DEADLINE, in_time};
use super::{Broker, Connection, DeadLetter, Error, Publisher, Queue, Spool, WINDOW_BYTES};

/// What happens to the selected dead letters.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposal {
    Keep,
    Replay,
    Drop,
}

/// Calls `choose` with each dead letter that was queued at the start, oldest first, and with their
/// total count, until it has chosen `limit` of them.
///
/// A replayed letter is acked only after its copy is confirmed, so a crash can duplicate it but not
/// lose it. This takes no lock against other sweeps.
pub async fn sweep(
    broker: &Broker,
    spool: Arc<Spool>,
    disposal: Disposal,
    limit: u64,
    choose: impl AsyncFnMut(&DeadLetter, u32) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut browser = Browser::open(Connection::open(broker, "dead letters").await?, spool).await?;
    let outcome = visit_pages(&mut browser, broker, disposal, limit, choose).await;
    let closed = browser.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn visit_pages(
    browser: &mut Browser,
    broker: &Broker,
    disposal: Disposal,
    mut limit: u64,
    mut choose: impl AsyncFnMut(&DeadLetter, u32) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut page = browser.page().await?;
    // Republishing resets a letter's delivery count. It applies to all that stay or to none, to
    // keep their order. The first page decides, since the oldest have been requeued the most.
    let (mut renewer, mut replayer) = (None, None);
    if browser.would_age_out(&page) {
        renewer = Some(Publisher::open(broker, Queue::Dead).await?);
    }
    if disposal == Disposal::Replay {
        replayer = Some(Publisher::open(broker, Queue::Work).await?);
    }
    while !page.is_empty() {
        let (mut leaving, mut staying) = (Vec::new(), Vec::new());
        for letter in page {
            let is_chosen = limit > 0 && choose(&letter, browser.total).await?;
            limit -= u64::from(is_chosen);
            if is_chosen && disposal != Disposal::Keep {
                leaving.push(letter)
            } else {
                staying.push(letter)
            }
        }
        match &mut replayer {
            Some(publisher) => browser.move_to(Queue::Work, publisher, leaving).await?,
            None => browser.remove(leaving).await?,
        }
        if let Some(publisher) = &mut renewer {
            browser.move_to(Queue::Dead, publisher, staying).await?;
        }
        if limit == 0 && renewer.is_none() && browser.can_stop() {
            break;
        }
        page = browser.page().await?;
    }
    for publisher in replayer.into_iter().chain(renewer) {
        publisher.close().await;
    }
    Ok(())
}

const PAGE: u32 = 200;
/// RabbitMQ 3.10 reorders messages if one nack requeues more than this many.
const ORDERED_RETURN: usize = 32;
/// Half of RabbitMQ 4's default delivery limit, which a policy can put on our queue too.
const SAFE_RETURNS_IN_OUR_QUEUE: i64 = 10;

struct Browser {
    connection: Connection,
    channel: Channel,
    spool: Arc<Spool>,
    /// Marks each copy that this pass publishes, so that the pass can skip it. Position in the
    /// queue is not enough, because a message with a priority can overtake others.
    replay_id: String,
    /// The queue's depth at the start. The pass stops there, so a replay ends even if its messages
    /// are rejected again.
    total: u32,
    /// Whether the queue has the arguments that we declare. If not, it may have any delivery limit.
    is_ours: bool,
    seen: u32,
    /// Whether the pass has come to a letter that was never delivered before.
    is_past_requeued: bool,
    /// The unacked delivery tags of each page.
    held: Vec<BTreeSet<u64>>,
}

impl Browser {
    async fn open(connection: Connection, spool: Arc<Spool>) -> Result<Self, Error> {
        let total = match connection.inspect(Queue::Dead).await? {
            Some(state) if state.ready == 0 => connection.recount(Queue::Dead).await?,
            state => state.unwrap_or_default().ready,
        };
        let is_ours = total == 0 || connection.is_ours(Queue::Dead).await;
        // Checked before consuming, since each delivery counts towards the delivery limit.
        if !is_ours && let Some(hindrance) = connection.publishing_hindrance().await {
            return Err(Error::CannotRenew(Box::new(hindrance)));
        }
        Ok(Self {
            total,
            is_ours,
            channel: connection.channel().await?,
            connection,
            spool,
            replay_id: uuid::Uuid::new_v4().to_string(),
            seen: 0,
            is_past_requeued: false,
            held: Vec::new(),
        })
    }

    /// The next page, which is empty once the pass is complete.
    async fn page(&mut self) -> Result<Vec<DeadLetter>, Error> {
        loop {
            let left = self.total.saturating_sub(self.seen);
            let mut page = self.take(PAGE.min(left)).await?;
            let is_end = page.is_empty();
            self.is_past_requeued |= page.iter().any(|letter| !letter.message.redelivered);
            page.retain(|letter| letter.replay_id.as_ref() != Some(&self.replay_id));
            self.seen += page.len() as u32;
            if is_end || !page.is_empty() {
                return Ok(page);
            }
        }
    }

    /// Whether the letters stay in order if the pass ends here.
    fn can_stop(&self) -> bool {
        self.is_past_requeued || self.held.iter().all(BTreeSet::is_empty)
    }

    /// Each page has its own consumer, whose prefetch is the page's size.
    async fn take(&mut self, size: u32) -> Result<Vec<DeadLetter>, Error> {
        if size == 0 {
            return Ok(Vec::new());
        }
        let queue = &self.connection.broker.dead_queue;
        let mut deliveries = (self.connection.consume(&self.channel, queue, size as u16)).await?;
        let (mut page, mut silent_since) = (Vec::new(), Instant::now());
        while page.len() < size as usize {
            match timeout(Duration::from_secs(1), deliveries.next()).await {
                Ok(delivery) => {
                    let delivery = delivery?.ok_or(Error::Cancelled)?;
                    page.push(self.keep(delivery, &deliveries).await?);
                    silent_since = Instant::now();
                }
                Err(_) if silent_since.elapsed() > DEADLINE => return Err(Error::Unanswered),
                // Another consumer has the rest, or it is still in transit. The count has a short
                // timeout: its reply can be behind deliveries that this loop must read first.
                Err(_) => match timeout(Duration::from_secs(1), self.ready()).await {
                    Ok(Ok(0)) => break,
                    Ok(Err(error)) => return Err(error),
                    _ => {}
                },
            }
        }
        let options = BasicCancelOptions::default();
        let cancel = self.channel.basic_cancel(deliveries.tag.clone(), options);
        let rest = async {
            while let Some(delivery) = deliveries.next_in_time().await? {
                page.push(self.keep(delivery, &deliveries).await?);
            }
            Ok(())
        };
        tokio::try_join!(async { Ok::<_, Error>(cancel.await?) }, rest)?;
        let tags = page.iter().map(|letter| letter.receipt.tag);
        self.held.push(tags.collect());
        Ok(page)
    }

    async fn keep(&self, delivery: Delivery, of: &Deliveries) -> Result<DeadLetter, Error> {
        let (message, receipt) = of.keep(delivery, &self.spool, || false).await?;
        DeadLetter::new(message, receipt).await
    }

    /// Whether requeueing these dead letters could bring them near the queue's delivery limit.
    fn would_age_out(&self, letters: &[DeadLetter]) -> bool {
        let safe_returns = if self.is_ours {
            SAFE_RETURNS_IN_OUR_QUEUE
        } else {
            1
        };
        letters.iter().any(|letter| letter.returns >= safe_returns)
    }

    /// Acks `letters`, which deletes them. They must be from the latest page.
    async fn remove(&mut self, letters: Vec<DeadLetter>) -> Result<(), Error> {
        let receipts: Vec<_> = letters.into_iter().map(|letter| letter.receipt).collect();
        if let Some(page) = self.held.last_mut() {
            for receipt in &receipts {
                page.remove(&receipt.tag);
            }
        }
        ack_all(receipts, self.held.iter().flatten().next().copied()).await
    }

    /// Removes each letter only after the broker has confirmed its copy.
    async fn move_to(
        &mut self,
        queue: Queue,
        publisher: &mut Publisher,
        letters: Vec<DeadLetter>,
    ) -> Result<(), Error> {
        let mut letters = letters.into_iter().peekable();
        while letters.peek().is_some() {
            let (mut window, mut copies, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(letter) = letters.next_if(|_| bytes < WINDOW_BYTES) {
                bytes += letter.message.size;
                copies.push(letter.copy_for(queue, &self.replay_id, publisher).await?);
                window.push(letter);
            }
            let waiting = |cause| tracing::warn!("waiting: {cause}");
            let results = publisher.publish(&copies, waiting).await;
            let moved = window.into_iter().zip(&results).filter(|(_, r)| r.is_ok());
            self.remove(moved.map(|(letter, _)| letter).collect())
                .await?;
            results.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn ready(&self) -> Result<u32, Error> {
        let state = self.connection.inspect(Queue::Dead).await?;
        Ok(state.unwrap_or_default().ready)
    }

    /// Requeues the remaining dead letters, and waits until the next command can see them.
    async fn close(self) -> Result<(), Error> {
        let back = BasicNackOptions {
            multiple: true,
            requeue: true,
        };
        let mut is_on_time = true;
        for page in self.held.iter().filter(|page| !page.is_empty()) {
            let expected = self.ready().await? + page.len() as u32;
            for last in page.iter().rev().step_by(ORDERED_RETURN).rev() {
                in_time(self.channel.basic_nack(*last, back)).await?;
            }
            // Wait for each page, or the broker interleaves them. The wait has a timeout, because
            // another consumer can keep the count from rising.
            let returned = async {
                while self.ready().await.is_ok_and(|ready| ready < expected) {
                    sleep(Duration::from_millis(2)).await;
                }
            };
            is_on_time = is_on_time && timeout(DEADLINE, returned).await.is_ok();
        }
        close_channel(&self.channel).await?;
        self.connection.close().await;
        Ok(())
    }
}
