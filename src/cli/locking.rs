//! Takes a lock, for `lock run` and for the commands that must not run twice at once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use tokio_util::sync::CancellationToken;

use crate::lock::{Attempt, Claim, Guard, Lease, Locks};
use crate::settings::Settings;

pub fn describe(lease: &Lease) -> String {
    let Lease { name, fence, .. } = lease;
    let owner = lease.owner.as_deref().unwrap_or("an unnamed owner");
    let end = lease.expires_at.as_deref().unwrap_or("`lock break`");
    format!("{name} is held by {owner} until {end}, with fence {fence}")
}

pub async fn obtain(locks: Locks, claim: Claim, wait: Duration) -> anyhow::Result<Guard> {
    match locks
        .acquire(&claim, wait, &CancellationToken::new())
        .await?
    {
        Attempt::Granted(lease) if lease.is_over() => {
            bail!("the grant took longer than its lease lasts")
        }
        Attempt::Granted(lease) => Ok(Guard::new(Arc::new(locks), claim, &lease)),
        Attempt::Held(holder) => bail!("{}", describe(&holder)),
    }
}

/// Runs `job` under a lock, and cancels it if the lock is lost.
pub async fn exclusively<T>(
    name: String,
    settings: &Settings,
    job: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    // The wait below exceeds the TTL, so a rerun outlasts the lease of a job that was killed.
    const TTL: Duration = Duration::from_secs(15);
    let claim = Claim::of_this_process(format!("company-worker/{name}"), TTL);
    let guard = obtain(
        Locks::new(&settings.mongo),
        claim,
        TTL + Duration::from_secs(2),
    )
    .await?;
    let outcome = tokio::select! {
        outcome = job => outcome,
        () = guard.lost() => bail!("the lock was lost, but no data was; run this again"),
    };
    guard.release().await;
    outcome
}
