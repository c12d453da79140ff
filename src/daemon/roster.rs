//! What this replica's tasks do, and what it has last read of the other replicas.
//!
//! It also keeps the claim, without which nothing is written. A replica first says that it claims
//! the collection for its rules, and then looks for a claim with others. So of two that ask at once,
//! at least one sees the other and waits.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::telemetry::Condition;
use crate::lock::{
    BEAT_INTERVAL, Heartbeat, Heartbeats, LAPSE, OtherRules, Replica, Role, Task, UNLISTED_LAPSE,
};
use crate::mongo;

const READ_INTERVAL: Duration = Duration::from_secs(1);
/// How old what was read may be when a task takes a turn by it.
pub const CURRENT_FOR: Duration = Duration::from_secs(3);
/// Tasks that change at about the same time share a beat.
const GATHER: Duration = Duration::from_millis(50);

/// A claim ends well before the others see it lapse, so that a write under way can end too.
const CLAIM_LASTS: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error(
    "this collection was last written with rules other than the defaults, and there is neither a settings \
     file nor a record.* setting; pass the settings with --config, or an empty file to mean the defaults"
)]
pub struct MissingSettings;

#[derive(Clone, Copy, PartialEq)]
enum Claim {
    None,
    /// A replica with other rules is consuming.
    Blocked,
    Asked,
    /// It was last renewed then.
    Held(Instant),
}

impl Claim {
    fn is_held(&self) -> bool {
        matches!(self, Self::Held(renewed) if renewed.elapsed() < CLAIM_LASTS)
    }
}

pub struct Roster {
    heartbeat: Heartbeat,
    has_settings: bool,
    claim: watch::Sender<Claim>,
    /// For each consumer task. `None` while it cannot take a turn.
    tasks: watch::Sender<Vec<Option<Task>>>,
    others: Mutex<(Vec<Replica>, Instant)>,
    /// The last long gap between two reads, and its end.
    outage: Mutex<Option<(Duration, Instant)>>,
    /// When the last read ended, whether or not it succeeded.
    tried_at: watch::Sender<Option<Instant>>,
    /// Held during a beat, so that none overtakes another. It is `true` once the replica has left.
    has_left: tokio::sync::Mutex<bool>,
}

impl Roster {
    pub fn new(heartbeat: Heartbeat, has_settings: bool, tasks: usize) -> Self {
        Self {
            heartbeat,
            has_settings,
            claim: watch::Sender::new(Claim::None),
            tasks: watch::Sender::new(vec![None; tasks]),
            others: Mutex::new((Vec::new(), Instant::now())),
            outage: Mutex::default(),
            tried_at: watch::Sender::new(None),
            has_left: false.into(),
        }
    }

    /// Returns the roles of the tasks at `siblings`.
    pub fn set(&self, index: usize, task: Option<Task>, siblings: Range<usize>) -> Vec<Role> {
        self.tasks
            .send_if_modified(|tasks| std::mem::replace(&mut tasks[index], task.clone()) != task);
        let tasks = self.tasks.borrow();
        let role = |task: &Option<Task>| task.as_ref().map_or(Role::Standby, |task| task.role);
        tasks[siblings].iter().map(role).collect()
    }

    fn own(&self) -> Replica {
        let tasks = self.tasks.borrow().iter().flatten().cloned().collect();
        let claim = *self.claim.borrow();
        self.heartbeat
            .replica(claim == Claim::Asked || claim.is_held(), tasks)
    }

    /// This replica, and then those that still run, the one that has said something last first.
    pub fn replicas(&self) -> Vec<Replica> {
        let mut replicas = vec![self.own()];
        let (others, read_at) = &*self.others.lock().unwrap_or_else(PoisonError::into_inner);
        for other in others {
            let age = other.age + read_at.elapsed();
            if age < LAPSE && other.id != replicas[0].id {
                replicas.push(Replica {
                    age,
                    ..other.clone()
                });
            }
        }
        replicas
    }

    /// Whether the last read is recent, and has shown this replica.
    pub fn is_listed(&self) -> bool {
        let id = self.own().id;
        let (all, read_at) = &*self.others.lock().unwrap_or_else(PoisonError::into_inner);
        read_at.elapsed() < CURRENT_FOR && all.iter().any(|replica| replica.id == id)
    }

