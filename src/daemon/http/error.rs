use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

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
