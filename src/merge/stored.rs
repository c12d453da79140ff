//! Reads a stored field as a record would bring it: in its rule's type, and corrected.

use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef};

use super::document::{View, entries};
use super::{Field, Rules};
use crate::text;

pub enum Reading {
    Gap,
    Value {
        value: RawBson,
        is_corrected: bool,
    },
    /// The corrections remove the value.
    Removed,
    /// The value or one of its parents has a type that the rule cannot use, so it is left as it is.
    Unconvertible,
}

impl Reading {
    /// Whether the corrections leave nothing of the value.
    pub fn is_lost(&self) -> bool {
        match self {
            Self::Value {
                value,
                is_corrected,
            } => *is_corrected && value.as_array().is_some_and(|list| list.is_empty()),
            other => matches!(other, Self::Removed),
        }
    }
}

pub fn read(document: &View, field: &Field, rules: &Rules) -> Reading {
    match field.path.get(document) {
        Ok(stored) => read_value(stored, field, rules),
        Err(_) => Reading::Unconvertible,
    }
}

pub fn read_value(stored: Option<RawBsonRef>, field: &Field, rules: &Rules) -> Reading {
    let reading = uncorrected(stored, field);
    let value = match &reading {
        Reading::Value { value, .. } => Some(value.as_raw_bson_ref()),
        Reading::Unconvertible => stored,
        Reading::Gap | Reading::Removed => None,
    };
    let value = match value.and_then(|value| rules.corrections.value(field.row, value)) {
        None => return reading,
        Some(None) if !field.is_list() => return Reading::Removed,
        Some(value) => value.unwrap_or_else(|| RawArrayBuf::new().into()),
    };
    Reading::Value {
        value,
        is_corrected: true,
    }
}

pub fn uncorrected(stored: Option<RawBsonRef>, field: &Field) -> Reading {
    let Some(stored) = stored else {
        return Reading::Gap;
    };
    let is_blank = (stored.as_str()).is_some_and(|text| text::clean(text).is_empty());
    // An empty list is a value, unless the rule says otherwise: a crawler may have emptied it.
    let is_list = stored.as_array().is_some() && !field.ignores_empty;
    if is_blank || field.is_gap(Some(stored)) && !is_list {
        return Reading::Gap;
    }
    convert(field, stored).map_or(Reading::Unconvertible, |value| Reading::Value {
        value,
        is_corrected: false,
    })
}

fn convert(field: &Field, stored: RawBsonRef) -> Option<RawBson> {
    if !field.is_list() {
        return field.typed(stored).ok();
    }
    let entry = |entry: RawBsonRef| field.typed(entry).unwrap_or_else(|_| entry.into());
    let list: RawArrayBuf = match stored {
        RawBsonRef::Array(_) => entries(stored).map(entry).collect(),
        scalar if !field.is_built_in() => [entry(scalar)].into_iter().collect(),
        RawBsonRef::String(text) => [&*text::clean(text)].into_iter().collect(),
        RawBsonRef::Int32(number) => [&*number.to_string()].into_iter().collect(),
        RawBsonRef::Int64(number) => [&*number.to_string()].into_iter().collect(),
        other => [other].into_iter().collect(),
    };
    Some(list.into())
}
