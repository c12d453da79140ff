//! Reads times from JSON. An error completes a sentence that starts with the field's name.

use mongodb::bson::DateTime;

use super::Json;
use super::json::unmarked;
use crate::merge::time::{self, Calendar, DAY_MILLIS, Use};
use crate::text;

/// An `observed_at`, cut to milliseconds.
pub fn stamp(value: &Json, calendar: &Calendar) -> Result<DateTime, String> {
    let time = read(value, calendar, Use::Stamp)?;
    let millis = time.timestamp_millis();
    if millis > DateTime::now().timestamp_millis() + DAY_MILLIS {
        let time = time::rfc_3339(millis).unwrap_or_default();
        return Err(format!("is more than a day ahead: {time}"));
    }
    Ok(time)
}

pub fn read(value: &Json, calendar: &Calendar, purpose: Use) -> Result<DateTime, String> {
    let millis = match value {
        Json::Number(number) => Some(calendar.number(number.as_f64().unwrap_or(0.0), purpose)?),
        Json::String(time) => Some(calendar.text(&text::clean(unmarked(time)), purpose)?),
        _ => match (value.field("$date"), value.at("$date.$numberLong")) {
            (Some(Json::String(time)), _) => Some(calendar.built_in(time, purpose)?),
            (Some(Json::Number(millis)), _) => millis.as_i64(),
            (_, Some(Json::String(digits))) => digits.parse().ok(),
            _ => None,
        },
    };
    let millis = millis.filter(|millis| time::is_in_range(*millis));
    millis
        .map(|millis| DateTime::from_millis(calendar.cut(millis)))
        .ok_or_else(|| {
            let found = text::excerpt(&value.to_string(), 60);
            format!("must be an RFC 3339 time, {{\"$date\": ...}} or a Unix time, not {found}")
        })
}
