//! Reports what the records of one input hold, in `field_values_total` and in the log.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus::IntCounter;
use tracing::warn;

use super::Mapping;
use super::tally::{Presence, RECORDS_TO_JUDGE_PATHS, Tally};
use crate::record::Rules;
use crate::telemetry::Metrics;

/// A field's skipped values get at most one line of the log in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct Watch {
    input: String,
    /// The stored fields, in the order of `Mapping::all`.
    fields: Vec<WatchedField>,
    /// The sum of the first records, until there are enough to judge the paths by.
    first: Mutex<Tally>,
    has_judged_paths: AtomicBool,
}

struct WatchedField {
    name: String,
    counters: [IntCounter; 3],
    logged_at: Mutex<Option<Instant>>,
}

impl Watch {
    pub fn new(input: &str, metrics: &Metrics, rules: &Rules) -> Self {
        let table = rules.table.iter().map(|field| field.path.as_str());
        let field = |name: &str| WatchedField {
            name: name.into(),
            counters: Presence::NAMES.map(|outcome| metrics.field_values(input, name, outcome)),
            logged_at: Mutex::default(),
        };
        let names = rules.key.iter().map(String::as_str).chain(table);
        Self {
            input: input.into(),
            fields: names.map(field).collect(),
            first: Tally::new(&Mapping::identity(rules)).into(),
            has_judged_paths: false.into(),
        }
    }

    pub fn count(&self, tally: &Tally) {
        for (field, tally) in self.fields.iter().zip(&tally.fields) {
            for (counter, count) in field.counters.iter().zip(tally.counts) {
                if count > 0 {
                    counter.inc_by(count);
                }
            }
            if let Some(detail) = &tally.skipped {
                self.log_skipped(field, detail);
            }
        }
    }

    fn log_skipped(&self, field: &WatchedField, detail: &str) {
        let mut last = (field.logged_at.lock()).unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
            *last = Some(Instant::now());
            let total = field.counters[Presence::Invalid as usize].get();
            let (input, field) = (&self.input, &field.name);
            warn!(input, field, detail, total, "skipped an invalid value");
        }
    }

    /// Warns once of the paths that match nothing.
    pub fn judge_paths(&self, tally: &Tally, mapping: &Mapping, rules: &Rules) {
        if self.has_judged_paths.load(Relaxed) {
            return;
        }
        let mut first = self.first.lock().unwrap_or_else(PoisonError::into_inner);
        first.add(tally);
        if first.records >= RECORDS_TO_JUDGE_PATHS && !self.has_judged_paths.swap(true, Relaxed) {
            for (_, warning) in first.unmatched(mapping, rules) {
                warn!(input = self.input, "{warning}");
            }
        }
    }
}
