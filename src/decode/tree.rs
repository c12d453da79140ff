//! Parsed JSON that stays small: each value takes 24 bytes and no list has spare room.
//! As a `serde_json::Value`, a megabyte of nested lists would take over a hundred.

use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Number, Value};

use crate::text;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Json {
    Null,
    Bool(bool),
    Number(Number),
    String(Box<str>),
    Array(Box<[Json]>),
    #[serde(serialize_with = "as_map")]
    Object(Box<[(Box<str>, Json)]>),
}

impl Json {
    /// Of two fields with one name, the last counts. If none has exactly this name, the names are
    /// compared in their clean forms.
    pub fn field(&self, name: &str) -> Option<&Self> {
        let fields = || self.fields().iter();
        let found = fields().rfind(|(sent, _)| **sent == *name).or_else(|| {
            let name = text::clean_name(name);
            fields().rfind(|(sent, _)| text::clean_name(sent) == name)
        });
        found.map(|(_, value)| value)
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The entries of a list. Any other value counts as a list of one.
    pub fn entries(&self) -> &[Self] {
        match self {
            Self::Array(entries) => entries,
            single => std::slice::from_ref(single),
        }
    }

    /// Roughly its bytes in memory.
    pub fn size(&self) -> usize {
        let of_field = |(name, value): &(Box<str>, Self)| name.len() + value.size();
        size_of::<Self>()
            + match self {
                Self::String(text) => text.len(),
                Self::Array(entries) => entries.iter().map(Self::size).sum(),
                _ => self.fields().iter().map(of_field).sum(),
            }
    }

    /// An object that stands for a list, as PHP and pandas write them.
    pub fn is_numbered(&self) -> bool {
        !self.fields().is_empty() && self.names().all(|name| name.parse::<u64>().is_ok())
    }

    pub fn fields(&self) -> &[(Box<str>, Self)] {
        match self {
            Self::Object(fields) => fields,
            _ => &[],
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields().iter().map(|(name, _)| &**name)
    }
}

fn as_map<S: Serializer>(fields: &[(Box<str>, Json)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(fields.iter().map(|(name, value)| (name, value)))
}

impl fmt::Display for Json {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::deserialize(value).unwrap_or(Self::Null)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(JsonVisitor)
    }
}

struct JsonVisitor;

impl<'de> Visitor<'de> for JsonVisitor {
    type Value = Json;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Json, E> {
        Ok(Json::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Json, E> {
        Ok(Json::Number(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Json, E> {
        Ok(Json::Number(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Json, E> {
        Ok(Number::from_f64(number).map_or(Json::Null, Json::Number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(Json::String(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Json, A::Error> {
        collect(|| entries.next_element()).map(Json::Array)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Json, A::Error> {
        collect(|| fields.next_entry()).map(Json::Object)
    }
}

/// Starts at capacity 1, because the memory freed by shrinking a small `Vec` is too small to reuse.
fn collect<T, E>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Box<[T]>, E> {
    let Some(first) = next()? else {
        return Ok(Box::default());
    };
    let mut items = vec![first];
    while let Some(item) = next()? {
        items.push(item);
    }
    Ok(items.into())
}
