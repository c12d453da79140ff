//! A record on its way to the database, and the message that waits for it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio_util::sync::DropGuard;

use crate::merge::{Record, Rejection};

/// Yields once each record of a message is durably stored or refused, with the first refusal. It is
/// closed instead if some record is never submitted. Dropping it withdraws those that are not in a
/// write yet, or that would be tried again.
pub type Verdict = oneshot::Receiver<Result<(), Rejection>>;
pub type Reply = oneshot::Sender<Result<(), Rejection>>;

/// Makes the jobs of one message, a slice of its records at a time.
pub struct Submission {
    input: usize,
    redelivered: bool,
    count: usize,
    submitted: usize,
    message: Arc<Mutex<Progress>>,
}

pub struct Job {
    pub input: usize,
    pub record: Arc<Record>,
    /// The record's own.
    pub weight: usize,
    pub is_redelivered: bool,
    /// Its index in the message, if that has several records.
    index: Option<usize>,
    message: Arc<Mutex<Progress>>,
    _memory: Option<OwnedSemaphorePermit>,
    /// Tells whoever waits for it that the job has ended.
    pub on_end: Option<DropGuard>,
}

struct Progress {
    unsettled: usize,
    first_refusal: Option<(Option<usize>, Rejection)>,
    reply: Option<Reply>,
}

impl Submission {
    /// For a message of `count` records.
    pub fn new(input: usize, count: usize, redelivered: bool, reply: Reply) -> Self {
        let mut progress = Progress {
            unsettled: count,
            first_refusal: None,
            reply: Some(reply),
        };
        progress.reply_if_done();
        Self {
            input,
            redelivered,
            count,
            submitted: 0,
            message: Arc::new(Mutex::new(progress)),
        }
    }

    /// Rejects the message once the records that were submitted are settled.
    pub fn reject_rest(self, rejection: Rejection) {
        let mut progress = self.message.lock().unwrap_or_else(PoisonError::into_inner);
        progress.unsettled -= self.count - self.submitted;
        progress.first_refusal = Some((None, rejection));
        progress.reply_if_done();
    }

    /// Each job gives its record's weight back to the budget when it ends.
    pub fn jobs(
        &mut self,
        records: Vec<Record>,
        mut memory: Option<OwnedSemaphorePermit>,
    ) -> Vec<Job> {
        debug_assert!(self.submitted + records.len() <= self.count);
        let job = |record: Record| {
            let weight = record.weight();
            let share = |all: &mut OwnedSemaphorePermit| all.split(weight.min(all.num_permits()));
            self.submitted += 1;
            Job {
                input: self.input,
                weight,
                is_redelivered: self.redelivered,
                index: (self.count > 1).then_some(self.submitted - 1),
                message: self.message.clone(),
                _memory: memory.as_mut().and_then(share),
                on_end: None,
                record: Arc::new(record),
            }
        };
        records.into_iter().map(job).collect()
    }
}

impl Job {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.message.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its channel was lost, so the broker delivers it again.
    pub fn is_abandoned(&self) -> bool {
        self.progress().reply.as_ref().is_none_or(Reply::is_closed)
    }

    /// The same for all jobs of one message, while any of them exists.
    pub fn message_id(&self) -> usize {
        Arc::as_ptr(&self.message).addr()
    }

    pub fn is_of_rejected_message(&self) -> bool {
        self.progress().first_refusal.is_some()
    }

    /// The only way to a verdict: a job that is merely dropped leads to no ack.
    pub fn settle(self, result: Result<(), Rejection>) {
        let mut progress = self.progress();
        progress.unsettled -= 1;
        if let Err(rejection) = result
            && (progress.first_refusal.as_ref()).is_none_or(|(first, _)| self.index < *first)
        {
            progress.first_refusal = Some((self.index, rejection));
        }
        progress.reply_if_done();
    }
}

impl Progress {
    fn reply_if_done(&mut self) {
        if let Some(reply) = self.reply.take_if(|_| self.unsettled == 0) {
            let _ = reply.send(match self.first_refusal.take() {
                Some((Some(index), rejection)) => Err(rejection.at_index(index)),
                Some((None, rejection)) => Err(rejection),
                None => Ok(()),
            });
        }
    }
}
