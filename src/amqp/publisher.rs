//! Confirmed publishing. It has a connection of its own, because a broker's alarm blocks a
//! publishing connection, acks included.

use std::time::Duration;

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};

use super::error::in_time;
use super::{Broker, Error, Link, Queue};

pub(super) const PERSISTENT: u8 = 2;
const CONFIRM_DEADLINE_SECONDS: u32 = 30;

pub struct Outgoing {
    pub(super) body: Vec<u8>,
    pub(super) properties: BasicProperties,
}

impl Outgoing {
    pub fn json(body: Vec<u8>) -> Self {
        let properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_delivery_mode(PERSISTENT);
        Self { body, properties }
    }
}

pub struct Publisher {
    link: Link,
    channel: Channel,
    queue: ShortString,
}

impl Publisher {
    /// Declares the queue if it is missing.
    pub async fn open(broker: &Broker, queue: Queue) -> Result<Self, Error> {
        let link = Link::open(broker, "publisher").await?;
        link.ensure(queue).await?;
        let channel = link.channel().await?;
        in_time(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        let queue = broker.queue_name(queue).clone();
        Ok(Self {
            link,
            channel,
            queue,
        })
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    pub fn not_taken(&self) -> Error {
        Error::NotTaken(self.queue.to_string())
    }

    /// For each message, whether the queue has durably taken it.
    ///
    /// A blocked connection is waited for as long as it lives, calling `on_blocked` every second:
    /// the broker will still read what was sent, so sending it again would duplicate it.
    pub async fn publish(
        &self,
        messages: &[&Outgoing],
        on_blocked: impl Fn(Error),
    ) -> Result<Vec<bool>, Error> {
        let overdue = async {
            let mut waited = 0;
            while waited < CONFIRM_DEADLINE_SECONDS {
                tokio::time::sleep(Duration::from_secs(1)).await;
                waited += 1;
                if self.link.connection.status().blocked() {
                    on_blocked(Error::Blocked);
                    waited = 0;
                }
            }
        };
        tokio::select! {
            taken = self.send(messages) => Ok(taken?),
            () = overdue => Err(Error::Unanswered),
        }
    }

    async fn send(&self, messages: &[&Outgoing]) -> lapin::Result<Vec<bool>> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let mut confirms = Vec::with_capacity(messages.len());
        for Outgoing { body, properties } in messages {
            let (exchange, queue) = ("".into(), self.queue.clone());
            let sent =
                (self.channel).basic_publish(exchange, queue, options, body, properties.clone());
            confirms.push(sent.await?);
        }
        let (mut taken, mut returned) = (Vec::new(), Vec::new());
        for confirm in confirms {
            let confirmation: Confirmation = confirm.await?;
            taken.push(confirmation.is_ack());
            returned.extend(confirmation.take_message());
        }
        // An unroutable message is acked too, and lapin may pin its return on another's confirm.
        for back in &returned {
            let is_it = |m: &Outgoing| m.body == back.data && m.properties == back.properties;
            if !messages.iter().any(|message| is_it(message)) {
                taken.fill(false);
            }
            for (message, taken) in messages.iter().zip(&mut taken) {
                *taken &= !is_it(message);
            }
        }
        Ok(taken)
    }

    pub async fn close(self) {
        self.link.close().await;
    }
}
