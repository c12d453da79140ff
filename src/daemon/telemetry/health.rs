//! Readiness, and the log lines of an outage: both come from the same reports.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::sync::watch;
use tracing::{info, warn};

const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// The worker is ready while all its conditions hold.
#[derive(Default)]
pub struct Health {
    conditions: Vec<Condition>,
}

/// One requirement for readiness, reported by the task that monitors it. It keeps its last reported
/// state: nothing polls it or times it out.
#[derive(Clone)]
pub struct Condition {
    part: String,
    state: watch::Sender<State>,
    outages: Arc<AtomicUsize>,
}

/// One task's part in a failure, which ends when the last of these is dropped. It is for work that
/// several tasks do, and that can be withdrawn while it fails.
pub struct Outage<'a>(&'a Condition);

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        if self.0.outages.fetch_sub(1, Relaxed) == 1 {
            self.0.holds();
        }
    }
}

enum State {
    Starting,
    Holds,
    Fails {
        cause: String,
        since: Instant,
        logged: Instant,
    },
}

impl Health {
    /// Adds a condition that keeps the worker unready until `holds` is first called.
    pub fn pending(&mut self, part: &str) -> Condition {
        let state = watch::Sender::new(State::Starting);
        let condition = Condition {
            part: part.into(),
            state,
            outages: Arc::default(),
        };
        self.conditions.push(condition.clone());
        condition
    }

    pub fn holding(&mut self, part: &str) -> Condition {
        let condition = self.pending(part);
        condition.holds();
        condition
    }

    /// Why the worker is not ready; empty when it is.
    pub fn causes(&self) -> Vec<String> {
        let cause = |condition: &Condition| match &*condition.state.borrow() {
            State::Holds => None,
            State::Starting => Some(format!("{}: starting", condition.part)),
            State::Fails { cause, .. } => Some(format!("{}: {cause}", condition.part)),
        };
        self.conditions.iter().filter_map(cause).unique().collect()
    }
}

impl Condition {
    pub fn holds(&self) {
        if let State::Fails { since, .. } = self.state.send_replace(State::Holds) {
            let seconds = since.elapsed().as_secs();
            info!(part = self.part, seconds, "outage ended");
        }
    }

    pub fn fails(&self, cause: impl Display) {
        let (cause, now) = (format!("{cause:#}"), Instant::now());
        let (since, logged) = match *self.state.borrow() {
            State::Fails { since, logged, .. } if now - logged < REMINDER_INTERVAL => {
                (since, logged)
            }
            State::Fails { since, .. } => {
                let seconds = (now - since).as_secs();
                warn!(part = self.part, seconds, cause, "outage goes on");
                (since, now)
            }
            State::Starting | State::Holds => {
                warn!(part = self.part, cause, "outage began");
                (now, now)
            }
        };
        self.state.send_replace(State::Fails {
            cause,
            since,
            logged,
        });
    }

    pub fn fails_until_dropped(&self, cause: impl Display) -> Outage<'_> {
        self.outages.fetch_add(1, Relaxed);
        self.fails(cause);
        Outage(self)
    }

    pub fn is_holding(&self) -> bool {
        matches!(*self.state.borrow(), State::Holds)
    }

    pub async fn until_it_holds(&self) {
        let mut changes = self.state.subscribe();
        let _ = changes
            .wait_for(|state| matches!(state, State::Holds))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_lasts_until_its_last_task_is_done() {
        let mut health = Health::default();
        let condition = health.holding("lookups");
        let [first, second] = ["down"; 2].map(|cause| condition.fails_until_dropped(cause));
        drop(first);
        assert_eq!(health.causes(), ["lookups: down"]);
        drop(second);
        assert!(health.causes().is_empty());
    }
}
