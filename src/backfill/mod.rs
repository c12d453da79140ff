//! What `publish` does: reads files into messages that the workers will accept, and sends them.

mod reader;
mod sender;

pub use reader::{Choices, EncodedRecord, Faults, Reader};
pub use sender::{Windows, publish};
