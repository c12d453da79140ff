//! The HTTP routes of a replica.

mod access;
mod error;
mod locks;
mod probes;
mod request;
mod server;
mod settings;

use error::ApiError;
pub use locks::routes as locks;
pub use probes::routes as probes;
pub use server::serve;
pub use settings::{HttpConfig, HttpSettings};
