//! A message's original route and timestamps, which must survive dead-lettering and replay.

use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::Serialize;
use serde_json::json;

use super::message::{size_of_value, text_of};
use crate::amqp::Content;
use crate::decode::Json;
use crate::text;

/// The header that records the values named below, as they were at the first delivery.
pub(in crate::amqp) const ORIGIN: &str = "x-origin";
/// Marks the copies that one `dead` command has published.
pub(in crate::amqp) const REPLAY_ID: &str = "x-replay-id";
const EXCHANGE: &str = "exchange";
const ROUTING_KEY: &str = "routing_key";
const TIMESTAMP: &str = "timestamp";
/// The broker's interceptors set these on each message that is published, a replay included.
const BROKER_HEADERS: [&str; 2] = ["timestamp_in_ms", "x-routed-by"];

/// The fields that help an operator find a message's producer.
#[derive(Default, Serialize)]
pub struct Trace {
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub message_id: Option<String>,
    pub app_id: Option<String>,
    pub traceparent: Option<String>,
}

fn long_text(text: &ShortString) -> AMQPValue {
    AMQPValue::LongString(text.as_str().into())
}

impl Content {
    fn recorded_origin(&self) -> Option<&FieldTable> {
        self.header(ORIGIN)?.as_field_table()
    }

    /// Whether this is a replay of a dead letter that had no `x-origin` header.
    fn has_lost_origin(&self) -> bool {
        self.recorded_origin().is_none() && self.header(REPLAY_ID).is_some()
    }

    fn origin(&self, fact: &str) -> Option<AMQPValue> {
        if let Some(recorded) = self.recorded_origin() {
            return recorded.inner().get(fact).cloned();
        }
        match fact {
            _ if self.has_lost_origin() => None,
            EXCHANGE => Some(long_text(&self.route.exchange)),
            ROUTING_KEY => Some(long_text(&self.route.routing_key)),
            TIMESTAMP => self.properties.timestamp().map(AMQPValue::Timestamp),
            header => self.header(header).cloned(),
        }
    }

    /// The value of the header `ORIGIN` for this delivery's dead letter.
    pub(in crate::amqp) fn origin_table(&self) -> AMQPValue {
        let mut table = FieldTable::default();
        for fact in [EXCHANGE, ROUTING_KEY, TIMESTAMP]
            .into_iter()
            .chain(BROKER_HEADERS)
        {
            let is_small = |value: &AMQPValue| size_of_value(value) <= 255;
            if let Some(value) = self.origin(fact).filter(is_small) {
                table.insert(fact.into(), value);
            }
        }
        table.into()
    }

    /// The delivery metadata that the path `@name` in a mapping refers to.
    pub fn metadata(&self, name: &str) -> Option<Json> {
        let value = match name.strip_prefix("headers.") {
            _ if self.has_lost_origin() => None,
            Some(header) if BROKER_HEADERS.contains(&header) => self.origin(header),
            Some(header) => self.header(header).cloned(),
            None if name == "app_id" => self.properties.app_id().as_ref().map(long_text),
            None if [ROUTING_KEY, TIMESTAMP].contains(&name) => self.origin(name),
            None => None,
        };
        Some(to_json(&value?).into())
    }

    /// Only for deliveries from the work queue. A dead letter has `DeadLetter::trace`.
    pub fn trace(&self) -> Trace {
        let short = |text: &Option<ShortString>| text.as_ref().map(ToString::to_string);
        let traceparent = self.header("traceparent").and_then(text_of);
        Trace {
            exchange: self.origin(EXCHANGE).as_ref().and_then(text_of),
            routing_key: self.origin(ROUTING_KEY).as_ref().and_then(text_of),
            message_id: short(self.properties.message_id()),
            app_id: short(self.properties.app_id()),
            traceparent: traceparent.map(|value| text::excerpt(&value, 255)),
        }
    }
}

pub fn to_json(value: &AMQPValue) -> serde_json::Value {
    match value {
        AMQPValue::Boolean(flag) => json!(flag),
        AMQPValue::ShortShortInt(number) => json!(number),
        AMQPValue::ShortShortUInt(number) => json!(number),
        AMQPValue::ShortInt(number) => json!(number),
        AMQPValue::ShortUInt(number) => json!(number),
        AMQPValue::LongInt(number) => json!(number),
        AMQPValue::LongUInt(number) => json!(number),
        AMQPValue::LongLongInt(number) => json!(number),
        AMQPValue::Timestamp(number) => json!(number),
        AMQPValue::Float(number) => json!(number),
        AMQPValue::Double(number) => json!(number),
        AMQPValue::DecimalValue(d) => json!(f64::from(d.value) / 10_f64.powi(d.scale.into())),
        AMQPValue::ShortString(text) => json!(text.as_str()),
        AMQPValue::LongString(text) => json!(String::from_utf8_lossy(text.as_bytes())),
        AMQPValue::ByteArray(bytes) => json!(String::from_utf8_lossy(bytes.as_slice())),
        AMQPValue::FieldArray(list) => list.as_slice().iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => {
            (table.into_iter().map(|(n, v)| (n.as_str(), to_json(v)))).collect()
        }
        _ => json!(null),
    }
}
