//! The HTTP routes of a replica.

mod probes;
mod settings;

pub use probes::routes as probes;
pub use settings::{HttpConfig, HttpSettings};
