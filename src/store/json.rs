//! Stored values as JSON for a person to read.

use std::fmt::{self, Display};

use mongodb::bson::{Bson, RawBsonRef};
use serde::ser::{Error, SerializeMap};
use serde::{Serialize, Serializer};

const TYPE_MARKS: [&str; 6] = [
    "$date",
    "$oid",
    "$numberInt",
    "$numberLong",
    "$numberDouble",
    "$numberDecimal",
];

/// Extended JSON, with dates as text. A subdocument that would pass for a date or another type is
/// wrapped in `$literal`. No tree is built, since that of a large document takes 40 times its size.
#[derive(Clone, Copy)]
pub struct Json<'a>(pub RawBsonRef<'a>);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            RawBsonRef::Document(document) => {
                let fields = || document.iter().flatten();
                let fields = Fields(|| fields().map(|(name, value)| (name.as_str(), value)));
                if !fields.0().any(|(name, _)| TYPE_MARKS.contains(&name)) {
                    return fields.serialize(out);
                }
                let mut wrapper = out.serialize_map(Some(1))?;
                wrapper.serialize_entry("$literal", &fields)?;
                wrapper.end()
            }
            RawBsonRef::Array(entries) => out.collect_seq(entries.into_iter().flatten().map(Json)),
            RawBsonRef::DateTime(time) if let Ok(text) = time.try_to_rfc3339_string() => {
                out.collect_map([("$date", text)])
            }
            RawBsonRef::String(text) => out.serialize_str(text),
            other => Bson::try_from(other)
                .map_err(S::Error::custom)?
                .serialize(out),
        }
    }
}

impl Display for Json<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

struct Fields<F>(F);

impl<'a, F, I> Serialize for Fields<F>
where
    F: Fn() -> I,
    I: Iterator<Item = (&'a str, RawBsonRef<'a>)>,
{
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0().map(|(name, value)| (name, Json(value))))
    }
}

/// For a value that is known to be small.
pub fn to_json(value: RawBsonRef) -> serde_json::Value {
    serde_json::to_value(Json(value)).unwrap_or_default()
}
