//! The `record.*` settings.

use anyhow::{Context, ensure};
use encoding_rs::Encoding;
use itertools::Itertools;
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::{ABBS, NAME, SOURCE, STAMP, text};
use crate::config;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecordSettings {
    #[serde(deserialize_with = "config::list")]
    key: Vec<String>,
    abbs: AbbsRule,
    #[serde(deserialize_with = "config::list")]
    keep: Vec<String>,
    fields: FieldNames,
    fold_width: bool,
    #[serde(deserialize_with = "config::optional")]
    fallback_encoding: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    timezone: Option<String>,
}

impl Default for RecordSettings {
    fn default() -> Self {
        Self {
            key: vec![NAME.into()],
            abbs: AbbsRule::Replace,
            keep: Vec::new(),
            fields: FieldNames::default(),
            fold_width: false,
            fallback_encoding: None,
            timezone: None,
        }
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum AbbsRule {
    Replace,
    Union,
}

/// What the producer calls the fields.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FieldNames {
    pub name: String,
    pub abbs: String,
    pub source: String,
    pub observed_at: String,
}

impl Default for FieldNames {
    fn default() -> Self {
        Self {
            name: NAME.into(),
            abbs: ABBS.into(),
            source: SOURCE.into(),
            observed_at: "observed_at".into(),
        }
    }
}

impl FieldNames {
    /// What the producer calls a field of the key.
    pub fn of_key<'a>(&'a self, field: &'a str) -> &'a str {
        if field == NAME { &self.name } else { field }
    }
}

/// The settings, checked.
#[derive(Clone)]
pub struct Rules {
    pub key: Vec<String>,
    pub abbs: AbbsRule,
    pub keep: Vec<String>,
    pub fields: FieldNames,
    pub fold_width: bool,
    pub fallback_encoding: Option<&'static Encoding>,
    pub timezone: Option<TimeZone>,
}

impl RecordSettings {
    pub fn check(self) -> anyhow::Result<Rules> {
        let encoding = |label: String| {
            Encoding::for_label_no_replacement(label.as_bytes())
                .with_context(|| format!("record.fallback_encoding: unknown charset {label:?}"))
        };
        let timezone = |name: String| {
            TimeZone::get(&name).with_context(|| {
                format!("record.timezone must be like Asia/Shanghai, not {name:?}")
            })
        };
        let rules = Rules {
            key: self.key,
            abbs: self.abbs,
            keep: self.keep,
            fields: self.fields,
            fold_width: self.fold_width,
            fallback_encoding: self.fallback_encoding.map(encoding).transpose()?,
            timezone: self.timezone.map(timezone).transpose()?,
        };
        rules.check_fields()?;
        Ok(rules)
    }
}

impl Rules {
    /// Every field that is read from a message, as the producer calls it.
    pub fn message_fields(&self) -> impl Iterator<Item = &str> {
        let names = &self.fields;
        let others = [&names.abbs, &names.source, &names.observed_at];
        let key = self.key.iter().map(|field| names.of_key(field));
        key.chain(others.into_iter().chain(&self.keep).map(String::as_str))
    }

    pub fn clean_key_part(&self, part: String) -> String {
        text::clean(if self.fold_width {
            text::fold_width(&part)
        } else {
            part
        })
    }

    pub fn check_fields(&self) -> anyhow::Result<()> {
        ensure!(
            self.key.iter().any(|field| field == NAME),
            "record.key must include \"name\""
        );
        for (setting, fields) in [("record.key", &self.key), ("record.keep", &self.keep)] {
            for field in fields {
                ensure!(
                    !["_id", ABBS, SOURCE, STAMP].contains(&field.as_str()),
                    "{setting} cannot hold {field:?}, which has its own rule"
                );
                ensure!(
                    !field.starts_with('$') && !field.contains(['.', '\0']),
                    "{setting}: the field {field:?} cannot start with $ or hold a dot"
                );
            }
        }
        let stored_twice = self.key.iter().chain(&self.keep).map(String::as_str);
        let mut twice = (stored_twice.duplicates()).chain(self.message_fields().duplicates());
        if let Some(field) = twice.next() {
            anyhow::bail!(
                "record.key, record.keep and record.fields use the field {field:?} twice"
            );
        }
        ensure!(
            !self.message_fields().any(str::is_empty),
            "record.fields cannot be blank"
        );
        Ok(())
    }
}
