//! Declares, binds and inspects an input's work queue and dead queue.

use lapin::options::{BasicCancelOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::connection::close_channel;
use super::error::{ACCESS_REFUSED, INTERNAL_ERROR, NOT_FOUND, PRECONDITION_FAILED, in_time};
use super::message::text_value;
use super::{Broker, Connection, Error};

#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    Work,
    Dead,
    Lock,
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
            Queue::Lock => &self.lock_queue,
        }
    }
}

impl Connection {
    /// `None` for a missing queue.
    pub async fn inspect(&self, queue: Queue) -> Result<Option<QueueState>, Error> {
        let passive = QueueDeclareOptions::default().passive();
        match self.declare(queue, passive, FieldTable::default()).await {
            Err(error) if error.is(NOT_FOUND) => Ok(None),
            state => state.map(Some),
        }
    }

    /// Like `inspect`, but it fails where a quorum queue only seems empty because it has no leader.
    /// It can take seconds and make the broker log errors, so it is not for polling.
    pub async fn count(&self, queue: Queue) -> Result<Option<QueueState>, Error> {
        let Some(mut state) = self.inspect(queue).await? else {
            return Ok(None);
        };
        // Only a quorum queue is recounted, since that would delete one that is auto-delete.
        if state.ready == 0 && state.consumers == 0 && self.describe(queue).await.is("quorum") {
            match self.recount(queue).await {
                Err(error) if error.is(ACCESS_REFUSED) => {}
                ready => state.ready = ready?,
            }
        }
        Ok(Some(state))
    }

    /// Verifies a message count of 0. The broker also reports 0 messages and 0 consumers when the
    /// queue's leader does not answer, so this subscribes, and trusts only a reply that counts a
    /// consumer.
    pub(super) async fn recount(&self, queue: Queue) -> Result<u32, Error> {
        let name = self.broker.queue_name(queue);
        let counted = async {
            let channel = self.channel().await?;
            let mut deliveries = self.consume(&channel, name, 1).await?;
            let state = self.inspect(queue).await?.unwrap_or_default();
            in_time(channel.basic_cancel(deliveries.tag.clone(), BasicCancelOptions::default()))
                .await?;
            let mut taken = 0;
            while deliveries.next_in_time().await?.is_some() {
                taken += 1;
            }
            close_channel(&channel).await?;
            Ok((state.consumers > 0).then_some(state.ready + taken))
        };
        match counted.await {
            Ok(Some(count)) => Ok(count),
            Ok(None) | Err(Error::Unanswered) => Err(Error::NoLeader(name.to_string())),
            Err(error) if error.is(INTERNAL_ERROR) => Err(Error::NoLeader(name.to_string())),
            Err(error) => Err(error),
        }
    }

    /// Declares a missing queue, and leaves an existing one as it is.
    pub async fn ensure(&self, queue: Queue) -> Result<(), Error> {
        match self.inspect(queue).await {
            Ok(None) => {}
            // From RabbitMQ 4.2.6, a user may be allowed to use a queue and not to inspect it.
            Err(error) if error.is(ACCESS_REFUSED) => return Ok(()),
            found => return found.map(drop),
        }
        let options = QueueDeclareOptions::durable();
        match self.declare(queue, options, self.arguments(queue)).await {
            // Another client may have just declared it with other arguments, which is fine. The
            // vhost's queue limit gives the same code, so check that the queue exists.
            Err(error) if error.is(PRECONDITION_FAILED) => {
                self.inspect(queue).await?.map(drop).ok_or(error)
            }
            declared => declared.map(drop),
        }
    }

    pub async fn bind(&self) -> Result<(), Error> {
        let Some((exchange, keys)) = &self.broker.binding else {
            return Ok(());
        };
        let channel = self.channel().await?;
        for key in keys.iter().cloned() {
            let (queue, options) = (self.broker.queue.clone(), QueueBindOptions::default());
            let arguments = FieldTable::default();
            let bind = channel.queue_bind(queue, exchange.clone(), key, options, arguments);
            let bound = in_time(bind).await;
            bound.map_err(|error| self.explain(error, exchange))?;
        }
        Ok(())
    }

    /// `name` is that of the queue or the exchange which the failed call was about.
    pub(super) fn explain(&self, error: Error, name: &ShortString) -> Error {
        let vhost = self.inner.status().vhost();
        error.blame_name(
            &self.inflow.broker_version(),
            &[name.as_str(), vhost.as_str()],
        )
    }

    /// The arguments with which we declare a missing queue.
    pub(super) fn arguments(&self, queue: Queue) -> FieldTable {
        let mut arguments = FieldTable::default();
        if queue == Queue::Dead || self.broker.quorum {
            arguments.insert("x-queue-type".into(), text_value("quorum"));
            // Not -1: RabbitMQ 4 reads that as no limit, but 3.13 as a limit already exceeded.
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
        }
        arguments
    }

    /// Whether an existing queue has the arguments that we would give it.
    pub(super) async fn is_ours(&self, queue: Queue) -> bool {
        let options = QueueDeclareOptions::durable();
        self.declare(queue, options, self.arguments(queue))
            .await
            .is_ok()
    }

    /// A refused declare closes its channel, so only one that succeeds leaves it for the next.
    pub(super) async fn declare(
        &self,
        queue: Queue,
        options: QueueDeclareOptions,
        arguments: FieldTable,
    ) -> Result<QueueState, Error> {
        self.declare_named(self.broker.queue_name(queue).clone(), options, arguments)
            .await
    }

    pub(super) async fn declare_named(
        &self,
        name: ShortString,
        options: QueueDeclareOptions,
        arguments: FieldTable,
    ) -> Result<QueueState, Error> {
        let spare = self.spare_channel.lock().await.take();
        let channel = match spare {
            Some(channel) => channel,
            None => self.channel().await?,
        };
        let declared = in_time(channel.queue_declare(name.clone(), options, arguments)).await;
        let declared = declared.map_err(|error| self.explain(error, &name))?;
        *self.spare_channel.lock().await = Some(channel);
        Ok(QueueState {
            ready: declared.message_count(),
            consumers: declared.consumer_count(),
        })
    }
}
