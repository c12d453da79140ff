//! The bodies of lock requests, and of the errors that answer them.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::lock::{self, MAX_TEXT_BYTES, OWN_PREFIX};

const MAX_BODY_BYTES: usize = 4096;
const BODY_DEADLINE: Duration = Duration::from_secs(10);

// Unknown fields are refused, so that a misspelt `ttl_ms` does not pass for the default.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acquire {
    pub name: Name,
    pub token: Option<Text>,
    pub owner: Option<Text>,
    pub ttl_ms: Option<u64>,
    pub wait_ms: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renew {
    pub name: Name,
    pub token: Text,
    pub ttl_ms: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub name: Name,
    pub token: Text,
}

#[derive(Deserialize)]
#[serde(try_from = "Text")]
pub struct Name(pub String);

impl TryFrom<Text> for Name {
    type Error = String;

    fn try_from(Text(name): Text) -> Result<Self, String> {
        if name.starts_with(OWN_PREFIX) {
            return Err(format!(
                "names that start with {OWN_PREFIX} are the worker's own"
            ));
        }
        Ok(Self(name))
    }
}

/// An owner or a token.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Text(pub String);

impl TryFrom<String> for Text {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let why =
            || format!("must be text of 1 to {MAX_TEXT_BYTES} bytes, with no control character");
        lock::is_usable(&text).then_some(Self(text)).ok_or_else(why)
    }
}

pub fn millis(
    field: &str,
    value: Option<u64>,
    range: RangeInclusive<Duration>,
) -> Result<Option<Duration>, ApiError> {
    match value.map(Duration::from_millis) {
        Some(duration) if !range.contains(&duration) => {
            let (min, max) = (range.start().as_millis(), range.end().as_millis());
            Err(bad(format!(
                "`{field}` must be a whole number from {min} to {max}"
            )))
        }
        duration => Ok(duration),
    }
}

fn bad(why: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, why)
}

/// Extracts a JSON object whatever the content type, since `curl -d` labels its body as a form.
pub struct Body<T>(pub T);

pub trait LockRequest: DeserializeOwned {
    /// Fields of a grant that are ignored, so that a client can send a grant back whole.
    const IGNORED: &[&str] = &["owner", "fence", "expires_at", "remaining_ms"];
}

impl LockRequest for Acquire {
    const IGNORED: &[&str] = &["fence", "expires_at", "remaining_ms"];
}
impl LockRequest for Renew {}
impl LockRequest for Release {}

impl<S: Sync, T: LockRequest> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES);
        let body = (tokio::time::timeout(BODY_DEADLINE, body).await)
            .map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive"))?
            .map_err(|_| {
                let why = format!("the body is over {MAX_BODY_BYTES} bytes, or cut short");
                ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why)
            })?;
        let mut fields: Map<_, _> = serde_json::from_slice(&body)
            .map_err(|error| bad(format!("the body is not a JSON object: {error}")))?;
        fields.retain(|name, _| !T::IGNORED.contains(&name.as_str()));
        serde_path_to_error::deserialize(Value::from(fields))
            .map(Self)
            .map_err(bad)
    }
}

/// An error response, whose JSON body has an `error` field.
pub struct ApiError(StatusCode, Value);

impl ApiError {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        Self(status, json!({"error": why.to_string()}))
    }

    pub fn conflict(why: &str, mut facts: Value) -> Self {
        facts["error"] = why.into();
        Self(StatusCode::CONFLICT, facts)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}
