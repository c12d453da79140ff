//! Replicas with the real decisions, time rules and merge, on a model of the broker. Under any kills,
//! freezes, stops and lost links, the result must be that of one consumer in queue order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use mongodb::bson::{DateTime, RawDocumentBuf, rawbson};
use prometheus::IntCounter;
use serde_json::json;

use super::*;
use crate::amqp::{Content, Message};
use crate::daemon::WorkerSettings;
use crate::daemon::arrival::{Times, TimesAhead};
use crate::daemon::roster::CURRENT_FOR;
use crate::lock::LAPSE;
use crate::merge::document::NOTHING;
use crate::merge::tests::rules;
use crate::merge::{Record, Rules, merge, new_document};

/// All times are in milliseconds.
const START: i64 = 1_800_000_000_000;
const TICK: i64 = 100;
const POLL: i64 = 500;
const READ: i64 = 1000;
const HEARTBEAT_TIMEOUT: i64 = 10_000;
const PREFETCH: usize = 12;
const MESSAGES: usize = 1200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Timing {
    Untimed,
    ByBroker,
    Observed,
    /// The second half of the messages has no time.
    ByBrokerAtFirst,
}

struct Sent {
    name: usize,
    /// One of a few, so that many records change nothing.
    value: String,
    time: Option<DateTime>,
}

#[derive(Default)]
enum State {
    #[default]
    Standby,
    /// It has the lock, and waits for the other consumers to go.
    Waiting,
    Leading(Active),
    Sharing,
    Draining,
}

#[derive(Default)]
struct Process {
    id: String,
    state: State,
    vacancy: Vacancy,
    times: Times,
    task: Option<Task>,
    others: Vec<Replica>,
    read_at: i64,
    unwritten: VecDeque<Record>,
    /// The broker's side: what it has delivered, of which the last ones are `unwritten`.
    unacked: VecDeque<usize>,
    is_subscribed: bool,
    /// The broker has dropped its connection, and it has not noticed yet.
    is_dropped: bool,
    is_stopping: bool,
    frozen: std::ops::Range<i64>,
    cut_off_until: i64,
}

struct World {
    random: Rng,
    timing: Timing,
    rules: Rules,
    blank: Message,
    ahead: TimesAhead,
    began: Instant,
    now: i64,
    sent: Vec<Sent>,
    ready: BTreeSet<usize>,
    lock: Option<String>,
    processes: Vec<Process>,
    /// Each replica's last beat, and its time.
    beats: BTreeMap<String, (Replica, i64)>,
    stored: BTreeMap<String, RawDocumentBuf>,
    /// Names of which an untimed record was delivered while the queue was still shared.
    excused: BTreeSet<usize>,
    counts: BTreeMap<&'static str, usize>,
}

impl World {
    fn new(seed: u64, timing: Timing, blank: Message) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut times = Vec::from_iter((0..MESSAGES as i64).map(|n| START - 100_000 + n));
        if timing == Timing::Observed {
            random.shuffle(&mut times);
        }
        let timed = match timing {
            Timing::Untimed => 0,
            Timing::ByBrokerAtFirst => MESSAGES / 2,
            _ => MESSAGES,
        };
        let message = |number: usize| Sent {
            name: number / 30 * 6 + random.usize(..6),
            value: random.u8(..3).to_string(),
            time: (number < timed).then(|| DateTime::from_millis(times[number])),
        };
        let sent = (0..MESSAGES).map(message).collect();
        let mut world = Self {
            random,
            timing,
            rules: rules(json!({})),
            blank,
            ahead: TimesAhead::new(IntCounter::new("ahead", "ahead").unwrap()),
            began: Instant::now(),
            now: START,
            sent,
            ready: (0..MESSAGES).collect(),
            lock: None,
            processes: Vec::new(),
            beats: BTreeMap::new(),
            stored: BTreeMap::new(),
            excused: BTreeSet::new(),
            counts: BTreeMap::new(),
        };
        for _ in 0..3 {
            let process = world.start();
            world.processes.push(process);
        }
        world
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn start(&mut self) -> Process {
        Process {
            id: self.random.u64(..).to_string(),
            ..Process::default()
        }
    }

    fn run(&mut self) {
        let is_busy = |p: &Process| !p.unacked.is_empty() || !p.unwritten.is_empty();
        while !self.ready.is_empty() || self.processes.iter().any(is_busy) {
            self.now += TICK;
            assert!(self.now < START + 3_600_000, "the queue is stuck");
            self.random.shuffle(&mut self.processes);
            for _ in 0..self.processes.len() {
                let mut process = self.processes.remove(0);
                self.step(&mut process);
                self.processes.push(process);
            }
        }
    }

