//! Carries out what `turns.rs` decides for one consumer task: waits for its turn, and ends it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Intake;
use super::arrival::Times;
use super::telemetry::Condition;
use super::turns::{Active, Leave, Peers, Vacancy};
use crate::amqp::{self, Connection, Lock, Queue, QueueState};
use crate::lock::{Replica, Role, Task};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The broker logs each poll that it refuses, and without the lock nothing depends on the answer.
const UNORDERED_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long the new holder of the lock waits for other consumers to go. A quorum queue goes on
/// counting one whose node is down, though it has taken its messages back.
const WAIT_FOR_CONSUMERS: Duration = Duration::from_secs(5);
const WAIT_FOR_SHARERS: Duration = Duration::from_secs(25);
/// The broker frees a dead task's lock and takes its messages back in separate steps.
const SETTLE: Duration = Duration::from_millis(100);

/// How a task came to consume.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    Locked,
    Invited,
    /// The broker itself lets one consumer at a time have the messages.
    SingleActive,
    /// The lock is forbidden, so every task consumes.
    Unordered,
}

pub struct Seat<'a> {
    intake: &'a Intake,
    /// Its index among the input's tasks.
    task: usize,
    pub times: Times,
    /// Which of the queue's locks it tries or holds.
    lock: AtomicU32,
}

impl<'a> Seat<'a> {
    pub fn new(intake: &'a Intake, task: usize) -> Self {
        let times = Times::default();
        Self {
            intake,
            task,
            times,
            lock: AtomicU32::new(0),
        }
    }

