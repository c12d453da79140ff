//! Publishes dead letters, each until the broker confirms it. One that is refused blocks no other.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Intake;
use super::budget::Budget;
use super::message_log::RejectLog;
use crate::amqp::{self, Message, Publisher, Queue, Reject, Trace, WINDOW_BYTES};
use crate::backoff::Backoff;
use crate::daemon::telemetry::Condition;
use crate::merge::Rejection;
use crate::text;

const BATCH_SIZE: usize = 200;

/// Yields `true` once the broker has confirmed the dead letter, or `false` if a drain has no time
/// left to try it. Dropping it withdraws the letter.
pub type Confirmation = oneshot::Receiver<bool>;

struct Request {
    reject: Reject,
    reply: oneshot::Sender<bool>,
}

/// Unbounded, because the prefetch limits the messages under way, and the spool their bytes.
pub struct DeadLetters(mpsc::UnboundedSender<Request>);

pub struct Inbox(mpsc::UnboundedReceiver<Request>);

impl DeadLetters {
    /// Nothing is published until the inbox is given to `run`.
    pub fn new() -> (Self, Inbox) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), Inbox(receiver))
    }

    pub fn submit(&self, message: Message, rejection: Rejection) -> Confirmation {
        let (reply, confirmation) = oneshot::channel();
        let reject = Reject::new(message, rejection);
        let _ = self.0.send(Request { reject, reply });
        confirmation
    }
}

struct Task<'a> {
    intake: &'a Intake,
    condition: Condition,
    log: RejectLog,
    publisher: Option<Publisher>,
    fresh: VecDeque<Request>,
    /// Those that the broker did not take. They take turns, so that none can keep another waiting.
    refused: VecDeque<Request>,
    failures: u32,
    next_retry: Instant,
}

pub async fn run(intake: Arc<Intake>, inbox: Inbox, condition: Condition) -> anyhow::Result<()> {
    let task = Task {
        intake: &intake,
        condition,
        log: RejectLog::default(),
        publisher: None,
        fresh: VecDeque::new(),
        refused: VecDeque::new(),
        failures: 0,
        next_retry: Instant::now(),
    };
    task.run(inbox.0).await
}

impl Task<'_> {
    /// The first pass has no letters, and only declares the queue.
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Request>) -> anyhow::Result<()> {
        let mut backoff = Backoff::new();
        loop {
            while let Ok(request) = inbox.try_recv() {
                self.fresh.push_back(request);
            }
            // The messages of a lost channel are delivered and rejected again.
            self.fresh.retain(|request| !request.reply.is_closed());
            self.refused.retain(|request| !request.reply.is_closed());
            match self.publish_some().await {
                Ok(()) => backoff = Backoff::new(),
                Err(error) => {
                    self.condition.fails(error);
                    let holds_any = !self.fresh.is_empty() || !self.refused.is_empty();
                    self.intake.totals().retries.inc_by(holds_any.into());
                    backoff.wait().await;
                    continue;
                }
            }
            if self.refused.is_empty() {
                self.failures = 0;
                self.condition.holds();
            }
            let (stop, flush_at) = (&self.intake.shared.stop, self.log.flush_at());
            if stop.is_cancelled() || flush_at.is_some_and(|time| time <= Instant::now()) {
                self.log.flush(&self.intake.input().name);
            }
            if self.fresh.is_empty() {
                let flush_at = self.log.flush_at();
                tokio::select! {
                    Some(()) = OptionFuture::from(flush_at.map(sleep_until)) => {}
                    () = stop.cancelled(), if flush_at.is_some() => {}
                    request = inbox.recv() => match request {
                        Some(request) => self.fresh.push_back(request),
                        None => return Ok(()),
                    },
                    () = sleep_until(self.next_retry), if !self.refused.is_empty() => {}
                }
            }
        }
    }

    /// An error means that no letter could be tried.
    async fn publish_some(&mut self) -> Result<(), amqp::Error> {
        let mut publisher = match self.publisher.take().filter(Publisher::is_open) {
            Some(publisher) => publisher,
            None => Publisher::open(self.intake.broker(), Queue::Dead).await?,
        };
        if self.intake.shared.wind_down.is_cancelled() {
            for request in self.fresh.drain(..) {
                let _ = request.reply.send(false);
            }
        }
        let is_retry = !self.refused.is_empty() && self.next_retry <= Instant::now();
        let queue = if is_retry {
            &mut self.refused
        } else {
            &mut self.fresh
        };
        let mut bytes = 0;
        let fitting = queue.iter().take(BATCH_SIZE).take_while(|request| {
            bytes += request.reject.message.size;
            bytes <= WINDOW_BYTES
        });
        let (count, intake) = (fitting.count().max(1).min(queue.len()), self.intake);
        let requests: Vec<_> = queue.drain(..count).collect();
        let bytes: usize = requests.iter().map(|r| r.reject.message.size).sum();
        let share = bytes.min(Budget::DEFAULT.letters) as u32;
        let _share = intake.shared.room_for_letters.acquire_many(share).await;

        let (mut letters, mut sent, mut all_taken) = (Vec::new(), Vec::new(), true);
        for request in requests {
            match request.reject.to_letter(&publisher).await {
                Ok((letter, trace)) => {
                    letters.push(letter);
                    sent.push((request, trace));
                }
                Err(error) => all_taken &= self.settle(request, Err(error)),
            }
        }
        let results = publisher
            .publish(&letters, |why| self.condition.fails(why))
            .await;
        for ((request, trace), result) in sent.into_iter().zip(results) {
            all_taken &= self.settle(request, result.map(|()| trace));
        }
        if all_taken {
            // After a failure the connection is opened anew, which declares a deleted queue again.
            self.publisher = Some(publisher);
        } else if is_retry || self.next_retry <= Instant::now() {
            self.failures += 1;
            self.next_retry = Instant::now() + Backoff::after(self.failures);
            self.intake.totals().retries.inc();
        }
        Ok(())
    }

    /// Returns whether the broker took the letter.
    fn settle(&mut self, request: Request, result: Result<Trace, amqp::Error>) -> bool {
        let Rejection { reason, detail } = &request.reject.rejection;
        let reason = reason.as_str();
        match result {
            Ok(trace) => {
                self.log
                    .add(&self.intake.input().name, &request.reject, &trace);
                self.intake.metrics.count_reject(reason);
                let _ = request.reply.send(true);
                true
            }
            Err(error) => {
                let bytes = request.reject.message.body_length;
                let detail = text::excerpt(detail, 300);
                self.condition.fails(format!(
                    "{error}; holding a reject of {bytes} bytes ({reason}: {detail:?})"
                ));
                self.refused.push_back(request);
                false
            }
        }
    }
}
