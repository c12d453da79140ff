//! Merges company records from RabbitMQ into MongoDB. Start with `docs/architecture.md`.
//!
//! The library serves the binary and its tests, and is no public interface.

mod amqp;
mod backoff;
pub mod cli;
mod daemon;
mod decode;
mod finding;
mod lock;
mod merge;
mod mongo;
mod setting_types;
mod settings;
mod store;
mod text;
mod tools;
