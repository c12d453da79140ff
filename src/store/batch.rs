//! How far a batch of records has come.

use std::collections::VecDeque;

use super::Target;
use crate::record::{Change, Folding, Record, Rejection, fold};

pub struct Batch<'a> {
    records: Vec<&'a Record>,
    /// For each record, whether an earlier try at it may have landed unseen.
    doubtful: Vec<bool>,
    refusals: Vec<Option<Rejection>>,
    rounds: VecDeque<Vec<Change<'a>>>,
    /// Every name of the last round, this batch's or the one before, was new.
    all_were_new: bool,
}

impl<'a> Batch<'a> {
    /// Each record comes with whether it is a redelivery.
    pub fn new(
        entries: impl Iterator<Item = (&'a Record, bool)>,
        target: &Target,
        all_were_new: bool,
    ) -> Self {
        let (records, doubtful): (Vec<_>, _) = entries.unzip();
        let folding = if target.selective {
            Folding::Additive
        } else {
            Folding::Full
        };
        Self {
            rounds: fold(records.iter().copied().enumerate(), folding).into(),
            refusals: vec![None; records.len()],
            records,
            doubtful,
            all_were_new,
        }
    }

    pub(super) fn next_round(&self) -> Option<&[Change<'a>]> {
        self.rounds.front().map(Vec::as_slice)
    }

    pub fn expects_new_names(&self) -> bool {
        self.all_were_new
    }

    pub(super) fn is_doubtful(&self, change: &Change) -> bool {
        change
            .positions
            .iter()
            .any(|&position| self.doubtful[position])
    }

    pub(super) fn doubt_all(&mut self) {
        self.doubtful.fill(true);
        self.all_were_new = false;
    }

    /// A refused change of several records comes back record by record, before any later round.
    pub(super) fn finish_round(
        &mut self,
        refused: Vec<(Vec<usize>, Rejection)>,
        all_were_new: bool,
    ) {
        self.all_were_new = all_were_new;
        self.rounds.pop_front();
        let mut suspects = Vec::new();
        for (positions, rejection) in refused {
            match positions[..] {
                [position] => self.refusals[position] = Some(rejection),
                _ => suspects.extend(positions.iter().map(|&p| (p, self.records[p]))),
            }
        }
        for round in fold(suspects, Folding::None).into_iter().rev() {
            self.rounds.push_front(round);
        }
    }

    /// For each record of a written batch, why it was refused, if it was.
    pub fn into_refusals(self) -> Vec<Option<Rejection>> {
        self.refusals
    }
}
