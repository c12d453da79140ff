//! What this replica's tasks do, and what it has last read of the other replicas.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::telemetry::Condition;
use crate::lock::{BEAT_INTERVAL, Heartbeat, LAPSE, Replica, Role, Task};
use crate::mongo;

const READ_INTERVAL: Duration = Duration::from_secs(1);
/// How old what was read may be when a task takes a turn by it.
pub const CURRENT_FOR: Duration = Duration::from_secs(3);
/// Tasks that change at about the same time share a beat.
const GATHER: Duration = Duration::from_millis(50);

pub struct Roster {
    heartbeat: Heartbeat,
    /// For each consumer task. `None` while it cannot take a turn.
    tasks: watch::Sender<Vec<Option<Task>>>,
    others: Mutex<(Vec<Replica>, Instant)>,
    /// When the last read ended, whether or not it succeeded.
    tried_at: watch::Sender<Option<Instant>>,
    /// Held during a beat, so that none overtakes another. It is `true` once the replica has left.
    has_left: tokio::sync::Mutex<bool>,
}

impl Roster {
    pub fn new(heartbeat: Heartbeat, tasks: usize) -> Self {
        Self {
            heartbeat,
            tasks: watch::Sender::new(vec![None; tasks]),
            others: Mutex::new((Vec::new(), Instant::now())),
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
        self.heartbeat.replica(tasks)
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

    pub async fn beat(&self) -> Result<(), mongo::Error> {
        let has_left = self.has_left.lock().await;
        self.heartbeat.beat((!*has_left).then(|| self.own())).await
    }

    /// Beats and reads for as long as the daemon runs. A failure harms no record, so it is no outage.
    pub async fn keep_current(&self, writable: Condition) -> anyhow::Result<()> {
        let (mut changes, mut beaten_at) = (self.tasks.subscribe(), None::<Instant>);
        loop {
            writable.until_it_holds().await;
            let asked = Instant::now();
            match self.heartbeat.replicas().await {
                Ok(all) => {
                    *self.others.lock().unwrap_or_else(PoisonError::into_inner) = (all, asked)
                }
                Err(error) => debug!(%error, "cannot read the other replicas' heartbeats"),
            }
            self.tried_at.send_replace(Some(Instant::now()));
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
        let leave = async {
            *self.has_left.lock().await = true;
            self.beat().await
        };
        let _ = timeout(READ_INTERVAL, leave).await;
    }
}
