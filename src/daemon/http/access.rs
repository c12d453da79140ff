//! Who may use the lock routes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use secrecy::ExposeSecret;
use subtle::ConstantTimeEq;

use super::{ApiError, HttpConfig};

pub async fn authorize(
    State(config): State<Arc<HttpConfig>>,
    request: Request,
    next: Next,
) -> Response {
    let is_local = config
        .listen
        .is_some_and(|address| address.ip().is_loopback());
    match config.token() {
        None if !is_local => {
            let why = "set http.token: the lock routes are closed while listening beyond loopback";
            ApiError::new(StatusCode::FORBIDDEN, why).into_response()
        }
        Some(token) if !bool::from(bearer(&request).ct_eq(token.expose_secret().as_bytes())) => {
            let error = ApiError::new(
                StatusCode::UNAUTHORIZED,
                "send http.token as a bearer token",
            );
            ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
        }
        _ => next.run(request).await,
    }
}

fn bearer(request: &Request) -> &[u8] {
    let value = request.headers().get(header::AUTHORIZATION);
    match value.and_then(|value| value.as_bytes().split_at_checked("Bearer ".len())) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
        _ => b"",
    }
}
