//! `show --why`: what each source has said about each field of one company.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, RawBsonRef, RawDocument};
use serde::Serialize;
use serde_json::Value;

use super::output::printable_lines;
use crate::merge::order::Ordered;
use crate::merge::sources::{CHANGED_AT, OTHER, derived};
use crate::merge::{Field, Rules, stored};
use crate::store::to_json;
use crate::tools::repair::key_of;

#[derive(Serialize)]
pub struct Why {
    key: Vec<Value>,
    fields: IndexMap<String, Explained>,
}

#[derive(Serialize)]
struct Explained {
    value: Value,
    rule: &'static str,
    /// The preferred source that supplies the value.
    pinned_by: Option<String>,
    sources: Vec<Said>,
}

#[derive(Serialize)]
struct Said {
    source: String,
    value: Value,
    observed_at: Option<String>,
    /// When any of the source's values for this company last changed.
    changed_at: Option<String>,
    /// Whether the company has this value, or an entry of this list.
    used: bool,
}

fn json(value: Option<RawBsonRef>) -> Value {
    to_json(
        value
            .and_then(|v| Bson::try_from(v).ok())
            .unwrap_or_default(),
    )
}

fn time(time: Option<DateTime>) -> Option<String> {
    time?.try_to_rfc3339_string().ok()
}

impl Why {
    pub fn new(company: &RawDocument, rules: &Rules) -> Self {
        let fields = rules.table.iter().filter(|field| field.is_remembered());
        let fields = fields.map(|field| (field.path.to_string(), explain(company, field, rules)));
        Self {
            key: key_of(company, rules),
            fields: fields
                .filter(|(_, field)| !field.value.is_null() || !field.sources.is_empty())
                .collect(),
        }
    }

    pub fn describe(&self) -> String {
        let all = self.fields.values().flat_map(|field| &field.sources);
        let width = all
            .map(|said| said.source.chars().count())
            .max()
            .unwrap_or(0);
        let mut lines = vec![self.key.iter().join(", ")];
        for (name, field) in &self.fields {
            let reason = match &field.pinned_by {
                Some(source) => format!("prefers {source}"),
                None => field.rule.into(),
            };
            lines.push(format!("{name}  {}  ({reason})", field.value));
            for said in &field.sources {
                let (mark, source) = (if said.used { '*' } else { ' ' }, &said.source);
                let when = match (&said.observed_at, &said.changed_at) {
                    (Some(time), _) => format!("  observed {time}"),
                    (None, Some(time)) => format!("  source last changed {time}"),
                    (None, None) => String::new(),
                };
                lines.push(format!("  {mark} {source:<width$}  {}{when}", said.value));
            }
            let has_value = !field.value.is_null() && field.value != Value::Array(Vec::new());
            if has_value && !field.sources.iter().any(|said| said.used) {
                lines
                    .push("  * no source holds this value, so it may have been set by hand".into());
            }
        }
        printable_lines(&lines)
    }
}

fn explain(company: &RawDocument, field: &Field, rules: &Rules) -> Explained {
    let (sources, value) = (&rules.sources, field.value(company));
    let is_ours = |theirs| value.map(Ordered) == Some(Ordered(theirs));
    let is_pinned = derived::pinned(company, field, sources).is_some_and(is_ours);
    let holds_it = |name: &&String| {
        let source = sources.named(name);
        let said = source.and_then(|source| derived::said(company, field, source));
        is_pinned && said.is_some_and(is_ours)
    };
    let pinned_by = field.prefer.iter().find(holds_it).cloned();
    let entries = value.into_iter().flat_map(|v| derived::listed(field, v));
    let entries: BTreeSet<_> = entries.map(Ordered).collect();
    let is_used = |theirs| match field.rule.takes_list() && pinned_by.is_none() {
        true => derived::listed(field, theirs).any(|entry| entries.contains(&Ordered(entry))),
        false => is_ours(theirs),
    };
    // Until its first write under `record.sources`, all that a company holds belongs to `other`.
    let mut all = Vec::from_iter(sources.is_new_to(company).then_some((OTHER, company)));
    for (name, said) in sources.all_in(company) {
        let source = sources.iter().find(|source| source.stored_name == *name);
        all.push((source.map_or(name.as_str(), |source| &source.name), said));
    }
    let said = all.into_iter().filter_map(|(source, said)| {
        let theirs = field.value(said)?;
        Some(Said {
            source: source.into(),
            value: json(Some(theirs)),
            observed_at: time(stored::stamp(said, field)),
            changed_at: time(said.get_datetime(CHANGED_AT).ok()),
            used: is_used(theirs),
        })
    });
    Explained {
        value: json(value),
        rule: field.rule.name(),
        sources: said.collect(),
        pinned_by,
    }
}
