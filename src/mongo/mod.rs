//! What the store and the lock share: commands with deadlines, bulk writes and unique indexes.

mod bulk;
mod client;
mod error;
mod index;
mod settings;

pub use bulk::{ItemError, Verb, Written};
pub use client::{Mongo, Topology, WRITE_DEADLINE};
pub use error::{DUPLICATE_KEY, Error, UNAUTHORIZED};
pub use index::Index;
pub use settings::{MongoConfig, MongoSettings};
