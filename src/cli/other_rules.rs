//! Warns of replicas whose rules differ from a command's own.

use std::time::Duration;

use itertools::Itertools;

use super::output;
use crate::finding::Finding;
use crate::lock::Locks;
use crate::merge::Rules;
use crate::settings::Settings;

/// The fingerprints of the rules that replicas ran with in the last minute, each with the time
/// since it was last seen.
pub struct ReplicaRules(Vec<(String, Duration)>);

impl ReplicaRules {
    /// Finds none if the locks collection cannot be read, which `check` reports by itself.
    pub async fn find(settings: &Settings) -> Self {
        let found = Locks::new(&settings.mongo).recent_fingerprints().await;
        Self(found.unwrap_or_default())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn compare(&self, rules: &Rules) -> Option<Finding> {
        let ours = rules.fingerprint();
        let others = self
            .0
            .iter()
            .filter(|(other, _)| *other != ours)
            .map(|(other, age)| format!("{other}, seen {} s ago", age.as_secs()))
            .join("; ");
        if others.is_empty() {
            return None;
        }
        Some(Finding::warn(
            "other rules",
            format_args!("a replica has run with other rules ({others}) than these ({ours})"),
            "unless it has stopped, give every replica and this command the same record.* settings \
             and corrections",
        ))
    }

    pub fn warn(&self, rules: &Rules) {
        if let Some(Finding { detail, remedy, .. }) = self.compare(rules) {
            output::note(format_args!(
                "warning: {detail}; {}",
                remedy.unwrap_or_default()
            ));
        }
    }
}
