use std::cmp::Ordering;

use mongodb::bson::{RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stored, Takes, conflict_error, literal};
use crate::merge::order::Ordered;
use crate::merge::{Field, Update, ValueType};

/// The least or the greatest value. Stored text is compared as the field's type if it converts.
pub const MIN: Rule = extreme::<{ Ordering::Less as i32 }>("min");
pub const MAX: Rule = extreme::<{ Ordering::Greater as i32 }>("max");

/// `WINS` is how a new value that wins compares with the stored one.
const fn extreme<const WINS: i32>(name: &'static str) -> Rule {
    Rule {
        takes: Takes::Typed,
        remainder,
        ..Rule::new(name, merge::<WINS>, expression::<WINS>)
    }
}

fn merge<const WINS: i32>(
    field: &Field,
    stored: Stored,
    new: &Update,
) -> Result<Option<RawBson>, Conflict> {
    let Some(stored) = stored.value.filter(|value| !field.is_gap(Some(*value))) else {
        return Ok(Some(new.value.clone()));
    };
    let stored = field.value_type.as_ref().and_then(|t| t.convert(stored));
    let [ours, theirs] = [&new.value, &stored.ok_or(Conflict)?].map(RawBson::clone);
    let order = Ordered(ours.as_raw_bson_ref()).cmp(&Ordered(theirs.as_raw_bson_ref()));
    Ok((order as i32 == WINS).then_some(ours))
}

/// The server would convert text differently than we do. So the text that was read is converted
/// here, and that result counts for as long as the document holds the same text.
fn expression<const WINS: i32>(field: &Field, read: Option<RawBsonRef>, new: Operands) -> RawBson {
    let (path, value) = (field.path.reference(), new.value);
    let (has_type, wanted) = match field.value_type {
        Some(ValueType::Number(_)) => (rawbson!({"$isNumber": path.as_str()}), "a number"),
        _ => (
            rawbson!({"$eq": [{"$type": path.as_str()}, "date"]}),
            "a date",
        ),
    };
    let winner_against = |stored: RawBson| {
        let wins = rawbson!({"$eq": [{"$cmp": [value.clone(), stored]}, WINS]});
        rawbson!({"$cond": [wins, value.clone(), path.as_str()]})
    };
    let mut otherwise = conflict_error(&field.path, wanted);
    if let (Some(read), Some(value_type)) = (read, &field.value_type)
        && !value_type.includes(read)
        && let Some(converted) = value_type.convert(read)
    {
        let is_as_read = rawbson!({"$eq": [path.as_str(), literal(read)]});
        let winner = winner_against(literal(converted));
        otherwise = rawbson!({"$cond": [is_as_read, winner, otherwise]});
    }
    let winner = winner_against(path.as_str().into());
    let compared = rawbson!({"$cond": [has_type, winner, otherwise]});
    rawbson!({"$cond": [field.is_gap_expression(), value, compared]})
}

/// A value that loses against the one that was read loses against any later one too.
fn remainder(field: &Field, stored: RawBsonRef, new: &Update) -> Option<Update> {
    let stored = Stored {
        value: Some(stored),
        stamp: None,
    };
    (field.merge(stored, new) != Ok(None)).then(|| new.clone())
}
