//! Deliveries from the work queue, and their acks.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Acker, BasicProperties, Channel, Consumer};

use super::error::in_time;
use super::{Error, Link, Queue};
use crate::input::Labels;

pub struct Subscription {
    link: Link,
    channel: Channel,
    deliveries: Consumer,
    unacked: BTreeSet<u64>,
    cancelled: bool,
}

pub struct Message {
    pub body: Vec<u8>,
    pub redelivered: bool,
    pub(super) properties: BasicProperties,
}

/// The right to ack one delivery, on the channel that it came from. Dropping it acks nothing.
pub struct Receipt {
    pub(super) tag: u64,
    acker: Acker,
}

impl Message {
    pub fn labels(&self) -> Labels<'_> {
        Labels {
            content_type: self
                .properties
                .content_type()
                .as_ref()
                .map(ShortString::as_str),
            content_encoding: self
                .properties
                .content_encoding()
                .as_ref()
                .map(ShortString::as_str),
        }
    }
}

pub(super) fn split(delivery: Delivery) -> (Message, Receipt) {
    let message = Message {
        body: delivery.data,
        redelivered: delivery.redelivered,
        properties: delivery.properties,
    };
    let receipt = Receipt {
        tag: delivery.delivery_tag,
        acker: delivery.acker,
    };
    (message, receipt)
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

/// One frame covers the receipts that no unsettled delivery precedes; the others go one by one.
/// Few frames matter: a quorum queue's channel that closes amid a flood of acks drops the last.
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
    for receipt in beyond {
        receipt.ack(false).await?;
    }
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

impl Link {
    /// Makes sure that what producers send is kept, even before anyone subscribes.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.ensure(Queue::Work).await?;
        self.bind().await
    }

    pub async fn subscribe(self, prefetch: u16) -> Result<Subscription, Error> {
        let channel = self.channel().await?;
        Ok(Subscription {
            deliveries: consume(&channel, &self.broker.queue, prefetch).await?,
            link: self,
            channel,
            unacked: BTreeSet::new(),
            cancelled: false,
        })
    }
}

impl Subscription {
    /// `None` only after `cancel`, once all that was delivered has been taken. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<(Message, Receipt)>, Error> {
        match self.deliveries.next().await.transpose()? {
            Some(delivery) => {
                self.unacked.insert(delivery.delivery_tag);
                Ok(Some(split(delivery)))
            }
            None if self.cancelled => Ok(None),
            None => Err(Error::Cancelled),
        }
    }

    pub async fn ack(&mut self, receipts: Vec<Receipt>) -> Result<(), Error> {
        for receipt in &receipts {
            self.unacked.remove(&receipt.tag);
        }
        ack_all(receipts, self.unacked.first().copied()).await
    }

    /// Deleting an exchange takes its bindings with it, and tells no consumer.
    pub async fn keep_bound(&self) -> Result<(), Error> {
        self.link.bind().await
    }

    pub async fn cancel(&mut self) -> Result<(), Error> {
        self.cancelled = true;
        let tag = self.deliveries.tag();
        in_time(
            self.channel
                .basic_cancel(tag, BasicCancelOptions::default()),
        )
        .await
    }

    /// Once this succeeds, the broker has read every ack.
    pub async fn close(self) -> Result<(), Error> {
        in_time(self.channel.close(200, "done".into())).await?;
        self.link.close().await;
        Ok(())
    }
}
