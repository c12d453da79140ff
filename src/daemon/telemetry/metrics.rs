//! Every exported metric. Label values are fixed words or come from the settings, never text from a message.

use std::sync::Arc;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder, exponential_buckets,
};

use crate::lock::Role;

pub struct Metrics {
    registry: Registry,
    ready: IntGauge,
    in_flight: IntGauge,
    acked: IntCounter,
    rejected: IntCounterVec,
    reasons: Vec<&'static str>,
    acked_by_input: IntCounterVec,
    rejected_by_input: IntCounterVec,
    field_values: IntCounterVec,
    depths: IntGaugeVec,
    roles: IntGaugeVec,
    pub times_ahead: IntCounter,
    pub waiting: IntGauge,
    pub inserted: IntCounter,
    pub updated: IntCounter,
    pub unchanged: IntCounter,
    pub blocked: IntCounter,
    pub dropped_fields: IntCounter,
    pub races: IntCounter,
    pub retries: IntCounter,
    pub reconnects: IntCounter,
    pub batch_size: Histogram,
    pub write_seconds: Histogram,
    pub delivery_seconds: Histogram,
}

/// The metrics of one input. Its counters also add to the totals for all inputs.
pub struct InputMetrics {
    name: String,
    totals: Arc<Metrics>,
    acked: IntCounter,
    pub work_depth: IntGauge,
    pub dead_depth: IntGauge,
}

impl InputMetrics {
    /// One for each of the input's tasks.
    pub fn set_roles(&self, roles: &[Role]) {
        for role in Role::ALL {
            let count = roles.iter().filter(|other| **other == role).count();
            let gauge = self
                .totals
                .roles
                .with_label_values(&[&self.name, role.as_str()]);
            gauge.set(count as i64);
        }
    }

    pub fn count_acks(&self, count: u64) {
        self.acked.inc_by(count);
        self.totals.acked.inc_by(count);
    }

    pub fn count_reject(&self, reason: &str) {
        let by_input = &self.totals.rejected_by_input;
        by_input.with_label_values(&[&self.name, reason]).inc();
        self.totals.rejected.with_label_values(&[reason]).inc();
    }
}

/// Counts one message as in flight until it is dropped.
pub struct InFlight(IntGauge);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    /// Each reason is exported from the start, so that its first rejection shows as an increase.
    pub fn new(reasons: &[&'static str]) -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("company_worker".into()), None)?;
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let counters = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name, help, first, count| {
            let buckets = exponential_buckets(first, 2.0, count)?;
            let options = HistogramOpts::new(name, help).buckets(buckets);
            register(&registry, Histogram::with_opts(options))
        };

        let rejected = counters(
            "messages_rejected_total",
            "Messages moved to the dead queue.",
            &["reason"],
        )?;
        for reason in reasons {
            rejected.with_label_values(&[reason]);
        }
        let records = counters(
            "records_total",
            "Records stored, by effect. One that shares a write with an earlier record of its key counts as updated.",
            &["outcome"],
        )?;
        let roles = Opts::new("input_role", "The consumer tasks of an input in each role.");
        let depths = Opts::new(
            "queue_messages",
            "Messages in a work or dead queue that no consumer holds, read every 5 s.",
        );
        Ok(Self {
            ready: gauge("ready", "1 while subscribed and able to write, else 0.")?,
            in_flight: gauge("messages_in_flight", "Messages delivered and not acked.")?,
            acked: counter("messages_acked_total", "Messages acked, rejects included.")?,
            rejected,
            reasons: reasons.into(),
            acked_by_input: counters(
                "input_messages_acked_total",
                "Messages acked, by input.",
                &["input"],
            )?,
            rejected_by_input: counters(
                "input_messages_rejected_total",
                "Messages moved to a dead queue, by input.",
                &["input", "reason"],
            )?,
            field_values: counters(
                "field_values_total",
                "Records in which a field was present, absent or invalid. Of a rejected message, only the field at fault counts.",
                &["input", "field", "outcome"],
            )?,
            depths: register(&registry, IntGaugeVec::new(depths, &["input", "queue"]))?,
            roles: register(&registry, IntGaugeVec::new(roles, &["input", "role"]))?,
            times_ahead: counter(
                "times_ahead_total",
                "Times ignored for being over five minutes ahead.",
            )?,
            waiting: gauge(
                "records_waiting",
                "Records held after an error from MongoDB.",
            )?,
            inserted: records.with_label_values(&["inserted"]),
            updated: records.with_label_values(&["updated"]),
            unchanged: records.with_label_values(&["unchanged"]),
            blocked: counter(
                "records_blocked_total",
                "Records whose names the corrections block.",
            )?,
            dropped_fields: counter(
                "fields_dropped_total",
                "Fields with no rule that were not stored under extra.",
            )?,
            races: counter(
                "duplicate_key_races_total",
                "Inserts that met a duplicate key and were merged instead, which is harmless.",
            )?,
            retries: counter("retries_total", "Writes and dead letters tried again.")?,
            reconnects: counter("reconnects_total", "Subscriptions made after a loss.")?,
            batch_size: histogram("batch_size", "Records in a batch.", 1.0, 14)?,
            write_seconds: histogram(
                "write_duration_seconds",
                "Time of one try at a batch.",
                0.001,
                17,
            )?,
            delivery_seconds: histogram(
                "delivery_to_ack_seconds",
                "Time from a message's delivery to its ack.",
                0.001,
                17,
            )?,
            registry,
        })
    }

    pub fn export_rules(&self, fingerprint: &str) -> prometheus::Result<()> {
        let options = Opts::new("rules_info", "Always 1, with the fingerprint of the rules.");
        let info = IntGauge::with_opts(options.const_label("fingerprint", fingerprint));
        register(&self.registry, info).map(|info| info.set(1))
    }

    pub fn of_input(self: &Arc<Self>, name: &str) -> InputMetrics {
        for reason in &self.reasons {
            self.rejected_by_input.with_label_values(&[name, reason]);
        }
        InputMetrics {
            name: name.into(),
            totals: self.clone(),
            acked: self.acked_by_input.with_label_values(&[name]),
            work_depth: self.depths.with_label_values(&[name, "work"]),
            dead_depth: self.depths.with_label_values(&[name, "dead"]),
        }
    }

    pub fn field_values(&self, input: &str, field: &str, outcome: &str) -> IntCounter {
        self.field_values
            .with_label_values(&[input, field, outcome])
    }

    pub fn track_in_flight(&self) -> InFlight {
        self.in_flight.inc();
        InFlight(self.in_flight.clone())
    }

    pub fn render(&self, ready: bool) -> prometheus::Result<String> {
        self.ready.set(ready.into());
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
