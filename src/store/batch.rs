//! What the store is asked to write, and what it answers.

use std::sync::Arc;

use super::Failure;
use crate::merge::Record;

pub struct Batch {
    /// Each has another key.
    pub runs: Vec<Run>,
    /// Every key of the last batch was new, so a read would probably find nothing.
    pub expects_new_keys: bool,
}

/// Records of one key, in the order in which they must be applied. There is at least one.
#[derive(Default)]
pub struct Run {
    pub records: Vec<Arc<Record>>,
    pub statements: Statements,
    /// It shares no statement with other keys, so that an error is its own.
    pub is_apart: bool,
    /// An earlier write of these records, ours or another replica's, has an unknown outcome.
    pub is_unconfirmed: bool,
    /// Other writers keep changing its document between the read and the write.
    pub is_contended: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Statements {
    /// One for all the records.
    #[default]
    Together,
    /// One for each record, up to the first that fails.
    InTurn,
    /// One for each record, as if those before it failed. That finds many refusals in one write.
    Independent,
}

#[derive(Default)]
pub struct Report {
    /// One for each run.
    pub runs: Vec<RunReport>,
    /// Inserts that met a duplicate key.
    pub races: u64,
    /// How many fields did not fit `extra`, and one of them.
    pub left_out: u64,
    pub left_out_sample: String,
}

#[derive(Clone, Default)]
pub struct RunReport {
    /// For the first records of the run.
    pub outcomes: Vec<Outcome>,
    /// Why the next record has no outcome, if there is one.
    pub rest: Rest,
    /// A hash of the document that a run has read that is apart.
    pub document: u64,
}

/// A final result. The first three mean that the record is durable.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Inserted,
    Updated,
    Unchanged,
    /// A rule cannot use the stored value, or the document would be too large.
    Refused(String),
    /// The record has no name, and the company no longer has its identifier.
    Unmatched,
}

impl Outcome {
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Unmatched)
    }
}

#[derive(Clone, Default)]
pub enum Rest {
    /// The write had no room for it.
    #[default]
    Untried,
    /// Another writer came first, or a shared statement failed. It must be read and merged again.
    Missed {
        /// A reply has only totals, so it may have been another key that missed.
        may_have_landed: bool,
    },
    /// So many records failed alike. They may or may not have been applied.
    Failed {
        failure: Arc<Failure>,
        records: usize,
    },
}

impl Batch {
    /// Whether its read must find every document, with its whole size.
    pub fn needs_exact_read(&self) -> bool {
        self.runs.iter().any(|run| run.is_apart)
    }

    /// Whether it cannot be sent in smaller parts.
    pub fn is_single_record(&self) -> bool {
        matches!(&self.runs[..], [run] if run.records.len() == 1)
    }
}

impl Report {
    /// Nothing of the batch could be written.
    pub fn of_failure(batch: &Batch, failure: Failure) -> Self {
        let failure = Arc::new(failure);
        let mut runs = vec![RunReport::default(); batch.runs.len()];
        for (report, run) in runs.iter_mut().zip(&batch.runs) {
            report.fail_whole(run.records.len(), &failure);
        }
        Self {
            runs,
            ..Self::default()
        }
    }
}

impl RunReport {
    /// Takes back the outcomes from the record at `index` on.
    pub fn miss(&mut self, index: usize, may_have_landed: bool) {
        let is_next = index == self.outcomes.len() && matches!(self.rest, Rest::Untried);
        if index < self.outcomes.len() || is_next {
            self.outcomes.truncate(index);
            self.rest = Rest::Missed { may_have_landed };
        }
    }

    /// The statement for these records has failed.
    pub fn fail(&mut self, failed: std::ops::Range<usize>, failure: Arc<Failure>) {
        let is_first =
            failed.start == self.outcomes.len() && !matches!(self.rest, Rest::Failed { .. });
        if failed.start < self.outcomes.len() || is_first {
            self.outcomes.truncate(failed.start);
            let records = failed.len();
            self.rest = Rest::Failed { failure, records };
        } else if let Rest::Failed {
            failure: first,
            records,
        } = &mut self.rest
            && first.is_like(&failure)
            && self.outcomes.len() + *records == failed.start
        {
            *records += failed.len();
        }
    }

    /// A whole command has failed, so nothing that was read or written is confirmed.
    pub fn fail_whole(&mut self, records: usize, failure: &Arc<Failure>) {
        self.outcomes.clear();
        let failure = failure.clone();
        self.rest = Rest::Failed { failure, records };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Class;

    #[test]
    fn a_report_ends_at_the_first_statement_that_missed_or_failed() {
        // What became of each statement in turn, and then the outcomes and failures that are left.
        for (statements, outcomes, failed) in [
            ("....", 4, 0),
            (".m..", 1, 0),
            (".maa", 1, 0),
            (".aab", 1, 2),
            ("aa.a", 0, 2),
            ("amaa", 0, 1),
        ] {
            let mut report = RunReport {
                outcomes: vec![Outcome::Updated; 4],
                ..RunReport::default()
            };
            for (index, result) in statements.bytes().enumerate() {
                match result {
                    b'.' => {}
                    b'm' => report.miss(index, true),
                    code => report.fail(
                        index..index + 1,
                        Failure::new(Class::Unknown, code.into(), "").into(),
                    ),
                }
            }
            let records = match report.rest {
                Rest::Failed { records, .. } => records,
                _ => 0,
            };
            assert_eq!(
                (report.outcomes.len(), records),
                (outcomes, failed),
                "{statements}"
            );
        }
    }
}
