//! The two queues.

use lapin::options::{QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::error::{NOT_FOUND, PRECONDITION_FAILED, in_time};
use super::{Broker, Error, Link};

#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    Work,
    Dead,
}

#[derive(Default)]
pub struct QueueState {
    /// Messages that no consumer holds.
    pub ready: u32,
    pub consumers: u32,
}

impl Broker {
    pub fn queue_name(&self, queue: Queue) -> &ShortString {
        match queue {
            Queue::Work => &self.queue,
            Queue::Dead => &self.dead_queue,
        }
    }
}

impl Link {
    /// `None` for a missing queue.
    pub async fn look_at(&self, queue: Queue) -> Result<Option<QueueState>, Error> {
        let passive = QueueDeclareOptions::default().passive();
        match self.declare(queue, passive, FieldTable::default()).await {
            Err(error) if error.is(NOT_FOUND) => Ok(None),
            state => state.map(Some),
        }
    }

    /// Declares a missing queue, and leaves an existing one as it is.
    pub async fn ensure(&self, queue: Queue) -> Result<(), Error> {
        if self.look_at(queue).await?.is_none() {
            // If someone else has declared it meanwhile, theirs stands.
            self.declare_our_way(queue).await?;
        }
        Ok(())
    }

    pub(super) async fn bind(&self) -> Result<(), Error> {
        let Some((exchange, key)) = self.broker.binding.clone() else {
            return Ok(());
        };
        let channel = self.channel().await?;
        let (queue, options) = (self.broker.queue.clone(), QueueBindOptions::default());
        in_time(channel.queue_bind(queue, exchange, key, options, FieldTable::default())).await
    }

    /// Whether the queue now exists with the arguments that we would give it.
    pub(super) async fn declare_our_way(&self, queue: Queue) -> Result<bool, Error> {
        let mut arguments = FieldTable::default();
        if queue == Queue::Dead || self.broker.quorum {
            arguments.insert(
                "x-queue-type".into(),
                AMQPValue::LongString("quorum".into()),
            );
            // Not -1: RabbitMQ 4 reads that as no limit, but 3.13 as one that is always passed.
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
        }
        match self
            .declare(queue, QueueDeclareOptions::durable(), arguments)
            .await
        {
            Err(error) if error.is(PRECONDITION_FAILED) => Ok(false),
            declared => declared.map(|_| true),
        }
    }

    /// On a channel of its own, because a refusal closes the channel.
    pub(super) async fn declare(
        &self,
        queue: Queue,
        options: QueueDeclareOptions,
        arguments: FieldTable,
    ) -> Result<QueueState, Error> {
        let name = self.broker.queue_name(queue).clone();
        let channel = self.channel().await?;
        let declared = in_time(channel.queue_declare(name, options, arguments)).await?;
        in_time(channel.close(200, "done".into())).await?;
        Ok(QueueState {
            ready: declared.message_count(),
            consumers: declared.consumer_count(),
        })
    }
}
