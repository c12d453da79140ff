//! Reads a stored field, converted to its rule's type and with corrections applied. No I/O.

use mongodb::bson::raw::CString;
use mongodb::bson::{Bson, Document, RawArrayBuf, RawBson, RawBsonRef, doc};

use crate::record::{Field, FieldPath, Rules, text};

pub enum Reading {
    Gap,
    Value {
        value: RawBson,
        is_corrected: bool,
    },
    /// The value or one of its parents has a type that the rule cannot use, so it is left as it is.
    Unconvertible,
}

/// `Err` if a parent is neither an object nor null.
pub fn get<'a>(document: &'a Document, path: &FieldPath) -> Result<Option<&'a Bson>, ()> {
    let mut names = path.names.iter().map(CString::as_str);
    let top = names.next().and_then(|name| document.get(name));
    names.try_fold(top, |parent, name| match parent {
        Some(Bson::Document(fields)) => Ok(fields.get(name)),
        None | Some(Bson::Null) => Ok(None),
        Some(_) => Err(()),
    })
}

/// Does nothing if a parent is neither an object nor null.
pub fn set(document: &mut Document, names: &[CString], value: Bson) {
    match names {
        [] => {}
        [name] => _ = document.insert(name.as_str(), value),
        [name, rest @ ..] => {
            let parent = document.entry(name.to_string()).or_insert(Bson::Null);
            if *parent == Bson::Null {
                *parent = doc! {}.into();
            }
            if let Bson::Document(fields) = parent {
                set(fields, rest, value);
            }
        }
    }
}

pub fn read(document: &Document, row: usize, rules: &Rules) -> Reading {
    let field = &rules.table[row];
    let Ok(stored) = get(document, &field.path) else {
        return Reading::Unconvertible;
    };
    let Some(Ok(stored)) = stored.cloned().map(RawBson::try_from) else {
        return Reading::Gap;
    };
    let stored = stored.as_raw_bson_ref();
    let is_blank = stored
        .as_str()
        .is_some_and(|text| text::clean(text).is_empty());
    // An empty list is a value, unless the rule says otherwise: a crawler may have emptied it.
    let is_list = stored.as_array().is_some() && !field.ignores_empty;
    if is_blank || field.is_gap(Some(stored)) && !is_list {
        return Reading::Gap;
    }
    let Some(value) = convert(field, stored) else {
        return Reading::Unconvertible;
    };
    let corrected = value
        .as_array()
        .and_then(|list| rules.corrections.list(row, list));
    Reading::Value {
        is_corrected: corrected.is_some(),
        value: corrected.map_or(value, RawBson::from),
    }
}

fn convert(field: &Field, stored: RawBsonRef) -> Option<RawBson> {
    let typed = |value: RawBsonRef| match &field.value_type {
        Some(value_type) => value_type.convert(value),
        None => Some(value.into()),
    };
    if !field.is_built_in() && !field.rule.collects() {
        return typed(stored);
    }
    let entry = |entry: RawBsonRef| typed(entry).unwrap_or_else(|| entry.into());
    let list: RawArrayBuf = match stored {
        RawBsonRef::Array(entries) => entries.into_iter().flatten().map(entry).collect(),
        scalar if !field.is_built_in() => [entry(scalar)].into_iter().collect(),
        RawBsonRef::String(text) => [&*text::clean(text)].into_iter().collect(),
        RawBsonRef::Int32(number) => [&*number.to_string()].into_iter().collect(),
        RawBsonRef::Int64(number) => [&*number.to_string()].into_iter().collect(),
        other => [other].into_iter().collect(),
    };
    Some(list.into())
}
