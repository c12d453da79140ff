//! Decides what follows from a key's write: what is stored, refused or tried again, and how.
//!
//! An error that is on no list may be the record's fault or the server's, so the record goes on
//! trial. In each round it is written beside a control, a write that holds nothing of it. It is
//! refused only when it has failed and the control has succeeded for `ROUNDS` rounds running. A
//! server that fails any share p of all writes at random does that with a chance of (p(1 − p))¹⁰,
//! which is under one in a million.
//!
//! A key's `Retry` shapes its next write, and `Blames` holds what all keys have shown about a code.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::blame::{Blame, Blames};
use super::run::{Limits, Statements};
use crate::daemon::WorkerSettings;
use crate::store::{Class, Failure, Outcome};

const ROUNDS: u32 = 10;
/// Rounds go on during `worker.stuck_after`, since each is a chance for a good record to get through.
const ROUND_PAUSE: Duration = Duration::from_millis(250);
/// A failed batch is cut into this many parts. Halving would take nine timeouts to find a record.
const PARTS: usize = 8;
/// After so many refusals in a row, a key's records no longer wait for each other's results.
const LONG_STREAK: usize = 3;

/// Whether the control succeeded, or else its error.
pub type Control = Result<(), String>;

/// What a key's last writes mean for its next one.
#[derive(Default)]
pub struct Retry {
    state: State,
    /// The most records in a write that the key joins.
    max_batch: Option<usize>,
    doubt: Option<Doubt>,
}

#[derive(Clone, Copy, Default)]
enum State {
    /// The records fold as far as the rules allow.
    #[default]
    Clear,
    /// Another change's failure kept the records from being tried. The next write takes at most so
    /// many of them, because a shorter run is less likely to be cut off again.
    Shortened {
        records: usize,
    },
    /// Each record gets a statement, to show which is at fault. The last `streak` were refused.
    Unfolded {
        streak: usize,
    },
    OnTrial(Trial),
}

/// The key's first `records` have each failed with `code`, which is on no list.
#[derive(Clone, Copy)]
pub struct Trial {
    code: i32,
    records: usize,
    pub since: Instant,
    /// Rounds running in which they failed and the control succeeded.
    pub rounds: u32,
    /// How many records of the key were refused in a row before the trial.
    streak: usize,
}

/// An unknown error whose cause is still open. If the key's first `records` are stored after all,
/// `code` was the server's fault.
#[derive(Clone, Copy)]
struct Doubt {
    code: i32,
    records: usize,
}

/// One key's part of a write that has ended.
pub struct Attempt<'a> {
    /// One for each record. Those that were folded have the same.
    pub outcomes: &'a [Outcome],
    pub is_folded: bool,
    /// The records of all keys in the write.
    pub batch_records: usize,
    /// The result of the write's control, if it had one.
    pub control: Option<&'a Control>,
    /// How many of the first records a trial may refuse now.
    pub refusable: usize,
    pub now: Instant,
}

pub struct Decision {
    /// For the first records. Any further ones are held.
    pub fates: Vec<Fate>,
    pub retry: Retry,
    pub next: Next,
    /// What the attempt has shown about a code.
    pub blame: Option<(i32, Blame)>,
}

#[derive(Clone)]
pub enum Fate {
    Stored,
    Refused(Arc<Failure>),
    Held,
}

/// When the key is written again, if it has records left.
pub enum Next {
    After(Duration),
    /// After a growing delay, during which the worker is not ready.
    BackOff(Trouble),
}

#[derive(Clone)]
pub enum Trouble {
    /// The server fails, with this error.
    Server(String),
    /// The trial is over, and too many others were refused lately.
    RefusalLimit(Arc<Failure>),
}

const AT_ONCE: Next = Next::After(Duration::ZERO);

impl Retry {
    pub fn limits(&self) -> Limits {
        let (max_run, statements) = match self.state {
            State::Clear => (usize::MAX, Statements::Folded),
            State::Shortened { records } => (records, Statements::Folded),
            State::Unfolded { streak } if streak < LONG_STREAK => (usize::MAX, Statements::Ordered),
            State::Unfolded { .. } => (usize::MAX, Statements::Independent),
            State::OnTrial(trial) => (trial.records, Statements::Independent),
        };
        Limits {
            max_batch: self.max_batch.unwrap_or(usize::MAX),
            max_run,
            statements,
        }
    }

    pub fn trial(&self) -> Option<Trial> {
        match self.state {
            State::OnTrial(trial) => Some(trial),
            _ => None,
        }
    }

    fn streak(&self) -> usize {
        match self.state {
            State::Unfolded { streak } | State::OnTrial(Trial { streak, .. }) => streak,
            State::Clear | State::Shortened { .. } => 0,
        }
    }
}

