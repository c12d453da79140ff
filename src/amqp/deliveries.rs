//! The deliveries of one consumer, and their acks.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::protocol::basic::parse_properties;
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, Consumer};
use tokio::time::timeout;

use super::connection::{Delivery, Inflow};
use super::error::{DEADLINE, in_time};
use super::{Connection, Content, Error, Message, Spool};

/// Nothing else is read from the connection while much waits here, so keep taking them.
pub(super) struct Deliveries {
    /// It gets no deliveries, and only tells when they end. `None` once it has.
    consumer: Option<Consumer>,
    pub tag: ShortString,
    channel: Arc<Channel>,
    inflow: Arc<Inflow>,
}

/// The right to ack one delivery, on the channel that it came from. Dropping it acks nothing.
pub struct Receipt {
    /// The delivery tag, which increases with each delivery on a channel.
    pub tag: u64,
    channel: Arc<Channel>,
}

impl Connection {
    /// A connection can have only one consumer at a time.
    pub(super) async fn consume(
        &self,
        channel: &Channel,
        queue: &ShortString,
        prefetch: u16,
    ) -> Result<Deliveries, Error> {
        in_time(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
        let consumer = in_time(channel.basic_consume(queue.clone(), "".into(), options, arguments));
        let consumer = consumer.await?;
        Ok(Deliveries {
            tag: consumer.tag(),
            consumer: Some(consumer),
            channel: channel.clone().into(),
            inflow: self.inflow.clone(),
        })
    }
}

impl Deliveries {
    /// `None` once either side has cancelled, and all that was delivered has been taken.
    pub async fn next(&mut self) -> Result<Option<Delivery>, Error> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    pub async fn next_in_time(&mut self) -> Result<Option<Delivery>, Error> {
        let next = timeout(DEADLINE, self.next()).await;
        next.map_err(|_| Error::Unanswered)?
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Result<Option<Delivery>, Error>> {
        loop {
            if let Poll::Ready(delivery) = self.inflow.poll_take(self.channel.id(), cx) {
                return Poll::Ready(Ok(Some(delivery)));
            }
            let Some(consumer) = &mut self.consumer else {
                return Poll::Ready(Ok(None));
            };
            // Deliveries may have come just before the end, so the loop looks once more.
            ready!(consumer.poll_next_unpin(cx)).transpose()?;
            self.consumer = None;
        }
    }

    /// Finds room for a delivery, as `Message::keep` does.
    pub async fn keep(
        &self,
        delivery: Delivery,
        spool: &Arc<Spool>,
        is_only: impl Fn() -> bool,
    ) -> Result<(Message, Receipt), Error> {
        let Ok((_, properties)) = parse_properties(&delivery.properties[..]) else {
            return Err(Error::Connection("unreadable message properties".into()));
        };
        let content = Content {
            body: delivery.body,
            properties,
            route: delivery.route,
        };
        let received = self.inflow.last_read().into();
        let message =
            Message::keep(content, delivery.redelivered, received, spool, is_only).await?;
        let receipt = Receipt {
            tag: delivery.tag,
            channel: self.channel.clone(),
        };
        Ok((message, receipt))
    }
}

impl Receipt {
    async fn ack(self, and_all_before: bool) -> Result<(), Error> {
        let options = BasicAckOptions {
            multiple: and_all_before,
        };
        in_time(self.channel.basic_ack(self.tag, options)).await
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
