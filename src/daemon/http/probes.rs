//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio_util::sync::CancellationToken;

use crate::daemon::telemetry::{Health, Metrics};

struct Probes {
    health: Health,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
}

impl Probes {
    fn causes(&self) -> Vec<String> {
        let mut causes = self.health.causes();
        if self.stop.is_cancelled() {
            causes.push("draining".into());
        }
        causes
    }
}

pub fn routes(health: Health, metrics: Arc<Metrics>, stop: CancellationToken) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(exposition))
        .with_state(Arc::new(Probes {
            health,
            metrics,
            stop,
        }))
}

async fn readiness(State(probes): State<Arc<Probes>>) -> (StatusCode, String) {
    match probes.causes().as_slice() {
        [] => (StatusCode::OK, "ready\n".into()),
        causes => (StatusCode::SERVICE_UNAVAILABLE, causes.join("\n") + "\n"),
    }
}

async fn exposition(State(probes): State<Arc<Probes>>) -> impl IntoResponse {
    match probes.metrics.render(probes.causes().is_empty()) {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    }
}
