//! What `publish` tells the user about a file apart from its bad rows, such as advice for a row
//! that was probably not read as the user meant.

use itertools::Itertools;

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
    /// Fields for which `extra` has no room.
    pub left_out: u64,
    /// The indexes of the columns that have given advice.
    advised: Vec<usize>,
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
            left_out: 0,
            wrapper_advice: None,
            tally: Tally::new(mapping),
            advised: Vec::new(),
        }
    }

    /// Points out, once for each column, text that may be a list. Only the user knows whether its
    /// comma is part of a name.
    pub fn advise(&mut self, line: u64, object: &Json, columns: &[Column]) {
        for (index, column) in columns.iter().enumerate() {
            if !self.advised.contains(&index)
                && let Some(advice) = unsplit_list(object, column, self.rules)
            {
                (self.remark)(format!("line {line}: {advice}"));
                self.advised.push(index);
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
        if self.left_out > 0 {
            let count = self.left_out;
            remark(format!(
                "fields left out, because extra has no room for them: {count}"
            ));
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

const MAX_DEPTH: usize = 4;
const USUAL_SEPARATORS: [char; 6] = [',', ';', '|', '，', '；', '、'];

fn unsplit_list(object: &Json, column: &Column, rules: &Rules) -> Option<String> {
    if !column.role.is_list() {
        return None;
    }
    column.texts(object, rules).find_map(|(path, text)| {
        let mark = text.chars().find(|c| USUAL_SEPARATORS.contains(c))?;
        Some(format!(
            "`{path}` holds '{mark}' and is read as one entry; if it is a list, use --split '{mark}'"
        ))
    })
}

/// Advice if `object` seems to wrap records instead of being one. `name` holds the name's paths.
pub fn advice_on_shape(object: &Json, name: &[String]) -> Option<String> {
    let is_split = object.field("columns").is_some() && object.field("data").is_some();
    let mut names = name.iter().filter_map(|path| object.at(path));
    if is_split || names.any(Json::is_numbered) {
        return Some(
            "this is a table by columns, as pandas writes it; use to_json(orient=\"records\")"
                .into(),
        );
    }
    let root = path_to_records(object, name, MAX_DEPTH)?;
    let is_plain = root
        .chars()
        .all(|c| c.is_alphanumeric() || "._-".contains(c));
    let quote = if is_plain { "" } else { "'" };
    Some(format!(
        "if the records are those inside it, use --root {quote}{root}{quote}"
    ))
}

fn path_to_records(value: &Json, name: &[String], depth: usize) -> Option<String> {
    let is_record = |value: &Json| name.iter().any(|path| value.at(path).is_some());
    let holds_records = |value: &Json| match value {
        Json::Array(entries) => entries.first().is_some_and(is_record),
        single => is_record(single),
    };
    let fields = value.fields();
    let is_keyed = value.is_numbered() || fields.len() > 1;
    if is_keyed && fields.iter().all(|(_, value)| holds_records(value)) {
        return Some("*".into());
    }
    let children: Vec<(&str, &Json)> = match value {
        Json::Array(entries) => entries.iter().take(1).map(|first| ("*", first)).collect(),
        _ => fields
            .iter()
            .map(|(name, value)| (&**name, value))
            .collect(),
    };
    // A list is likelier to be meant than one object, such as the file's author.
    let lists_first = children
        .iter()
        .sorted_by_key(|(_, child)| !matches!(child, Json::Array(_)));
    lists_first.into_iter().find_map(|(step, child)| {
        if holds_records(child) {
            return Some((*step).into());
        }
        let rest = path_to_records(child, name, depth.checked_sub(1)?)?;
        Some(format!("{step}.{rest}"))
    })
}
