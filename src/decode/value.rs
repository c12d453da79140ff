//! From a field's JSON to the value that is stored. Each value, or entry of a list, is cleaned,
//! left out if it is absent, extracted, corrected, converted to the field's type, and matched with its pattern.

use std::borrow::Cow;

use indexmap::IndexMap;
use mongodb::bson::raw::CStr;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocumentBuf};
use regex::Regex;

use super::json::{self, HALF_SURROGATE, HUGE_INTEGER, unmarked};
use super::{Json, time};
use crate::merge::Reason::{Invalid, TooLarge};
use crate::merge::rule::distinct;
use crate::merge::time::Use;
use crate::merge::{Field, Rejection, Rule, Rules, ValueType, integer};
use crate::text;

const MAX_LIST_ENTRIES: usize = 10_000;
/// MongoDB fails a whole command that nests too deeply, so such a value must not reach it.
pub const MAX_DEPTH: usize = 32;
const PHP_ADVICE: &str = "must be a list, not an object with numbered keys; in PHP, pass it \
    through array_values before json_encode";
const TOO_LONG: &str = "holds an integer that does not fit 64 bits; send it as text";

/// Null, text that stands for no value, or a list or object of only those. `[]` is a value.
pub fn is_absent(value: &Json, value_type: Option<&ValueType>, rules: &Rules) -> bool {
    match value {
        Json::Null => true,
        Json::String(text) => rules.is_absent(text, value_type),
        Json::Array(entries) => {
            !entries.is_empty() && entries.iter().all(|e| is_absent(e, value_type, rules))
        }
        Json::Object(fields) => fields.iter().all(|(_, v)| is_absent(v, value_type, rules)),
        _ => false,
    }
}

/// Reads one field of one record.
pub struct FieldReader<'a> {
    rules: &'a Rules,
    row: usize,
    field: &'a Field,
    /// What the producer calls the field.
    name: &'a str,
    extract: Option<&'a Regex>,
    /// Why the first invalid value or entry was left out.
    pub skipped: Option<String>,
}

type Read = Result<Option<RawBson>, Rejection>;

impl<'a> FieldReader<'a> {
    pub fn new(rules: &'a Rules, row: usize, name: &'a str, is_extracted: bool) -> Self {
        Self {
            extract: rules.table[row].extract.as_ref().filter(|_| !is_extracted),
            rules,
            row,
            field: &rules.table[row],
            name,
            skipped: None,
        }
    }

    /// Reads a value that is not absent. `None` if nothing is left of it.
    pub fn read(&mut self, value: &Json) -> Read {
        let field = self.field;
        // `abbs` and `source` start as `[]`, so adding nothing to them is no update.
        let ignores_empty = field.ignores_empty || field.is_built_in() && field.rule == Rule::Union;
        match value {
            Json::Array(entries) if entries.is_empty() && ignores_empty => Ok(None),
            Json::String(text) if !field.split.is_empty() => {
                let parts = text.split(&field.split[..]).map(Json::from);
                let list = Json::Array(parts.take(MAX_LIST_ENTRIES + 1).collect());
                self.set(self.entries(&list)?)
            }
            _ if field.is_list() => self.set(self.entries(value)?),
            Json::Array(_) if field.value_type.is_none() => self.list(self.entries(value)?),
            _ => self.or_skip(self.single(value, 0)),
        }
    }

    /// A list with no absent or repeated entry.
    fn set(&mut self, entries: &[Json]) -> Read {
        let mut values = Vec::with_capacity(entries.len());
        for entry in entries {
            if !self.is_absent(entry) {
                values.extend(self.or_skip(self.single(entry, 0))?);
            }
        }
        let list = distinct(values.iter().map(RawBson::as_raw_bson_ref));
        Ok((entries.is_empty() || !list.is_empty()).then(|| list.into()))
    }

    /// A list that is one value, so its absent and repeated entries keep their places.
    fn list(&mut self, entries: &[Json]) -> Read {
        let (mut list, mut has_value) = (RawArrayBuf::new(), entries.is_empty());
        for entry in entries {
            let is_absent = self.is_absent(entry);
            let value = if is_absent {
                self.plain(entry, 1).map(Some)
            } else {
                self.single(entry, 1)
            };
            if let Some(value) = self.or_skip(value)? {
                has_value |= !is_absent;
                list.push(value);
            }
        }
        Ok(has_value.then(|| list.into()))
    }

