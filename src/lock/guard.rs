//! A lease that renews itself, and tells its holder when to stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::{Claim, Lease, Locks, TTLS};

const RENEWALS_PER_TTL: u32 = 6;
const MAX_NOTICE: Duration = Duration::from_secs(10);

/// Renews a lease in the background.
///
/// It does not stop the holder's work: the holder must await `lost`. Dropping it ends the renewals
/// but does not release the lock, which then expires.
pub struct Guard {
    locks: Arc<Locks>,
    claim: Arc<Claim>,
    pub fence: i64,
    /// When the guard was made, which is never before the grant.
    obtained: Instant,
    /// The earliest time at which the lease can end. The channel closes if a renewal is refused.
    safe_until: watch::Receiver<Instant>,
    renewing: AbortOnDropHandle<()>,
}

impl Guard {
    pub fn new(locks: Arc<Locks>, claim: Claim, lease: &Lease) -> Self {
        let claim = Arc::new(claim);
        let (extend, safe_until) = watch::channel(lease.safe_until);
        let renewing = tokio::spawn(keep_renewing(locks.clone(), claim.clone(), extend));
        Self {
            locks,
            claim,
            fence: lease.fence,
            obtained: Instant::now(),
            safe_until,
            renewing: AbortOnDropHandle::new(renewing),
        }
    }

    /// The notice period: `lost` returns this long before the lease can expire. A lock that is
    /// freed by force gives no notice.
    pub fn notice(&self) -> Duration {
        (self.claim.ttl / 3).min(MAX_NOTICE)
    }

    /// Tracks the earliest time at which the lease can end.
    pub fn safe_until(&self) -> watch::Receiver<Instant> {
        self.safe_until.clone()
    }

    /// Whether `lost` would return now.
    pub fn is_lost(&self) -> bool {
        let is_refused = self.safe_until.has_changed().is_err();
        is_refused || *self.safe_until.borrow() <= Instant::now() + self.notice()
    }

    /// Returns when the holder must stop: a renewal was refused, or none got through in time.
    pub async fn lost(&self) {
        let mut safe_until = self.safe_until();
        loop {
            let end = *safe_until.borrow_and_update();
            tokio::select! {
                biased;
                extended = safe_until.changed() => if extended.is_err() { return },
                () = sleep_until(end.checked_sub(self.notice()).unwrap_or(end)) => return,
            }
        }
    }

    /// `false` if the lease had already ended. A lease that cannot be released runs out by itself.
    pub async fn release(self) -> bool {
        self.release_after(Duration::ZERO).await
    }

    /// Like `release`, but a lease that is younger than `age` is left to run out at that age.
    pub async fn release_after(self, age: Duration) -> bool {
        self.renewing.abort();
        let was_certain = Instant::now() < *self.safe_until.borrow();
        let Claim { name, token, .. } = &*self.claim;
        let released = match age.saturating_sub(self.obtained.elapsed()) {
            Duration::ZERO => self.locks.release(name, token).await,
            rest => {
                let renewed = self.locks.renew(name, token, Some(rest.max(*TTLS.start())));
                renewed.await.map(|lease| lease.is_some())
            }
        };
        released.unwrap_or_else(|error| {
            warn!(%error, "the lock was not updated, and will expire within its TTL");
            was_certain
        })
    }
}

async fn keep_renewing(locks: Arc<Locks>, claim: Arc<Claim>, safe_until: watch::Sender<Instant>) {
    let period = claim.ttl / RENEWALS_PER_TTL;
    // The grant may have been slow to arrive, so the schedule counts from its start.
    let granted = safe_until
        .borrow()
        .checked_sub(claim.ttl)
        .unwrap_or_else(Instant::now);
    let mut ticks = interval_at(granted + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Renewals run concurrently, so that one on a hung connection does not delay the next.
    let mut renewals = JoinSet::new();
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let (locks, claim) = (locks.clone(), claim.clone());
                renewals.spawn(async move { locks.renew(&claim.name, &claim.token, None).await });
            }
            Some(Ok(renewed)) = renewals.join_next() => match renewed {
                Ok(Some(lease)) => safe_until.send_modify(|end| *end = lease.safe_until.max(*end)),
                Ok(None) => return,
                Err(error) => warn!(%error, "a lock renewal failed"),
            },
        }
    }
}
