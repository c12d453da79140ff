//! Makes dead letters, and lists, replays or drops those in a dead queue.

mod browser;
pub mod letter;
pub mod sweep;