    fn step(&mut self, process: &mut Process) {
        if process.frozen.contains(&self.now) {
            if self.now == process.frozen.start + HEARTBEAT_TIMEOUT {
                self.drop_connection(process);
            }
            return;
        }
        let is_writable = self.now >= process.cut_off_until;
        if is_writable {
            let most = if process.is_dropped { PREFETCH } else { 4 };
            let count = self.random.usize(..=most).min(process.unwritten.len());
            let batch = Vec::from_iter(process.unwritten.drain(..count));
            self.write(&batch);
        }
        if process.is_dropped {
            self.count("lost connections");
            return self.reconnect(process);
        }
        if self.random.bool() {
            let written = process.unacked.len() - process.unwritten.len();
            process.unacked.drain(..written);
        }
        if self.now % POLL == 0 {
            self.decide(process, is_writable);
        }
        if matches!(process.state, State::Draining) && process.unacked.is_empty() {
            self.reconnect(process);
            if process.is_stopping {
                self.beats.remove(&process.id);
                *process = self.start();
            }
        }
        self.deliver(process);
        if is_writable {
            self.beat_and_read(process);
        }
        self.strike(process);
    }

    fn strike(&mut self, process: &mut Process) {
        let lasts = self.random.i64(10..250) * TICK;
        match self.random.u32(..400) {
            0 | 1 => {
                self.drop_connection(process);
                *process = self.start();
            }
            2 => process.frozen = self.now..self.now + lasts,
            3 => process.cut_off_until = self.now + lasts,
            4 => self.drop_connection(process),
            5 | 6 => {
                process.is_stopping = true;
                drain(process);
            }
            _ => {}
        }
    }

    fn drop_connection(&mut self, process: &mut Process) {
        self.ready.extend(process.unacked.drain(..));
        self.lock.take_if(|holder| *holder == process.id);
        (process.is_subscribed, process.is_dropped) = (false, true);
    }

    fn reconnect(&mut self, process: &mut Process) {
        self.drop_connection(process);
        process.unwritten.clear();
        (process.state, process.vacancy) = Default::default();
        (process.task, process.is_dropped) = (None, false);
    }

    fn try_lock(&mut self, process: &Process) -> bool {
        *self.lock.get_or_insert_with(|| process.id.clone()) == process.id
    }

    /// What `role.rs` does at each poll.
    fn decide(&mut self, process: &mut Process, is_writable: bool) {
        let others = self.processes.iter().filter(|p| p.is_subscribed).count();
        let queue = QueueState {
            ready: self.ready.len() as u32,
            consumers: others as u32 + u32::from(process.is_subscribed),
        };
        let untimed_at = Some(process.times.untimed_at.load(Relaxed)).filter(|time| *time > 0);
        let task = process.task.get_or_insert(Task {
            queue: "queue".into(),
            lock: 0,
            role: Role::Standby,
            invites: false,
            has_times: false,
            untimed_at,
        });
        task.untimed_at = untimed_at;
        let mut replicas = vec![replica(process)];
        replicas.extend(process.others.iter().cloned());
        let peers = Peers {
            queue: "queue",
            replicas: &replicas,
            now: self.now / 1000,
        };
        let now = self.began + Duration::from_millis((self.now - START) as u64);
        let (has_times, mut invites) = (process.times.has_times.load(Relaxed), false);
        let is_current = self.now - process.read_at < CURRENT_FOR.as_millis() as i64;
        match &mut process.state {
            State::Standby if is_writable && is_current => {
                if process.vacancy.should_try(&queue, &peers, now) && self.try_lock(process) {
                    process.state = State::Waiting;
                } else if queue.ready > 0 && queue.consumers > 0 && peers.invite() {
                    self.count("joins");
                    process.times.is_shared.store(true, Relaxed);
                    (process.state, process.is_subscribed) = (State::Sharing, true);
                    process.vacancy = Vacancy::default();
                }
            }
            State::Waiting if queue.consumers == 0 => {
                self.count("takeovers");
                let mut active = Active::new(false, now);
                let is_shared = active.is_shared(false, &peers, now);
                process.times.is_shared.store(is_shared, Relaxed);
                (process.state, process.is_subscribed) = (State::Leading(active), true);
            }
            State::Leading(active) => {
                invites = active.invites(&queue, has_times, &peers, now);
                let is_shared = active.is_shared(invites, &peers, now);
                process.times.is_shared.store(is_shared, Relaxed);
                match active.should_leave(is_writable, &peers, now) {
                    Some(Leave::CutOff) => return self.reconnect(process),
                    Some(Leave::Drain) => drain(process),
                    None => {}
                }
            }
            State::Sharing if !peers.invite() || !is_writable => drain(process),
            State::Sharing => {
                let is_due = process.vacancy.should_try(&queue, &peers, now);
                if is_due && self.try_lock(process) {
                    process.state = State::Leading(Active::new(true, now));
                }
            }
            _ => {}
        }
        let role = match process.state {
            State::Standby => Role::Standby,
            State::Waiting | State::Leading(_) => Role::Active,
            State::Sharing => Role::Sharing,
            State::Draining => return,
        };
        let untimed_at = untimed_at.max(peers.untimed_at());
        (process.times.untimed_at).store(untimed_at.unwrap_or(0), Relaxed);
        process.task = Some(Task {
            queue: "queue".into(),
            lock: 0,
            role,
            invites,
            has_times,
            untimed_at,
        });
    }

