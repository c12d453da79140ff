//! Decides which consumer task has a queue, and when others share it. No I/O.
//!
//! No queue tells a consumer a message's position, so only a single consumer or a time can keep the
//! order. The task that holds the queue's lock is active, and the others stand by. They join it only
//! while it invites them, which it does for a backlog of records that bring a time.

use std::time::Duration;

use tokio::time::Instant;

use crate::amqp::QueueState;
use crate::lock::{BEAT_INTERVAL, Replica, Role, Task};

/// How long a record with no time ends the sharing.
const UNTIMED_SECONDS: i64 = 600;
/// After a consumer has left, the lock is tried for this long, since it may be freed a little later.
const TRY_FOR: Duration = Duration::from_millis(2500);
/// The broker logs each try that fails, so with no sign of a vacancy they are this far apart.
const TRY_INTERVAL: Duration = Duration::from_secs(25);
const SLOW_TRY_INTERVAL: Duration = Duration::from_secs(2);
/// The time that a replica with fewer queues gets to take a free one.
const HEAD_START: Duration = Duration::from_millis(1200);
const BEAT_MISSED: Duration = BEAT_INTERVAL.saturating_add(Duration::from_secs(3));
/// By then, and the wait for its consumer, the broker has dropped a holder whose link was cut.
const ORPHANED_AFTER: Duration = Duration::from_secs(11);
const BACKLOG_BEGINS: Duration = Duration::from_millis(400);
const BACKLOG_ENDS: Duration = Duration::from_secs(5);
/// Longer than a task takes to learn that an invitation is over.
const SHARED_FOR: Duration = Duration::from_secs(10);
/// Long enough for the last handover to show.
const UNEVEN_FOR: Duration = Duration::from_secs(2);
/// How long a replica that cannot write keeps a queue that another could take.
const CUT_OFF_FOR: Duration = Duration::from_secs(10);

/// What the replicas have last said about one queue.
pub struct Peers<'a> {
    pub queue: &'a str,
    /// This replica comes first, and the others follow by the age of what they said.
    pub replicas: &'a [Replica],
    /// The Unix time.
    pub now: i64,
}

impl Peers<'_> {
    fn tasks(&self) -> impl Iterator<Item = (&Replica, &Task)> {
        let all = self
            .replicas
            .iter()
            .flat_map(|replica| replica.tasks.iter().map(move |task| (replica, task)));
        all.filter(|(_, task)| task.queue == self.queue)
    }

    /// The latest of the queue's locks that any task has gone on to.
    pub fn lock(&self) -> u32 {
        self.tasks().map(|(_, task)| task.lock).max().unwrap_or(0)
    }

    /// One whose replica has not missed a beat.
    fn has_active(&self) -> bool {
        self.tasks()
            .any(|(replica, task)| task.role == Role::Active && replica.age < BEAT_MISSED)
    }

    pub fn has(&self, role: Role) -> bool {
        self.tasks().any(|(_, task)| task.role == role)
    }

    /// When any task last had a record with no time, if that still forbids sharing.
    pub fn untimed_at(&self) -> Option<i64> {
        let latest = self.tasks().filter_map(|(_, task)| task.untimed_at).max();
        latest.filter(|time| self.now < time + UNTIMED_SECONDS)
    }

    /// A replica that was killed is still listed for a while, so only the latest active task counts.
    pub fn invite(&self) -> bool {
        let active = self.tasks().find(|(_, task)| task.role == Role::Active);
        active.is_some_and(|(_, task)| task.invites) && self.untimed_at().is_none()
    }

    /// Whether tasks stand by that only records with a time could put to work.
    pub fn need_times(&self) -> bool {
        let has_times = self.tasks().any(|(_, task)| task.has_times);
        self.has(Role::Standby) && (!has_times || self.untimed_at().is_some())
    }

    /// The least that another replica has of active tasks, of those that could take this queue.
    fn least_load(&self) -> Option<usize> {
        let own = &self.replicas.first()?.id;
        let others = self.tasks().filter(|(replica, task)| {
            replica.id != *own && task.role != Role::Active && replica.age < BEAT_MISSED
        });
        others.map(|(replica, _)| replica.load()).min()
    }

    fn own_load(&self) -> usize {
        self.replicas.first().map_or(0, Replica::load)
    }

    /// Only the busiest replica gives a queue away, and only its last one, so that one moves at a time.
    fn is_uneven(&self) -> bool {
        let Some(own) = self.replicas.first() else {
            return false;
        };
        let busiest = self
            .replicas
            .iter()
            .max_by_key(|replica| (replica.load(), &replica.id));
        let last = own.tasks.iter().rfind(|task| task.role == Role::Active);
        busiest.is_some_and(|busiest| busiest.id == own.id)
            && last.is_some_and(|task| task.queue == self.queue)
            && self
                .least_load()
                .is_some_and(|least| least + 2 <= own.load())
    }
}

