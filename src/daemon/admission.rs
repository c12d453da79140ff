//! Decodes messages and hands their records to the scheduler, a slice at a time as memory allows.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, mpsc, oneshot};
use tokio::task::{spawn_blocking, yield_now};

use super::arrival::{Times, TimesAhead};
use super::budget::{Budget, Credit};
use super::matcher;
use super::message_log::DroppedFields;
use super::scheduler::{Job, Reply, Scheduler, Submission};
use super::writer::GuardedStore;
use crate::amqp::{Content, Message};
use crate::daemon::telemetry::Metrics;
use crate::decode::{Decoded, Decoder, Envelope, Json};
use crate::merge::{Reason, Record, Rejection};

pub struct Admission {
    budget: Budget,
    scheduler: Scheduler,
    /// Where companies are looked up. Without it, each record goes by its own key.
    store: Option<GuardedStore>,
    metrics: Arc<Metrics>,
    /// What is left of the records' share.
    room: Arc<Semaphore>,
    /// Held from reading a large message until its last slice is submitted.
    large_turn: Arc<Mutex<()>>,
    dropped: Arc<DroppedFields>,
    ahead: TimesAhead,
}

/// A message all of whose records are valid.
struct Valid {
    content: Arc<Content>,
    body: Json,
    decoded: Decoded,
}

fn with_envelope<T>(content: &Content, read: impl FnOnce(Envelope) -> T) -> T {
    read(Envelope {
        labels: content.labels(),
        is_canonical: content.is_canonical(),
        metadata: &|name| content.metadata(name),
    })
}

/// Keeps only the first records, up to `max_weight`.
fn validate(
    (content, body): (Arc<Content>, Result<Json, Rejection>),
    decoder: &Decoder,
    max_weight: usize,
    dropped: &DroppedFields,
) -> Result<Valid, Rejection> {
    let body = body?;
    let read = |e: Envelope| decoder.validate(&body, e, max_weight, |name| dropped.log_once(name));
    Ok(Valid {
        decoded: with_envelope(&content, read)?,
        content,
        body,
    })
}

