//! A record on its way to the database, and the message that waits for it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::record::{Record, Rejection};

type Reply = oneshot::Sender<Result<(), Rejection>>;

/// The records of one message.
pub struct Submission {
    pub input: usize,
    pub records: Vec<Record>,
    pub redelivered: bool,
    pub memory: Option<OwnedSemaphorePermit>,
    pub reply: Reply,
}

pub struct Job {
    pub input: usize,
    pub record: Arc<Record>,
    pub may_have_landed: bool,
    /// Its place in the message, if that has several records.
    index: Option<usize>,
    message: Arc<Mutex<Progress>>,
    _memory: Option<OwnedSemaphorePermit>,
}

struct Progress {
    unsettled: usize,
    first_refusal: Option<(Option<usize>, Rejection)>,
    reply: Option<Reply>,
}

impl Submission {
    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        let (count, mut memory) = (self.records.len(), self.memory);
        let mut progress = Progress {
            unsettled: count,
            first_refusal: None,
            reply: Some(self.reply),
        };
        progress.reply_if_done();
        let message = Arc::new(Mutex::new(progress));
        let mut weight_ahead: usize = self.records.iter().map(Record::weight).sum();
        (self.records.into_iter().enumerate()).map(move |(index, record)| {
            // A message can weigh more than its permit, so the last records hold that the longest.
            weight_ahead -= record.weight();
            let share = |held: &mut OwnedSemaphorePermit| {
                held.split(held.num_permits().saturating_sub(weight_ahead))
            };
            Job {
                input: self.input,
                record: Arc::new(record),
                may_have_landed: self.redelivered,
                index: (count > 1).then_some(index),
                message: message.clone(),
                _memory: memory.as_mut().and_then(share),
            }
        })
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
