//! Records, and the rules by which they merge into a document. No I/O.
//!
//! `apply.rs` is the merge, and `rule.rs` has what each rule does to one field.

mod apply;
mod corrections;
pub mod document;
mod edits;
pub mod extra;
mod field;
mod fingerprint;
pub mod history;
pub mod identity;
pub mod order;
mod record;
mod rejection;
mod resolve;
mod retraction;
pub mod rule;
mod settings;
pub mod sources;
pub mod stored;
mod table;
mod target;
mod values;

use mongodb::bson::raw::{CStr, cstr};

pub use apply::{Merged, Options, adopted, merge, new_document};
pub use corrections::{Correction, Corrections};
pub use edits::{Edit, Edits};
pub use field::{Conflict, Field, FieldPath, Stamped};
pub use record::{Arrival, Key, Record, Update};
pub use rejection::{Reason, Rejection};
pub use resolve::{SourceValue, combine, derive, follow, pinned, resolve};
pub use retraction::Retraction;
pub use rule::Rule;
pub use settings::{RecordSettings, Rules};
pub use values::{ValueType, integer, time};

pub const NAME: &str = "name";
pub const ABBS: &str = "abbs";
pub const SOURCE: &str = "source";
pub const OBSERVED_AT: &str = "observed_at";
pub const UNSET: &str = "$unset";
pub const ID: &CStr = cstr!("_id");
pub const CREATED_AT: &CStr = cstr!("created_at");
pub const UPDATED_AT: &CStr = cstr!("updated_at");
pub const FORMER_NAMES: &CStr = cstr!("former_names");
pub const MERGED_IDS: &CStr = cstr!("merged_ids");
pub const MAX_KEY_BYTES: usize = 1024;

#[cfg(test)]
pub mod history_tests;
#[cfg(test)]
pub mod tests;
