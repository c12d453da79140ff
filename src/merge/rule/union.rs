use std::collections::BTreeSet;

use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stored, Takes};
use crate::merge::document::entries;
use crate::merge::order::Ordered;
use crate::merge::{Field, Update};

/// `$addToSet` costs the entries added times the entries stored, and cannot be interrupted.
const MAX_ADD_TO_SET: usize = 8;

/// A set that only grows, in order of first arrival. A stored scalar counts as a list of one,
/// except in `abbs` and `source`.
pub const UNION: Rule = Rule {
    takes: Takes::List,
    operator,
    remainder,
    ..Rule::new("union", merge, expression)
};

/// The entries of `new` that `stored` lacks, each once.
fn unseen<'a>(stored: RawBsonRef<'a>, new: &'a Update) -> impl Iterator<Item = RawBsonRef<'a>> {
    let new = || entries(new.value.as_raw_bson_ref());
    let mut unseen: BTreeSet<_> = new().map(Ordered).collect();
    for entry in entries(stored) {
        unseen.remove(&Ordered(entry));
    }
    new().filter(move |entry| unseen.remove(&Ordered(*entry)))
}

/// The first of each value.
pub fn distinct<'a>(entries: impl Iterator<Item = RawBsonRef<'a>>) -> RawArrayBuf {
    let mut seen = BTreeSet::new();
    entries
        .filter(|entry| seen.insert(Ordered(*entry)))
        .collect()
}

fn merge(field: &Field, stored: Stored, new: &Update) -> Result<Option<RawBson>, Conflict> {
    let list = match stored.value {
        None => return Ok(Some(new.value.clone())),
        Some(RawBsonRef::Array(list)) => list,
        Some(_) if field.is_built_in() => return Err(Conflict),
        Some(scalar) => {
            let first = Some(scalar).filter(|_| !field.is_gap(stored.value));
            let all = first
                .into_iter()
                .chain(entries(new.value.as_raw_bson_ref()));
            return Ok(Some(distinct(all).into()));
        }
    };
    let mut united = None;
    for entry in unseen(list.into(), new) {
        united.get_or_insert_with(|| list.to_owned()).push(entry);
    }
    Ok(united.map(RawBson::Array))
}

/// `$setDifference` takes linear time. Unlike `$setUnion`, it walks its first list in order.
fn expression(field: &Field, _: Option<RawBsonRef>, new: Operands) -> RawBson {
    let path = field.path.reference();
    let otherwise = match field.is_built_in() {
        true => {
            let is_missing = rawbson!({"$eq": [{"$type": path.as_str()}, "missing"]});
            rawbson!({"$cond": [is_missing, [], super::conflict_error(&field.path, "a list")]})
        }
        false => rawbson!({"$cond": [field.is_gap_expression(), [], [path.as_str()]]}),
    };
    let list = rawbson!({"$cond": [{"$isArray": path.as_str()}, path, otherwise]});
    let added = rawbson!({"$setDifference": [new.value, "$$list"]});
    rawbson!({"$let": {"vars": {"list": list}, "in": {"$concatArrays": ["$$list", added]}}})
}

fn operator(new: &Update) -> Option<(&'static CStr, RawBson)> {
    let entries = || entries(new.value.as_raw_bson_ref());
    let is_cheap = entries().nth(MAX_ADD_TO_SET).is_none();
    (is_cheap && entries().all(|entry| entry.as_str().is_some()))
        .then(|| (cstr!("$addToSet"), rawbson!({"$each": new.value.clone()})))
}

/// The entries that a read has shown need not be sent, because a union only grows. The exception is
/// `retract`, so with `record.sources` `Remainder` also checks the record's own subdocuments.
fn remainder(_: &Field, stored: RawBsonRef, new: &Update) -> Option<Update> {
    let unseen: RawArrayBuf = unseen(stored, new).collect();
    (!unseen.is_empty()).then(|| Update {
        value: unseen.into(),
        ..*new
    })
}