impl Admission {
    pub fn new(
        budget: Budget,
        scheduler: Scheduler,
        store: Option<GuardedStore>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            budget,
            scheduler,
            store,
            ahead: TimesAhead::new(metrics.times_ahead.clone()),
            metrics,
            room: Arc::new(Semaphore::new(budget.records)),
            large_turn: Arc::default(),
            dropped: Arc::default(),
        }
    }

    /// Waits in line as a large message would, and takes nothing.
    pub async fn until_there_is_room(&self) {
        drop(self.large_turn.lock().await);
        drop(self.room.acquire_many(self.budget.slice as u32).await);
    }

    /// Submits one message, and waits until each of its records is stored or refused.
    pub async fn write_alone(
        &self,
        input: usize,
        decoder: &Arc<Decoder>,
        times: &Times,
        message: Message,
    ) {
        let ((reply, verdict), (only, received)) = (oneshot::channel(), mpsc::unbounded_channel());
        let _ = only.send((message, reply));
        drop(only);
        let _ = tokio::join!(self.run(input, decoder, times, received), verdict);
    }

    /// Submits the records of one consumer task's messages, in order. No record of a message is
    /// submitted unless all are valid.
    pub async fn run(
        &self,
        input: usize,
        decoder: &Arc<Decoder>,
        times: &Times,
        received: mpsc::UnboundedReceiver<(Message, Reply)>,
    ) -> anyhow::Result<()> {
        let (out, jobs) = mpsc::unbounded_channel();
        let (admitted, ()) = tokio::join!(
            self.admit(input, decoder, times, received, out),
            matcher::run(jobs, self.store.as_ref(), &self.scheduler),
        );
        admitted
    }

    async fn admit(
        &self,
        input: usize,
        decoder: &Arc<Decoder>,
        times: &Times,
        mut received: mpsc::UnboundedReceiver<(Message, Reply)>,
        out: mpsc::UnboundedSender<Vec<Job>>,
    ) -> anyhow::Result<()> {
        let mut credit = Credit::new(&self.budget, &self.room);
        while let Some((message, reply)) = received.recv().await {
            match self.decode(decoder, &message, &mut credit).await? {
                (Err(rejection), _) => {
                    times.note_reject(message.time());
                    let _ = reply.send(Err(rejection));
                }
                (Ok(valid), _turn) => {
                    let count = valid.decoded.count;
                    let submission = Submission::new(input, count, message.redelivered, reply);
                    let arrival = times.arrival(&message, &self.ahead);
                    let give_time =
                        |record: &mut Record| times.give(record, arrival, &message, &self.ahead);
                    self.submit(decoder, valid, submission, give_time, &mut credit, &out)
                        .await?;
                }
            }
            if received.is_empty() {
                credit.give_back();
            }
        }
        Ok(())
    }

    async fn decode(
        &self,
        decoder: &Arc<Decoder>,
        message: &Message,
        credit: &mut Credit<'_>,
    ) -> anyhow::Result<(Result<Valid, Rejection>, Option<OwnedMutexGuard<()>>)> {
        if let Err(rejection) = decoder.validate_length(message.body_length) {
            return Ok((Err(rejection), None));
        }
        if message.size <= self.budget.small_body {
            let content = message.load().await?;
            let body = decoder.parse(&content.body, content.labels(), self.budget.small_body);
            // Otherwise it may only have inflated to more than a small body.
            if !body
                .as_ref()
                .is_err_and(|why| why.reason == Reason::TooLarge)
            {
                let valid = validate((content, body), decoder, self.budget.slice, &self.dropped);
                return Ok((valid, None));
            }
        }
        credit.give_back();
        let turn = self.large_turn.clone().lock_owned().await;
        let (content, decoder) = (message.load().await?, decoder.clone());
        let (max_weight, dropped) = (self.budget.records / 2, self.dropped.clone());
        // On another thread, to keep probes and heartbeats going. The turn goes along, since that
        // thread goes on if this task is dropped.
        let work = move || {
            let body = decoder.parse(&content.body, content.labels(), usize::MAX);
            (
                validate((content, body), &decoder, max_weight, &dropped),
                Some(turn),
            )
        };
        Ok(spawn_blocking(work).await?)
    }

    async fn submit(
        &self,
        decoder: &Decoder,
        valid: Valid,
        mut submission: Submission,
        give_time: impl Fn(&mut Record),
        credit: &mut Credit<'_>,
        out: &mpsc::UnboundedSender<Vec<Job>>,
    ) -> anyhow::Result<()> {
        let (mut decoded, body) = (valid.decoded, &valid.body);
        self.metrics.dropped_fields.inc_by(decoded.dropped_fields);
        self.metrics.blocked.inc_by(decoded.blocked);
        // Nearly every message is one record, for which this costs less.
        if decoded.count == 1 && decoded.rest.is_none() {
            decoded.records.iter_mut().for_each(&give_time);
            let memory = credit
                .spend(decoded.records.iter().map(Record::weight).sum())
                .await?;
            let _ = out.send(submission.jobs(decoded.records, memory));
            return Ok(());
        }
        let read_again =
            |start| with_envelope(&valid.content, |e| decoder.records_from(start, body, e));
        let rest = decoded.rest.map(read_again).into_iter().flatten();
        let mut records = decoded.records.into_iter().map(Ok).chain(rest).peekable();
        while records.peek().is_some() {
            let (mut slice, mut weight) = (Vec::new(), 0);
            while let Some(record) = records.next_if(|_| weight < self.budget.slice) {
                let mut record = match record {
                    Ok(record) => record,
                    Err(rejection) => {
                        submission.reject_rest(rejection);
                        return Ok(());
                    }
                };
                give_time(&mut record);
                weight += record.weight();
                slice.push(record);
            }
            let memory = credit.spend(weight).await?;
            let _ = out.send(submission.jobs(slice, memory));
            if weight >= self.budget.slice {
                yield_now().await;
            }
        }
        Ok(())
    }
}
