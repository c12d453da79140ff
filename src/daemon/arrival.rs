//! Gives each record of a consumer task its time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use mongodb::bson::DateTime;
use prometheus::IntCounter;
use tracing::warn;

use crate::amqp::Message;
use crate::merge::time::is_ahead;
use crate::merge::{Arrival, Record};

const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// `Times::untimed_at` moves in such steps, since each move takes a heartbeat.
const STEP_SECONDS: i64 = 10;

/// What a task's records have shown, and whether its queue is being shared.
#[derive(Default)]
pub struct Times {
    pub is_shared: AtomicBool,
    pub has_records: AtomicBool,
    /// Some record has brought a time, its own or the broker's.
    pub has_times: AtomicBool,
    /// The Unix time of the last record that brought none, or 0.
    pub untimed_at: AtomicI64,
    /// The time of the last message that was rejected, in milliseconds.
    rejected_at: AtomicI64,
}

/// Counts and logs the times that are too far ahead to be believed.
pub struct TimesAhead {
    count: IntCounter,
    logged_at: Mutex<Option<Instant>>,
}

impl Times {
    pub fn arrival(&self, message: &Message, ahead: &TimesAhead) -> Arrival {
        let sent = message
            .sent_at
            .filter(|time| ahead.believes(*time, message.received));
        let mut arrival = Arrival {
            time: sent.unwrap_or(message.received),
            is_by_worker: sent.is_none(),
            is_shared: self.is_shared.load(Relaxed),
        };
        arrival.follow(DateTime::from_millis(self.rejected_at.load(Relaxed)));
        arrival
    }

    pub fn note_reject(&self, time: DateTime) {
        self.rejected_at.store(time.timestamp_millis(), Relaxed);
    }

    pub fn give(
        &self,
        record: &mut Record,
        arrival: Arrival,
        message: &Message,
        ahead: &TimesAhead,
    ) {
        let received = message.received;
        record
            .observed_at
            .take_if(|time| !ahead.believes(*time, received));
        record.arrival = Some(arrival);
        self.has_records.store(true, Relaxed);
        // Copies of untimed messages have the worker's times, and only their order breaks the ties.
        let has_brokers_time = message.has_brokers_time && !arrival.is_by_worker;
        if record.observed_at.is_none() && !has_brokers_time {
            let step = received.timestamp_millis() / 1000 / STEP_SECONDS + 1;
            self.untimed_at.store(step * STEP_SECONDS, Relaxed);
        } else {
            self.has_times.store(true, Relaxed);
        }
    }
}

impl TimesAhead {
    pub fn new(count: IntCounter) -> Self {
        let logged_at = Mutex::default();
        Self { count, logged_at }
    }

    fn believes(&self, time: DateTime, received: DateTime) -> bool {
        if !is_ahead(time, received) {
            return true;
        }
        self.count.inc();
        let mut logged_at = self
            .logged_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            let (time, total) = (time.try_to_rfc3339_string().ok(), self.count.get());
            warn!(
                time,
                total,
                "ignoring a time more than five minutes ahead; check the sender's clock and time zone"
            );
        }
        false
    }
}
