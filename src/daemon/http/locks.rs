//! `/lock`, `/renew`, `/unlock` and `/locks`, as `docs/openapi.json` describes them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::HttpConfig;
use super::request::{Acquire, ApiError, Body, Release, Renew, millis};
use crate::lock::{self, Attempt, Claim, DEFAULT_TTL, Lease, Locks, TTLS};

const MAX_WAIT: Duration = Duration::from_mins(5);
const MAX_WAITERS: usize = 128;
/// Requests that do not wait have separate limits, so that waiters cannot block a renewal.
const MAX_OTHERS: usize = 128;

type Answer = Result<Json<Value>, ApiError>;

struct Service {
    locks: Locks,
    /// Limits concurrent calls of `/lock` with `wait_ms`.
    waiters: Arc<Semaphore>,
    /// The same for `/lock` without it, and for `/locks`.
    tries: Arc<Semaphore>,
    /// The same for `/renew` and `/unlock`.
    holders: Arc<Semaphore>,
    stop: CancellationToken,
}

pub fn routes(locks: Locks, config: HttpConfig, stop: CancellationToken) -> Router {
    // Each of the three limits is at most a quarter of the connections, leaving one for probes.
    let most = super::max_connections() / 4;
    let permits = |count: usize| Arc::new(Semaphore::new(count.min(most)));
    let service = Service {
        locks,
        waiters: permits(MAX_WAITERS),
        tries: permits(MAX_OTHERS),
        holders: permits(MAX_OTHERS),
        stop,
    };
    Router::new()
        .route("/lock", post(acquire))
        .route("/renew", post(renew))
        .route("/unlock", post(release))
        .route("/locks", get(list))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong method")
        })
        .route_layer(middleware::from_fn_with_state(Arc::new(config), authorize))
        .with_state(Arc::new(service))
}

fn enter(permits: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, ApiError> {
    let why = "too many lock requests on this replica; try again";
    permits
        .clone()
        .try_acquire_owned()
        .map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, why))
}

impl From<lock::Error> for ApiError {
    fn from(error: lock::Error) -> Self {
        let status = match error {
            lock::Error::Duplicates(_) | lock::Error::Expiring(_) | lock::Error::Foreign(_) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            lock::Error::Unknown(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

fn grant(lease: &Lease, token: &str) -> Json<Value> {
    let mut body = json!(lease);
    body["token"] = token.into();
    Json(body)
}

async fn acquire(State(service): State<Arc<Service>>, Body(request): Body<Acquire>) -> Answer {
    let can_ask_again = request.token.is_some();
    let claim = Claim {
        name: request.name.0,
        owner: request.owner.map(|owner| owner.0),
        token: request
            .token
            .map_or_else(Claim::fresh_token, |token| token.0),
        ttl: millis("ttl_ms", request.ttl_ms, TTLS)?.unwrap_or(DEFAULT_TTL),
    };
    let wait = millis("wait_ms", request.wait_ms, Duration::ZERO..=MAX_WAIT)?.unwrap_or_default();
    let permit = enter(if wait.is_zero() {
        &service.tries
    } else {
        &service.waiters
    })?;

    // A client's disconnect drops this handler. The task then stops waiting, and releases the lock
    // if it was granted under a generated token, which the client never received.
    let hung_up = service.stop.child_token();
    let _on_drop = hung_up.clone().drop_guard();
    let (reply, answer) = oneshot::channel();
    tokio::spawn(async move {
        let _permit = permit;
        let answer = match service.locks.acquire(&claim, wait, &hung_up).await {
            Ok(Attempt::Granted(lease)) => Ok(grant(&lease, &claim.token)),
            Ok(Attempt::Held(holder)) => Err(ApiError::conflict("the lock is held", json!(holder))),
            Err(error) => Err(error.into()),
        };
        if matches!(reply.send(answer), Err(Ok(_))) && !can_ask_again {
            let _ = service.locks.release(&claim.name, &claim.token).await;
        }
    });
    answer
        .await
        .map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))?
}

fn not_yours() -> ApiError {
    ApiError::conflict("this token holds no live lease on the lock", json!({}))
}

async fn renew(State(service): State<Arc<Service>>, Body(request): Body<Renew>) -> Answer {
    let (name, token) = (request.name.0, request.token.0);
    let ttl = millis("ttl_ms", request.ttl_ms, TTLS)?;
    let _permit = enter(&service.holders)?;
    let lease = service.locks.renew(&name, &token, ttl).await?;
    Ok(grant(&lease.ok_or_else(not_yours)?, &token))
}

async fn release(State(service): State<Arc<Service>>, Body(request): Body<Release>) -> Answer {
    let (name, token) = (request.name.0, request.token.0);
    let _permit = enter(&service.holders)?;
    let released = service.locks.release(&name, &token).await?;
    if !released {
        return Err(not_yours());
    }
    Ok(Json(json!({"name": name})))
}

async fn list(State(service): State<Arc<Service>>) -> Answer {
    let _permit = enter(&service.tries)?;
    Ok(Json(json!({"locks": service.locks.list().await?})))
}

/// Decides who may use the lock routes.
async fn authorize(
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
        None if may_be_web_page(&request) => {
            let why =
                "set http.token: without it, a request must have no Origin, and a loopback Host";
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

/// A browser sends `Origin` to another site, and a name that was rebound to loopback shows in `Host`.
fn may_be_web_page(request: &Request) -> bool {
    let is_loopback = |host: &HeaderValue| {
        let Ok(authority) = Authority::try_from(host.as_bytes()) else {
            return false;
        };
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let headers = request.headers();
    headers.contains_key(header::ORIGIN) || !headers.get_all(header::HOST).iter().all(is_loopback)
}

fn bearer(request: &Request) -> &[u8] {
    let value = request.headers().get(header::AUTHORIZATION);
    match value.and_then(|value| value.as_bytes().split_at_checked("Bearer ".len())) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
        _ => b"",
    }
}