    /// Returns when the task may subscribe. It is ready meanwhile.
    pub async fn wait(
        &self,
        connection: &Connection,
        subscribed: &Condition,
    ) -> Result<Turn, amqp::Error> {
        let (mut vacancy, mut has_waited) = (Vacancy::default(), false);
        loop {
            if !self.intake.shared.roster.has_claim() {
                self.vacate();
                self.intake.shared.roster.until_claimed().await;
            }
            let is_able = self.intake.shared.writable.is_holding();
            if is_able {
                self.intake.shared.roster.until_current().await;
            }
            let Some(queue) = connection.poll().await? else {
                return Ok(self.without_lock());
            };
            // Its own news first, or it would join again the sharing that it has just left.
            self.announce(Role::Standby, false, &self.peers(&[]));
            let replicas = self.intake.shared.roster.replicas();
            let peers = self.peers(&replicas);
            let is_listed = is_able && self.intake.shared.roster.is_listed();
            let is_orphaned = vacancy.is_orphaned(is_listed, &peers, Instant::now());
            if is_orphaned || is_able && vacancy.should_try(&queue, &peers, Instant::now()) {
                let mut lock = self.try_lock(connection, peers.lock()).await?;
                if is_orphaned && matches!(lock, Lock::Taken) {
                    lock = self.try_lock(connection, peers.lock() + 1).await?;
                }
                match lock {
                    Lock::Ours => {
                        let is_shared = Active::new(false, Instant::now()).is_shared(
                            false,
                            &peers,
                            Instant::now(),
                        );
                        self.times.is_shared.store(is_shared, Relaxed);
                        self.announce(Role::Active, false, &peers);
                        if has_waited || queue.consumers > 0 {
                            subscribed.holds();
                            self.outlast_consumers(connection).await?;
                        }
                        return Ok(Turn::Locked);
                    }
                    Lock::Forbidden => return Ok(self.without_lock()),
                    Lock::Taken => {}
                }
            }
            if is_able && queue.ready > 0 && queue.consumers > 0 && peers.invite() {
                self.times.is_shared.store(true, Relaxed);
                self.announce(Role::Sharing, false, &peers);
                return Ok(Turn::Invited);
            }
            if !std::mem::replace(&mut has_waited, true) {
                info!(
                    input = self.intake.input().name,
                    queue = peers.queue,
                    "standing by"
                );
            }
            self.announce(Role::Standby, false, &peers);
            subscribed.holds();
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn try_lock(&self, connection: &Connection, number: u32) -> Result<Lock, amqp::Error> {
        self.lock.store(number, Relaxed);
        connection.lock(number).await
    }

    fn without_lock(&self) -> Turn {
        let finding = self.intake.broker().forbidden_lock();
        if self.task == 0 {
            let (input, remedy) = (&self.intake.input().name, finding.remedy);
            warn!(input, remedy, "{}", finding.detail);
        }
        Turn::Unordered
    }

    /// On a cluster, the last holder's messages can come back well after its lock is free.
    async fn outlast_consumers(&self, connection: &Connection) -> Result<(), amqp::Error> {
        let began = Instant::now();
        loop {
            sleep(SETTLE).await;
            let consumers = connection.poll().await?.unwrap_or_default().consumers;
            if consumers == 0 {
                return Ok(());
            }
            let is_shared = self
                .peers(&self.intake.shared.roster.replicas())
                .has(Role::Sharing);
            let patience = if is_shared {
                WAIT_FOR_SHARERS
            } else {
                WAIT_FOR_CONSUMERS
            };
            if began.elapsed() >= patience {
                let (input, broker) = (&self.intake.input().name, self.intake.broker());
                let finding = broker.other_consumers(consumers).await;
                warn!(input, remedy = finding.remedy, "{}", finding.detail);
                return Ok(());
            }
        }
    }

    /// Runs beside the subscription, and returns when that should end.
    pub async fn watch(&self, turn: Turn, connection: &Connection) -> Leave {
        match turn {
            Turn::Locked => self.lead(connection, false).await,
            Turn::Invited if self.share(connection).await => self.lead(connection, true).await,
            Turn::Invited => Leave::Drain,
            Turn::SingleActive | Turn::Unordered => loop {
                self.report_unlocked(turn, &poll(connection).await);
                sleep(match turn {
                    Turn::Unordered => UNORDERED_POLL_INTERVAL,
                    _ => POLL_INTERVAL,
                })
                .await;
            },
        }
    }

    async fn lead(&self, connection: &Connection, was_sharing: bool) -> Leave {
        let mut active = Active::new(was_sharing, Instant::now());
        loop {
            let queue = poll(connection).await;
            let (replicas, now) = (self.intake.shared.roster.replicas(), Instant::now());
            let peers = self.peers(&replicas);
            if peers.lock() > self.lock.load(Relaxed) {
                return Leave::Drain;
            }
            // An identifier can come from an earlier message, which another replica might hold.
            let has_identifiers = !self.intake.decoder.rules.identifiers.is_empty();
            let may_share = self.times.has_times.load(Relaxed) && !has_identifiers;
            let invites = active.invites(&queue, may_share, &peers, now);
            self.times
                .is_shared
                .store(active.is_shared(invites, &peers, now), Relaxed);
            let leave = active.should_leave(self.intake.shared.writable.is_holding(), &peers, now);
            self.announce(Role::Active, invites && leave.is_none(), &peers);
            if let Some(leave) = leave {
                return leave;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns `true` if it has taken the lock, and `false` if the invitation is over.
    async fn share(&self, connection: &Connection) -> bool {
        let mut vacancy = Vacancy::default();
        loop {
            let queue = poll(connection).await;
            // Its own news first, so that a record with no time ends the invitation at once.
            self.announce(Role::Sharing, false, &self.peers(&[]));
            let replicas = self.intake.shared.roster.replicas();
            let peers = self.peers(&replicas);
            // Without MongoDB it would not learn that the invitation is over.
            if !peers.invite() || !self.intake.shared.writable.is_holding() {
                return false;
            }
            if vacancy.should_try(&queue, &peers, Instant::now())
                && matches!(
                    self.try_lock(connection, peers.lock()).await,
                    Ok(Lock::Ours)
                )
            {
                return true;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn report_unlocked(&self, turn: Turn, queue: &QueueState) {
        let role = match turn {
            _ if queue.consumers <= 1 => Role::Active,
            Turn::SingleActive if self.times.has_records.load(Relaxed) => Role::Active,
            Turn::SingleActive => Role::Standby,
            _ => Role::Sharing,
        };
        self.times.is_shared.store(role == Role::Sharing, Relaxed);
        self.announce(role, false, &self.peers(&[]));
    }

    fn peers<'p>(&'p self, replicas: &'p [Replica]) -> Peers<'p> {
        Peers {
            queue: self.intake.broker().queue_name(Queue::Work).as_str(),
            replicas,
            now: Timestamp::now().as_second(),
        }
    }

    /// It passes on what the others know of records with no time, so that this outlives them.
    fn announce(&self, role: Role, invites: bool, peers: &Peers) {
        if role == Role::Standby {
            self.lock.fetch_max(peers.lock(), Relaxed);
        }
        let known = peers.untimed_at().unwrap_or(0);
        let untimed_at = self.times.untimed_at.fetch_max(known, Relaxed).max(known);
        self.set(Some(Task {
            queue: peers.queue.into(),
            role,
            invites,
            lock: self.lock.load(Relaxed),
            has_times: self.times.has_times.load(Relaxed),
            untimed_at: Some(untimed_at).filter(|time| *time > 0),
        }));
    }

    /// The task can take no turn until it has connected again.
    pub fn vacate(&self) {
        self.times.has_records.store(false, Relaxed);
        self.set(None);
    }

    fn set(&self, task: Option<Task>) {
        let (intake, roster) = (self.intake, &self.intake.shared.roster);
        let tasks = intake.settings().consumers;
        let first = intake.index * tasks;
        let roles = roster.set(first + self.task, task, first..first + tasks);
        intake.metrics.set_roles(&roles);
    }
}

/// The answer can be behind large deliveries, and a lost connection is reported elsewhere.
async fn poll(connection: &Connection) -> QueueState {
    let state = connection.poll().await.ok().flatten();
    state.unwrap_or(QueueState {
        ready: 1,
        consumers: 1,
    })
}
