//! Goes once through the dead queue, a page at a time.
//!
//! AMQP cannot peek. Letters stay unacked until the end, and then return. A quorum queue keeps
//! them in the order of their return, so only a pass over all of them leaves the order as it was.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Channel;
use lapin::options::{BasicCancelOptions, BasicNackOptions};
use tokio::time::{sleep, timeout};

use super::dead_letter::Letter;
use super::error::{DEADLINE, in_time};
use super::subscription::{ack_all, consume, split};
use super::{Error, Link, Publisher, Queue};

const PAGE: u32 = 200;
/// RabbitMQ 3.10 shuffles more letters than this when they return at once.
const ORDERED_RETURN: usize = 32;
/// Half of RabbitMQ 4's default delivery limit, which a policy can put on our queue too.
const SAFE_RETURNS_IN_OUR_QUEUE: i64 = 10;

pub struct Browser {
    link: Link,
    channel: Channel,
    /// Letters that arrive later are left alone, so a replay ends even if they are its own.
    pub total: u32,
    /// The queue has the arguments that we give it. Someone else's may have any delivery limit.
    is_ours: bool,
    seen: u32,
    /// For each page, the tags that are not acked.
    held: Vec<BTreeSet<u64>>,
}

impl Browser {
    pub async fn open(link: Link) -> Result<Self, Error> {
        let total = link.look_at(Queue::Dead).await?.unwrap_or_default().ready;
        let is_ours = total == 0 || link.declare_our_way(Queue::Dead).await.unwrap_or(false);
        // Before the first letter is taken, since taking it already counts against it.
        if !is_ours && let Some(hindrance) = link.publishing_hindrance().await {
            return Err(Error::CannotRenew(Box::new(hindrance)));
        }
        Ok(Self {
            total,
            is_ours,
            channel: link.channel().await?,
            link,
            seen: 0,
            held: Vec::new(),
        })
    }

    /// Empty at the end. Each page has its own consumer, whose prefetch bounds memory.
    pub async fn page(&mut self) -> Result<Vec<Letter>, Error> {
        let size = PAGE.min(self.total.saturating_sub(self.seen));
        if size == 0 {
            return Ok(Vec::new());
        }
        let mut page = Vec::new();
        let mut deliveries =
            consume(&self.channel, &self.link.broker.dead_queue, size as u16).await?;
        while page.len() < size as usize {
            match timeout(Duration::from_secs(1), deliveries.next()).await {
                Ok(delivery) => page.push(delivery.ok_or(Error::Cancelled)??),
                // Someone else has taken the rest.
                Err(_) if self.ready().await? == 0 => break,
                Err(_) => page.push(
                    in_time(async { deliveries.next().await.transpose() })
                        .await?
                        .ok_or(Error::Cancelled)?,
                ),
            }
        }
        in_time(
            self.channel
                .basic_cancel(deliveries.tag(), BasicCancelOptions::default()),
        )
        .await?;
        while let Some(delivery) = in_time(async { deliveries.next().await.transpose() }).await? {
            page.push(delivery);
        }
        self.held
            .push(page.iter().map(|delivery| delivery.delivery_tag).collect());
        self.seen += page.len() as u32;
        Ok(page.into_iter().map(split).map(Letter::new).collect())
    }

    /// Whether returning these letters could bring them near the queue's delivery limit.
    pub fn would_age_out(&self, letters: &[Letter]) -> bool {
        let safe_returns = if self.is_ours {
            SAFE_RETURNS_IN_OUR_QUEUE
        } else {
            1
        };
        letters
            .iter()
            .any(|letter| letter.returns() >= safe_returns)
    }

    /// Takes letters of the latest page.
    pub async fn remove(&mut self, letters: Vec<Letter>) -> Result<(), Error> {
        let receipts: Vec<_> = letters.into_iter().map(|letter| letter.receipt).collect();
        if let Some(page) = self.held.last_mut() {
            for receipt in &receipts {
                page.remove(&receipt.tag);
            }
        }
        ack_all(receipts, self.held.iter().flatten().next().copied()).await
    }

    /// Removes each letter only after the broker has confirmed its copy.
    pub async fn move_to(
        &mut self,
        queue: Queue,
        publisher: &Publisher,
        letters: Vec<Letter>,
    ) -> Result<(), Error> {
        let copies: Vec<_> = letters
            .iter()
            .map(|letter| letter.copy_for(queue))
            .collect();
        let waiting = |cause| tracing::warn!("waiting: {cause}");
        let taken = publisher
            .publish(&copies.iter().collect::<Vec<_>>(), waiting)
            .await?;
        let moved = letters.into_iter().zip(&taken).filter(|(_, taken)| **taken);
        self.remove(moved.map(|(letter, _)| letter).collect())
            .await?;
        if taken.contains(&false) {
            return Err(publisher.not_taken());
        }
        Ok(())
    }

    async fn ready(&self) -> Result<u32, Error> {
        Ok(self
            .link
            .look_at(Queue::Dead)
            .await?
            .unwrap_or_default()
            .ready)
    }

    /// Returns the letters that were not removed, and waits until the next command can see them.
    pub async fn close(self) -> Result<(), Error> {
        let back = BasicNackOptions {
            multiple: true,
            requeue: true,
        };
        let mut in_step = true;
        for page in self.held.iter().filter(|page| !page.is_empty()) {
            let expected = self.ready().await? + page.len() as u32;
            for last in page.iter().rev().step_by(ORDERED_RETURN).rev() {
                in_time(self.channel.basic_nack(*last, back)).await?;
            }
            // Page by page, or the broker mixes them. Another reader can keep the count from rising.
            let returned = async {
                while self.ready().await.is_ok_and(|ready| ready < expected) {
                    sleep(Duration::from_millis(2)).await;
                }
            };
            in_step = in_step && timeout(DEADLINE, returned).await.is_ok();
        }
        in_time(self.channel.close(200, "done".into())).await?;
        self.link.close().await;
        Ok(())
    }
}
