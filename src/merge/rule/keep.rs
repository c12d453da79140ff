use mongodb::bson::{RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stamp, Stored, plain_set};
use crate::merge::{Field, Update};

/// `record.keep`: the value overwrites, unless its record is older than the stamp of `abbs`.
/// Such a stale value only fills a field that is missing or null.
pub const KEEP: Rule = Rule {
    stamp: Stamp::OfAbbs,
    operator: plain_set,
    ..Rule::new("keep", merge, expression)
};

fn merge(_: &Field, stored: Stored, new: &Update) -> Result<Option<RawBson>, Conflict> {
    let is_stale = new.stamp.is_some() && new.stamp < stored.stamp;
    let is_gap = matches!(stored.value, None | Some(RawBsonRef::Null));
    Ok((is_gap || !is_stale).then(|| new.value.clone()))
}

fn expression(field: &Field, _: Option<RawBsonRef>, new: Operands) -> RawBson {
    let value = new.value;
    let (Some(time), Some(stamp)) = (new.stamp, &field.stamp) else {
        return value;
    };
    let filled = rawbson!({"$ifNull": [field.path.reference(), value.clone()]});
    rawbson!({"$cond": [{"$lt": [time, stamp.reference()]}, filled, value]})
}
