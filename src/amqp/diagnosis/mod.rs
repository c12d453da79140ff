//! Finds out how the broker and the queues are set up, and what of that could lose messages.

mod check;
mod describe;
mod management;
pub mod queue_info;
