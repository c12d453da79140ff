//! Decides what follows when a key's write leaves records without an outcome.
//!
//! An error that is on no list may be the record's fault or the server's, so the record goes on
//! trial. In each round it is written beside a control, a write that holds nothing of it. It is
//! refused only when it has failed and the control has succeeded for `ROUNDS` rounds running. A
//! server that fails any share p of all writes at random does that with a chance of (p(1 − p))¹⁰,
//! which is under one in a million.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::codes::{Codes, Fault};
use crate::daemon::WorkerSettings;
use crate::store::{Class, Failure, Outcome, Rest, RunReport, Statements};

const ROUNDS: u32 = 10;
/// Rounds go on during `worker.stuck_after`, since each is a chance for a good record to get through.
const ROUND_PAUSE: Duration = Duration::from_millis(250);
/// A failed batch is cut into this many parts. Halving would take nine timeouts to find a record.
const PARTS: usize = 8;
/// After so many refusals in a row, a key's records no longer wait for each other's results.
const MANY_REFUSALS: usize = 3;
/// After so many misses in a row a key goes in smaller batches, whose read is closer to their write.
const CONTENDED: u32 = 2;
const MANY_MISSES: u32 = 20;

/// Whether the control succeeded, or else its error.
pub type Control = Result<(), String>;

/// How a key's next write must go, since its last one left records without an outcome.
#[derive(Default)]
pub struct Retry {
    pub statements: Statements,
    /// The most records of this key, and of all keys, in that write.
    pub max_run: Option<usize>,
    pub max_batch: Option<usize>,
    /// A write that missed may have stored the records after all.
    pub may_have_landed: bool,
    pub trial: Option<Trial>,
    /// These two are as in `Run`.
    pub is_apart: bool,
    pub is_unconfirmed: bool,
    misses: u32,
    refusals: usize,
}

/// The key's first records have each failed with `code`.
#[derive(Clone, Copy)]
pub struct Trial {
    code: i32,
    class: Class,
    /// As in `RunReport`.
    document: u64,
    /// A permanent error only has to repeat.
    pub needs_control: bool,
    pub since: Instant,
    /// Rounds running in which they failed and the control succeeded.
    pub rounds: u32,
}

/// One key's part of a write that has ended.
pub struct Attempt<'a> {
    pub report: &'a RunReport,
    /// The records of this key in the write, and of all keys.
    pub records: usize,
    pub batch_records: usize,
    /// The key's records shared one statement.
    pub was_together: bool,
    /// The result of the write's control, if it had one.
    pub control: Option<&'a Control>,
    /// How many of the records without an outcome a trial may refuse now.
    pub refusable: usize,
    pub now: Instant,
}

pub enum Directive {
    Retry(Duration),
    /// Retry after a growing delay. Meanwhile the worker is not ready.
    BackOff(Cause),
    /// Refuse so many of the first records, and go on with the others.
    Refuse(usize, Arc<Failure>),
}

#[derive(Clone)]
pub enum Cause {
    /// The server fails, with this error.
    Server(String),
    OtherWriters,
    /// The trial is over, and too many others were refused lately.
    RefusalLimit(Arc<Failure>),
}

const AT_ONCE: Directive = Directive::Retry(Duration::ZERO);

impl Trial {
    fn is_for(&self, failure: &Failure) -> bool {
        (self.code, self.class) == (failure.code, failure.class)
    }
}

impl Retry {
    /// Only at every other miss, so that the tries in between write all of the records.
    pub fn is_contended(&self) -> bool {
        self.misses >= CONTENDED && self.misses.is_multiple_of(2) && self.trial.is_none()
    }

    /// The first record has got its outcome after all.
    pub fn note_success(&self, attempt: &Attempt, codes: &mut Codes) {
        // Only the same write clears a code. If the document has changed, another replica may have
        // stored a later value, and the bad one is no longer sent.
        if let Some(trial) = self.trial
            && trial.needs_control
            && trial.code != 0
            && trial.document == attempt.report.document
            && matches!(
                attempt.report.outcomes[..],
                [Outcome::Inserted | Outcome::Updated, ..]
            )
        {
            codes.set(trial.code, Fault::Server, attempt.now);
        }
    }

