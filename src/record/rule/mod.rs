//! The merge rules, a file each.

mod extreme;
mod first;
mod keep;
mod newest;
mod union;

use std::fmt::Display;

use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{DateTime, RawBson, RawBsonRef, rawbson};

pub use keep::Keep;
pub use union::distinct;

use super::{Field, Update};

/// The rules that `record.merge` can name. A new one needs its file and a place here.
pub const ALL: [&dyn Rule; 5] = [
    &newest::Newest,
    &union::Union,
    &first::First,
    &extreme::MIN,
    &extreme::MAX,
];

/// How a new value combines with a stored one, said twice: in memory, and to MongoDB.
///
/// The two must agree. The first decides what is folded and what is not written at all, and the
/// second is what the server runs, atomically, on whatever the document holds by then. Applying
/// one update twice must equal applying it once, because delivery is at least once. A rule need
/// not give the same result in any order.
pub trait Rule: Sync {
    fn name(&self) -> &'static str;

    /// The value after the update. `None` leaves it as it is.
    fn merge(
        &self,
        field: &Field,
        stored: Stored,
        new: &Update,
    ) -> Result<Option<RawBson>, Conflict>;

    /// `merge` as an aggregation expression. A conflict must make it fail. `read` is what a read
    /// showed, which may be out of date. The field's stamp is a date or missing.
    fn expression(&self, field: &Field, read: Option<RawBsonRef>, new: Operands) -> RawBson;

    /// The same as an update operator and its operand, which cost the server less, if one will do.
    fn operator(&self, _new: &Update) -> Option<(&'static CStr, RawBson)> {
        None
    }

    /// The part of an update that is still needed by a document that was read to hold `stored`.
    fn remainder(&self, _field: &Field, _stored: RawBsonRef, new: &Update) -> Option<Update> {
        Some(new.clone())
    }

    /// Whether merging `later` into `earlier` gives one update with the effect of both.
    fn folds(&self, _earlier: Option<&Update>, _later: &Update) -> bool {
        true
    }

    /// Whether the update replaces any value at all.
    fn overwrites(&self, _new: &Update) -> bool {
        false
    }

    /// Whether values collect in a list, so that none hides another.
    fn collects(&self) -> bool {
        false
    }

    /// Whether it needs a `type`, and a read before each update to convert what is stored.
    fn compares_by_type(&self) -> bool {
        false
    }

    /// Whether the field has a stamp of its own, which holds the latest `observed_at` seen.
    fn has_own_stamp(&self) -> bool {
        false
    }
}

/// What a document holds for one field.
#[derive(Clone, Copy, Default)]
pub struct Stored<'a> {
    pub value: Option<RawBsonRef<'a>>,
    pub stamp: Option<DateTime>,
}

/// An update's value and stamp as aggregation expressions. They need not be constants, so one
/// statement can give each of several documents its own.
pub struct Operands {
    pub value: RawBson,
    pub stamp: Option<RawBson>,
}

/// The document holds something that the rule must not overwrite.
#[derive(Debug, PartialEq)]
pub struct Conflict;

/// Keeps the server from reading `"$source"` or `{"$add": ...}` in a value as an expression.
pub fn literal(value: impl Into<RawBson>) -> RawBson {
    rawbson!({"$literal": value.into()})
}

/// `$set` for an unstamped value, unless it has field names, into which `$set` reads a meaning.
fn plain_set(new: &Update) -> Option<(&'static CStr, RawBson)> {
    fn is_flat(value: RawBsonRef) -> bool {
        match value {
            RawBsonRef::Array(entries) => entries.into_iter().flatten().all(is_flat),
            other => other.as_document().is_none(),
        }
    }
    (new.stamp.or(new.stamp_to_store).is_none() && is_flat(new.value.as_raw_bson_ref()))
        .then(|| (cstr!("$set"), new.value.clone()))
}

/// Stands before and after the reason in the server's error for a `conflict_error`.
pub const CONFLICT_MARK: &str = "|||";

/// Fails the update because of what is stored at `path`. Expressions cannot raise an error, so
/// this converts the reason to a number, and the server quotes it.
pub fn conflict_error(path: impl Display, wanted: &str) -> RawBson {
    let before = format!("{CONFLICT_MARK}the stored `{path}` is of type ");
    let after = format!(", and must be {wanted}{CONFLICT_MARK}");
    rawbson!({"$toInt": {"$concat": [before, {"$type": format!("${path}")}, after]}})
}
