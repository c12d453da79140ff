//! What some records held for each field.

use itertools::izip;

use super::mapping::Mapping;
use crate::merge::Rules;
use crate::text;

/// A path that has matched nothing in so many records is reported.
pub const RECORDS_TO_JUDGE_PATHS: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Presence {
    Present,
    Absent,
    /// Also a list of which only some entries are.
    Invalid,
}

impl Presence {
    /// In the order of the variants.
    pub const NAMES: [&str; 3] = ["present", "absent", "invalid"];
}

#[derive(Clone, Default)]
pub struct FieldTally {
    /// The number of records for each `Presence`.
    pub counts: [u64; 3],
    /// Whether one of its paths led to anything, even a blank.
    pub is_matched: bool,
    /// Why the first value was left out, under `on_invalid = "skip"`.
    pub skipped: Option<String>,
}

#[derive(Clone)]
pub struct Tally {
    pub records: u64,
    /// In the order of `Mapping::all`.
    pub fields: Vec<FieldTally>,
}

impl Tally {
    pub fn new(mapping: &Mapping) -> Self {
        Self {
            records: 0,
            fields: vec![FieldTally::default(); mapping.all().count()],
        }
    }

    pub fn count(&mut self, index: usize, presence: Presence) {
        self.fields[index].counts[presence as usize] += 1;
    }

    /// Adds all but the reasons.
    pub fn add(&mut self, other: &Self) {
        self.records += other.records;
        for (ours, added) in self.fields.iter_mut().zip(&other.fields) {
            ours.is_matched |= added.is_matched;
            ours.counts = [0, 1, 2].map(|at| ours.counts[at] + added.counts[at]);
        }
    }

    /// Each field that was given paths of which none has matched, with a warning.
    pub fn unmatched(&self, mapping: &Mapping, rules: &Rules) -> Vec<(String, String)> {
        let own = Mapping::identity(rules);
        let read = self.fields.len() - usize::from(!rules.reads_observed_at());
        let records = text::counted(self.records, "record");
        let advice = match mapping.root {
            Some(_) => "; to read from outside the root, start the path with \"@body.\"",
            None => "",
        };
        let fields = izip!(mapping.all(), own.all(), &self.fields[..read]);
        let mut warnings = Vec::new();
        for (paths, own, tally) in fields {
            if paths != own && !paths.is_empty() && !tally.is_matched {
                let (paths, field) = (paths.join("` or `"), own[0].clone());
                let text = format!(
                    "the path `{paths}` of {field} has matched nothing in {records}{advice}"
                );
                warnings.push((field, text));
            }
        }
        warnings
    }
}
