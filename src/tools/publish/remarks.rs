//! What `publish` tells the user about a file, apart from its bad rows.

use itertools::Itertools;

use super::advice::CHECKS;
use crate::decode::tally::{Presence, RECORDS_TO_JUDGE_PATHS, Tally};
use crate::decode::{Json, Mapping};
use crate::merge::Rules;
use crate::tools::publish::file::Column;

/// In each file, only this many skipped values of a field are named. The rest are only counted.
const MAX_SKIPS_NAMED: u64 = 10;

/// Follows the rows of one file.
pub struct Remarks<'a> {
    rules: &'a Rules,
    mapping: &'a Mapping,
    /// The fields and paths from the command line.
    chosen: &'a [(String, String)],
    remark: &'a dyn Fn(String),
    pub rows: u64,
    /// Rows whose names the corrections block.
    pub blocked: u64,
    /// Advice to show if the first row is the only one, since it may be a wrapper around records.
    pub wrapper_advice: Option<String>,
    tally: Tally,
    /// The indexes of each column and check that have given advice, so that they give it only once.
    advised: Vec<(usize, usize)>,
}

impl<'a> Remarks<'a> {
    pub fn new(
        rules: &'a Rules,
        mapping: &'a Mapping,
        chosen: &'a [(String, String)],
        remark: &'a dyn Fn(String),
    ) -> Self {
        Self {
            rules,
            mapping,
            chosen,
            remark,
            rows: 0,
            blocked: 0,
            wrapper_advice: None,
            tally: Tally::new(mapping),
            advised: Vec::new(),
        }
    }

    /// Points out values that are probably not read as the user meant.
    pub fn advise(&mut self, line: u64, object: &Json, columns: &[Column]) {
        let (columns, checks) = (columns.iter().enumerate(), CHECKS.iter().enumerate());
        for ((place, column), (kind, check)) in columns.cartesian_product(checks) {
            if !self.advised.contains(&(place, kind))
                && let Some(advice) = check(object, column, self.rules)
            {
                (self.remark)(format!("line {line}: {advice}"));
                self.advised.push((place, kind));
            }
        }
    }

    /// Adds a row's tally to the file's, and names the first few values that are skipped.
    pub fn count(&mut self, line: u64, row: &Tally) {
        self.tally.add(row);
        for (in_row, in_file) in row.fields.iter().zip(&self.tally.fields) {
            if let Some(why) = &in_row.skipped
                && in_file.counts[Presence::Invalid as usize] <= MAX_SKIPS_NAMED
            {
                (self.remark)(format!("line {line}: skipped a value: {why}"));
            }
        }
        if row.records > 0 && self.tally.records == RECORDS_TO_JUDGE_PATHS {
            self.name_unmatched_paths();
        }
    }

    /// Gives the remarks that need the whole file.
    pub fn sum_up(&self) {
        let remark = self.remark;
        if let Some(advice) = self.wrapper_advice.as_ref().filter(|_| self.rows == 1) {
            remark(format!("the whole file is read as one record; {advice}"));
        }
        if (1..RECORDS_TO_JUDGE_PATHS).contains(&self.tally.records) {
            self.name_unmatched_paths();
        }
        let names = Mapping::identity(self.rules);
        for (name, field) in names.all().zip(&self.tally.fields) {
            if let count @ 1.. = field.counts[Presence::Invalid as usize] {
                let name = &name[0];
                remark(format!(
                    "rows in which an invalid value of {name} is skipped: {count}"
                ));
            }
        }
        if self.blocked > 0 {
            remark(format!(
                "rows left out, because the corrections block their names: {}",
                self.blocked
            ));
        }
    }

    /// Leaves out paths from the command line, since a file that lacks one gets an error instead.
    fn name_unmatched_paths(&self) {
        for (field, warning) in self.tally.unmatched(self.mapping, self.rules) {
            if self.chosen.iter().all(|(chosen, _)| *chosen != field) {
                (self.remark)(warning);
            }
        }
    }
}
