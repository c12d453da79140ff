//! The waiting records of one key, and how its next write must go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::DateTime;

use super::codes::Codes;
use super::job::Job;
use super::policy::{Attempt, Cause, Directive, Retry, Trial};
use crate::daemon::WorkerSettings;
use crate::merge::{Record, Rule, Rules};
use crate::store::{Rest, Run, Statements};

/// These two cap the work that one write does on one document.
const MAX_WEIGHT: usize = 384 << 10;
const MAX_STATEMENTS: usize = 128;
/// Statements in turn need a command of their own. A key with fewer records sends one a write.
const MIN_IN_TURN: usize = 16;

#[derive(Default)]
pub struct KeyQueue {
    /// The key's jobs that are not in a write.
    pub jobs: VecDeque<Job>,
    /// `None` while its writes succeed.
    held: Option<Box<Held>>,
}

#[derive(Default)]
struct Held {
    retry: Retry,
    /// Why it backs off now.
    cause: Option<Cause>,
    /// How often it has backed off since one of its records was settled.
    backoffs: u32,
    /// The records that had to wait after its last write.
    waiting: usize,
}

impl KeyQueue {
    /// Drops the leading jobs of lost channels, and says whether any job is left.
    pub fn drop_abandoned(&mut self) -> bool {
        while self.jobs.pop_front_if(|job| job.is_abandoned()).is_some() {
            self.held = None;
        }
        !self.jobs.is_empty()
    }

    /// Takes at least one job and at most `room`. With `may_refuse` the database validates values,
    /// so it must see each record, even one that the next overwrites.
    pub fn take(&mut self, room: usize, may_refuse: bool, rules: &Rules) -> (VecDeque<Job>, Run) {
        let retry = self.retry();
        let mut statements = retry.map(|retry| retry.statements).unwrap_or_default();
        if may_refuse && statements == Statements::Together {
            statements = Statements::InTurn;
        }
        let most = match statements {
            Statements::Together => usize::MAX,
            Statements::InTurn if self.jobs.len() < MIN_IN_TURN => 1,
            Statements::InTurn | Statements::Independent => MAX_STATEMENTS,
        };
        let most = most
            .min(room)
            .min(retry.and_then(|retry| retry.max_run).unwrap_or(usize::MAX));
        let mut run = Run {
            statements,
            is_apart: retry.is_some_and(|retry| retry.is_apart),
            is_unconfirmed: retry.is_some_and(|retry| retry.is_unconfirmed),
            is_contended: retry.is_some_and(Retry::is_contended),
            ..Run::default()
        };
        let mut weight = 0;
        for job in self.jobs.iter().take(most) {
            weight += job.weight;
            if let Some(first) = run.records.first() {
                let may_join = weight <= MAX_WEIGHT
                    && !job.is_abandoned()
                    && (statements != Statements::Independent
                        || commute(first, &job.record, rules));
                if !may_join {
                    break;
                }
            }
            run.is_unconfirmed |= job.is_redelivered;
            run.records.push(job.record.clone());
        }
        (self.jobs.drain(..run.records.len()).collect(), run)
    }

    /// What follows from a write, whose records with an outcome are already settled.
    pub fn decide(
        &mut self,
        attempt: &Attempt,
        codes: &mut Codes,
        settings: &WorkerSettings,
    ) -> Directive {
        let settled = attempt.report.outcomes.len();
        if let Some(held) = self.held.take_if(|_| settled > 0) {
            held.retry.note_success(attempt, codes);
        }
        let is_untried = matches!(attempt.report.rest, Rest::Untried);
        if settled == attempt.records || settled > 0 && is_untried {
            return Directive::Retry(Duration::ZERO);
        }
        let held = self.held.get_or_insert_default();
        held.cause = None;
        let directive = held.retry.decide(attempt, codes, settings);
        if matches!(directive, Directive::Refuse(..)) {
            held.backoffs = 0;
        }
        directive
    }

    /// Returns how often in a row it has now backed off.
    pub fn back_off(&mut self, cause: Cause) -> u32 {
        let held = self.held.get_or_insert_default();
        held.cause = Some(cause);
        held.backoffs += 1;
        held.backoffs
    }

    /// Takes back the jobs of a write that have no outcome.
    pub fn put_back(&mut self, jobs: VecDeque<Job>, must_wait: bool) {
        for job in jobs.into_iter().rev() {
            self.jobs.push_front(job);
        }
        if let Some(held) = &mut self.held {
            held.waiting = if must_wait { self.jobs.len() } else { 0 };
        }
    }

    /// A dead letter keeps its time, and when it is replayed must not tie with a later record.
    pub fn follow_refusal(&mut self, time: DateTime) {
        for job in &mut self.jobs {
            if job.record.arrival.is_none_or(|arrival| arrival.time > time) {
                break;
            }
            if let Some(arrival) = &mut Arc::make_mut(&mut job.record).arrival {
                arrival.follow(time);
            }
        }
    }

    fn retry(&self) -> Option<&Retry> {
        Some(&self.held.as_ref()?.retry)
    }

    /// The most records in a write that the key joins.
    pub fn max_batch(&self) -> usize {
        self.retry()
            .and_then(|retry| retry.max_batch)
            .unwrap_or(usize::MAX)
    }

    pub fn may_have_landed(&self) -> bool {
        self.retry().is_some_and(|retry| retry.may_have_landed)
    }

    pub fn trial(&self) -> Option<Trial> {
        self.retry()?.trial
    }

    pub fn needs_control(&self) -> bool {
        self.trial().is_some_and(|trial| trial.needs_control)
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.held.as_ref()?.cause.as_ref()
    }

    pub fn waiting(&self) -> usize {
        self.held.as_ref().map_or(0, |held| held.waiting)
    }
}

/// Whether the values come out right if `b` lands before `a`, and both are then sent again. Only
/// the order of a union's entries can differ.
fn commute(a: &Record, b: &Record, rules: &Rules) -> bool {
    let mut firsts = rules.table.iter().filter(|field| field.rule == Rule::First);
    firsts.all(|field| a.value(field.row) == b.value(field.row))
}
