//! Decodes messages and hands their records to the scheduler, within one budget of memory.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Pipeline;
use super::message_log::DroppedFields;
use super::scheduler::{Scheduler, Verdict};
use crate::amqp::Message;
use crate::input::{self, Decoded, Envelope};
use crate::record::{Record, Rejection};

/// For the records in the scheduler. Decoding can multiply a message's size, and the prefetch
/// alone would not bound that.
const MAX_WEIGHT: usize = 16 << 20;
/// A message up to this weight bypasses the budget, so that held records cannot block it.
const LIGHT: usize = 8 << 10;
/// A longer or a compressed body is decoded on another thread, to keep probes and heartbeats going.
const MAX_INLINE_BYTES: usize = 8 << 10;
/// When a message has waited so long for its share, light ones with other keys may pass it.
const PASS_AFTER: Duration = Duration::from_secs(1);

pub struct Admission {
    scheduler: Scheduler,
    budget: Arc<Semaphore>,
    /// Only one large message at a time is decoded, or waits decoded for its share.
    turn: Arc<Mutex<()>>,
    dropped: Arc<DroppedFields>,
}

struct Candidate {
    decoded: Result<Decoded, Rejection>,
    weight: usize,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl Candidate {
    fn records(&self) -> &[Record] {
        self.decoded
            .as_ref()
            .map_or(&[], |decoded| &decoded.records)
    }
}

/// The keys of the messages that others are passing, as a Bloom filter of fixed size. A key that
/// is in it by mistake only waits its turn.
#[derive(Default)]
struct ParkedKeys {
    slots: Vec<bool>,
    hasher: RandomState,
}

impl ParkedKeys {
    const SLOTS: usize = 1 << 20;

    fn slot(&self, record: &Record) -> usize {
        self.hasher.hash_one(&record.key) as usize % Self::SLOTS
    }

    fn add(&mut self, candidate: Candidate) {
        self.slots.resize(Self::SLOTS, false);
        for record in candidate.records() {
            let slot = self.slot(record);
            self.slots[slot] = true;
        }
    }

    fn has_any_of(&self, candidate: &Candidate) -> bool {
        let has = |record| self.slots.get(self.slot(record)) == Some(&true);
        candidate.records().iter().any(has)
    }
}

impl Admission {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            budget: Arc::new(Semaphore::new(MAX_WEIGHT)),
            turn: Arc::default(),
            dropped: Arc::default(),
        }
    }

    /// Submits all that is received, with the records of each key in the order of their messages.
    pub async fn run<T: AsRef<Message>>(
        &self,
        pipeline: &Pipeline,
        mut received: mpsc::UnboundedReceiver<T>,
        admitted: impl Fn(T, Verdict),
    ) -> anyhow::Result<()> {
        let (mut parked, mut parked_keys) = (VecDeque::new(), ParkedKeys::default());
        let submit = |ticket: T, candidate, share| {
            let verdict = self.submit(pipeline, ticket.as_ref(), candidate, share);
            admitted(ticket, verdict);
        };
        loop {
            let is_repeat = !parked.is_empty();
            if parked.is_empty() {
                parked_keys.slots = Vec::new();
                parked.extend(received.recv().await);
            }
            let Some(ticket) = parked.pop_front() else {
                return Ok(());
            };
            let candidate = self.decode(pipeline, ticket.as_ref(), is_repeat).await?;
            if candidate.weight <= LIGHT {
                submit(ticket, candidate, None);
                continue;
            }
            let permits = candidate.weight.min(MAX_WEIGHT) as u32;
            let mut share = pin!(self.budget.clone().acquire_many_owned(permits));
            if let Ok(share) = timeout(PASS_AFTER, &mut share).await {
                submit(ticket, candidate, Some(share?));
                continue;
            }
            // The budget may be held by records that wait for the evidence of later messages.
            parked_keys.add(candidate);
            let share = loop {
                let later = tokio::select! {
                    biased;
                    share = &mut share => break share?,
                    Some(later) = received.recv() => later,
                };
                let candidate = self.decode(pipeline, later.as_ref(), false).await?;
                if candidate.weight <= LIGHT && !parked_keys.has_any_of(&candidate) {
                    submit(later, candidate, None);
                } else {
                    parked_keys.add(candidate);
                    parked.push_back(later);
                }
            };
            let candidate = self.decode(pipeline, ticket.as_ref(), true).await?;
            submit(ticket, candidate, Some(share));
        }
    }

    async fn decode(
        &self,
        pipeline: &Pipeline,
        message: &Message,
        is_repeat: bool,
    ) -> anyhow::Result<Candidate> {
        let decoded;
        let mut turn = None;
        if let Err(rejection) = pipeline.decoder.validate_length(message.body_length) {
            decoded = Err(rejection);
        } else {
            let content = message.load().await?;
            let is_cheap =
                content.body.len() <= MAX_INLINE_BYTES && !input::is_compressed(&content.body);
            let (decoder, dropped) = (pipeline.decoder.clone(), self.dropped.clone());
            let decode = move || {
                let envelope = Envelope {
                    labels: content.labels(),
                    is_canonical: content.is_canonical(),
                    metadata: &|name| content.metadata(name),
                    is_repeat,
                };
                decoder.decode(&content.body, envelope, |name| dropped.log_once(name))
            };
            if is_cheap {
                decoded = decode();
            } else {
                let ours = self.turn.clone().lock_owned().await;
                (decoded, turn) = spawn_blocking(move || (decode(), Some(ours))).await?;
            }
        }
        let records = decoded.iter().flat_map(|decoded| &decoded.records);
        Ok(Candidate {
            weight: records.map(Record::weight).sum(),
            decoded,
            _turn: turn,
        })
    }

    fn submit(
        &self,
        pipeline: &Pipeline,
        message: &Message,
        candidate: Candidate,
        share: Option<OwnedSemaphorePermit>,
    ) -> Verdict {
        match candidate.decoded {
            Ok(decoded) => {
                pipeline
                    .totals()
                    .dropped_fields
                    .inc_by(decoded.dropped_fields);
                pipeline.totals().blocked.inc_by(decoded.blocked);
                (self.scheduler).submit(pipeline.place, decoded.records, message.redelivered, share)
            }
            Err(rejection) => {
                let (reply, verdict) = oneshot::channel();
                let _ = reply.send(Err(rejection));
                verdict
            }
        }
    }
}
