//! From a JSON object to a clean record.

use std::borrow::Cow;

use mongodb::bson::DateTime;

use super::json::HALF_SURROGATE;
use super::mapping::{Mapping, Paths};
use super::value::{self, wrong_type};
use super::{Json, time};
use crate::record::Reason::{Invalid, TooLarge};
use crate::record::{Key, MAX_KEY_BYTES, NAME, Record, Rejection, Rules, text};

/// Looks up a path that starts with `@` in the delivery's metadata. It gets the path without `@`.
pub type Metadata<'a> = &'a dyn Fn(&str) -> Option<Json>;

/// The path at which a field was found, and its value.
type Found<'a> = (&'a str, Cow<'a, Json>);

/// The first value at `paths` that is not blank, or else the first blank one.
fn find<'a>(object: &'a Json, paths: &'a Paths, metadata: Metadata) -> Option<Found<'a>> {
    let mut blank = None;
    for path in paths {
        let value = object.at(path).map(Cow::Borrowed);
        match value.or_else(|| metadata(path.strip_prefix('@')?).map(Cow::Owned)) {
            Some(value) if !value.is_blank() => return Some((path, value)),
            value => blank = blank.or(value.map(|value| (path.as_str(), value))),
        }
    }
    blank
}

/// `None` for a record whose name the corrections block.
pub fn record(
    object: &Json,
    rules: &Rules,
    mapping: &Mapping,
    metadata: Metadata,
) -> Result<Option<Record>, Rejection> {
    if !matches!(object, Json::Object(_)) {
        return Err(wrong_type("a record", "a JSON object", object));
    }
    let part = |paths| find(object, paths, metadata).ok_or_else(|| missing(paths, object));
    let parts = mapping
        .key
        .iter()
        .map(part)
        .collect::<Result<Vec<_>, _>>()?;
    let Some(key) = key(parts.iter().map(|(path, value)| (*path, &**value)), rules)? else {
        return Ok(None);
    };
    let present = |paths| find(object, paths, metadata).filter(|(_, value)| !value.is_blank());
    let observed_at = rules
        .reads_observed_at()
        .then(|| present(&mapping.observed_at));
    let observed_at = observed_at
        .flatten()
        .map(|(path, time)| stamp(path, &time, rules));
    let observed_at = observed_at.transpose()?;

    let mut updates = Vec::with_capacity(2);
    for (row, (field, paths)) in rules.table.iter().zip(&mapping.table).enumerate() {
        if let Some((path, value)) = present(paths)
            && let Some(value) = value::read(field, path, &value)?
        {
            updates.push(rules.update(row, value, observed_at));
        }
    }
    let mut record = Record {
        key,
        observed_at,
        updates,
    };
    record.add_sources(&mapping.sources, rules);
    record.correct_lists(rules);
    Ok(Some(record))
}

pub fn stamp(path: &str, time: &Json, rules: &Rules) -> Result<DateTime, Rejection> {
    time::stamp(time, &rules.calendar).map_err(|why| Invalid.because(format!("`{path}` {why}")))
}

pub fn missing(paths: &[String], object: &Json) -> Rejection {
    let found: Vec<_> = object.names().take(100).collect();
    let found = text::excerpt(&format!("{found:?}"), 300);
    Invalid.because(format!(
        "`{}` is missing; the fields are {found}",
        paths.join("` or `")
    ))
}

/// The clean and corrected key, from each of its fields' path and value. `None` if it is blocked.
pub fn key<'a>(
    parts: impl Iterator<Item = (&'a str, &'a Json)>,
    rules: &Rules,
) -> Result<Option<Key>, Rejection> {
    let mut bytes = 0;
    let clean = |(field, (path, value)): (&String, (&str, &Json))| {
        let invalid = |why| Err(Invalid.because(format!("`{path}` {why}")));
        let value = match value {
            Json::Array(entries) if entries.len() == 1 => &entries[0],
            value => value,
        };
        let part = match value {
            Json::String(part) => rules.clean_key_part(part),
            Json::Null => return invalid("is missing"),
            other => return Err(wrong_type(&format!("`{path}`"), "text", other)),
        };
        bytes += part.len();
        if part.is_empty() {
            invalid("is blank")
        } else if part.contains('\0') {
            invalid("holds a NUL character")
        } else if part.contains(HALF_SURROGATE) {
            invalid("holds half a surrogate pair, so it was probably cut short")
        } else if bytes > MAX_KEY_BYTES {
            Err(TooLarge.because(format!("`{path}` takes the key over {MAX_KEY_BYTES} bytes")))
        } else if field == NAME {
            Ok(rules.corrections.name(part))
        } else {
            Ok(Some(part))
        }
    };
    rules.key.iter().zip(parts).map(clean).collect()
}
