//! The `worker.*` settings.

use std::time::Duration;

use serde::Deserialize;

use crate::config::{self, within};

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkerSettings {
    pub consumers: usize,
    pub batch_size: usize,
    pub prefetch: u16,
    #[serde(deserialize_with = "config::duration")]
    pub drain_timeout: Duration,
    pub max_message_bytes: usize,
}

impl Default for WorkerSettings {
    fn default() -> Self {
        Self {
            consumers: 1,
            batch_size: 500,
            prefetch: 2000,
            drain_timeout: Duration::from_secs(25),
            max_message_bytes: 1 << 20,
        }
    }
}

impl WorkerSettings {
    pub fn check(self) -> anyhow::Result<Self> {
        within("worker.consumers", self.consumers, 1, 256)?;
        // The keys of a batch go into one query, which has 16 MiB at most.
        within("worker.batch_size", self.batch_size, 1, 10_000)?;
        within("worker.prefetch", self.prefetch, 1, u16::MAX)?;
        within(
            "worker.max_message_bytes",
            self.max_message_bytes,
            1,
            512 << 20,
        )?;
        Ok(self)
    }
}
