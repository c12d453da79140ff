//! The form of a dead letter.

use jiff::Timestamp;
use lapin::BasicProperties;
use lapin::types::generation::gen_field_table;
use lapin::types::{AMQPValue, FieldTable};
use uuid::Uuid;

use super::publisher::PERSISTENT;
use super::{Message, Outgoing};
use crate::record::{Rejection, text};

pub(super) const ID: &str = "x-reject-id";
pub(super) const REASON: &str = "x-reject-reason";
pub(super) const DETAIL: &str = "x-reject-detail";
pub(super) const TIME: &str = "x-reject-time";

/// They would route copies elsewhere, or describe a queue that the message has left.
const UNSAFE_HEADERS: [&str; 4] = ["CC", "BCC", "x-delivery-count", "x-acquired-count"];
/// All properties must fit one frame, 128 KiB by default, or the broker closes the connection.
const MAX_HEADER_BYTES: usize = 64 * 1024;
const MAX_DETAIL_BYTES: usize = 1000;

pub fn dead_letter(message: Message, rejection: &Rejection) -> Outgoing {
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

pub(super) fn safe_headers(
    properties: &BasicProperties,
    wanted: impl Fn(&str) -> bool,
) -> FieldTable {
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
pub(super) fn copy(message: Message, headers: FieldTable) -> Outgoing {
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
        body: message.body,
        properties,
    }
}
