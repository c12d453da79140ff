//! The `worker.*` settings.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use serde::Deserialize;

use super::budget::Budget;
use crate::amqp::Spool;
use crate::setting_types::{self, within};
use crate::store::is_outage;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkerSettings {
    /// Consumer tasks for each input, each with its own connection.
    pub consumers: usize,
    /// The most records in one write.
    pub batch_size: Option<usize>,
    /// The most unacked messages that one consumer task holds.
    pub prefetch: Option<u16>,
    /// How long a stop signal may take to finish what was delivered.
    #[serde(deserialize_with = "setting_types::duration")]
    pub drain_timeout: Duration,
    /// The largest body, before and after inflating.
    pub max_message_bytes: usize,
    /// The most disk that held messages may take, once their share of memory is used up.
    pub max_spool_bytes: u64,
    /// How long a record that fails with an unknown error is tried before it can be refused.
    #[serde(deserialize_with = "setting_types::duration")]
    pub stuck_after: Duration,
    /// Further MongoDB error codes that refuse a record at once.
    #[serde(deserialize_with = "setting_types::integers")]
    pub permanent_codes: Vec<i32>,
}

impl Default for WorkerSettings {
    fn default() -> Self {
        Self {
            consumers: 1,
            batch_size: None,
            prefetch: None,
            drain_timeout: Duration::from_secs(25),
            max_message_bytes: 1 << 20,
            max_spool_bytes: 4 << 30,
            stuck_after: Duration::from_secs(30),
            permanent_codes: Vec::new(),
        }
    }
}

impl WorkerSettings {
    pub fn validate(self) -> anyhow::Result<Self> {
        within("worker.consumers", self.consumers, 1, 256)?;
        // The keys of a batch go into one query, which has 16 MiB at most.
        within("worker.batch_size", self.batch_size(false), 1, 10_000)?;
        within("worker.prefetch", self.prefetch(false, 1), 1, u16::MAX)?;
        within(
            "worker.max_message_bytes",
            self.max_message_bytes,
            1,
            512 << 20,
        )?;
        if let Some(code) = self.permanent_codes.iter().find(|c| is_outage(**c)) {
            bail!("worker.permanent_codes: {code} is a fault of the server, and never of a record");
        }
        Ok(self)
    }

    /// Far from MongoDB, a write takes about as long whatever its size.
    pub fn batch_size(&self, is_far: bool) -> usize {
        self.batch_size.unwrap_or(if is_far { 2000 } else { 500 })
    }

    /// Far from MongoDB, messages stay unacked for longer. The tasks of all `inputs` share what is
    /// added for that, so that memory does not grow with their number.
    pub fn prefetch(&self, is_far: bool, inputs: usize) -> u16 {
        let added = if is_far {
            14_000 / (inputs * self.consumers)
        } else {
            0
        };
        self.prefetch.unwrap_or(2000 + added as u16)
    }

    pub fn spool(&self) -> Arc<Spool> {
        Arc::new(Spool::new(Budget::DEFAULT.messages, self.max_spool_bytes))
    }
}
