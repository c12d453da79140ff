//! Real servers, the real binary, and ways to break them.

mod load;
mod no_pipelines;
mod openapi;
mod process;
mod proxy;
mod scene;
mod servers;

use std::time::{Duration, Instant};

pub use load::Load;
pub use openapi::OPENAPI;
pub use process::{Output, Process};
pub use proxy::Proxy;
pub use scene::{Scene, shared_ports};
#[allow(unused_imports, reason = "only the soak needs `initiate`")]
pub use servers::{Mongod, Rabbit, amqp_url, control_shared, free_port, initiate};

/// What the docs allow readiness and recovery.
pub const PROMPTLY: Duration = Duration::from_secs(15);

/// Waits for a condition. The limit only keeps a failing test from hanging.
pub async fn until(what: &str, condition: impl AsyncFnMut() -> bool) {
    within(Duration::from_secs(120), what, condition).await;
}

pub async fn within(limit: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < limit, "not within {limit:?}: {what}");
        let pause =
            (start.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(200));
        tokio::time::sleep(pause).await;
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}