    fn is_absent(&self, value: &Json) -> bool {
        is_absent(value, self.field.value_type.as_ref(), self.rules)
    }

    fn or_skip(&mut self, read: Read) -> Read {
        match read {
            Err(why) if why.reason == Invalid && self.field.skips_invalid => {
                self.skipped.get_or_insert(why.detail);
                Ok(None)
            }
            read => read,
        }
    }

    /// A whole value, or one entry of a list.
    fn single(&self, value: &Json, depth: usize) -> Read {
        let extracted = self.extract.map(|extract| self.extract(extract, value));
        let extracted = extracted.transpose()?;
        let value = extracted.as_ref().unwrap_or(value);
        let converted = self.convert(value, depth);
        // Text can be corrected even if it does not convert.
        let compared = match (&converted, value) {
            (Ok(RawBson::Array(_)), _) => None,
            (Ok(converted), _) => Some(converted.as_raw_bson_ref()),
            (_, Json::String(text)) => Some(RawBsonRef::String(text)),
            _ => None,
        };
        let (value, written) =
            match compared.and_then(|v| self.rules.corrections.value(self.row, v)) {
                // A record still counts for a source that `Record::find_sources` then removes.
                Some(None) if self.row == Rules::SOURCE_ROW => return converted.map(Some),
                Some(None) => return Ok(None),
                Some(Some(corrected)) => (corrected, &Json::Null),
                None => (converted?, value),
            };
        if let RawBson::String(text) = &value {
            text::ensure_not_rounded(text).map_err(|why| self.invalid(&why))?;
        }
        self.validate_pattern(&value, written)?;
        Ok(Some(value))
    }

    /// A number is matched by its digits.
    fn extract(&self, extract: &Regex, value: &Json) -> Result<Json, Rejection> {
        let text = match value {
            Json::String(text) => clean(unmarked(text)),
            Json::Number(number) => number.to_string().into(),
            other => return Err(wrong_type(&format!("`{}`", self.name), "text", other)),
        };
        text::ensure_not_rounded(&text).map_err(|why| self.invalid(&why))?;
        let group = extract.captures(&text).and_then(|groups| groups.get(1));
        match group.map(|group| Json::from(group.as_str())) {
            Some(found) if !self.is_absent(&found) => Ok(found),
            _ => Err(self.invalid(&format!(
                "must match its extract {extract}, not {:?}",
                text::excerpt(&text, 60)
            ))),
        }
    }

    fn convert(&self, value: &Json, depth: usize) -> Result<RawBson, Rejection> {
        let invalid = |why: String| self.invalid(&why);
        match (&self.field.value_type, value) {
            (None, _) if !self.field.is_built_in() => self.plain(value, depth),
            (None, Json::String(entry)) => Ok((*clean(unmarked(entry))).into()),
            (None, Json::Number(number)) if !number.is_f64() => Ok(number.to_string().into()),
            (None, _) if value.is_numbered() => Err(self.invalid(PHP_ADVICE)),
            (None, other) => Err(wrong_type(
                &format!("an entry of `{}`", self.name),
                "text",
                other,
            )),
            (_, Json::String(text)) if text.starts_with(HUGE_INTEGER) => {
                Err(self.invalid(TOO_LONG))
            }
            (Some(ValueType::Date(calendar)), _) => Ok(time::read(value, calendar, Use::Date)
                .map_err(invalid)?
                .into()),
            (Some(number), Json::String(text)) => number.parse(text).map_err(invalid),
            (Some(_), Json::Number(_)) => self.plain(value, 0),
            (Some(_), _) if let Some(number @ Json::Number(_)) = json::extended_number(value) => {
                self.plain(&number, 0)
            }
            (Some(_), _) => Err(invalid(format!(
                "must be a number, or text such as \"-12.5\", not {}",
                text::excerpt(&value.to_string(), 60)
            ))),
        }
    }

