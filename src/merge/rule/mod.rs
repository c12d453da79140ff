//! The merge rules, a file each.

mod current;
mod extreme;
mod first;
mod keep;
mod newest;
mod union;

use std::fmt::Display;

use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{DateTime, RawBson, RawBsonRef, rawbson};

pub use keep::KEEP;
pub use union::distinct;

use super::{Field, Update};

/// The rules that `record.merge` can name. A new one needs its file and a place here.
pub const ALL: [Rule; 6] = [
    newest::NEWEST,
    union::UNION,
    first::FIRST,
    extreme::MIN,
    extreme::MAX,
    current::CURRENT,
];

/// How a new value combines with a stored one, said twice: in memory, and to MongoDB.
///
/// The two must agree. The first decides what is folded and what is not written at all, and the
/// second is what the server runs, atomically, on whatever the document holds by then. Applying
/// one update twice must equal applying it once, because delivery is at least once. A rule need
/// not give the same result in any order. Its parameters are in the `Field` that it is given.
#[derive(Clone, Copy)]
pub struct Rule {
    name: &'static str,
    takes: Takes,
    stamp: Stamp,
    /// The field is the lists of all sources, joined. The rule then merges within each source.
    pub joins_sources: bool,
    pub merge: Merge,
    pub expression: Expression,
    /// The same as an update operator and its operand, which cost the server less, if one will do.
    pub operator: fn(&Update) -> Option<(&'static CStr, RawBson)>,
    /// The part of an update that is still needed by a document that was read to hold this value.
    pub remainder: fn(&Field, RawBsonRef, &Update) -> Option<Update>,
}

/// The value after the update. `None` leaves it as it is.
type Merge = fn(&Field, Stored, &Update) -> Result<Option<RawBson>, Conflict>;

/// `Merge` as an aggregation expression. A conflict must make it fail. It gets the value that a read
/// showed, which may be out of date. The field's stamp is a date or missing.
type Expression = fn(&Field, Option<RawBsonRef>, Operands) -> RawBson;

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Any,
    List,
    /// It needs a `type`, and a read before each update to convert what is stored.
    Typed,
}

/// What a rule compares `observed_at` with. Under a rule that does, an unstamped value overwrites.
#[derive(Clone, Copy, PartialEq)]
enum Stamp {
    None,
    /// The field's own, which holds the latest `observed_at` seen.
    Own,
    OfAbbs,
}

impl Rule {
    const fn new(name: &'static str, merge: Merge, expression: Expression) -> Self {
        Self {
            name,
            takes: Takes::Any,
            stamp: Stamp::None,
            joins_sources: false,
            merge,
            expression,
            operator: |_| None,
            remainder: |_, _, new| Some(new.clone()),
        }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn takes_list(&self) -> bool {
        self.takes == Takes::List
    }

    /// Whether values collect in a list, so that none hides another.
    pub fn collects(&self) -> bool {
        self.takes_list() && self.stamp == Stamp::None
    }

    pub fn compares_by_type(&self) -> bool {
        self.takes == Takes::Typed
    }

    pub fn has_own_stamp(&self) -> bool {
        self.stamp == Stamp::Own
    }

    /// Whether it is that of `record.keep`.
    pub fn is_keep(&self) -> bool {
        self.stamp == Stamp::OfAbbs
    }

    /// Whether the update replaces any value at all.
    pub fn overwrites(&self, new: &Update) -> bool {
        self.stamp != Stamp::None && new.stamp.is_none()
    }

    /// Whether merging a later update into `earlier` gives one update with the effect of both.
    pub fn folds(&self, earlier: Option<&Update>) -> bool {
        match self.stamp {
            Stamp::None => true,
            Stamp::Own => earlier.is_none_or(|earlier| earlier.stamp.is_some()),
            // What a stamped value does depends on the stamp that earlier records leave.
            Stamp::OfAbbs => false,
        }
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
