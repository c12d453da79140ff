//! The key of a stored document.

use mongodb::bson::{RawBsonRef, RawDocument};
use serde_json::Value;

use crate::decode::fields;
use crate::merge::{Key, Rejection, Rules, document};
use crate::tools::repair::brief;

/// The key that a message with this document's fields would get. `None` if it is blocked.
pub fn of(stored: &RawDocument, rules: &Rules) -> Result<Option<Key>, Rejection> {
    let names = rules.key.iter().map(String::as_str);
    let part = |name| match document::get(stored, name) {
        Some(RawBsonRef::String(text)) => Value::from(text).into(),
        other => other.map(brief).unwrap_or_default().into(),
    };
    let parts: Vec<_> = names.clone().map(part).collect();
    fields::key(names.zip(&parts), rules)
}

/// Whether the document has exactly this key as it is stored, before any cleaning.
pub fn is_in(stored: &RawDocument, key: &Key, rules: &Rules) -> bool {
    let parts = rules.key.iter().map(|field| stored.get_str(field).ok());
    parts.eq(key.iter().map(|part| Some(part.as_str())))
}
