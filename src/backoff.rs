//! Exponential backoff with jitter, shared by all retry loops.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Jitter can double a delay, and retries must stay under 5 s apart.
const MAX_DELAY: Duration = Duration::from_secs(2);

pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn new() -> Self {
        Self::up_to(MAX_DELAY)
    }

    pub fn up_to(max_delay: Duration) -> Self {
        let schedule = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(max_delay)
            .with_jitter()
            .without_max_times();
        Self(schedule.build())
    }

    /// The delay after `failures` consecutive failures.
    pub fn after(failures: u32) -> Duration {
        // The delay is at its maximum by the tenth failure.
        let steps = failures.clamp(1, 10) as usize - 1;
        Self::new().0.nth(steps).unwrap_or(MAX_DELAY)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or(MAX_DELAY)).await;
    }
}
