//! `record.sources`: remembers what each source has said, in a subdocument of `by_source`.
//!
//! A subdocument is laid out like the company itself, and a record merges into both by the same
//! rules. So whatever reads or merges a field of a document does so for a subdocument too.

pub mod derived;
mod list;
mod retraction;

pub use list::{BY_SOURCE, CHANGED_AT, OTHER, Source, Sources, Speakers};
pub use retraction::Retraction;

#[cfg(test)]
mod tests;
