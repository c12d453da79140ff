//! Turns message bodies and files into records.

mod body;
pub mod fields;
pub mod file;
mod json;
mod time;

use serde_json::Value;

pub use body::{Labels, charset};

use crate::record::{Reason, Record, Rejection, Rules};

pub struct Decoder {
    pub rules: Rules,
    pub max_bytes: usize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decoded {
    pub records: Vec<Record>,
    pub dropped_fields: u64,
}

impl Decoder {
    /// The body for a person to read, whether or not it can be stored.
    pub fn readable(&self, bytes: &[u8], labels: Labels) -> String {
        let bytes = body::inflate(bytes, self.max_bytes).unwrap_or(bytes.into());
        let guess = self.rules.fallback_encoding.unwrap_or(encoding_rs::GB18030);
        let text = body::text(&bytes, labels, Some(guess))
            .unwrap_or_else(|_| String::from_utf8_lossy(&bytes));
        // Written anew, JSON shows its `\u` escapes as the characters that they stand for.
        serde_json::from_str::<Value>(&text)
            .map_or_else(|_| text.to_string(), |value| value.to_string())
    }

    pub fn decode(&self, bytes: &[u8], labels: Labels) -> Result<Decoded, Rejection> {
        let inflated = body::inflate(bytes, self.max_bytes)?;
        let text = body::text(&inflated, labels, self.rules.fallback_encoding)?;
        let mut decoded = Decoded::default();
        let mut add = |value| {
            let (record, dropped) = fields::record(value, &self.rules)?;
            decoded.records.push(record);
            decoded.dropped_fields += dropped;
            Ok::<_, Rejection>(())
        };
        match json::parse(&text)? {
            value if is_celery_envelope(&value) => {
                return Err(Reason::Invalid.because(
                    "this is a Celery task envelope; publish the record itself, as with kombu or pika",
                ));
            }
            Value::Array(values) => {
                for (index, value) in values.into_iter().enumerate() {
                    add(value).map_err(|rejection| rejection.at_index(index))?;
                }
            }
            value => add(value)?,
        }
        Ok(decoded)
    }
}

/// Protocol 2 is `[args, kwargs, embed]`; protocol 1 is an object.
fn is_celery_envelope(value: &Value) -> bool {
    match value {
        Value::Array(parts) => matches!(
            parts.as_slice(),
            [
                Value::Array(_),
                Value::Object(_),
                Value::Object(_) | Value::Null
            ]
        ),
        Value::Object(fields) => ["task", "id", "args"]
            .iter()
            .all(|f| fields.contains_key(*f)),
        _ => false,
    }
}

#[cfg(test)]
mod tests;
