//! Takes deliveries, holds them, and acks them.

pub mod message;
pub mod origin;
pub mod spool;
pub mod subscription;
