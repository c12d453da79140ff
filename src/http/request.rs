//! Reads and checks the bodies of lock requests.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::Refusal;
use crate::lock::MAX_TEXT_BYTES;

const MAX_BODY_BYTES: usize = 4096;
const BODY_DEADLINE: Duration = Duration::from_secs(10);

/// A JSON object under any content type, since `curl -d` sends another.
pub struct Fields(Map<String, Value>);

fn bad(why: impl ToString) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, why)
}

impl<S: Sync> FromRequest<S> for Fields {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES);
        let body = (tokio::time::timeout(BODY_DEADLINE, body).await)
            .map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive"))?
            .map_err(|_| {
                let why = format!("the body is over {MAX_BODY_BYTES} bytes, or cut short");
                Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, why)
            })?;
        match serde_json::from_slice(&body) {
            Ok(Value::Object(fields)) => Ok(Self(fields)),
            Ok(_) => Err(bad("the body must be a JSON object")),
            Err(error) => Err(bad(format!("the body is not JSON: {error}"))),
        }
    }
}

impl Fields {
    fn take(&mut self, field: &str) -> Option<Value> {
        self.0.remove(field).filter(|value| !value.is_null())
    }

    pub fn text(&mut self, field: &str) -> Result<Option<String>, Refusal> {
        match self.take(field) {
            None => Ok(None),
            Some(Value::String(text)) if crate::lock::is_usable(&text) => Ok(Some(text)),
            Some(_) => Err(bad(format!(
                "`{field}` must be text of 1 to {MAX_TEXT_BYTES} bytes, with no control character"
            ))),
        }
    }

    pub fn required(&mut self, field: &str) -> Result<String, Refusal> {
        self.text(field)?
            .ok_or_else(|| bad(format!("`{field}` is missing")))
    }

    pub fn millis(
        &mut self,
        field: &str,
        range: RangeInclusive<Duration>,
    ) -> Result<Option<Duration>, Refusal> {
        let check = |value: Value| {
            let duration = value.as_u64().map(Duration::from_millis);
            duration
                .filter(|duration| range.contains(duration))
                .ok_or_else(|| {
                    let (min, max) = (range.start().as_millis(), range.end().as_millis());
                    bad(format!(
                        "`{field}` must be a whole number from {min} to {max}"
                    ))
                })
        };
        self.take(field).map(check).transpose()
    }

    /// A misspelt `ttl_ms` must not pass for the default. A grant's own fields may be sent back.
    pub fn finish(self) -> Result<(), Refusal> {
        let of_a_grant = ["owner", "fence", "expires_at", "remaining_ms"];
        match self
            .0
            .keys()
            .find(|field| !of_a_grant.contains(&field.as_str()))
        {
            Some(field) => Err(bad(format!("`{field}` is not a field of this request"))),
            None => Ok(()),
        }
    }
}
