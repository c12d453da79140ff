//! The `type` of a field in `record.merge`.

pub mod number;
pub mod time;
mod time_text;

use std::sync::Arc;

use mongodb::bson::{DateTime, RawBson, RawBsonRef};

pub use self::number::integer;

use self::time::{Calendar, Use};
use crate::text;

#[derive(Clone)]
pub enum ValueType {
    Date(Arc<Calendar>),
    /// With `record.thousands_separator`.
    Number(Option<char>),
}

impl ValueType {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Date(calendar) if calendar.is_of_days => "day",
            Self::Date(_) => "date",
            Self::Number(_) => "number",
        }
    }

    fn includes(&self, value: RawBsonRef) -> bool {
        use RawBsonRef::{Decimal128, Double, Int32, Int64};
        match self {
            Self::Date(_) => value.as_datetime().is_some(),
            Self::Number(_) => matches!(value, Int32(_) | Int64(_) | Double(_) | Decimal128(_)),
        }
    }

    /// Whether clean text stands for no value under any type: dashes, or MySQL's zero date.
    pub fn is_blank(text: &str) -> bool {
        text::is_dashes(text) || matches!(text, "0000-00-00" | "0000-00-00 00:00:00")
    }

    /// An error completes a sentence that starts with the field's name.
    pub fn parse(&self, text: &str) -> Result<RawBson, String> {
        let text = text.trim_matches(text::is_padding);
        match self {
            Self::Date(calendar) => {
                Ok(DateTime::from_millis(calendar.cut(calendar.text(text, Use::Date)?)).into())
            }
            Self::Number(separator) => number::read(text, *separator),
        }
    }

    /// A stored value as this type, if it is one or plainly converts.
    pub fn convert(&self, stored: RawBsonRef) -> Option<RawBson> {
        match (self, stored) {
            _ if self.includes(stored) => Some(stored.into()),
            (_, RawBsonRef::String(text)) => self.parse(text).ok(),
            (Self::Date(calendar), RawBsonRef::Document(wrapper))
                if wrapper.iter().count() == 1 =>
            {
                let time = wrapper
                    .get_str("$date")
                    .ok()?
                    .trim_matches(text::is_padding);
                Some(DateTime::from_millis(calendar.built_in(time, Use::Date).ok()?).into())
            }
            _ => None,
        }
    }
}
