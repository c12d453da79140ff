//! What `publish` does: reads files into messages that the workers will accept, and sends them,
//! or says what they would change.

mod diff;
pub mod file;
mod reader;
mod remarks;
mod sender;

pub use diff::{Cases, Changes, Diff, FieldChanges};
pub use reader::{Choices, EncodedRecord, Faults, Reader};
pub use sender::{Windows, publish};
