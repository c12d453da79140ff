//! Deliveries from the work queue, and their acks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Acker, Channel, Consumer};

use super::connection::close_channel;
use super::error::in_time;
use super::message::Route;
use super::{Connection, Content, Error, Message, QueueInfo, Spool};

/// One consumer on one channel of the work queue.
///
/// Deliveries come in queue order, and what is not acked returns to the queue when this is dropped.
/// It does not reconnect, and it cannot ack a delivery of an earlier subscription.
pub struct Subscription {
    pub connection: Connection,
    /// Whether the queue has a single active consumer. If so, a drain must not cancel, or a standby
    /// would start before the messages held here are stored.
    pub is_single_active: bool,
    /// A message that has come back so often is near the queue's delivery limit.
    pub renew_after: Option<i64>,
    channel: Channel,
    consumer_tag: ShortString,
    deliveries: tokio::sync::Mutex<Consumer>,
    spool: Arc<Spool>,
    unacked: Mutex<BTreeSet<u64>>,
}

/// The right to ack one delivery, on the channel that it came from. Dropping it acks nothing.
pub struct Receipt {
    /// The delivery tag, which increases with each delivery on a channel.
    pub tag: u64,
    acker: Acker,
}

impl Receipt {
    async fn ack(self, and_all_before: bool) -> Result<(), Error> {
        let options = BasicAckOptions {
            multiple: and_all_before,
        };
        if in_time(self.acker.ack(options)).await? {
            Ok(())
        } else {
            Err(Error::Connection("closed before an ack".into()))
        }
    }
}

/// Acks the receipts before `first_unsettled` with one multiple-ack, and the others one by one.
/// Fewer frames are safer: a quorum queue can lose the last of many acks when the channel closes.
pub(super) async fn ack_all(
    receipts: Vec<Receipt>,
    first_unsettled: Option<u64>,
) -> Result<(), Error> {
    let first_unsettled = first_unsettled.unwrap_or(u64::MAX);
    let (run, beyond): (Vec<_>, Vec<_>) = receipts
        .into_iter()
        .partition(|receipt| receipt.tag < first_unsettled);
    if let Some(last) = run.into_iter().max_by_key(|receipt| receipt.tag) {
        last.ack(true).await?;
    }
    try_join_all(beyond.into_iter().map(|receipt| receipt.ack(false))).await?;
    Ok(())
}

pub(super) async fn consume(
    channel: &Channel,
    queue: &ShortString,
    prefetch: u16,
) -> Result<Consumer, Error> {
    in_time(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
    let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
    in_time(channel.basic_consume(queue.clone(), "".into(), options, arguments)).await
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
        let deliveries = consume(&channel, &self.broker.queue, prefetch).await?;
        Ok(Subscription {
            consumer_tag: deliveries.tag(),
            deliveries: deliveries.into(),
            connection: self,
            renew_after: queue.renew_after(),
            is_single_active: queue.is_single_active(),
            channel,
            spool,
            unacked: Mutex::default(),
        })
    }

    /// Takes a delivery over from lapin, which lets the next ones be read.
    pub(super) async fn keep(
        &self,
        delivery: Delivery,
        spool: &Arc<Spool>,
        is_only: impl Fn() -> bool,
    ) -> Result<(Message, Receipt), Error> {
        let _guard = self.inflow.take_delivery();
        let content = Content {
            body: delivery.data,
            properties: delivery.properties,
            route: Route {
                exchange: delivery.exchange,
                routing_key: delivery.routing_key,
            },
        };
        let received = self.inflow.last_read().into();
        let message =
            Message::keep(content, delivery.redelivered, received, spool, is_only).await?;
        let receipt = Receipt {
            tag: delivery.delivery_tag,
            acker: delivery.acker,
        };
        Ok((message, receipt))
    }
}

impl Subscription {
    fn unacked(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.unacked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` once either side has cancelled, and all that was delivered has been taken. Nothing
    /// else is read from the connection unless this, or `discard_rest`, is being awaited.
    pub async fn next(&self) -> Result<Option<(Message, Receipt)>, Error> {
        let Some(delivery) = self.deliveries.lock().await.next().await.transpose()? else {
            return Ok(None);
        };
        self.unacked().insert(delivery.delivery_tag);
        let is_only = || self.unacked().len() == 1;
        let kept = self.connection.keep(delivery, &self.spool, is_only).await?;
        Ok(Some(kept))
    }

    /// Leaves further deliveries unacked, so that they return to the queue at the close.
    pub async fn discard_rest(&self) {
        while let Some(Ok(_)) = self.deliveries.lock().await.next().await {
            self.connection.inflow.take_delivery();
        }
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
