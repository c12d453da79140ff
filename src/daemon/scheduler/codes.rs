//! What the trials of all keys have shown about the error codes that are on no list.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

const REMEMBERED_FOR: Duration = Duration::from_mins(10);
/// A fault that strikes every real change and spares the control looks like the records' own. So
/// while nothing else is written, only so many messages are refused in `REFUSAL_WINDOW`.
const MAX_REFUSALS: usize = 10;
const REFUSAL_WINDOW: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A record that failed with the code was later stored.
    Server,
    /// A record was refused for the code.
    Record,
}

#[derive(Default)]
pub struct Codes {
    by_code: HashMap<i32, (Fault, Instant)>,
    /// The times of the last refusals that counted towards `MAX_REFUSALS`.
    refusals: VecDeque<Instant>,
    /// When the latest write that changed a document was started.
    last_change: Option<Instant>,
}

impl Codes {
    pub fn fault(&self, code: i32, now: Instant) -> Option<Fault> {
        let (fault, found) = self.by_code.get(&code)?;
        (now - *found < REMEMBERED_FOR).then_some(*fault)
    }

    pub fn set(&mut self, code: i32, fault: Fault, now: Instant) {
        self.by_code.insert(code, (fault, now));
    }

    pub fn note_change(&mut self, started: Instant) {
        self.last_change = self.last_change.max(Some(started));
    }

    /// How many more messages may be refused now, of those that first failed at `since`.
    pub fn refusals_left(&self, since: Instant, now: Instant) -> usize {
        if self.last_change >= Some(since) {
            return usize::MAX;
        }
        let recent = self
            .refusals
            .iter()
            .filter(|&&at| now - at < REFUSAL_WINDOW);
        MAX_REFUSALS - recent.count()
    }

    pub fn note_refusal(&mut self, since: Instant, now: Instant) {
        if self.last_change < Some(since) {
            self.refusals.push_front(now);
            self.refusals.truncate(MAX_REFUSALS);
        }
    }
}
