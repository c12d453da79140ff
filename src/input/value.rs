//! From a field's JSON to the value that is stored.

use std::borrow::Cow;

use indexmap::IndexMap;
use mongodb::bson::raw::CStr;
use mongodb::bson::{RawArrayBuf, RawBson, RawDocumentBuf};

use super::json::HALF_SURROGATE;
use super::{Json, time};
use crate::record::Reason::{Invalid, TooLarge};
use crate::record::rule::distinct;
use crate::record::time::Use;
use crate::record::{Field, Rejection, ValueType, integer, text};

const MAX_LIST_ENTRIES: usize = 10_000;
/// MongoDB fails a whole command that nests too deeply, so such a value must not reach it.
const MAX_DEPTH: usize = 32;
const PHP_ADVICE: &str = "must be a list, not an object with numbered keys; in PHP, pass it \
    through array_values before json_encode";

/// `None` if it counts as absent. `name` is what the producer calls the field.
pub fn read(field: &Field, name: &str, value: &Json) -> Result<Option<RawBson>, Rejection> {
    // `abbs` and `source` start as `[]`, so adding nothing to them is no update.
    let ignores_empty = field.ignores_empty || field.is_built_in() && field.rule.collects();
    if ignores_empty && matches!(value, Json::Array(entries) if entries.is_empty()) {
        return Ok(None);
    } else if !field.is_built_in() && !field.rule.collects() {
        return single(field, name, value).map(Some);
    }
    let entries = entries(name, value)?;
    let present = entries.iter().filter(|entry| !entry.is_blank());
    let values = present.map(|entry| single(field, name, entry));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    let list = distinct(values.iter().map(RawBson::as_raw_bson_ref));
    // `[]` is a value, but a list with only blank entries is absent.
    Ok((entries.is_empty() || !list.is_empty()).then(|| list.into()))
}

/// A whole value, or one entry of a list.
fn single(field: &Field, name: &str, value: &Json) -> Result<RawBson, Rejection> {
    let invalid = |why| Invalid.because(format!("`{name}` {why}"));
    match (&field.value_type, value) {
        (Some(ValueType::Date(calendar)), _) => Ok(time::read(value, calendar, Use::Date)
            .map_err(invalid)?
            .into()),
        (Some(number), Json::String(text)) => number.parse(text).map_err(invalid),
        (Some(_), Json::Number(_)) => plain(name, value, 0),
        (Some(_), _) => Err(invalid(format!(
            "must be a number, or text such as \"-12.5\", not {}",
            text::excerpt(&value.to_string(), 60)
        ))),
        (None, _) if !field.is_built_in() => plain(name, value, 0),
        (None, Json::String(entry)) => Ok(clean(entry).into_owned().into()),
        (None, Json::Number(number)) if !number.is_f64() => Ok(number.to_string().into()),
        (None, _) if value.is_numbered() => Err(invalid(PHP_ADVICE.into())),
        (None, other) => Err(wrong_type(&format!("an entry of `{name}`"), "text", other)),
    }
}

fn whole(text: &str) -> Cow<'_, str> {
    match !text.is_ascii() && text.contains(HALF_SURROGATE) {
        true => text.replace(HALF_SURROGATE, "\u{fffd}").into(),
        false => text.into(),
    }
}

fn clean(text: &str) -> Cow<'_, str> {
    match whole(text) {
        Cow::Borrowed(text) => text::clean(text),
        Cow::Owned(text) => text::clean(&text).into_owned().into(),
    }
}

/// The entries of a list. Any other value counts as a list of one.
fn entries<'a>(name: &str, value: &'a Json) -> Result<&'a [Json], Rejection> {
    match value {
        Json::Array(entries) if entries.len() > MAX_LIST_ENTRIES => {
            Err(TooLarge.because(format!("`{name}` has over {MAX_LIST_ENTRIES} entries")))
        }
        Json::Array(entries) => Ok(entries),
        single => Ok(std::slice::from_ref(single)),
    }
}

/// Plain JSON with its text cleaned: `{"$oid": ...}` and its like stay data.
fn plain(name: &str, value: &Json, depth: usize) -> Result<RawBson, Rejection> {
    let invalid = |why: &str| Invalid.because(format!("`{name}` {why}"));
    let inner = |value| plain(name, value, depth + 1);
    Ok(match value {
        _ if depth > MAX_DEPTH => Err(invalid(&format!("nests over {MAX_DEPTH} levels deep")))?,
        Json::Null => RawBson::Null,
        Json::Bool(flag) => (*flag).into(),
        Json::String(text) => clean(text).into_owned().into(),
        Json::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => integer(whole),
            (None, Some(fraction)) if number.is_f64() => fraction.into(),
            _ => Err(invalid("holds an integer that does not fit 64 bits"))?,
        },
        Json::Array(_) => {
            let entries = entries(name, value)?.iter().map(inner);
            entries.collect::<Result<RawArrayBuf, _>>()?.into()
        }
        Json::Object(fields) => {
            let last_of_each: IndexMap<_, _> = fields.iter().map(|(f, v)| (whole(f), v)).collect();
            let mut document = RawDocumentBuf::new();
            for (name, value) in last_of_each {
                let name = <&CStr>::try_from(&*name)
                    .map_err(|_| invalid("holds a field name with a NUL character"))?;
                document.append(name, inner(value)?);
            }
            document.into()
        }
    })
}

pub fn wrong_type(what: &str, expected: &str, found: &Json) -> Rejection {
    let found = match found {
        Json::Null => "null",
        Json::Bool(_) => "a boolean",
        Json::Number(_) => "a number",
        Json::String(_) => "text",
        Json::Array(_) => "a list",
        Json::Object(_) => "an object",
    };
    Invalid.because(format!("{what} must be {expected}, not {found}"))
}
