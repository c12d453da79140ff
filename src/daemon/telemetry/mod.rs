//! Logs, metrics and readiness.

mod health;
mod log;
mod metrics;

pub use health::{Condition, Health};
pub use log::LogSettings;
pub use metrics::{InFlight, InputMetrics, Metrics};
