//! The headers and properties of dead letters, and of their replayed copies.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use jiff::Timestamp;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use mongodb::bson::DateTime;
use uuid::Uuid;

use super::message::{ORIGIN, REPLAY_ID, TIME_MS, encode, table_of, text_of, text_value};
use super::publisher::PERSISTENT;
use super::{Content, Error, Message, Outgoing, Publisher, Queue, Receipt, Trace};
use crate::merge::Rejection;
use crate::text;

const ID: &str = "x-reject-id";
const REASON: &str = "x-reject-reason";
const DETAIL: &str = "x-reject-detail";
const TIME: &str = "x-reject-time";
/// As a property, a priority would let letters overtake each other in the dead queue.
const PRIORITY: &str = "x-reject-priority";
const OWN_HEADERS: [&str; 8] = [
    TIME_MS, ID, REASON, DETAIL, TIME, PRIORITY, REPLAY_ID, ORIGIN,
];

/// Never copied: these headers would route a copy elsewhere, or describe the previous queue.
const UNSAFE_HEADERS: [&str; 4] = ["CC", "BCC", "x-delivery-count", "x-acquired-count"];
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// Room in a frame for its own overhead, and for the headers that the broker adds on delivery.
const FRAME_RESERVE: usize = 256;
const MAX_DETAIL_BYTES: usize = 1000;

/// A rejected message that is not in the dead queue yet.
pub struct Reject {
    pub id: Uuid,
    pub message: Message,
    pub rejection: Rejection,
    time: Timestamp,
}

impl Reject {
    pub fn new(message: Message, mut rejection: Rejection) -> Self {
        rejection.detail = text::excerpt(&rejection.detail, MAX_DETAIL_BYTES);
        Self {
            id: Uuid::new_v4(),
            message,
            rejection,
            time: Timestamp::now(),
        }
    }

    pub async fn to_letter(&self, publisher: &Publisher) -> Result<(Outgoing, Trace), Error> {
        let original = self.message.load().await?;
        let headers = [
            (ID, text_value(&self.id.to_string())),
            (REASON, text_value(self.rejection.reason.as_str())),
            (DETAIL, text_value(&self.rejection.detail)),
            (TIME, text_value(&format!("{:.3}", self.time))),
            (ORIGIN, original.origin_table()),
            time_header(self.message.time()),
        ];
        let trace = original.trace();
        let letter = copy(original, Queue::Dead, &headers, publisher.frame_max());
        Ok((letter, trace))
    }
}

fn time_header(time: DateTime) -> (&'static str, AMQPValue) {
    (TIME_MS, AMQPValue::LongLongInt(time.timestamp_millis()))
}

impl Message {
    /// A copy for the work queue, with no returns counted against it.
    pub async fn renewed(&self, publisher: &Publisher) -> Result<Outgoing, Error> {
        let original = self.load().await?;
        let headers = [(ORIGIN, original.origin_table()), time_header(self.time())];
        Ok(copy(original, Queue::Work, &headers, publisher.frame_max()))
    }

    /// A hash of the body and properties that stays the same when the message is redelivered.
    pub async fn fingerprint(&self) -> Result<u64, Error> {
        let copy = copy(self.load().await?, Queue::Dead, &[], usize::MAX);
        let parts = (&copy.original.body, encode(&copy.properties).ok());
        Ok(hash_of(parts))
    }
}

/// A persistent copy for `queue`, without `expiration`, which would delete it, or `user_id`, which
/// must match our login. A copy for the work queue also drops the headers on why it was rejected.
fn copy(
    original: Arc<Content>,
    queue: Queue,
    added: &[(&str, AMQPValue)],
    frame_max: usize,
) -> Outgoing {
    let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
    macro_rules! keep {
        ($($get:ident => $set:ident),*) => {$(
            if let Some(value) = original.properties.$get() {
                properties = properties.$set(value.clone());
            }
        )*};
    }
    keep!(
        content_type => with_content_type,
        content_encoding => with_content_encoding,
        correlation_id => with_correlation_id,
        reply_to => with_reply_to,
        message_id => with_message_id,
        timestamp => with_timestamp,
        kind => with_type,
        app_id => with_app_id
    );

    let headers = original.properties.headers().iter().flatten();
    let (own, others): (Vec<_>, Vec<_>) = headers
        .filter(|(name, _)| is_copied(name.as_str(), queue))
        .partition(|(name, _)| OWN_HEADERS.contains(&name.as_str()));
    let mut headers = FieldTable::default();
    for (name, value) in added {
        headers.insert((*name).into(), value.clone());
    }
    let noted = original.header(PRIORITY).and_then(text_of);
    let priority = original.properties.priority();
    match (priority.or_else(|| noted?.parse().ok()), queue) {
        (Some(level), Queue::Work) => properties = properties.with_priority(level),
        (Some(level), Queue::Dead) => {
            headers.insert(PRIORITY.into(), text_value(&level.to_string()));
        }
        _ => {}
    }

    let size = |properties: &BasicProperties| encode(properties).map_or(usize::MAX, |b| b.len());
    let used = size(&properties.clone().with_headers(headers.clone()));
    let mut room = frame_max
        .saturating_sub(FRAME_RESERVE)
        .saturating_sub(used)
        .min(MAX_HEADER_BYTES);
    for (name, value) in own.into_iter().chain(others) {
        let alone = table_of(name.as_str(), value.clone());
        let size = size(&BasicProperties::default().with_headers(alone));
        if size <= room && !headers.contains_key(name.as_str()) {
            room -= size;
            headers.insert(name.clone(), value.clone());
        }
    }
    Outgoing {
        original,
        properties: properties.with_headers(headers),
    }
}

