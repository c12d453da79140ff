//! The consumer of a work queue.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lapin::Channel;
use lapin::options::BasicCancelOptions;
use lapin::types::ShortString;

use super::connection::close_channel;
use super::deliveries::{Deliveries, ack_all};
use super::{Connection, Error, Message, QueueInfo, Receipt, Spool};

/// One consumer on one channel of the work queue.
///
/// Deliveries come in queue order, and what is not acked returns to the queue when this is dropped.
/// It does not reconnect, and it cannot ack a delivery of an earlier subscription.
pub struct Subscription {
    pub connection: Connection,
    /// If so, a drain only stops taking deliveries, and does not cancel.
    pub cancel_may_reorder: bool,
    /// A message that has come back so often is near the queue's delivery limit.
    pub renew_after: Option<i64>,
    channel: Channel,
    consumer_tag: ShortString,
    deliveries: tokio::sync::Mutex<Deliveries>,
    spool: Arc<Spool>,
    unacked: Mutex<BTreeSet<u64>>,
}

impl Connection {
    pub async fn subscribe(
        self,
        queue: &QueueInfo,
        prefetch: u16,
        spool: Arc<Spool>,
    ) -> Result<Subscription, Error> {
        self.inflow
            .end_after_silence(self.inner.configuration().heartbeat());
        let channel = self.channel().await?;
        let deliveries = self.consume(&channel, &self.broker.queue, prefetch).await?;
        Ok(Subscription {
            consumer_tag: deliveries.tag.clone(),
            deliveries: deliveries.into(),
            connection: self,
            renew_after: queue.renew_after(),
            cancel_may_reorder: queue.cancel_may_reorder(),
            channel,
            spool,
            unacked: Mutex::default(),
        })
    }
}

impl Subscription {
    fn unacked(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.unacked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` once either side has cancelled, and all that was delivered has been taken. Nothing
    /// else is read from the connection unless this, or `discard_rest`, is being awaited.
    pub async fn next(&self) -> Result<Option<(Message, Receipt)>, Error> {
        let mut deliveries = self.deliveries.lock().await;
        let Some(delivery) = deliveries.next().await? else {
            return Ok(None);
        };
        self.unacked().insert(delivery.tag);
        let is_only = || self.unacked().len() == 1;
        Ok(Some(deliveries.keep(delivery, &self.spool, is_only).await?))
    }

    /// Leaves further deliveries unacked, so that they return to the queue at the close.
    pub async fn discard_rest(&self) {
        while let Ok(Some(_)) = self.deliveries.lock().await.next().await {}
    }

    pub async fn ack(&self, receipts: Vec<Receipt>) -> Result<(), Error> {
        let first_unsettled = {
            let mut unacked = self.unacked();
            for receipt in &receipts {
                unacked.remove(&receipt.tag);
            }
            unacked.first().copied()
        };
        ack_all(receipts, first_unsettled).await
    }

    /// Has no deadline, because the broker's reply arrives after all earlier deliveries.
    pub async fn cancel(&self) -> Result<(), Error> {
        let (tag, options) = (self.consumer_tag.clone(), BasicCancelOptions::default());
        Ok(self.channel.basic_cancel(tag, options).await?)
    }

    /// Once this succeeds, the broker has read every ack.
    pub async fn close(&self) -> Result<(), Error> {
        close_channel(&self.channel).await?;
        self.connection.close().await;
        Ok(())
    }
}
