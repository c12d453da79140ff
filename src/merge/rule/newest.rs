use mongodb::bson::{RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stamp, Stored, plain_set};
use crate::merge::order::Ordered;
use crate::merge::{Field, Update};

/// The value with the latest stamp, and on a tie the greater one. An unstamped value overwrites.
pub const NEWEST: Rule = Rule {
    stamp: Stamp::Own,
    operator: plain_set,
    ..Rule::new("newest", merge, expression)
};

fn merge(_: &Field, stored: Stored, new: &Update) -> Result<Option<RawBson>, Conflict> {
    let ours = (new.stamp, Some(Ordered(new.value.as_raw_bson_ref())));
    let wins = new.stamp.is_none() || ours > (stored.stamp, stored.value.map(Ordered));
    Ok(wins.then(|| new.value.clone()))
}

fn expression(field: &Field, _: Option<RawBsonRef>, new: Operands) -> RawBson {
    let value = new.value;
    let (Some(time), Some(stamp)) = (new.stamp, &field.stamp) else {
        return value;
    };
    let ours = rawbson!([time, value.clone()]);
    let wins = rawbson!({"$gt": [ours, [stamp.reference(), field.path.reference()]]});
    rawbson!({"$cond": [wins, value, field.path.reference()]})
}
