//! RabbitMQ. The only user of lapin.

mod browser;
mod check;
mod dead_letter;
mod error;
mod link;
mod mend;
mod publisher;
mod settings;
mod subscription;
mod topology;
mod transport;

pub use browser::Browser;
pub use dead_letter::{Letter, dead_letter};
pub use error::Error;
pub use link::Link;
pub use publisher::{Outgoing, Publisher};
pub use settings::{AmqpSettings, Broker};
pub use subscription::{Message, Receipt, Subscription};
pub use topology::Queue;
