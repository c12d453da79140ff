//! Publishing with confirms. It uses a separate connection, because a resource alarm blocks any
//! connection that publishes, including its acks.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::BasicPublishOptions;
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel};

use super::error::PRECONDITION_FAILED;
use super::message::{CANONICAL, table_of};
use super::{Broker, Connection, Content, Error, Queue};

/// Roughly the most bytes to pass to one call of `publish`, since lapin copies them all.
pub const WINDOW_BYTES: usize = 4 << 20;
pub(super) const PERSISTENT: u8 = 2;
const CONFIRM_DEADLINE_SECONDS: u32 = 30;

pub struct Outgoing {
    /// Supplies the body. Its own properties are not sent.
    pub(super) original: Arc<Content>,
    pub(super) properties: BasicProperties,
}

impl Outgoing {
    /// `is_canonical` tells workers to find its fields by their stored names.
    pub fn json(body: Vec<u8>, is_canonical: bool) -> Self {
        let mut properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_delivery_mode(PERSISTENT);
        if is_canonical {
            properties = properties.with_headers(table_of(CANONICAL, true.into()));
        }
        Self {
            original: Arc::new(Content {
                body,
                ..Content::default()
            }),
            properties,
        }
    }

    fn body(&self) -> &[u8] {
        &self.original.body
    }
}

/// Publishes to one queue, and says of each message whether the broker has confirmed it.
///
/// It neither retries nor reconnects. A message that is reported as failed may still have arrived.
pub struct Publisher {
    connection: Connection,
    channel: Channel,
    queue: ShortString,
    /// The longest body that this channel is known to accept.
    longest_body: usize,
}

impl Publisher {
    /// Declares the queue if it is missing.
    pub async fn open(broker: &Broker, queue: Queue) -> Result<Self, Error> {
        let connection = Connection::open(broker, "publisher").await?;
        connection.ensure(queue).await?;
        Ok(Self {
            channel: connection.confirming_channel().await?,
            connection,
            queue: broker.queue_name(queue).clone(),
            longest_body: 0,
        })
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// All properties of a message must fit one frame, or the connection ends.
    pub(super) fn frame_max(&self) -> usize {
        self.connection.inner.configuration().frame_max() as usize
    }

    /// For each message, `Ok` if the queue has durably taken it.
    ///
    /// A body over the broker's `max_message_size` closes the channel, which loses all outstanding
    /// confirms. So a body that is longer than any before it is sent alone.
    pub async fn publish(
        &mut self,
        messages: &[Outgoing],
        on_blocked: impl Fn(Error),
    ) -> Vec<Result<(), Error>> {
        let mut results = Vec::with_capacity(messages.len());
        while let rest @ [first, ..] = &messages[results.len()..] {
            let is_safe = |message: &&Outgoing| message.body().len() <= self.longest_body;
            let group = &rest[..rest.iter().take_while(is_safe).count().max(1)];
            let sent = tokio::select! {
                sent = self.send(group, &mut results) => sent,
                () = self.overdue(&on_blocked) => Err(Error::Unanswered),
            };
            let sent = match sent {
                Err(refusal) if refusal.is(PRECONDITION_FAILED) && group.len() == 1 => {
                    results.push(Err(refusal));
                    self.longest_body = 0;
                    let reopened = self.connection.confirming_channel().await;
                    reopened.map(|channel| self.channel = channel)
                }
                sent => {
                    sent.map(|()| self.longest_body = first.body().len().max(self.longest_body))
                }
            };
            if let Err(error) = sent {
                results.resize(messages.len(), Err(error));
            }
        }
        results
    }

    /// Returns when the confirms are overdue. A blocked connection never times out, because the
    /// broker will still read what was sent and a retry would duplicate it. While it is blocked,
    /// `on_blocked` is called every second.
    async fn overdue(&self, on_blocked: impl Fn(Error)) {
        let mut waited = 0;
        while waited < CONFIRM_DEADLINE_SECONDS {
            tokio::time::sleep(Duration::from_secs(1)).await;
            waited += 1;
            if self.connection.inner.status().blocked() {
                on_blocked(Error::Blocked);
                waited = 0;
            }
        }
    }

    /// Adds a result for each message, or for none if the channel fails.
    async fn send(
        &self,
        messages: &[Outgoing],
        results: &mut Vec<Result<(), Error>>,
    ) -> Result<(), Error> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let mut confirms = Vec::with_capacity(messages.len());
        for message in messages {
            let (queue, properties) = (self.queue.clone(), message.properties.clone());
            let sent =
                self.channel
                    .basic_publish("".into(), queue, options, message.body(), properties);
            confirms.push(sent.await);
        }
        let (mut taken, mut returned) = (Vec::new(), Vec::new());
        for confirm in confirms {
            let confirmation = confirm?.await?;
            taken.push(confirmation.is_ack());
            returned.extend(confirmation.take_message());
        }
        // The broker acks unroutable messages too, and lapin may attach a return to the wrong
        // confirm, so returns are matched by content.
        for back in &returned {
            let is_it = |m: &Outgoing| m.body() == back.data && m.properties == back.properties;
            if !messages.iter().any(is_it) {
                taken.fill(false);
            }
            for (message, taken) in messages.iter().zip(&mut taken) {
                *taken &= !is_it(message);
            }
        }
        for is_taken in taken {
            results.push(if is_taken {
                Ok(())
            } else {
                Err(Error::NotTaken(self.queue.to_string()))
            });
        }
        Ok(())
    }

    pub async fn close(self) {
        self.connection.close().await;
    }
}
