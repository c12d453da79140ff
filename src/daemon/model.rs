//! The spool, admission, the scheduler and the hold-off together, between a model of the broker and
//! a scripted store. Each seed gives other sizes, inputs, bad records, outages and lost connections.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use mongodb::bson::{DateTime, RawArrayBuf};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::WorkerSettings;
use super::admission::Admission;
use super::arrival::Times;
use super::budget::Budget;
use super::hold_off::{Held, HoldOff, Wait};
use super::scheduler::Scheduler;
use super::scheduler::script::{Pattern, Script};
use crate::amqp::{Content, Error, Message, QueueState, Spool};
use crate::daemon::telemetry::{Health, Metrics};
use crate::decode::{Decoder, Mapping};
use crate::merge::Record;
use crate::merge::tests::rules;

const BUDGET: Budget = Budget {
    messages: 24 << 10,
    records: 48 << 10,
    slice: 2 << 10,
    small_body: 1500,
    ..Budget::DEFAULT
};
const PREFETCH: usize = 20;
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(40);
const TICK: Duration = Duration::from_millis(500);

struct Queued {
    body: Vec<u8>,
    is_bad: bool,
    /// For a consumer timeout or for lack of room.
    returns: Cell<usize>,
    is_delivered: Cell<bool>,
}

/// One input's queue, and the sources that each of its keys must end up with.
fn random_queue(
    random: &mut Rng,
    input: usize,
    expected: &mut BTreeMap<String, Vec<String>>,
) -> Vec<Queued> {
    let message = |number| {
        let count = random.choice([1, 1, 1, 3, 40, 90]).unwrap();
        let names = random.choice([3, 100]).unwrap();
        let mut records: Vec<Value> = (0..count)
            .map(|index| {
                let name = format!("{input} {}", random.usize(..names));
                json!({"name": name, "source": format!("{number}.{index}")})
            })
            .collect();
        records[0]["abbs"] = "x"
            .repeat(random.choice([1, 1, 3000, 9000]).unwrap())
            .into();
        let kind = random.u8(..12);
        // An invalid last record must keep the first slices from being written.
        for record in records.iter().filter(|_| kind != 0) {
            let [name, source] = ["name", "source"].map(|f| record[f].as_str().unwrap().to_owned());
            expected.entry(name).or_default().push(source);
        }
        match kind {
            0 => records.push(json!({"name": []})),
            1 => records.insert(0, json!({"name": format!("{input} 0"), "source": "odd"})),
            _ => {}
        }
        let mut body = Value::from(records).to_string().into_bytes();
        if random.u8(..4) == 0 {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(&body).unwrap();
            body = gzip.finish().unwrap();
        }
        Queued {
            body,
            is_bad: kind < 2,
            returns: Cell::new(0),
            is_delivered: Cell::new(false),
        }
    };
    (0..12).map(message).collect()
}

struct Model {
    admission: Admission,
    decoder: Arc<Decoder>,
    spool: Arc<Spool>,
    /// Until then, every dead queue is full.
    letters_blocked_until: Instant,
    /// The messages that were kept in memory.
    contents: RefCell<Vec<(Weak<Content>, usize)>>,
}

/// A delivery that is not acked: its number in the queue, and what it waits for.
type Unacked = RefCell<BTreeMap<usize, (Message, Instant, Wait)>>;

impl Model {
    /// Consumes a queue until all of it is acked.
    async fn consume(&self, input: usize, queue: &[Queued], mut random: Rng) {
        let (mut hold_off, acked) = (HoldOff::default(), RefCell::new(vec![false; queue.len()]));
        let times = Times::default();
        while acked.borrow().contains(&false) {
            let inspect = || async {
                Ok(QueueState {
                    ready: 1,
                    consumers: 0,
                })
            };
            let write = |message| {
                self.admission
                    .write_alone(input, &self.decoder, &times, message)
            };
            let precautions = hold_off.wait(true, write, inspect).await.unwrap();
            self.admission.until_there_is_room().await;
            let prefetch = if precautions.is_one_at_a_time {
                1
            } else {
                PREFETCH
            };
            let ready = (0..queue.len()).filter(|&n| !acked.borrow()[n]).collect();
            let (unacked, (received, to_admit)) = (Unacked::default(), mpsc::unbounded_channel());
            let lasts = random.choice([1, 20, 100_000, 100_000]).unwrap();
            let error = tokio::select! {
                error = self.deliver(queue, ready, prefetch, &unacked, received) => Some(error),
                _ = self.admission.run(input, &self.decoder, &times, to_admit) => unreachable!(),
                error = self.settle(queue, &unacked, &acked) => error,
                () = sleep(Duration::from_secs(lasts)) => None,
            };
            let mut unacked = unacked.into_inner();
            for &number in unacked.keys().filter(|_| error.is_some()) {
                queue[number].returns.update(|count| count + 1);
            }
            let oldest = unacked
                .pop_first()
                .map(|(_, (message, delivered, wait))| Held {
                    message,
                    wait,
                    held_for: delivered.elapsed(),
                });
            hold_off.after_loss(error.as_ref(), oldest);
        }
    }

    async fn deliver(
        &self,
        queue: &[Queued],
        mut ready: VecDeque<usize>,
        prefetch: usize,
        unacked: &Unacked,
        received: mpsc::UnboundedSender<(Message, super::scheduler::Reply)>,
    ) -> Error {
        loop {
            let Some(number) = ready.pop_front_if(|_| unacked.borrow().len() < prefetch) else {
                sleep(TICK).await;
                continue;
            };
            let mut content = Content::default();
            content.body = queue[number].body.clone();
            let redelivered = queue[number].is_delivered.replace(true);
            let is_only = || unacked.borrow().is_empty();
            let message =
                match Message::keep(content, redelivered, DateTime::now(), &self.spool, is_only)
                    .await
                {
                    Ok(message) => message,
                    Err(error) => return error,
                };
            // Content that was read from disk is dropped here, and so not counted.
            let content = Arc::downgrade(&message.load().await.unwrap());
            self.contents.borrow_mut().push((content, message.size));
            let (reply, verdict) = oneshot::channel();
            received.send((message.clone(), reply)).ok().unwrap();
            (unacked.borrow_mut()).insert(number, (message, Instant::now(), Wait::Write(verdict)));
        }
    }