    /// It reads no clock.
    pub fn decide(
        &mut self,
        attempt: &Attempt,
        codes: &Codes,
        settings: &WorkerSettings,
    ) -> Directive {
        let (failure, records) = match &attempt.report.rest {
            Rest::Untried => return self.in_smaller_batch(attempt),
            Rest::Missed { may_have_landed } => return self.after_miss(attempt, *may_have_landed),
            Rest::Failed { failure, records } => (failure, *records),
        };
        self.is_unconfirmed = matches!(failure.class, Class::Server | Class::Batch);
        self.is_apart |= !self.is_unconfirmed;
        let fault = codes.fault(failure.code, attempt.now);
        let is_permanent = failure.class == Class::Permanent
            || failure.class == Class::Unknown && settings.permanent_codes.contains(&failure.code);
        let back_off = Directive::BackOff(Cause::Server(failure.detail.clone()));
        match failure.class {
            Class::Server => {
                self.interrupt_trial();
                back_off
            }
            Class::Batch => {
                self.interrupt_trial();
                self.in_smaller_batch(attempt);
                if fault == Some(Fault::Server) {
                    back_off
                } else {
                    AT_ONCE
                }
            }
            _ if attempt.was_together && records > 1 => {
                self.statements = Statements::InTurn;
                AT_ONCE
            }
            _ if is_permanent => self.refuse_if_repeated(failure, records, attempt),
            _ if fault == Some(Fault::Server) => {
                self.continue_trial(failure, records, attempt).rounds = 0;
                // A record can still cause the same code, and must not fail its neighbours with it.
                if failure.may_be_shared {
                    self.in_smaller_batch(attempt);
                }
                back_off
            }
            // A code that has lately refused a record gets its rounds without a pause or the wait.
            _ => self.after_round(
                failure,
                records,
                attempt,
                fault.is_none().then_some(settings.stuck_after),
            ),
        }
    }

    fn in_smaller_batch(&mut self, attempt: &Attempt) -> Directive {
        self.max_batch = Some(attempt.batch_records.div_ceil(PARTS));
        AT_ONCE
    }

    fn after_miss(&mut self, attempt: &Attempt, may_have_landed: bool) -> Directive {
        self.misses += 1;
        self.is_apart = true;
        self.may_have_landed |= may_have_landed;
        // With no further records, the next read shows if the write has landed after all.
        self.max_run = Some(attempt.records - attempt.report.outcomes.len());
        if self.statements == Statements::Independent {
            (self.statements, self.refusals) = (Statements::InTurn, 0);
        }
        if self.misses >= CONTENDED {
            self.in_smaller_batch(attempt);
        }
        if self.misses >= MANY_MISSES {
            return Directive::BackOff(Cause::OtherWriters);
        }
        AT_ONCE
    }

    fn interrupt_trial(&mut self) {
        if let Some(trial) = &mut self.trial {
            trial.rounds = 0;
        }
    }

    /// Another code starts another trial.
    fn continue_trial(
        &mut self,
        failure: &Failure,
        records: usize,
        attempt: &Attempt,
    ) -> &mut Trial {
        (self.statements, self.max_run) = (Statements::Independent, Some(records));
        self.trial.take_if(|trial| !trial.is_for(failure));
        let trial = self.trial.get_or_insert(Trial {
            code: failure.code,
            class: failure.class,
            document: 0,
            needs_control: true,
            since: attempt.now,
            rounds: 0,
        });
        trial.document = attempt.report.document;
        trial
    }

    /// A race or a stale read can cause an error that is otherwise permanent.
    fn refuse_if_repeated(
        &mut self,
        failure: &Arc<Failure>,
        records: usize,
        attempt: &Attempt,
    ) -> Directive {
        if self.trial.is_some_and(|trial| trial.is_for(failure)) {
            return self.refuse(records, failure);
        }
        let is_other_error = self.trial.is_some();
        self.continue_trial(failure, records, attempt).needs_control = false;
        if is_other_error {
            return Directive::BackOff(Cause::Server(failure.detail.clone()));
        }
        AT_ONCE
    }

    /// `wait` is the least time that the trial takes.
    fn after_round(
        &mut self,
        failure: &Arc<Failure>,
        records: usize,
        attempt: &Attempt,
        wait: Option<Duration>,
    ) -> Directive {
        let is_repeat = self.trial.is_some_and(|trial| trial.is_for(failure));
        let trial = self.continue_trial(failure, records, attempt);
        trial.rounds = match attempt.control {
            Some(Ok(())) if is_repeat => trial.rounds.saturating_add(1),
            _ => 0,
        };
        let is_over =
            trial.rounds >= ROUNDS && attempt.now - trial.since >= wait.unwrap_or_default();
        if let Some(Err(error)) = attempt.control {
            Directive::BackOff(Cause::Server(error.clone()))
        } else if !is_over {
            wait.map_or(AT_ONCE, |_| Directive::Retry(ROUND_PAUSE))
        } else if attempt.refusable == 0 {
            Directive::BackOff(Cause::RefusalLimit(failure.clone()))
        } else if failure.may_be_shared {
            self.max_batch = Some(1);
            AT_ONCE
        } else if attempt.refusable < records {
            self.max_run = Some(records - attempt.refusable);
            Directive::Refuse(attempt.refusable, failure.clone())
        } else {
            self.refuse(records, failure)
        }
    }

    fn refuse(&mut self, records: usize, failure: &Arc<Failure>) -> Directive {
        let refusals = self.refusals + records;
        let statements = if refusals < MANY_REFUSALS {
            Statements::InTurn
        } else {
            Statements::Independent
        };
        *self = Self {
            statements,
            refusals,
            is_apart: true,
            ..Self::default()
        };
        Directive::Refuse(records, failure.clone())
    }
}