fn is_copied(header: &str, queue: Queue) -> bool {
    let prefixes = ["x-reject-", "x-death", "x-first-death-", "x-last-death-"];
    let is_on_rejection = prefixes.iter().any(|prefix| header.starts_with(prefix));
    !UNSAFE_HEADERS.contains(&header) && (queue == Queue::Dead || !is_on_rejection)
}

/// A message in the dead queue, put there by a worker or by the broker.
pub struct DeadLetter {
    pub id: String,
    pub reason: String,
    pub detail: String,
    pub time: Option<String>,
    pub trace: Trace,
    pub message: Message,
    /// How often a quorum queue has requeued it, from `x-delivery-count`.
    pub(super) returns: i64,
    pub(super) replay_id: Option<String>,
    pub(super) receipt: Receipt,
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl DeadLetter {
    pub(super) async fn new(message: Message, receipt: Receipt) -> Result<Self, Error> {
        let content = message.load().await?;
        let header = |name| content.header(name).and_then(text_of);
        let deaths = content.header("x-death").and_then(AMQPValue::as_array);
        let death = deaths.and_then(|deaths| deaths.as_slice().first()?.as_field_table());
        let of_death = |name: &str| death?.inner().get(name);
        let died = of_death("time").and_then(AMQPValue::as_timestamp);
        let died = died.and_then(|time| Timestamp::from_second(time.try_into().ok()?).ok());
        let content_id = || format!("{:016x}", hash_of((&content.body, died)));
        let from_broker = (of_death("queue").and_then(text_of))
            .map(|queue| format!("dead-lettered by the broker from {queue}"));
        let mut trace = content.trace();
        if content.header(ORIGIN).is_none() {
            // The broker dead-lettered this message, so its original route is in `x-death`.
            let keys = of_death("routing-keys").and_then(AMQPValue::as_array);
            trace.routing_key = keys.and_then(|keys| text_of(keys.as_slice().first()?));
            trace.exchange = of_death("exchange").and_then(text_of);
        }
        Ok(Self {
            id: header(ID).unwrap_or_else(content_id),
            reason: (header(REASON).or(of_death("reason").and_then(text_of)))
                .unwrap_or("unknown".into()),
            detail: header(DETAIL).or(from_broker).unwrap_or_default(),
            time: header(TIME).or(died.map(|time| time.to_string())),
            returns: match content.header("x-delivery-count") {
                Some(AMQPValue::LongLongInt(count)) => *count,
                Some(AMQPValue::LongInt(count)) => (*count).into(),
                _ => 0,
            },
            replay_id: header(REPLAY_ID),
            trace,
            message,
            receipt,
        })
    }

    /// A copy to replay or to republish, marked with `replay_id` so that this pass can skip it.
    pub(super) async fn copy_for(
        &self,
        queue: Queue,
        replay_id: &str,
        publisher: &Publisher,
    ) -> Result<Outgoing, Error> {
        let original = self.message.load().await?;
        let mut headers = vec![(REPLAY_ID, text_value(replay_id))];
        // A letter of the broker's, or of an earlier release, may only say when it was rejected.
        let rejected = self
            .time
            .as_ref()
            .and_then(|time| DateTime::parse_rfc3339_str(time).ok());
        if let Some(time) = self.message.sent_at.or(rejected) {
            headers.push(time_header(time));
        }
        Ok(copy(original, queue, &headers, publisher.frame_max()))
    }
}
