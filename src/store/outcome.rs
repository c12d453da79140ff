//! What the store is asked to write, and what it answers.

use std::sync::Arc;

use crate::merge::Record;

pub struct Batch {
    /// Those of one key stand together, in the order in which they must be applied.
    pub changes: Vec<Change>,
    /// The batch is one record, so it cannot be sent in smaller parts.
    pub is_single_record: bool,
    /// Every key of the last batch was new, so a read would probably find nothing.
    pub expects_new_keys: bool,
}

/// One atomic write to one document: a record, or several that were folded.
pub struct Change {
    pub record: Arc<Record>,
    /// An earlier try may have been applied without showing in a read, so it cannot be skipped.
    pub may_have_landed: bool,
    /// It is sent as an upsert, and even if an earlier change of its key fails. Any other change
    /// is sent only once those before it have been applied or refused.
    pub is_independent: bool,
}

#[derive(Default)]
pub struct Report {
    /// One for each change.
    pub outcomes: Vec<Outcome>,
    /// Inserts that met a duplicate key.
    pub races: u64,
}

/// The first three mean that the change is durable. MongoDB only counts the updates that changed
/// nothing, so within one batch `Updated` and `Unchanged` may be swapped.
#[derive(Clone, Debug)]
pub enum Outcome {
    Inserted,
    Updated,
    Unchanged,
    /// The change may or may not have been applied.
    Failed(Arc<Failure>),
    /// Another change's failure left it without a result of its own, so it must be sent again.
    Deferred,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub class: Class,
    /// Zero if the error is not the server's.
    pub code: i32,
    pub detail: String,
    /// It came through `mongos`, so another change of the batch may have caused it.
    pub may_be_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// A fault of the server or the way to it, which will pass.
    Server,
    /// MongoDB will never take this change. It has said so twice, with a fresh read in between.
    Permanent,
    /// Any other error for this change. The fault may be its own or the server's.
    Unknown,
    /// The command failed as a whole, and may succeed in smaller parts.
    Batch,
}

impl Outcome {
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Inserted | Self::Updated | Self::Unchanged)
    }

    pub fn failure(&self) -> Option<&Arc<Failure>> {
        match self {
            Self::Failed(failure) => Some(failure),
            _ => None,
        }
    }
}

impl Failure {
    pub fn new(class: Class, code: i32, detail: impl ToString) -> Self {
        Self {
            class,
            code,
            detail: detail.to_string(),
            may_be_shared: false,
        }
    }
}
