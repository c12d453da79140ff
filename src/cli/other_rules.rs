//! Compares a command's rules with those of the replicas.

use std::time::Duration;

use anyhow::bail;
use tokio::time::{Instant, sleep};

use super::output;
use crate::daemon::telemetry::Health;
use crate::daemon::{MissingSettings, Roster};
use crate::finding::Finding;
use crate::lock::{Heartbeat, Heartbeats, Locks, UNLISTED_LAPSE};
use crate::merge::Rules;
use crate::settings::Settings;

const REMEDY: &str =
    "give this command the replicas' record.* settings and corrections, or restart them with these";

/// Finds none if the locks collection cannot be read, which `check` reports by itself.
pub async fn heartbeats(settings: &Settings) -> Heartbeats {
    Locks::new(&settings.mongo)
        .heartbeats()
        .await
        .unwrap_or_default()
}

pub fn compare(beats: &Heartbeats, rules: &Rules, has_settings: bool) -> Option<Finding> {
    if !has_settings && beats.need_settings() {
        return Some(Finding::warn(
            "other rules",
            MissingSettings,
            "`run` and `--apply` exit 2 without them",
        ));
    }
    let ours = rules.fingerprint();
    let other = beats.other_rules(&ours, Duration::ZERO)?;
    Some(Finding::warn(
        "other rules",
        format_args!("{other}, and these are {ours}"),
        REMEDY,
    ))
}

pub fn warn(beats: &Heartbeats, rules: &Rules, has_settings: bool) {
    if let Some(Finding { detail, remedy, .. }) = compare(beats, rules, has_settings) {
        output::note(format_args!(
            "warning: {detail}; {}",
            remedy.unwrap_or_default()
        ));
    }
}

/// Runs `job` under a claim like a replica's, so that none with other rules writes meanwhile.
pub async fn with_claim<T>(
    settings: &Settings,
    job: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let roster = Roster::new(
        Heartbeat::new(&settings.mongo, &settings.rules),
        settings.has_settings,
        0,
    );
    let outcome = async {
        let began = Instant::now();
        while let Some(other) = roster.claim().await? {
            // Only a missed beat shows that an earlier release has stopped.
            if !other.is_of_earlier_release || began.elapsed() > UNLISTED_LAPSE {
                bail!(
                    "{other}, and these are {}; {REMEDY}",
                    settings.rules.fingerprint()
                );
            }
            sleep(Duration::from_secs(1)).await;
        }
        let mut health = Health::default();
        tokio::select! {
            outcome = job => outcome,
            Err(error) = roster.keep_current(health.holding("mongodb"), health.holding("rules")) => Err(error),
            () = roster.until_blocked() => bail!("a replica with other rules has started; no data was lost"),
        }
    };
    let outcome = outcome.await;
    roster.leave().await;
    outcome
}
