//! Builds the table of rules from `record.merge` and the settings beside it.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use regex::Regex;
use serde::Deserialize;

use super::rule::{self, KEEP};
use super::time::Calendar;
use super::{ABBS, Field, FieldPath, SOURCE, STAMP, ValueType};
use crate::text;

/// MongoDB limits how deeply a command nests, and a value may add 32 levels to these.
const MAX_PATH_NAMES: usize = 8;

/// One entry of `record.merge`. Unquoted in TOML, and in the environment, a subfield is a table.
#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a rule, or a table with a rule and perhaps type, empty, pattern, on_invalid and prefer"
)]
pub enum MergeEntry {
    Rule(String),
    List(Vec<String>),
    Table(IndexMap<String, MergeEntry>),
}

#[derive(Default)]
pub struct RuleSetting {
    pub rule: String,
    value_type: Option<String>,
    empty: Option<String>,
    pattern: Option<String>,
    on_invalid: Option<String>,
    prefer: Vec<String>,
}

/// The `record.*` settings that apply to the values of every field.
pub struct ValueSettings {
    pub calendar: Arc<Calendar>,
    pub thousands_separator: Option<char>,
    pub skips_invalid: bool,
}

pub fn skips_invalid(on_invalid: &str) -> anyhow::Result<bool> {
    match on_invalid {
        "reject" | "skip" => Ok(on_invalid == "skip"),
        other => bail!("on_invalid must be reject or skip, not {other:?}"),
    }
}

impl RuleSetting {
    pub fn of(rule: &str) -> Self {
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
                        ("pattern", MergeEntry::Rule(text)) => row.pattern = Some(text),
                        ("on_invalid", MergeEntry::Rule(text)) => row.on_invalid = Some(text),
                        ("prefer", MergeEntry::List(sources)) => row.prefer = sources,
                        ("prefer", MergeEntry::Rule(text)) => {
                            row.prefer = text.split(',').map(Into::into).collect();
                        }
                        _ => bail!(
                            "record.merge.{name} takes rule, type, empty, pattern, on_invalid and \
                             prefer, not {option:?}"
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

/// `abbs` and `source` come first, and the fields of `record.keep` last.
pub fn build(
    mut rows: Vec<(String, RuleSetting)>,
    keep: &[String],
    values: &ValueSettings,
) -> anyhow::Result<Vec<Field>> {
    for (name, rule) in [(SOURCE, "union"), (ABBS, "newest")] {
        let place = rows.iter().position(|(theirs, _)| theirs == name);
        let row = place.map_or((name.into(), RuleSetting::of(rule)), |place| {
            rows.remove(place)
        });
        rows.insert(0, row);
    }
    let checked = |(name, row): (String, RuleSetting)| {
        field(&name, &row, values).with_context(|| format!("record.merge.{name}"))
    };
    let mut table: Vec<_> = rows.into_iter().map(checked).try_collect()?;
    for name in keep {
        table.push(Field {
            path: FieldPath::new(name)?,
            rule: KEEP,
            stamp: table[0].stamp.clone(),
            value_type: None,
            ignores_empty: false,
            pattern: None,
            skips_invalid: values.skips_invalid,
            prefer: Vec::new(),
            is_built_in: false,
        });
    }
    Ok(table)
}

fn field(name: &str, row: &RuleSetting, values: &ValueSettings) -> anyhow::Result<Field> {
    let names = || rule::ALL.iter().map(|rule| rule.name()).join(", ");
    let rule = *(rule::ALL.iter().find(|rule| rule.name() == row.rule))
        .with_context(|| format!("the rule must be one of {}, not {:?}", names(), row.rule))?;
    let stamp = format!("{name}{}", &STAMP[ABBS.len()..]);
    let prefer = row.prefer.iter().map(|name| text::clean(name).into_owned());
    let field = Field {
        path: FieldPath::new(name)?,
        rule,
        stamp: (rule.has_own_stamp().then(|| FieldPath::new(&stamp))).transpose()?,
        value_type: match row.value_type.as_deref() {
            None => None,
            Some("date") => Some(ValueType::Date(values.calendar.clone())),
            Some("number") => Some(ValueType::Number(values.thousands_separator)),
            Some(other) => bail!("type must be date or number, not {other:?}"),
        },
        ignores_empty: match row.empty.as_deref() {
            None => false,
            Some("ignore") => true,
            Some(other) => bail!("empty can only be \"ignore\", not {other:?}"),
        },
        pattern: row.pattern.as_deref().map(pattern).transpose()?,
        skips_invalid: (row.on_invalid.as_deref())
            .map_or(Ok(values.skips_invalid), skips_invalid)?,
        prefer: prefer.filter(|source| !source.is_empty()).collect(),
        is_built_in: [ABBS, SOURCE].contains(&name),
    };
    ensure!(
        name != SOURCE || rule.collects() && !field.is_derived(),
        "the rule of source cannot change"
    );
    ensure!(
        !field.is_built_in() || field.value_type.is_none() && !rule.compares_by_type(),
        "it is a list of text, so it takes neither a type nor min or max"
    );
    ensure!(
        field.value_type.is_some() || !rule.compares_by_type(),
        "{0} needs a type, as in {{ rule = \"{0}\", type = \"date\" }}",
        row.rule
    );
    ensure!(
        field.path.names.len() <= MAX_PATH_NAMES,
        "a field can be at most {MAX_PATH_NAMES} levels deep"
    );
    Ok(field)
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
    for [(a, of_a), (b, of_b)] in fields.iter().array_combinations() {
        let is_in = |inner: &str, outer| {
            inner
                .strip_prefix(outer)
                .is_some_and(|r| r.starts_with('.'))
        };
        ensure!(
            a != b,
            "the field {a:?} is used twice: as {of_a}, and as {of_b}"
        );
        ensure!(
            !is_in(a, b) && !is_in(b, a),
            "{a:?} ({of_a}) and {b:?} ({of_b}) contradict each other, since one lies inside the other"
        );
    }
    Ok(())
}