    /// A number is matched by its digits, and a date by the text that it was written as, if any.
    fn validate_pattern(&self, value: &RawBson, written: &Json) -> Result<(), Rejection> {
        let Some(pattern) = &self.field.pattern else {
            return Ok(());
        };
        let text: Cow<str> = match (value, written) {
            (RawBson::String(text), _) => text.into(),
            (RawBson::Int32(number), _) => number.to_string().into(),
            (RawBson::Int64(number), _) => number.to_string().into(),
            (RawBson::Double(number), _) => number.to_string().into(),
            (RawBson::DateTime(_), Json::String(text)) => text::clean(text),
            (RawBson::DateTime(_), _) => return Ok(()),
            _ => {
                return Err(wrong_type(
                    &format!("`{}`", self.name),
                    "text that matches its pattern",
                    written,
                ));
            }
        };
        if pattern.is_match(&text) {
            Ok(())
        } else {
            Err(self.invalid(&format!(
                "must match its pattern {pattern}, not {:?}",
                text::excerpt(&text, 60)
            )))
        }
    }

    /// The entries of a list. Any other value counts as a list of one.
    fn entries<'j>(&self, value: &'j Json) -> Result<&'j [Json], Rejection> {
        match value {
            Json::Array(entries) if entries.len() > MAX_LIST_ENTRIES => {
                let name = self.name;
                Err(TooLarge.because(format!("`{name}` has over {MAX_LIST_ENTRIES} entries")))
            }
            _ => Ok(value.entries()),
        }
    }

    /// Plain JSON with its text cleaned: `{"$oid": ...}` and its like stay data.
    fn plain(&self, value: &Json, depth: usize) -> Result<RawBson, Rejection> {
        let inner = |value| self.plain(value, depth + 1);
        Ok(match value {
            _ if depth > MAX_DEPTH => {
                Err(self.invalid(&format!("nests over {MAX_DEPTH} levels deep")))?
            }
            Json::Null => RawBson::Null,
            Json::Bool(flag) => (*flag).into(),
            Json::String(text) if text.starts_with(HUGE_INTEGER) => Err(self.invalid(TOO_LONG))?,
            Json::String(text) => clean(text).into_owned().into(),
            Json::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(whole), _) => integer(whole),
                (None, Some(fraction)) if number.is_f64() => fraction.into(),
                _ => Err(self.invalid(TOO_LONG))?,
            },
            Json::Array(_) => {
                let entries = self.entries(value)?.iter().map(inner);
                entries.collect::<Result<RawArrayBuf, _>>()?.into()
            }
            Json::Object(fields) => {
                let last_of_each: IndexMap<_, _> =
                    fields.iter().map(|(f, v)| (whole(f), v)).collect();
                let mut document = RawDocumentBuf::new();
                for (name, value) in last_of_each {
                    let name = <&CStr>::try_from(&*name)
                        .map_err(|_| self.invalid("holds a field name with a NUL character"))?;
                    document.append(name, inner(value)?);
                }
                document.into()
            }
        })
    }

    fn invalid(&self, why: &str) -> Rejection {
        Invalid.because(format!("`{}` {why}", self.name))
    }
}

fn whole(text: &str) -> Cow<'_, str> {
    if !text.is_ascii() && text.contains(HALF_SURROGATE) {
        text.replace(HALF_SURROGATE, "\u{fffd}").into()
    } else {
        text.into()
    }
}

pub fn clean(text: &str) -> Cow<'_, str> {
    match whole(text) {
        Cow::Borrowed(text) => text::clean(text),
        Cow::Owned(text) => text::clean(&text).into_owned().into(),
    }
}

/// A field's name as paths match it.
pub fn clean_name(name: &str) -> Cow<'_, str> {
    match whole(name) {
        Cow::Borrowed(name) => text::clean_name(name),
        Cow::Owned(name) => text::clean_name(&name).into_owned().into(),
    }
}

pub fn wrong_type(what: &str, expected: &str, found: &Json) -> Rejection {
    let found = match found {
        Json::Null => "null",
        Json::Bool(_) => "a boolean",
        Json::Number(_) => "a number",
        Json::String(text) if text.starts_with(HUGE_INTEGER) => "a number",
        Json::String(_) => "text",
        Json::Array(_) => "a list",
        Json::Object(_) => "an object",
    };
    Invalid.because(format!("{what} must be {expected}, not {found}"))
}
