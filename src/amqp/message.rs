//! A delivered message, held in memory or in the spool's file, and its original route and
//! timestamps, which must survive dead-lettering and replay.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::protocol::basic::{gen_properties, parse_properties};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use mongodb::bson::DateTime;
use serde::Serialize;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::spool::Extent;
use super::{Error, Spool};
use crate::decode::{Json, Labels};
use crate::merge::time::is_ahead;
use crate::text;

/// Marks a message from `publish` that uses the stored field names, so no mapping applies to it.
pub(super) const CANONICAL: &str = "x-canonical-fields";
/// What a message in memory takes besides its body and headers, with ordinary properties.
const BYTES_OF_A_MESSAGE: usize = 600;
/// How long to wait for room in the spool. The socket is not read during the wait, so it must end
/// before the heartbeat timeout.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(7);

/// A delivery's content, without the right to ack it. Clones share the content.
#[derive(Clone)]
pub struct Message {
    pub redelivered: bool,
    /// How often a quorum queue has taken it back.
    pub returns: i64,
    /// By the worker's clock.
    pub received: DateTime,
    /// The time that it brings: that of the original if it is a copy, or else the broker's.
    pub sent_at: Option<DateTime>,
    /// Without it, `sent_at` can only be when a worker received the original.
    pub has_brokers_time: bool,
    pub body_length: usize,
    /// The bytes that its content takes in memory.
    pub size: usize,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    /// With its part of the spool's memory.
    Memory(Arc<(Arc<Content>, Option<OwnedSemaphorePermit>)>),
    /// The extent holds the body, followed by the encoded properties.
    Disk(Arc<(Extent, Route)>),
}

#[derive(Default)]
pub struct Content {
    pub body: Vec<u8>,
    pub(super) properties: BasicProperties,
    pub(super) route: Route,
}

/// How this delivery was published.
#[derive(Clone, Default)]
pub struct Route {
    pub exchange: ShortString,
    pub routing_key: ShortString,
}

impl Content {
    pub fn labels(&self) -> Labels<'_> {
        let properties = &self.properties;
        Labels {
            content_type: properties.content_type().as_ref().map(ShortString::as_str),
            content_encoding: properties
                .content_encoding()
                .as_ref()
                .map(ShortString::as_str),
        }
    }

    pub fn is_canonical(&self) -> bool {
        self.header(CANONICAL).is_some()
    }

    pub(super) fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    fn size(&self) -> usize {
        let headers = self.properties.headers().iter().flatten();
        BYTES_OF_A_MESSAGE + self.body.len() + headers.map(size_of_field).sum::<usize>()
    }
}

/// Estimates a header's size in memory. Parsing adds about 100 bytes to each.
fn size_of_field((name, value): (&ShortString, &AMQPValue)) -> usize {
    100 + name.as_str().len() + size_of_value(value)
}

fn size_of_value(value: &AMQPValue) -> usize {
    match value {
        AMQPValue::LongString(text) => text.as_bytes().len(),
        AMQPValue::ByteArray(bytes) => bytes.as_slice().len(),
        AMQPValue::FieldArray(list) => list.as_slice().iter().map(|v| 64 + size_of_value(v)).sum(),
        AMQPValue::FieldTable(table) => 600 + table.into_iter().map(size_of_field).sum::<usize>(),
        _ => 0,
    }
}

pub(super) fn text_of(value: &AMQPValue) -> Option<String> {
    Some(value.as_long_string()?.to_string())
}

pub(super) fn integer_of(value: &AMQPValue) -> Option<i64> {
    to_json(value).as_i64()
}

