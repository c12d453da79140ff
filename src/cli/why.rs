//! `show --why`: what each source has said about each field of one company.

use std::fmt;

use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{DateTime, RawArray, RawBson, RawBsonRef, RawDocument};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::output::Printable;
use crate::merge::document::View;
use crate::merge::history::{Before, History, Past};
use crate::merge::order::Ordered;
use crate::merge::sources::{CHANGED_AT, Subdocument, values_of};
use crate::merge::{Field, Rules, SourceValue, Stamped, pinned};
use crate::store::Json;
use crate::tools::repair::key_of;

#[derive(Serialize)]
pub struct Why {
    key: Vec<Value>,
    fields: IndexMap<String, Explained>,
}

#[derive(Serialize)]
struct Explained {
    value: Shown,
    rule: String,
    /// The preferred source that supplies the value.
    pinned_by: Option<String>,
    sources: Vec<OfSource>,
}

#[derive(Serialize)]
struct OfSource {
    source: String,
    value: Shown,
    observed_at: Option<String>,
    /// When any of the source's values for this company last changed.
    changed_at: Option<String>,
    /// Whether the company has this value, or an entry of this list.
    used: bool,
    /// The latest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Earlier>,
}

#[derive(Serialize)]
struct Earlier {
    value: Shown,
    observed_at: Option<String>,
    /// When the worker wrote the next value.
    until: Option<String>,
}

/// A stored value, or null.
struct Shown(RawBson);

impl Shown {
    fn new(value: Option<RawBsonRef>) -> Self {
        Self(value.map_or(RawBson::Null, Into::into))
    }

    fn json(&self) -> Json<'_> {
        Json(self.0.as_raw_bson_ref())
    }

    fn is_empty(&self) -> bool {
        self.0 == RawBson::Null || self.0.as_array().is_some_and(RawArray::is_empty)
    }
}

impl Serialize for Shown {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.json().serialize(out)
    }
}

fn time(time: Option<DateTime>) -> Option<String> {
    time?.try_to_rfc3339_string().ok()
}

impl Why {
    pub fn new(company: &RawDocument, rules: &Rules) -> Self {
        let view = rules.view(company);
        let mut subdocuments = rules.sources.subdocuments(&view);
        if rules.sources.is_new_to(&view) {
            subdocuments.push(Subdocument::of_all(&view));
        }
        let mut fields = IndexMap::new();
        let extra = rules.extra_fields_in(&[&view]);
        for field in rules
            .fields_with(&extra)
            .filter(|field| field.is_remembered())
        {
            let explained = explain(&view, field, &subdocuments);
            if explained.value.0 != RawBson::Null || !explained.sources.is_empty() {
                fields.insert(field.path.to_string(), explained);
            }
        }
        let key = key_of(company, rules);
        Self { key, fields }
    }

    pub fn describe(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let all = self.fields.values().flat_map(|field| &field.sources);
        let width = all.map(|row| row.source.chars().count()).max().unwrap_or(0);
        write!(out, "{}", Printable(self.key.iter().join(", ")))?;
        let mut line = |text: fmt::Arguments| write!(out, "\n{}", Printable(text));
        for (name, field) in &self.fields {
            let reason = match &field.pinned_by {
                Some(source) => format!("prefers {source}"),
                None => field.rule.clone(),
            };
            line(format_args!("{name}  {}  ({reason})", field.value.json()))?;
            for row in &field.sources {
                let (mark, source) = (if row.used { '*' } else { ' ' }, &row.source);
                let when = match (&row.observed_at, &row.changed_at) {
                    (Some(time), _) => format!("  observed {time}"),
                    (None, Some(time)) => format!("  source last changed {time}"),
                    (None, None) => String::new(),
                };
                line(format_args!(
                    "  {mark} {source:<width$}  {}{when}",
                    row.value.json()
                ))?;
                for Earlier { value, until, .. } in &row.earlier {
                    let (value, until) = (value.json(), until.as_deref().unwrap_or_default());
                    line(format_args!("    {:<width$}  {value}  until {until}", ""))?;
                }
            }
            if !field.value.is_empty() && !field.sources.iter().any(|row| row.used) {
                line(format_args!(
                    "  * no source holds this value, so it may have been set by hand"
                ))?;
            }
        }
        Ok(())
    }
}

fn explain(company: &View, field: &Field, subdocuments: &[Subdocument]) -> Explained {
    let stored = field.stamped(company);
    let values = values_of(field, subdocuments);
    let pin = pinned(field, &values).filter(|pin| !pin.value.differs(&stored));
    let entries = stored
        .get()
        .into_iter()
        .flat_map(|value| field.entries(value));
    let mut entries: Vec<_> = entries.map(Ordered).collect();
    entries.sort_unstable();
    let mut sources = Vec::new();
    for (subdocument, SourceValue { value, .. }) in subdocuments.iter().zip(&values) {
        if value.value.is_none() && !value.is_unset() {
            continue;
        }
        let its_value = value.get().unwrap_or(RawBsonRef::Null);
        let used = if field.rule.takes_list() && pin.is_none() {
            field
                .entries(its_value)
                .any(|entry| entries.binary_search(&Ordered(entry)).is_ok())
        } else {
            !value.differs(&stored)
        };
        sources.push(OfSource {
            source: subdocument.name.into(),
            value: Shown::new(Some(its_value)),
            observed_at: time(value.stamp),
            changed_at: time(
                subdocument
                    .fields
                    .get(CHANGED_AT)
                    .and_then(RawBsonRef::as_datetime),
            ),
            used,
            earlier: earlier(field, value, &subdocument.history),
        });
    }
    Explained {
        value: Shown::new(stored.get()),
        rule: field.rule.name(),
        pinned_by: pin.and_then(|pin| Some(pin.source?.name.clone())),
        sources,
    }
}

fn earlier<'a>(field: &Field, now: &Stamped<'a>, history: &History<'a>) -> Vec<Earlier> {
    let (path, mut earlier) = (field.path.as_str(), Vec::new());
    for change in history.changes(path).iter().rev() {
        if !matches!(change.before, Before::Same)
            && let Past::Known(past) = history.past(path, now, change.at)
            && past.value.is_some()
        {
            earlier.push(Earlier {
                value: Shown::new(past.get()),
                observed_at: time(past.stamp),
                until: time(Some(change.at)),
            });
        }
    }
    earlier
}
