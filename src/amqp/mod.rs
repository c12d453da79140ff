//! RabbitMQ. The only user of lapin.

mod connection;
mod consuming;
mod dead;
mod diagnosis;
mod error;
mod publisher;

pub use connection::Connection;
pub use connection::settings::{AmqpSettings, Broker};
pub use connection::topology::{Queue, QueueState};
pub use consuming::message::{Content, Message};
pub use consuming::origin::Trace;
pub use consuming::spool::Spool;
pub use consuming::subscription::{Receipt, Subscription};
pub use dead::letter::{DeadLetter, Reject};
pub use dead::sweep::{Disposal, sweep};
pub use diagnosis::queue_info::QueueInfo;
pub use error::Error;
pub use publisher::{Outgoing, Publisher, WINDOW_BYTES};
