//! What the store and the lock share: commands with deadlines, bulk writes and unique indexes.

mod bulk;
mod cause;
mod client;
mod durable;
mod error;
mod index;
mod settings;
mod url;

pub use bulk::{ItemError, MAX_STATEMENT_BYTES, Verb, Written};
pub use client::{Mongo, WRITE_DEADLINE};
pub use durable::{Topology, has_cluster_time};
pub use error::{DUPLICATE_KEY, Error, OBJECT_TOO_LARGE, UNAUTHORIZED};
pub use index::{DefaultCollation, Index, unique_index_name};
pub use settings::{MongoConfig, MongoSettings};
