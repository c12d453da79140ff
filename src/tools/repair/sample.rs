//! Values and changes as a report shows them, small whatever the document holds.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use mongodb::bson::{RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf};
use serde::Serialize;
use serde_json::Value;

use crate::merge::Rules;
use crate::merge::document::{self, entries, get};
use crate::merge::order::Ordered;
use crate::store::to_json;
use crate::text;

/// How many examples a report shows of each kind of finding.
pub const SAMPLES: usize = 5;
/// A larger value is cut short in JSON.
const MAX_BYTES: usize = 16 << 10;
/// A longer value is cut short in a line of text.
const MAX_TEXT_BYTES: usize = 200;

/// What happens to one field of one company.
#[derive(Serialize)]
pub struct Change {
    pub key: Vec<Value>,
    pub field: String,
    /// Null if there is no value. Of two long lists, only the entries that the other lacks.
    pub before: Value,
    pub after: Value,
}

impl Change {
    pub fn new(
        document: &RawDocument,
        rules: &Rules,
        field: impl ToString,
        before: Option<RawBsonRef>,
        after: Option<RawBsonRef>,
    ) -> Self {
        let sample = |own: Option<RawBsonRef>, other: Option<RawBsonRef>| match (own, other) {
            (Some(own @ RawBsonRef::Array(_)), Some(other @ RawBsonRef::Array(_)))
                if size(own).max(size(other)) > MAX_TEXT_BYTES =>
            {
                let other: BTreeSet<_> = entries(other).map(Ordered).collect();
                let only_own = entries(own).filter(|entry| !other.contains(&Ordered(*entry)));
                let list: RawArrayBuf = [MORE.into()].into_iter().chain(only_own).collect();
                brief((&list).into())
            }
            _ => own.map(brief).unwrap_or_default(),
        };
        Self {
            key: key_of(document, rules),
            field: field.to_string(),
            before: sample(before, after),
            after: sample(after, before),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let company = self.key.iter().map(shown).join(", ");
        let [before, after] = [&self.before, &self.after].map(shown);
        write!(out, "{company}  {}: {before} -> {after}", self.field)
    }
}

/// The key's fields as they are stored.
pub fn key_of(document: &RawDocument, rules: &Rules) -> Vec<Value> {
    let part = |name| get(document, name).map(brief).unwrap_or_default();
    rules.key.iter().map(part).collect()
}

/// A value for one line of text.
pub fn shown(value: &Value) -> String {
    match value {
        Value::Null => "nothing".into(),
        _ => text::excerpt(&value.to_string(), MAX_TEXT_BYTES),
    }
}

/// Stands for what is left out.
const MORE: &str = "…";

/// Roughly the bytes that a value takes.
fn size(value: RawBsonRef) -> usize {
    16 + document::size(value)
}

/// The value as JSON. Of a large one, only the first entries or the small fields.
pub fn brief(value: RawBsonRef) -> Value {
    let mut room = MAX_BYTES;
    let mut fits = |bytes| room.checked_sub(bytes).map(|left| room = left).is_some();
    match value {
        _ if size(value) <= MAX_BYTES => to_json(value),
        RawBsonRef::String(long) => text::excerpt(long, MAX_BYTES).into(),
        RawBsonRef::Array(_) => {
            let first = entries(value).take_while(|entry| fits(size(*entry)));
            first.map(to_json).chain([MORE.into()]).collect()
        }
        RawBsonRef::Document(fields) => {
            let fields = fields.iter().flatten();
            let small = fields.filter(|(name, value)| fits(name.len() + size(*value)));
            to_json((&RawDocumentBuf::from_iter(small)).into())
        }
        _ => MORE.into(),
    }
}
