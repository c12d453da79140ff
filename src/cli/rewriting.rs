//! What `dedupe` and `retract` share: their lock, their progress bar and the report of a run.

use indicatif::ProgressBar;
use itertools::Itertools;
use serde_json::{Value, json};

use super::lock::exclusively;
use super::other_rules::with_claim;
use super::output;
use crate::settings::Settings;
use crate::store::Store;
use crate::tools::repair::{Backup, Progress};

impl Progress for ProgressBar {
    fn begin(&mut self, stage: &'static str, documents: Option<u64>) {
        *self = output::progress(documents).with_message(stage);
        if self.is_hidden() {
            output::note(stage);
        }
    }

    fn advance(&mut self, documents: u64) {
        self.inc(documents);
    }
}

/// A backup must be durable before its document changes, whatever `mongo.url` says.
pub fn store(settings: &Settings) -> Store {
    Store::new(
        settings.mongo.with_majority_writes(),
        settings.rules.clone(),
    )
}

/// What a run has written, even if it then failed.
pub struct RunReport {
    pub json: Value,
    pub lines: Vec<String>,
}

/// Runs `job` while no other `dedupe --apply` or `retract --apply` does.
pub async fn apply<T>(
    settings: &Settings,
    job: impl AsyncFnOnce(&mut Backup, &mut ProgressBar) -> anyhow::Result<T>,
) -> (anyhow::Result<T>, RunReport) {
    let collection = &settings.mongo.collection;
    let (mut backup, mut bar) = (Backup::of(collection), ProgressBar::hidden());
    let job = job(&mut backup, &mut bar);
    let job = exclusively(format!("dedupe/{collection}"), settings, job);
    let outcome = with_claim(settings, job).await;
    let (changed, removed, collections) = (backup.changed, backup.removed, backup.collections);
    let copies = if collections.is_empty() {
        "none".into()
    } else {
        collections.iter().join(", ")
    };
    let report = RunReport {
        json: json!({"changed": changed, "removed": removed, "backups": collections}),
        lines: vec![
            format!("changed       {changed}"),
            format!("removed       {removed}"),
            format!("backups       {copies}"),
        ],
    };
    (outcome, report)
}
