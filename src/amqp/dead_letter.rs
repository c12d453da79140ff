//! The form of a dead letter.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use jiff::Timestamp;
use lapin::BasicProperties;
use lapin::types::generation::gen_field_table;
use lapin::types::{AMQPValue, FieldTable};
use uuid::Uuid;

use super::publisher::PERSISTENT;
use super::{Message, Outgoing, Queue, Receipt};
use crate::record::{Rejection, text};

const ID: &str = "x-reject-id";
const REASON: &str = "x-reject-reason";
const DETAIL: &str = "x-reject-detail";
const TIME: &str = "x-reject-time";

/// They would route copies elsewhere, or describe a queue that the message has left.
const UNSAFE_HEADERS: [&str; 4] = ["CC", "BCC", "x-delivery-count", "x-acquired-count"];
/// All properties must fit one frame, 128 KiB by default, or the broker closes the connection.
const MAX_HEADER_BYTES: usize = 64 * 1024;
const MAX_DETAIL_BYTES: usize = 1000;

pub fn dead_letter(message: &Message, rejection: &Rejection) -> Outgoing {
    let mut headers = safe_headers(&message.properties, |_| true);
    for (name, value) in [
        (ID, Uuid::new_v4().to_string()),
        (REASON, rejection.reason.as_str().into()),
        (DETAIL, text::excerpt(&rejection.detail, MAX_DETAIL_BYTES)),
        (TIME, format!("{:.3}", Timestamp::now())),
    ] {
        headers.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    copy(message, headers)
}

fn safe_headers(properties: &BasicProperties, wanted: impl Fn(&str) -> bool) -> FieldTable {
    let mut headers = FieldTable::default();
    let mut bytes = 0;
    for (name, value) in properties.headers().iter().flat_map(FieldTable::inner) {
        let mut alone = FieldTable::default();
        alone.insert(name.clone(), value.clone());
        let size =
            gen_field_table(&alone)(Vec::new().into()).map_or(usize::MAX, |out| out.write.len());
        let is_ours = [ID, REASON, DETAIL, TIME].contains(&name.as_str());
        if wanted(name.as_str())
            && !UNSAFE_HEADERS.contains(&name.as_str())
            && (is_ours || size <= MAX_HEADER_BYTES.saturating_sub(bytes))
        {
            bytes = bytes.saturating_add(size);
            headers.insert(name.clone(), value.clone());
        }
    }
    headers
}

/// Persistent, and without `expiration`, which would delete it, or `user_id`, which must be ours.
fn copy(message: &Message, headers: FieldTable) -> Outgoing {
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_headers(headers);
    macro_rules! keep {
        ($($get:ident => $set:ident),*) => {$(
            if let Some(value) = message.properties.$get() {
                properties = properties.$set(value.clone());
            }
        )*};
    }
    keep!(
        content_type => with_content_type,
        content_encoding => with_content_encoding,
        priority => with_priority,
        correlation_id => with_correlation_id,
        reply_to => with_reply_to,
        message_id => with_message_id,
        timestamp => with_timestamp,
        kind => with_type,
        app_id => with_app_id
    );
    Outgoing {
        body: message.body.clone(),
        properties,
    }
}

/// A message in the dead queue, put there by a worker or by the broker.
pub struct Letter {
    pub id: String,
    pub reason: String,
    pub detail: String,
    pub time: Option<String>,
    pub message: Message,
    pub(super) receipt: Receipt,
}

fn field<'a>(table: Option<&'a FieldTable>, name: &str) -> Option<&'a AMQPValue> {
    table?.inner().get(name)
}

fn text_field(table: Option<&FieldTable>, name: &str) -> Option<String> {
    Some(field(table, name)?.as_long_string()?.to_string())
}

impl Letter {
    pub(super) fn new((message, receipt): (Message, Receipt)) -> Self {
        let headers = message.properties.headers().as_ref();
        let deaths = field(headers, "x-death").and_then(AMQPValue::as_array);
        let death = deaths.and_then(|deaths| deaths.as_slice().first()?.as_field_table());
        let died = field(death, "time").and_then(AMQPValue::as_timestamp);
        let died = died.and_then(|time| Timestamp::from_second(time.try_into().ok()?).ok());
        let content_id = || {
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((&message.body, died));
            format!("{hash:016x}")
        };
        let from_broker = text_field(death, "queue")
            .map(|queue| format!("dead-lettered by the broker from {queue}"));
        Self {
            id: text_field(headers, ID).unwrap_or_else(content_id),
            reason: (text_field(headers, REASON).or(text_field(death, "reason")))
                .unwrap_or("unknown".into()),
            detail: text_field(headers, DETAIL)
                .or(from_broker)
                .unwrap_or_default(),
            time: text_field(headers, TIME).or(died.map(|time| time.to_string())),
            message,
            receipt,
        }
    }

    /// How often a quorum queue has taken it back.
    pub(super) fn returns(&self) -> i64 {
        match field(
            self.message.properties.headers().as_ref(),
            "x-delivery-count",
        ) {
            Some(AMQPValue::LongLongInt(count)) => *count,
            Some(AMQPValue::LongInt(count)) => (*count).into(),
            _ => 0,
        }
    }

    /// For the work queue, as it was before it died; for the dead queue, the same letter anew.
    pub(super) fn copy_for(&self, queue: Queue) -> Outgoing {
        let of_its_death = ["x-reject-", "x-death", "x-first-death-", "x-last-death-"];
        let wanted =
            |name: &str| queue == Queue::Dead || !of_its_death.iter().any(|p| name.starts_with(p));
        copy(
            &self.message,
            safe_headers(&self.message.properties, wanted),
        )
    }
}
