//! What a survey found.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::tools::repair::SAMPLES;

#[derive(Default, Serialize)]
pub struct Summary {
    pub documents: u64,
    pub duplicate_groups: Tally,
    /// Documents that merging the groups would remove.
    pub surplus_documents: u64,
    pub unclean_keys: Tally,
    pub not_lists: Tally,
    pub keyless: Tally,
    /// Documents with a value that is converted to the shape or type of its rule.
    pub convertible: Tally,
    /// Documents with a value that cannot be converted. Records for such a field may be refused.
    pub unconvertible: Tally,
    pub renamed: Tally,
    pub blocked: Tally,
    pub corrected_lists: Tally,
    pub corrected_values: Tally,
    /// Documents with a field under `extra` that now has a rule.
    pub in_extra: Tally,
    /// Documents whose `by_source` needs correcting, or gives a field another value than it has.
    pub out_of_line: Tally,
    /// Documents whose merge was stopped before its last write.
    pub half_merged: Tally,
    /// Corrections that apply to no stored document.
    pub unmatched_corrections: Tally,
    /// For each field, the groups in which merging drops a value.
    pub dropped: BTreeMap<String, Tally>,
}

#[derive(Default, Serialize)]
pub struct Tally {
    pub count: u64,
    pub samples: Vec<Value>,
    /// The samples for a person to read.
    #[serde(skip)]
    pub lines: Vec<String>,
}

impl Tally {
    pub(super) fn add(&mut self, sample: impl FnOnce() -> (Value, String)) {
        self.count += 1;
        if self.samples.len() < SAMPLES {
            let (sample, line) = sample();
            self.samples.push(sample);
            self.lines.push(line);
        }
    }
}

impl Summary {
    /// Whether `--apply` would change nothing.
    pub fn is_clean(&self) -> bool {
        let tallies = [
            &self.duplicate_groups,
            &self.unclean_keys,
            &self.not_lists,
            &self.keyless,
            &self.convertible,
            &self.renamed,
            &self.blocked,
            &self.corrected_lists,
            &self.corrected_values,
            &self.in_extra,
            &self.out_of_line,
            &self.half_merged,
        ];
        tallies.iter().all(|tally| tally.count == 0)
    }
}
