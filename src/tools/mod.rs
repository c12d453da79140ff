//! The operator's tools. No delivery passes through them.

pub mod find;
pub mod publish;
pub mod repair;
