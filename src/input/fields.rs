//! From a JSON value to a clean record.

use itertools::Itertools;
use serde_json::{Map, Value};

use super::time;
use crate::record::Reason::{Invalid, TooLarge};
use crate::record::{AbbsRule, Edit, Key, Record, Rejection, Rules, text};

const MAX_KEY_BYTES: usize = 1024;
const MAX_LIST_ENTRIES: usize = 10_000;
/// MongoDB fails a whole command that nests too deeply, so such a value must not reach it.
const MAX_KEPT_DEPTH: usize = 32;

/// The record, and how many fields were dropped.
pub fn record(value: Value, rules: &Rules) -> Result<(Record, u64), Rejection> {
    let Value::Object(mut fields) = value else {
        return Err(wrong_type("a record", "a JSON object", &value));
    };
    let names = &rules.fields;
    let parts = rules.key.iter().map(|field| names.of_key(field));
    let key = key(parts.map(|field| (field, fields.remove(field))), rules)?;
    let abbs = list(&names.abbs, fields.remove(&names.abbs))?;
    let source = list(&names.source, fields.remove(&names.source))?;
    let observed_at = fields.remove(&names.observed_at).unwrap_or_default();

    let mut edit = Edit::default();
    let mut added_abbs = None;
    match rules.abbs {
        AbbsRule::Union => added_abbs = abbs,
        AbbsRule::Replace => {
            edit.abbs = abbs;
            edit.observed_at = time::parse(&observed_at, rules.timezone.as_ref())
                .map_err(|why| Invalid.because(format!("`{}` {why}", names.observed_at)))?;
        }
    }
    for field in &rules.keep {
        match kept(field, fields.remove(field).unwrap_or_default(), 0)? {
            Value::Null => {}
            Value::String(text) if text.is_empty() => {}
            value => drop(edit.kept.insert(field.clone(), value)),
        }
    }
    let record = Record {
        key,
        source,
        added_abbs,
        edit,
    };
    Ok((record, fields.len() as u64))
}

/// The clean key, from each of its fields' name and value.
pub fn key<'a>(
    parts: impl Iterator<Item = (&'a str, Option<Value>)>,
    rules: &Rules,
) -> Result<Key, Rejection> {
    let mut bytes = 0;
    let clean = |(field, value): (&str, Option<Value>)| {
        let value = match value.unwrap_or_default() {
            Value::Array(mut entries) if entries.len() == 1 => entries.swap_remove(0),
            value => value,
        };
        let part = match value {
            Value::String(part) => rules.clean_key_part(part),
            Value::Null => return Err(Invalid.because(format!("`{field}` is missing"))),
            other => return Err(wrong_type(&format!("`{field}`"), "text", &other)),
        };
        bytes += part.len();
        if part.is_empty() {
            Err(Invalid.because(format!("`{field}` is blank")))
        } else if part.contains('\0') {
            Err(Invalid.because(format!("`{field}` holds a NUL character")))
        } else if bytes > MAX_KEY_BYTES {
            Err(TooLarge.because(format!(
                "`{field}` takes the key over {MAX_KEY_BYTES} bytes"
            )))
        } else {
            Ok(part)
        }
    };
    parts.map(clean).collect()
}

fn list(field: &str, value: Option<Value>) -> Result<Option<Vec<String>>, Rejection> {
    let entries = match value {
        None => return Ok(None),
        Some(Value::Array(entries)) if entries.is_empty() => return Ok(Some(Vec::new())),
        Some(Value::Array(entries)) => entries,
        Some(single) => vec![single],
    };
    if entries.len() > MAX_LIST_ENTRIES {
        return Err(TooLarge.because(format!("`{field}` has over {MAX_LIST_ENTRIES} entries")));
    }
    let mut list = Vec::with_capacity(entries.len());
    for entry in entries {
        match entry {
            Value::Null => {}
            Value::String(entry) => list.push(text::clean(entry)),
            Value::Number(number) if !number.is_f64() => list.push(number.to_string()),
            other => {
                return Err(wrong_type(
                    &format!("an entry of `{field}`"),
                    "text",
                    &other,
                ));
            }
        }
    }
    list.retain(|entry| !entry.is_empty());
    if list.len() > 1 {
        list = list.into_iter().unique().collect();
    }
    Ok((!list.is_empty()).then_some(list))
}

/// Cleans the text in a kept value, and refuses what BSON cannot hold.
fn kept(field: &str, value: Value, depth: usize) -> Result<Value, Rejection> {
    let refuse = |why: &str| Err(Invalid.because(format!("`{field}` {why}")));
    let inner = |value| kept(field, value, depth + 1);
    match value {
        _ if depth > MAX_KEPT_DEPTH => refuse(&format!("nests over {MAX_KEPT_DEPTH} levels deep")),
        Value::String(text) => Ok(text::clean(text).into()),
        Value::Number(number) if number.is_u64() && !number.is_i64() => {
            refuse("holds an integer that does not fit 64 bits")
        }
        Value::Array(entries) if entries.len() > MAX_LIST_ENTRIES => {
            Err(TooLarge.because(format!("`{field}` has over {MAX_LIST_ENTRIES} entries")))
        }
        Value::Array(entries) => entries.into_iter().map(inner).collect(),
        Value::Object(fields) if fields.keys().any(|name| name.contains('\0')) => {
            refuse("holds a field name with a NUL character")
        }
        Value::Object(fields) => {
            let cleaned = fields.into_iter().map(|(name, v)| Ok((name, inner(v)?)));
            cleaned.collect::<Result<Map<_, _>, _>>().map(Value::Object)
        }
        plain => Ok(plain),
    }
}

fn wrong_type(what: &str, expected: &str, found: &Value) -> Rejection {
    let found = match found {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    };
    Invalid.because(format!("{what} must be {expected}, not {found}"))
}
