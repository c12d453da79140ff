//! Builds the table of rules from `record.merge` and the settings beside it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;

use super::time::Calendar;
use super::{ABBS, Field, FieldPath, OBSERVED_AT, Rule, SOURCE, ValueType};
use crate::text;

/// MongoDB limits how deeply a command nests, and a value may add 32 levels to these.
const MAX_PATH_NAMES: usize = 8;

/// One entry of `record.merge`. Unquoted in TOML, and in the environment, a subfield is a table.
#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a rule, or a table with a rule and perhaps type, empty, split, extract, pattern, on_invalid and prefer"
)]
pub enum MergeEntry {
    Rule(String),
    List(Vec<String>),
    Table(IndexMap<String, MergeEntry>),
}

#[derive(Default)]
pub struct RuleSetting {
    rule: String,
    value_type: Option<String>,
    empty: Option<String>,
    split: String,
    extract: Option<String>,
    pattern: Option<String>,
    on_invalid: Option<String>,
    prefer: Option<Vec<String>>,
}

/// The `record.*` settings that apply to the values of every field.
pub struct ValueSettings {
    pub calendar: Arc<Calendar>,
    pub thousands_separator: Option<char>,
    pub skips_invalid: bool,
    pub prefer: Vec<String>,
}

pub fn skips_invalid(on_invalid: &str) -> anyhow::Result<bool> {
    match on_invalid {
        "reject" | "skip" => Ok(on_invalid == "skip"),
        other => bail!("on_invalid must be reject or skip, not {other:?}"),
    }
}

impl RuleSetting {
    fn of(rule: &str) -> Self {
        Self {
            rule: rule.into(),
            ..Self::default()
        }
    }
}

/// The rows by their dotted names.
pub fn flatten(
    entries: IndexMap<String, MergeEntry>,
) -> anyhow::Result<Vec<(String, RuleSetting)>> {
    let mut rows = Vec::new();
    for (name, entry) in entries {
        match entry {
            MergeEntry::Rule(rule) => rows.push((name, RuleSetting::of(&rule))),
            MergeEntry::Table(table) if matches!(table.get("rule"), Some(MergeEntry::Rule(_))) => {
                let mut row = RuleSetting::default();
                for (option, value) in table {
                    match (option.as_str(), value) {
                        ("rule", MergeEntry::Rule(rule)) => row.rule = rule,
                        ("type", MergeEntry::Rule(text)) => row.value_type = Some(text),
                        ("empty", MergeEntry::Rule(text)) => row.empty = Some(text),
                        ("split", MergeEntry::Rule(text)) => row.split = text,
                        ("extract", MergeEntry::Rule(text)) => row.extract = Some(text),
                        ("pattern", MergeEntry::Rule(text)) => row.pattern = Some(text),
                        ("on_invalid", MergeEntry::Rule(text)) => row.on_invalid = Some(text),
                        ("prefer", MergeEntry::List(sources)) => row.prefer = Some(sources),
                        ("prefer", MergeEntry::Rule(text)) => {
                            row.prefer = Some(text.split(',').map(Into::into).collect());
                        }
                        _ => bail!(
                            "record.merge.{name} takes rule, type, empty, split, extract, pattern, \
                             on_invalid and prefer, not {option:?}"
                        ),
                    }
                }
                rows.push((name, row));
            }
            MergeEntry::List(_) => bail!("record.merge.{name} needs a rule, not a list"),
            MergeEntry::Table(table) => {
                ensure!(!table.is_empty(), "record.merge.{name} needs a rule");
                let inner = flatten(table)?.into_iter();
                rows.extend(inner.map(|(inner, row)| (format!("{name}.{inner}"), row)));
            }
        }
    }
    Ok(rows)
}

/// `abbs` and `source` come first.
pub fn build(
    mut rows: Vec<(String, RuleSetting)>,
    values: &ValueSettings,
) -> anyhow::Result<Vec<Field>> {
    for (name, rule) in [(SOURCE, "union"), (ABBS, "newest")] {
        let row = match rows.iter().position(|(other, _)| other == name) {
            Some(index) => rows.remove(index),
            None => (name.into(), RuleSetting::of(rule)),
        };
        rows.insert(0, row);
    }
    let mut table = Vec::new();
    for (name, row) in rows {
        let field = field(table.len(), &name, &row, values);
        table.push(field.with_context(|| format!("record.merge.{name}"))?);
    }
    Ok(table)
}