pub(super) fn text_value(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(super) fn table_of(name: &str, value: AMQPValue) -> FieldTable {
    let mut table = FieldTable::default();
    table.insert(name.into(), value);
    table
}

/// The properties in wire format.
pub(super) fn encode(properties: &BasicProperties) -> io::Result<Vec<u8>> {
    let written = gen_properties(properties)(Vec::new().into());
    Ok(written.map_err(io::Error::other)?.write)
}

impl Message {
    /// The time that its records get if they have no `observed_at`.
    pub fn time(&self) -> DateTime {
        self.sent_at
            .filter(|time| !is_ahead(*time, self.received))
            .unwrap_or(self.received)
    }

    /// Stores the content in memory or on disk. If neither has room, retries for `WAIT_FOR_ROOM`,
    /// since each ack frees some. If `is_only` says that its consumer holds no other message, it
    /// stays in memory regardless, so that what other consumers hold cannot stop this one.
    pub async fn keep(
        content: Content,
        redelivered: bool,
        received: DateTime,
        spool: &Arc<Spool>,
        is_only: impl Fn() -> bool,
    ) -> Result<Self, Error> {
        let (body_length, size) = (content.body.len(), content.size());
        let returns = content.header("x-delivery-count").and_then(integer_of);
        let sent_at = content.sent_at();
        let has_brokers_time = sent_at.is_some() && content.origin(BROKER_TIME).is_some();
        let (mut content, mut give_up) = (content, None);
        let storage = loop {
            let share = spool.reserve_memory(size);
            if share.is_some() || give_up.is_some() && is_only() {
                break Storage::Memory(Arc::new((content.into(), share)));
            }
            let spool = spool.clone();
            let writing = spawn_blocking(move || (write(&mut content, &spool), content));
            let written;
            (written, content) = writing.await.map_err(|e| Error::Spool(e.to_string()))?;
            match written {
                Ok(extent) => break Storage::Disk((extent, content.route).into()),
                Err(error)
                    if *give_up.get_or_insert(Instant::now() + WAIT_FOR_ROOM) < Instant::now() =>
                {
                    let folder = std::env::temp_dir();
                    let why = format!("cannot write a temporary file in {}", folder.display());
                    return Err(Error::NoRoom(format!("{why} (TMPDIR): {error}")));
                }
                Err(_) if is_only() => {}
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        };
        Ok(Self {
            redelivered,
            returns: returns.filter(|_| redelivered).unwrap_or(0),
            received,
            sent_at,
            has_brokers_time,
            body_length,
            size,
            storage,
        })
    }

    /// The content. Drop it soon: content read back from disk counts against no memory limit.
    pub async fn load(&self) -> Result<Arc<Content>, Error> {
        let (extent, body_length) = match &self.storage {
            Storage::Memory(kept) => return Ok(kept.0.clone()),
            Storage::Disk(extent) => (extent.clone(), self.body_length),
        };
        let read = spawn_blocking(move || read(&extent, body_length)).await;
        let content = read.map_err(io::Error::other).flatten();
        Ok(content.map_err(|e| Error::Spool(e.to_string()))?.into())
    }
}

fn write(content: &mut Content, spool: &Arc<Spool>) -> io::Result<Extent> {
    let (body_length, properties) = (content.body.len(), encode(&content.properties)?);
    content.body.reserve_exact(properties.len());
    content.body.extend(properties);
    let extent = spool.write(&content.body);
    content.body.truncate(body_length);
    extent
}

fn read((extent, route): &(Extent, Route), body_length: usize) -> io::Result<Content> {
    let mut body = extent.read()?;
    let tail = body.split_off(body_length);
    let (_, properties) = parse_properties(&tail[..]).map_err(|_| io::ErrorKind::InvalidData)?;
    Ok(Content {
        body,
        properties,
        route: route.clone(),
    })
}

/// The header that records the values named below, as they were at the first delivery.
pub(super) const ORIGIN: &str = "x-origin";
/// Marks the copies that one `dead` command has published.
pub(super) const REPLAY_ID: &str = "x-replay-id";
/// A copy's time, which is that of the original, in Unix milliseconds.
pub(super) const TIME_MS: &str = "x-time-ms";
const BROKER_TIME: &str = "timestamp_in_ms";
const EXCHANGE: &str = "exchange";
const ROUTING_KEY: &str = "routing_key";
const TIMESTAMP: &str = "timestamp";
/// The broker's interceptors set these on each message that is published, a replay included.
const BROKER_HEADERS: [&str; 2] = [BROKER_TIME, "x-routed-by"];

/// The fields that help an operator find a message's producer.
#[derive(Default, Serialize)]
pub struct Trace {
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub message_id: Option<String>,
    pub app_id: Option<String>,
    pub traceparent: Option<String>,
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
        if self.has_lost_origin() {
            return None;
        }
        match fact {
            EXCHANGE => Some(text_value(self.route.exchange.as_str())),
            ROUTING_KEY => Some(text_value(self.route.routing_key.as_str())),
            TIMESTAMP => self.properties.timestamp().map(AMQPValue::Timestamp),
            header => self.header(header).cloned(),
        }
    }

    fn sent_at(&self) -> Option<DateTime> {
        self.properties.headers().as_ref()?;
        let time = self
            .header(TIME_MS)
            .cloned()
            .or_else(|| self.origin(BROKER_TIME));
        integer_of(&time?)
            .filter(|millis| *millis > 0)
            .map(DateTime::from_millis)
    }

    /// The value of the header `ORIGIN` for this delivery's dead letter.
    pub(super) fn origin_table(&self) -> AMQPValue {
        let mut table = FieldTable::default();
        let facts = [EXCHANGE, ROUTING_KEY, TIMESTAMP];
        for fact in facts.into_iter().chain(BROKER_HEADERS) {
            if let Some(value) = self.origin(fact)
                && size_of_value(&value) <= 255
            {
                table.insert(fact.into(), value);
            }
        }
        table.into()
    }

    /// The delivery metadata that the path `@name` in a mapping refers to.
    pub fn metadata(&self, name: &str) -> Option<Json> {
        if self.has_lost_origin() {
            return None;
        }
        let value = match name.strip_prefix("headers.") {
            Some(header) if BROKER_HEADERS.contains(&header) => self.origin(header),
            Some(header) => self.header(header).cloned(),
            None if name == "app_id" => {
                Some(text_value(self.properties.app_id().as_ref()?.as_str()))
            }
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
            let fields = table.into_iter();
            fields.map(|(n, v)| (n.as_str(), to_json(v))).collect()
        }
        _ => json!(null),
    }
}
