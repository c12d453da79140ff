//! The operator's tools. No delivery passes through them.

pub mod publish;
pub mod repair;
