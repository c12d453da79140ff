//! Reports what the records of one input hold, in `field_values_total` and in the log.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus::IntCounter;
use tracing::warn;

use crate::daemon::telemetry::Metrics;
use crate::decode::tally::{Presence, RECORDS_TO_JUDGE_PATHS, Tally};
use crate::decode::{Mapping, Watch};
use crate::merge::Rules;

/// A field's skipped values get at most one line of the log in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct FieldWatch {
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

impl FieldWatch {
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

    fn log_skipped(&self, field: &WatchedField, detail: &str) {
        let mut last = field
            .logged_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
            *last = Some(Instant::now());
            let total = field.counters[Presence::Invalid as usize].get();
            let (input, field) = (&self.input, &field.name);
            warn!(input, field, detail, total, "skipped an invalid value");
        }
    }
}

impl Watch for FieldWatch {
    fn count(&self, tally: &Tally) {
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

    fn judge_paths(&self, tally: &Tally, mapping: &Mapping, rules: &Rules) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode::{Decoder, Envelope, Labels};
    use crate::merge::RecordSettings;

    #[test]
    fn records_that_are_not_kept_are_read_again_and_counted_once() {
        let metrics = Metrics::new(&[]).unwrap();
        let rules = RecordSettings::default().validate().unwrap();
        let watch = FieldWatch::new("site", &metrics, &rules);
        let mapping = Mapping::identity(&rules);
        let decoder = Decoder::new(rules, mapping, 1000).watched_by(watch);
        let bytes = br#"[{"name": "a", "abbs": "A"}, {"name": "b"}]"#;
        let body = decoder.parse(bytes, Labels::default(), usize::MAX).unwrap();
        let mut first = decoder
            .validate(&body, Envelope::default(), 1, |_| ())
            .unwrap();
        assert_eq!((first.records.len(), first.count), (1, 2));
        let rest = decoder.records_from(first.rest.unwrap(), &body, Envelope::default());
        first.records.extend(rest.map(Result::unwrap));
        let names = first.records.iter().map(|record| &record.key[0]);
        assert!(names.eq(["a", "b"]));
        let count = |outcome| metrics.field_values("site", "abbs", outcome).get();
        assert_eq!(Presence::NAMES.map(count), [1, 1, 0]);
    }
}