    /// After a start, a freeze or an outage, it does not know yet whether a queue is being shared.
    pub async fn until_current(&self) {
        let is_current = |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < CURRENT_FOR);
        let _ = self.tried_at.subscribe().wait_for(is_current).await;
    }

    pub fn has_claim(&self) -> bool {
        self.claim.borrow().is_held()
    }

    pub async fn until_claimed(&self) {
        let _ = self.claim.subscribe().wait_for(Claim::is_held).await;
    }

    pub async fn until_blocked(&self) {
        let _ = self
            .claim
            .subscribe()
            .wait_for(|claim| *claim == Claim::Blocked)
            .await;
    }

    pub async fn beat(&self) -> Result<(), mongo::Error> {
        let has_left = self.has_left.lock().await;
        let (began, own) = (Instant::now(), (!*has_left).then(|| self.own()));
        let is_writer = self.has_claim();
        self.heartbeat.beat(own, is_writer).await?;
        // One that has lapsed meanwhile must be asked for again.
        if is_writer && self.has_claim() {
            self.claim.send_replace(Claim::Held(began));
        }
        Ok(())
    }

    async fn read(&self) -> Result<Heartbeats, mongo::Error> {
        let asked = Instant::now();
        let beats = self.heartbeat.read().await;
        if let Ok(beats) = &beats {
            let mut others = self.others.lock().unwrap_or_else(PoisonError::into_inner);
            let gap = others.1.elapsed();
            *others = (beats.replicas(), asked);
            if gap > CURRENT_FOR && *self.claim.borrow() == Claim::Blocked {
                *self.outage.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some((gap, Instant::now()));
            }
        }
        self.tried_at.send_replace(Some(Instant::now()));
        beats
    }

    fn other_rules(&self, beats: &Heartbeats) -> Option<OtherRules> {
        let outage = *self.outage.lock().unwrap_or_else(PoisonError::into_inner);
        let recent = outage.filter(|(_, end)| end.elapsed() < UNLISTED_LAPSE);
        let outage = recent.map_or(Duration::ZERO, |(gap, _)| gap + UNLISTED_LAPSE);
        beats.other_rules(&self.heartbeat.fingerprint, outage)
    }

    /// Like `claim`, but it only looks.
    pub async fn rules_in_the_way(&self) -> anyhow::Result<Option<OtherRules>> {
        let beats = self.heartbeat.read().await?;
        if !self.has_settings && beats.need_settings() {
            return Err(MissingSettings.into());
        }
        Ok(self.other_rules(&beats))
    }

    /// Reads the other replicas' heartbeats, and asks for the claim unless it has it. Returns the
    /// rules that are in the way, if any are.
    pub async fn claim(&self) -> anyhow::Result<Option<OtherRules>> {
        if *self.has_left.lock().await {
            return Ok(None);
        }
        let beats = self.read().await?;
        let mut other = self.other_rules(&beats);
        if self.has_claim()
            && other
                .as_ref()
                .is_none_or(|other| !other.is_of_earlier_release)
        {
            return Ok(None);
        }
        if !self.has_settings && beats.need_settings() {
            return Err(MissingSettings.into());
        }
        if other.is_none() {
            let asked = Instant::now();
            self.claim.send_replace(Claim::Asked);
            self.beat().await?;
            other = self.other_rules(&self.read().await?);
            if other.is_none() {
                self.claim.send_replace(Claim::Held(asked));
                self.tasks.send_modify(|_| {});
                return Ok(None);
            }
        }
        if self.claim.send_replace(Claim::Blocked) != Claim::Blocked {
            self.beat().await?;
        }
        Ok(other)
    }

    /// Beats and reads for as long as the process runs. `rules` fails while it has no claim.
    pub async fn keep_current(&self, writable: Condition, rules: Condition) -> anyhow::Result<()> {
        let (mut changes, mut beaten_at) = (self.tasks.subscribe(), None::<Instant>);
        // Beside the store's start, since both take many round trips.
        tokio::select! {
            () = self.heartbeat.prepare() => {}
            () = writable.until_it_holds() => {}
        }
        loop {
            writable.until_it_holds().await;
            match self.claim().await {
                Ok(None) => rules.holds(),
                Ok(Some(other)) => {
                    rules.fails(format_args!(
                        "{other}; this one starts when the last of those has stopped"
                    ));
                    // Two that have just withdrawn for each other must not ask at once again.
                    sleep(READ_INTERVAL.mul_f32(fastrand::f32())).await;
                }
                Err(error) if error.is::<MissingSettings>() => return Err(error),
                Err(error) if self.has_claim() => {
                    debug!(%error, "cannot read the other replicas' heartbeats")
                }
                Err(error) => rules.fails(format_args!(
                    "cannot tell whether other rules are in use: {error}"
                )),
            }
            if beaten_at.is_none_or(|at| at.elapsed() >= BEAT_INTERVAL) {
                changes.mark_unchanged();
                let began = Instant::now();
                match self.beat().await {
                    Ok(()) => beaten_at = Some(began),
                    Err(error) => debug!(%error, "missed a heartbeat"),
                }
            }
            if timeout(READ_INTERVAL, changes.changed()).await.is_ok() {
                beaten_at = None;
                sleep(GATHER).await;
            }
        }
    }

    /// Takes this replica off the list. If that fails, its entry lapses.
    pub async fn leave(&self) {
        let is_writer = self.has_claim();
        let leave = async {
            *self.has_left.lock().await = true;
            if self.claim.send_replace(Claim::None) != Claim::None {
                let _ = self.heartbeat.beat(None, is_writer).await;
            }
        };
        let _ = timeout(READ_INTERVAL, leave).await;
    }
}