    fn beat_and_read(&mut self, process: &mut Process) {
        let own = replica(process);
        let is_current = self.beats.get(&own.id).is_some_and(|(beat, at)| {
            beat.tasks == own.tasks && self.now - at < BEAT_INTERVAL.as_millis() as i64
        });
        if !is_current {
            self.beats.insert(own.id.clone(), (own, self.now));
        }
        if self.now % READ == 0 {
            process.read_at = self.now;
            process.others.clear();
            for (beat, at) in self.beats.values() {
                let age = Duration::from_millis((self.now - at) as u64);
                if age < LAPSE && beat.id != process.id {
                    let beat = beat.clone();
                    process.others.push(Replica { age, ..beat });
                }
            }
            process.others.sort_by_key(|other| other.age);
        }
    }

    fn deliver(&mut self, process: &mut Process) {
        let is_shared = (self.processes.iter()).any(|p| p.is_subscribed || !p.unacked.is_empty());
        while process.is_subscribed
            && process.unacked.len() < PREFETCH
            && let Some(number) = self.ready.pop_first()
        {
            let (sent, mut message) = (&self.sent[number], self.blank.clone());
            let mut record = Record {
                key: Arc::new([sent.name.to_string()]),
                ..Record::default()
            };
            record.set(0, rawbson!([sent.value.as_str()]));
            message.received = DateTime::from_millis(self.now);
            if self.timing == Timing::Observed {
                record.observed_at = sent.time;
            } else {
                (message.sent_at, message.has_brokers_time) = (sent.time, sent.time.is_some());
            }
            let arrival = process.times.arrival(&message, &self.ahead);
            (process.times).give(&mut record, arrival, &message, &self.ahead);
            process.unacked.push_back(number);
            process.unwritten.push_back(record);
        }
        if is_shared && self.timing == Timing::ByBrokerAtFirst {
            let held = process.unacked.iter().map(|number| &self.sent[*number]);
            let untimed = held.filter(|sent| sent.time.is_none());
            self.excused.extend(untimed.map(|sent| sent.name));
        }
    }

    fn write(&mut self, batch: &[Record]) {
        let now = DateTime::from_millis(self.now);
        for name in BTreeSet::from_iter(batch.iter().map(|record| &record.key[0])) {
            let records = Vec::from_iter(batch.iter().filter(|record| record.key[0] == *name));
            let document = match self.stored.get(name) {
                None => new_document(&records, &self.rules, now)
                    .unwrap()
                    .edits
                    .apply(&NOTHING),
                Some(stored) => {
                    let view = self.rules.view(stored);
                    let edits = merge(&view, &records, &self.rules, now).unwrap();
                    edits.edits.apply(&view)
                }
            };
            self.stored.insert(name.clone(), document);
        }
    }

    /// The names that do not have the value of their latest message.
    fn wrong_names(&self) -> Vec<usize> {
        let mut in_order = Vec::from_iter(&self.sent);
        in_order.sort_by_key(|sent| sent.time.unwrap_or(DateTime::MAX));
        let mut latest = BTreeMap::from_iter(in_order.iter().map(|sent| (sent.name, &sent.value)));
        latest.retain(|name, value| {
            let abbs = self.stored[&name.to_string()].get_array("abbs").unwrap();
            abbs.get_str(0).unwrap() != *value && !self.excused.contains(name)
        });
        latest.into_keys().collect()
    }
}

fn drain(process: &mut Process) {
    (process.state, process.is_subscribed) = (State::Draining, false);
}

fn replica(process: &Process) -> Replica {
    Replica {
        id: process.id.clone(),
        tasks: process.task.iter().cloned().collect(),
        ..Replica::default()
    }
}

#[tokio::test]
async fn the_result_is_that_of_one_consumer_in_queue_order() {
    const SEEDS: usize = 60;
    let spool = WorkerSettings::default().spool();
    let blank = Message::keep(Content::default(), false, DateTime::MIN, &spool, || true);
    let blank = blank.await.unwrap();
    for timing in [
        Timing::Untimed,
        Timing::ByBroker,
        Timing::Observed,
        Timing::ByBrokerAtFirst,
    ] {
        let (mut counts, mut excused) = (BTreeMap::new(), 0);
        for seed in 0..SEEDS {
            let mut world = World::new(seed as u64, timing, blank.clone());
            world.run();
            let wrong = world.wrong_names();
            assert!(wrong.is_empty(), "{timing:?}, seed {seed}: {wrong:?}");
            excused += world.excused.len();
            for (what, count) in world.counts {
                *counts.entry(what).or_insert(0) += count;
            }
        }
        assert!(counts["takeovers"] > 2 * SEEDS, "{counts:?}");
        assert!(counts["lost connections"] > SEEDS, "{counts:?}");
        assert_eq!(counts.contains_key("joins"), timing != Timing::Untimed);
        // Of 120 names that have untimed records.
        assert!(excused < 30 * SEEDS, "the sharing ends too late: {excused}");
    }
}
