//! RabbitMQ. The only user of lapin.

mod check;
mod connection;
mod dead_letter;
mod deliveries;
mod error;
mod lock;
mod management;
mod message;
mod publisher;
mod queue_info;
mod settings;
mod spool;
mod subscription;
mod sweep;
mod topology;

pub use connection::Connection;
pub use dead_letter::{DeadLetter, Reject};
pub use deliveries::Receipt;
pub use error::Error;
pub use lock::Lock;
pub use message::{Content, Message, Trace};
pub use publisher::{Outgoing, Publisher, WINDOW_BYTES};
pub use queue_info::QueueInfo;
pub use settings::{AmqpSettings, Broker};
pub use spool::Spool;
pub use subscription::Subscription;
pub use sweep::{Disposal, sweep};
pub use topology::{Queue, QueueState};
