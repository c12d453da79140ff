//! Log lines about single messages, of which a flood must not fill the log.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indexmap::IndexMap;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use crate::amqp::{Reject, Trace};
use crate::merge::{Reason, Rejection};
use crate::text;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_OF_A_KIND: u64 = 5;
const MAX_KINDS: usize = 20;
const MAX_DROPPED_NAMES: usize = 100;

/// A line with all that leads to the message's producer.
macro_rules! traced {
    ($log:ident, $input:expr, $trace:expr, $($rest:tt)*) => {
        $log!(
            input = $input,
            routing_key = $trace.routing_key,
            message_id = $trace.message_id,
            app_id = $trace.app_id,
            traceparent = $trace.traceparent,
            $($rest)*
        )
    };
}

pub fn stored(input: &str, trace: &Trace) {
    traced!(debug, input, trace, "message stored");
}

/// Gives the first few rejects of each kind a line, and counts the others until `flush`.
#[derive(Default)]
pub struct RejectLog {
    /// By reason and cause, with a sample of the detail.
    kinds: IndexMap<(&'static str, String), (String, u64)>,
    flush_at: Option<Instant>,
}

impl RejectLog {
    pub fn add(&mut self, input: &str, reject: &Reject, trace: &Trace) {
        let reason = Reason::as_str(reject.rejection.reason);
        let detail = text::excerpt(&reject.rejection.detail, 300);
        let mut kind = (reason, Rejection::cause(&detail));
        if self.kinds.len() >= MAX_KINDS && !self.kinds.contains_key(&kind) {
            kind.1.clear();
        }
        let (_, count) = self.kinds.entry(kind).or_insert((detail.clone(), 0));
        *count += 1;
        self.flush_at.get_or_insert(Instant::now() + WINDOW);
        let id = reject.id.to_string();
        if *count <= LINES_OF_A_KIND {
            traced!(warn, input, trace, id, reason, detail, "message rejected");
        } else {
            traced!(debug, input, trace, id, reason, detail, "message rejected");
        }
    }

    pub fn flush_at(&self) -> Option<Instant> {
        self.flush_at
    }

    pub fn flush(&mut self, input: &str) {
        self.flush_at = None;
        for ((reason, _), (detail, total)) in self.kinds.drain(..) {
            if total > LINES_OF_A_KIND {
                let count = total - LINES_OF_A_KIND;
                warn!(
                    input,
                    count, reason, detail, "more messages were rejected alike; see `dead list`"
                );
            }
        }
    }
}

/// The names of the fields that have been dropped so far.
#[derive(Default)]
pub struct DroppedFields(Mutex<HashSet<String>>);

impl DroppedFields {
    pub fn log_once(&self, name: &str) {
        let field = &name[..name.floor_char_boundary(100)];
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.len() < MAX_DROPPED_NAMES && !seen.contains(field) {
            seen.insert(field.into());
            info!(
                field,
                "dropping a field that `extra` is off for or has no room for; give it a rule in record.merge to store it"
            );
        }
    }
}