/// What follows from one write of one key. It reads no clock and changes nothing.
pub fn decide(
    retry: Retry,
    attempt: &Attempt,
    blames: &Blames,
    settings: &WorkerSettings,
) -> Decision {
    let is_permanent = |failure: &Failure| match failure.class {
        Class::Permanent => true,
        Class::Unknown => settings.permanent_codes.contains(&failure.code),
        Class::Server | Class::Batch => false,
    };
    // The fates end at the first failure that refuses nothing. Later records are sent again even if
    // they were written, so that they are applied after that one.
    let fates = attempt.outcomes.iter().map_while(|outcome| match outcome {
        Outcome::Failed(failure) => {
            (is_permanent(failure) && !attempt.is_folded).then(|| Fate::Refused(failure.clone()))
        }
        Outcome::Deferred => Some(Fate::Held),
        _ => Some(Fate::Stored),
    });
    debug_assert!(attempt.outcomes.len() <= attempt.batch_records);
    let mut decision = after_progress(retry, fates.collect());
    let open = &attempt.outcomes[decision.fates.len()..];
    let Some(failure) = open.first().and_then(Outcome::failure) else {
        return decision;
    };

    let retry = &mut decision.retry;
    if failure.class == Class::Unknown && !is_permanent(failure) {
        // If a later record has stored a newer value, this one's invalid value is no longer written.
        // Its success would then say nothing about the server.
        let is_overtaken = open.iter().any(Outcome::is_stored);
        retry.doubt = (failure.code != 0 && !is_overtaken).then_some(Doubt {
            code: failure.code,
            records: if attempt.is_folded { open.len() } else { 1 },
        });
    } else if let State::OnTrial(trial) = &mut retry.state {
        trial.rounds = 0;
    }
    let blame = blames.of(failure.code, attempt.now);
    let back_off = || Next::BackOff(Trouble::Server(failure.detail.clone()));
    let smaller_batch = Some(attempt.batch_records.div_ceil(PARTS));
    decision.next = match failure.class {
        Class::Server => back_off(),
        _ if blame == Some(Blame::Server) && !is_permanent(failure) => {
            retry.state = State::Clear;
            // A record can still cause the same code, and must not fail its neighbours with it.
            if failure.class == Class::Batch || failure.may_be_shared {
                retry.max_batch = smaller_batch;
            }
            back_off()
        }
        Class::Batch => {
            retry.max_batch = smaller_batch;
            AT_ONCE
        }
        _ if attempt.is_folded => {
            retry.state = State::Unfolded { streak: 0 };
            AT_ONCE
        }
        _ => {
            let wait = blame.is_none().then_some(settings.stuck_after);
            after_round(&mut decision, failure, attempt, wait)
        }
    };
    decision
}

/// What follows from the records that were stored, refused or deferred.
fn after_progress(mut retry: Retry, fates: Vec<Fate>) -> Decision {
    let stored = fates
        .iter()
        .take_while(|f| matches!(f, Fate::Stored))
        .count();
    let held = fates.iter().filter(|f| matches!(f, Fate::Held)).count();
    let (doubt, mut blame) = (retry.doubt.take(), None);
    match doubt {
        Some(Doubt { code, records }) if stored >= records => blame = Some((code, Blame::Server)),
        Some(Doubt { code, records }) if stored + held == fates.len() => {
            let records = records - stored;
            retry.doubt = Some(Doubt { code, records });
        }
        _ => {}
    }

    let refusals = fates.iter().map(|fate| match fate {
        Fate::Refused(failure) => Some(failure),
        _ => None,
    });
    let streak = refusals.clone().flatten().count();
    let is_document_full = refusals.flatten().any(|failure| failure.is_too_large());
    let is_all_refused = streak > 0 && streak + held == fates.len();
    if held < fates.len() {
        retry.max_batch = None;
    }
    retry.state = match () {
        () if fates.is_empty() => retry.state,
        // Independent statements would each cost the server a full document's size.
        () if is_document_full && held == 0 => State::Unfolded { streak: 0 },
        () if is_all_refused && !is_document_full => State::Unfolded {
            streak: retry.streak() + streak,
        },
        () if held > 0 => State::Shortened {
            records: held.div_ceil(2),
        },
        () => State::Clear,
    };
    Decision {
        fates,
        retry,
        next: AT_ONCE,
        blame,
    }
}

/// Starts or continues the trial of the records that have just failed with an unknown error.
/// `wait` is the least time that it takes. It is `None` for a code that has lately refused a record,
/// and the rounds then have no pause either.
fn after_round(
    decision: &mut Decision,
    failure: &Arc<Failure>,
    attempt: &Attempt,
    wait: Option<Duration>,
) -> Next {
    let (code, retry) = (failure.code, &mut decision.retry);
    let fails_alike = |outcome: &&Outcome| outcome.failure().is_some_and(|f| f.code == code);
    let open = &attempt.outcomes[decision.fates.len()..];
    let earlier = retry.trial().filter(|trial| trial.code == code);
    let mut trial = Trial {
        code,
        records: open.iter().take_while(fails_alike).count(),
        since: earlier.map_or(attempt.now, |trial| trial.since),
        rounds: match (earlier, attempt.control) {
            (Some(trial), Some(Ok(()))) => trial.rounds.saturating_add(1),
            _ => 0,
        },
        streak: retry.streak(),
    };
    retry.state = State::OnTrial(trial);

    if let Some(Err(error)) = attempt.control {
        return Next::BackOff(Trouble::Server(error.clone()));
    } else if trial.rounds < ROUNDS || attempt.now - trial.since < wait.unwrap_or_default() {
        return wait.map_or(AT_ONCE, |_| Next::After(ROUND_PAUSE));
    } else if failure.may_be_shared && attempt.refusable > 0 {
        retry.max_batch = Some(1);
        return AT_ONCE;
    }
    let refused = trial.records.min(attempt.refusable);
    if refused > 0 {
        (decision.fates).extend(vec![Fate::Refused(failure.clone()); refused]);
        decision.blame = Some((code, Blame::Record));
        (retry.max_batch, retry.doubt) = (None, None);
    }
    (trial.records, trial.streak) = (trial.records - refused, trial.streak + refused);
    if trial.records > 0 {
        retry.state = State::OnTrial(trial);
        return Next::BackOff(Trouble::RefusalLimit(failure.clone()));
    }
    retry.state = State::Unfolded {
        streak: trial.streak,
    };
    AT_ONCE
}
