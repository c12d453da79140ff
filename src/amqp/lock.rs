//! The lock on a work queue: an exclusive queue beside it, which lives exactly as long as the
//! connection that holds the unacked messages.

use lapin::options::QueueDeclareOptions;
use lapin::types::ShortString;

use super::error::{ACCESS_REFUSED, PRECONDITION_FAILED, RESOURCE_LOCKED};
use super::message::{table_of, text_value};
use super::{Broker, Connection, Error, Queue, QueueState};
use crate::finding::Finding;
use crate::text::counted;

pub enum Lock {
    Ours,
    Taken,
    Forbidden,
}

impl Connection {
    /// The broker logs an error for each try that fails. Each `number` after 0 is a further lock,
    /// for when the one before is on a node that is down.
    pub async fn lock(&self, number: u32) -> Result<Lock, Error> {
        let suffix = if number == 0 {
            String::new()
        } else {
            format!(".{number}")
        };
        let Ok(name) = ShortString::try_new(format!("{}{suffix}", self.broker.lock_queue)) else {
            return Ok(Lock::Forbidden);
        };
        let options = QueueDeclareOptions {
            exclusive: true,
            ..QueueDeclareOptions::default()
        };
        let arguments = table_of("x-queue-type", text_value("classic"));
        match self.declare_named(name, options, arguments).await {
            Ok(_) => Ok(Lock::Ours),
            Err(error) if error.is(RESOURCE_LOCKED) => self.taken().await,
            // The second is the vhost's limit on the number of queues.
            Err(error) if error.is(ACCESS_REFUSED) || error.is(PRECONDITION_FAILED) => {
                Ok(Lock::Forbidden)
            }
            Err(error) => Err(error),
        }
    }

    /// An ordinary queue of the lock's name gives the same refusal as a holder, but never goes away.
    async fn taken(&self) -> Result<Lock, Error> {
        match self.inspect(Queue::Lock).await {
            Ok(Some(_)) => Err(Error::Unusable(format!(
                "the worker needs the name {} for its lock, and another queue has it; delete or rename \
                 that queue",
                self.broker.lock_queue
            ))),
            _ => Ok(Lock::Taken),
        }
    }

    /// The work queue's counts, or `None` if the user may not see them. A missing one is declared.
    pub async fn poll(&self) -> Result<Option<QueueState>, Error> {
        match self.inspect(Queue::Work).await {
            Ok(None) => self
                .ensure(Queue::Work)
                .await
                .map(|()| Some(QueueState::default())),
            Err(error) if error.is(ACCESS_REFUSED) => Ok(None),
            state => state,
        }
    }
}

impl Broker {
    pub fn forbidden_lock(&self) -> Finding {
        let (queue, lock) = (&self.queue, &self.lock_queue);
        Finding::fail(
            "queue lock",
            format_args!(
                "the user lacks configure on {lock} or on {queue}, so with several replicas an earlier \
                 message can overwrite a later one"
            ),
            "grant it with `rabbitmqctl set_permissions`; if it is granted, raise the vhost's max-queues",
        )
    }

    /// Only the management API can say who they are.
    pub async fn other_consumers(&self, count: u32) -> Finding {
        let mut consumers = counted(count.into(), "consumer");
        if let Some(Ok(managed)) = self.ask_management(Queue::Work).await {
            consumers += &format!(" {:?}", managed.consumers());
        }
        Finding::warn(
            "other consumers",
            format_args!(
                "{} has {consumers} of another program, of an older release or of a node that is down, so its order may not be kept",
                self.queue
            ),
            "stop them; `rabbitmqctl list_consumers` shows who they are",
        )
    }
}