    /// Ends with a consumer timeout, or with `None` when all is acked.
    async fn settle(
        &self,
        queue: &[Queued],
        unacked: &Unacked,
        acked: &RefCell<Vec<bool>>,
    ) -> Option<Error> {
        while acked.borrow().contains(&false) {
            sleep(TICK).await;
            unacked.borrow_mut().retain(|&number, (_, _, wait)| {
                let is_done = match wait {
                    Wait::DeadLetter(confirmation) => confirmation.try_recv().is_ok(),
                    Wait::Write(verdict) => verdict.try_recv().is_ok_and(|verdict| {
                        assert_eq!(verdict.is_err(), queue[number].is_bad);
                        verdict
                            .is_err()
                            .then(|| *wait = self.dead_letter())
                            .is_none()
                    }),
                };
                acked.borrow_mut()[number] = is_done;
                !is_done
            });
            if (unacked.borrow().values()).any(|(_, since, _)| since.elapsed() > CONSUMER_TIMEOUT) {
                return Some(Error::Cancelled);
            }
        }
        None
    }

    fn dead_letter(&self) -> Wait {
        let ((reply, confirmation), until) = (oneshot::channel(), self.letters_blocked_until);
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            reply.send(true)
        });
        Wait::DeadLetter(confirmation)
    }
}

fn live_bytes<T>(all: &mut Vec<(Weak<T>, usize)>) -> usize {
    all.retain(|(item, _)| item.strong_count() > 0);
    all.iter().map(|(_, bytes)| bytes).sum()
}

async fn run(seed: u64) {
    let (mut random, rules) = (Rng::with_seed(seed), rules(json!({})));
    let script = Script::new(&rules, seed);
    let settings = WorkerSettings {
        stuck_after: Duration::from_secs(3),
        ..WorkerSettings::default()
    };
    let metrics = Arc::new(Metrics::new(&[]).unwrap());
    let writes = Health::default().holding("writes");
    let (scheduler, task) = Scheduler::new(
        script.clone(),
        &settings,
        rules.clone(),
        metrics.clone(),
        writes,
    );
    tokio::spawn(task);
    let records = Mutex::new(Vec::new());
    let most_weight = Arc::new(Mutex::new(0));
    let noted = most_weight.clone();
    let scheduler = scheduler.watched(move |record: &Arc<Record>| {
        let (mut records, mut most) = (records.lock().unwrap(), noted.lock().unwrap());
        records.push((Arc::downgrade(record), record.weight()));
        *most = live_bytes(&mut records).max(*most);
    });

    // There is at most one long outage, of the store or of the dead queues.
    let (outage, kind) = (5 * CONSUMER_TIMEOUT, random.u8(..3));
    let model = Model {
        admission: Admission::new(BUDGET, scheduler, None, metrics),
        decoder: Decoder::new(rules.clone(), Mapping::identity(&rules), 1 << 20).into(),
        spool: Spool::new(
            BUDGET.messages,
            random.choice([0, 32 << 10, 1 << 30]).unwrap(),
        )
        .into(),
        letters_blocked_until: Instant::now() + outage * u32::from(kind == 0),
        contents: RefCell::default(),
    };
    let mut expected = BTreeMap::new();
    let inputs = 0..random.usize(1..=4);
    let queues =
        Vec::from_iter(inputs.map(|input| random_queue(&mut random, input, &mut expected)));
    let consume = |(input, queue)| model.consume(input, Vec::as_slice(queue), random.fork());
    let consumers = join_all(queues.iter().enumerate().map(consume));
    let faults = async {
        let began = Instant::now();
        // Each consumer may keep one message beyond the share.
        let largest = queues.iter().flatten().map(|m| m.body.len() + 600).max();
        let bound = BUDGET.messages + queues.len() * largest.unwrap();
        while began.elapsed() < 4 * outage {
            let is_down = kind == 1 && began.elapsed() < outage;
            script.lock().unwrap().pattern = if is_down {
                Pattern::Random(1.0)
            } else {
                Pattern::Never
            };
            assert!(
                live_bytes(&mut model.contents.borrow_mut()) <= bound,
                "seed {seed}"
            );
            sleep(TICK).await;
        }
    };
    tokio::select! { biased; () = faults => panic!("seed {seed} stalls"), _ = consumers => {} }

    assert!(
        *most_weight.lock().unwrap() <= BUDGET.records,
        "seed {seed}"
    );
    // Once for the outage, or for the lack of room that it causes, and once for the other.
    let returns = queues.iter().flatten().map(|m| m.returns.get()).max();
    assert!(returns <= Some(2), "seed {seed}: {returns:?}");
    let documents = std::mem::take(&mut script.lock().unwrap().documents);
    assert_eq!(documents.len(), expected.len(), "seed {seed}");
    for (name, sources) in expected {
        let stored = documents[&[name][..]]
            .get("source")
            .unwrap()
            .map(mongodb::bson::RawBson::from);
        let sources = RawArrayBuf::from_iter(sources.iter().map(String::as_str));
        assert_eq!(stored, Some(sources.into()), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn memory_stays_bounded_keys_keep_their_order_and_all_that_can_be_stored_is() {
    for seed in 0..24 {
        run(seed).await;
    }
}