/// Tells a task that lacks the lock when to try it.
#[derive(Default)]
pub struct Vacancy {
    consumers: u32,
    had_active: bool,
    /// When the lock first seemed free.
    since: Option<Instant>,
    last_try: Option<Instant>,
    /// Since when no task has been listed as active.
    inactive_since: Option<Instant>,
}

impl Vacancy {
    /// Whether a lock that is still taken belongs to no one. A cluster keeps the exclusive queues of
    /// a node that is down. `is_listed` says that the list of replicas works, as it shows this one.
    pub fn is_orphaned(&mut self, is_listed: bool, peers: &Peers, now: Instant) -> bool {
        if !is_listed || peers.has_active() {
            self.inactive_since = None;
        }
        let since = *self.inactive_since.get_or_insert(now);
        self.inactive_since
            .take_if(|_| now - since >= ORPHANED_AFTER)
            .is_some()
    }

    pub fn should_try(&mut self, queue: &QueueState, peers: &Peers, now: Instant) -> bool {
        // A cluster may go on counting the consumer of a node that has died.
        let has_active = peers.has_active();
        if queue.consumers < self.consumers || self.had_active && !has_active {
            self.since = Some(now);
        } else if queue.consumers == 0 {
            self.since.get_or_insert(now);
        } else {
            self.since.take_if(|since| now - *since > TRY_FOR);
        }
        (self.consumers, self.had_active) = (queue.consumers, has_active);
        let has_lighter = peers
            .least_load()
            .is_some_and(|least| least < peers.own_load());
        let interval = match self.since.map(|since| now - since) {
            Some(vacant) if has_lighter && vacant < HEAD_START => return false,
            Some(vacant) if vacant <= TRY_FOR => Duration::ZERO,
            Some(_) => SLOW_TRY_INTERVAL,
            // One try is always made, since the active task that is listed may have been killed.
            None if has_active && self.last_try.is_some() => return false,
            None => TRY_INTERVAL,
        };
        let is_due = self.last_try.is_none_or(|last| now - last >= interval);
        if is_due {
            self.last_try = Some(now);
        }
        is_due
    }
}

/// What the active task keeps track of.
pub struct Active {
    has_backlog: bool,
    /// When the queue's depth last agreed with `has_backlog`.
    agreed_at: Instant,
    shared_at: Option<Instant>,
    /// When the inputs were last spread evenly, and when MongoDB last took writes.
    even_at: Instant,
    writable_at: Instant,
    had_standby: bool,
}

/// Why a task gives its queue up.
#[derive(Debug, PartialEq)]
pub enum Leave {
    /// It finishes what it holds.
    Drain,
    /// It cannot write, so what it holds goes back to the queue.
    CutOff,
}

impl Active {
    pub fn new(has_backlog: bool, now: Instant) -> Self {
        Self {
            has_backlog,
            agreed_at: now,
            shared_at: None,
            even_at: now,
            writable_at: now,
            had_standby: false,
        }
    }

    /// `has_times` says that this task has had a record that brought a time.
    pub fn invites(
        &mut self,
        queue: &QueueState,
        has_times: bool,
        peers: &Peers,
        now: Instant,
    ) -> bool {
        let patience = if self.has_backlog {
            BACKLOG_ENDS
        } else {
            BACKLOG_BEGINS
        };
        if (queue.ready > 0) == self.has_backlog || now - self.agreed_at >= patience {
            (self.has_backlog, self.agreed_at) = (queue.ready > 0, now);
        }
        let has_takers = peers.has(Role::Standby) || peers.has(Role::Sharing);
        self.has_backlog && has_times && has_takers && peers.untimed_at().is_none()
    }

    /// Whether another task may hold an earlier message. An unchanged record must then be written,
    /// so that its stamp keeps that message from undoing it.
    pub fn is_shared(&mut self, invites: bool, peers: &Peers, now: Instant) -> bool {
        if invites
            || peers
                .tasks()
                .any(|(_, task)| task.invites || task.role == Role::Sharing)
        {
            self.shared_at = Some(now);
        }
        self.shared_at.is_some_and(|at| now - at < SHARED_FOR)
    }

    pub fn should_leave(
        &mut self,
        is_writable: bool,
        peers: &Peers,
        now: Instant,
    ) -> Option<Leave> {
        if !is_writable {
            let is_cut_off = self.had_standby && now - self.writable_at >= CUT_OFF_FOR;
            return is_cut_off.then_some(Leave::CutOff);
        }
        (self.writable_at, self.had_standby) = (now, peers.least_load().is_some());
        if !peers.is_uneven() {
            self.even_at = now;
        }
        (now - self.even_at >= UNEVEN_FOR).then_some(Leave::Drain)
    }
}

#[cfg(test)]
mod model;
