use mongodb::bson::{RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stored};
use crate::merge::{Field, Update};

/// The value is set while the document has none.
pub const FIRST: Rule = Rule {
    remainder,
    ..Rule::new("first", merge, expression)
};

fn merge(field: &Field, stored: Stored, new: &Update) -> Result<Option<RawBson>, Conflict> {
    Ok(field.is_gap(stored.value).then(|| new.value.clone()))
}

fn expression(field: &Field, _: Option<RawBsonRef>, new: Operands) -> RawBson {
    rawbson!({"$cond": [field.is_gap_expression(), new.value, field.path.reference()]})
}

fn remainder(field: &Field, stored: RawBsonRef, new: &Update) -> Option<Update> {
    field.is_gap(Some(stored)).then(|| new.clone())
}