fn field(
    index: usize,
    name: &str,
    row: &RuleSetting,
    values: &ValueSettings,
) -> anyhow::Result<Field> {
    let Some(rule) = Rule::ALL.into_iter().find(|rule| rule.name() == row.rule) else {
        let names = Rule::ALL.map(Rule::name).join(", ");
        bail!("the rule must be one of {names}, not {:?}", row.rule);
    };
    let path = FieldPath::new(name)?;
    let stamp = FieldPath::new(&format!("{name}_{OBSERVED_AT}"))?;
    let prefer = match &row.prefer {
        Some(own) => clean_names(own),
        None if rule.takes_list() => Vec::new(),
        None => values.prefer.clone(),
    };
    let field = Field {
        row: index,
        path,
        rule,
        stamp: rule.has_stamp().then_some(stamp),
        value_type: match row.value_type.as_deref() {
            None => None,
            Some("date") => Some(ValueType::Date(values.calendar.clone())),
            Some("day") => Some(ValueType::Date(values.calendar.of_days().into())),
            Some("number") => Some(ValueType::Number(values.thousands_separator)),
            Some(other) => bail!("type must be date, day or number, not {other:?}"),
        },
        ignores_empty: match row.empty.as_deref() {
            None => false,
            Some("ignore") => true,
            Some(other) => bail!("empty can only be \"ignore\", not {other:?}"),
        },
        split: row.split.chars().collect(),
        extract: row
            .extract
            .as_deref()
            .map(pattern)
            .transpose()
            .context("extract")?,
        pattern: row.pattern.as_deref().map(pattern).transpose()?,
        skips_invalid: (row.on_invalid.as_deref())
            .map_or(Ok(values.skips_invalid), skips_invalid)?,
        prefer,
    };
    ensure!(
        name != SOURCE || rule == Rule::Union && !field.is_derived(),
        "the rule of source cannot change"
    );
    ensure!(
        !field.is_built_in() || field.value_type.is_none() && !rule.needs_type(),
        "it is a list of text, so it takes neither a type nor min or max"
    );
    ensure!(
        field.value_type.is_some() || !rule.needs_type(),
        "{0} needs a type, as in {{ rule = \"{0}\", type = \"date\" }}",
        row.rule
    );
    ensure!(
        field.split.is_empty() || field.is_list(),
        "split needs a list: abbs, source, or a field under union or current"
    );
    ensure!(
        field
            .extract
            .as_ref()
            .is_none_or(|extract| extract.captures_len() > 1),
        "extract needs a group in round brackets around the value"
    );
    ensure!(
        field.path.names.len() <= MAX_PATH_NAMES,
        "a field can be at most {MAX_PATH_NAMES} levels deep"
    );
    Ok(field)
}

pub fn clean_names(names: &[String]) -> Vec<String> {
    let names = names.iter().map(|name| text::clean(name).into_owned());
    names.filter(|name| !name.is_empty()).collect()
}

/// Only the last line of the library's error is kept, since the others draw the pattern.
fn pattern(text: &str) -> anyhow::Result<Regex> {
    Regex::new(text).or_else(|error| {
        let error = error.to_string();
        let why = error.lines().last().unwrap_or_default();
        bail!("pattern {text}: {}", why.trim_start_matches("error: "))
    })
}

/// No stored field may be another, or lie inside another. Each comes with what it is.
pub fn ensure_disjoint(fields: &[(&str, String)]) -> anyhow::Result<()> {
    let mut seen = HashMap::new();
    for (path, what) in fields {
        if let Some(first) = seen.insert(*path, what) {
            bail!("the field {path:?} is used twice: as {first}, and as {what}");
        }
    }
    for (path, what) in fields {
        for (end, _) in path.match_indices('.') {
            let parent = &path[..end];
            if let Some(outer) = seen.get(parent) {
                bail!(
                    "{parent:?} ({outer}) and {path:?} ({what}) contradict each other, since one \
                     lies inside the other"
                );
            }
        }
    }
    Ok(())
}
