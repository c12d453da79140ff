//! The `record.*` settings.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use encoding_rs::Encoding;
use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::raw::{CStr, CString};
use mongodb::bson::{RawDocument, RawDocumentBuf};
use serde::Deserialize;

use super::document::View;
use super::extra::{EXTRA, ExtraFields};
use super::history::HISTORY;
use super::identity;
use super::sources::{BY_SOURCE, CHANGED_AT, Sources};
use super::table::{self, MergeEntry, ValueSettings};
use super::time::Calendar;
use super::values::number;
use super::{ABBS, CREATED_AT, Corrections, Field, NAME, SOURCE, UPDATED_AT, ValueType};
use crate::setting_types::{self, FieldPaths};
use crate::text;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecordSettings {
    /// The fields of the unique key.
    #[serde(deserialize_with = "setting_types::list")]
    key: Vec<String>,
    /// The fields by which a record with no name finds its company.
    #[serde(deserialize_with = "setting_types::list")]
    identifiers: Vec<String>,
    /// A rule for each further field.
    merge: IndexMap<String, MergeEntry>,
    /// Stores the fields that have no rule under `extra`.
    extra: bool,
    /// The sources whose values are remembered, the most trusted first.
    #[serde(deserialize_with = "setting_types::list")]
    sources: Vec<String>,
    /// The `prefer` of each field under `newest`, `first`, `min` or `max` that has none of its own.
    #[serde(deserialize_with = "setting_types::list")]
    prefer: Vec<String>,
    /// How many changes of each field a source's subdocument keeps.
    history: usize,
    /// Where in a message each field is.
    pub fields: FieldPaths,
    /// Adds `created_at` and `updated_at`.
    timestamps: bool,
    /// A table of names and values to replace or remove.
    #[serde(deserialize_with = "setting_types::optional")]
    pub corrections_file: Option<PathBuf>,
    /// In keys, full-width forms become half-width.
    fold_width: bool,
    /// The charset of bodies that are not UTF-8 and name none.
    #[serde(deserialize_with = "setting_types::optional")]
    fallback_encoding: Option<String>,
    /// The zone of times and days that have no offset.
    #[serde(deserialize_with = "setting_types::optional")]
    timezone: Option<String>,
    /// Texts that count as blank, in place of the usual ones.
    #[serde(deserialize_with = "own_texts")]
    absent: Option<Vec<String>>,
    /// `strptime` formats that are tried before the built-in forms.
    #[serde(deserialize_with = "setting_types::texts")]
    date_formats: Vec<String>,
    /// Empty means unset, since a space is a separator.
    thousands_separator: String,
    /// `reject` or `skip`.
    #[serde(deserialize_with = "setting_types::optional")]
    on_invalid: Option<String>,
}

fn own_texts<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    setting_types::texts(input).map(Some)
}

impl Default for RecordSettings {
    fn default() -> Self {
        Self {
            key: vec![NAME.into()],
            identifiers: Vec::new(),
            merge: IndexMap::new(),
            extra: true,
            sources: Vec::new(),
            prefer: Vec::new(),
            history: 5,
            fields: FieldPaths::default(),
            timestamps: false,
            corrections_file: None,
            fold_width: false,
            fallback_encoding: None,
            timezone: None,
            absent: None,
            date_formats: Vec::new(),
            thousands_separator: String::new(),
            on_invalid: None,
        }
    }
}

/// How records are cleaned and merged. All replicas must have the same.
#[derive(Clone)]
pub struct Rules {
    pub key: Vec<String>,
    /// `key`, as names in BSON.
    pub key_names: Vec<CString>,
    /// The rows of `record.identifiers` in `table`.
    pub identifiers: Vec<usize>,
    /// Every stored field outside the key, starting with `abbs` and `source`.
    pub table: Vec<Field>,
    /// The names of the objects that hold some of those fields, at any depth.
    pub(super) parents: BTreeSet<String>,
    /// `None` if the fields that have no rule are dropped.
    pub extra: Option<Arc<ExtraFields>>,
    pub sources: Arc<Sources>,
    /// `record.prefer`, which the table's fields already have.
    pub prefer: Vec<String>,
    /// 0 without `record.sources`.
    pub history: usize,
    pub timestamps: bool,
    pub corrections: Arc<Corrections>,
    pub fold_width: bool,
    pub fallback_encoding: Option<&'static Encoding>,
    pub calendar: Arc<Calendar>,
    pub thousands_separator: Option<char>,
    /// `record.absent`, cleaned. `None` stands for `text::is_absent_by_default`.
    pub absent: Option<Vec<String>>,
}

impl RecordSettings {
    /// The rules come without their corrections, which take a file to read.
    pub fn validate(self) -> anyhow::Result<Rules> {
        let encoding = |label: String| {
            Encoding::for_label_no_replacement(label.as_bytes())
                .with_context(|| format!("record.fallback_encoding: unknown charset {label:?}"))
        };
        self.validate_key()?;
        let rows = table::flatten(self.merge)?;
        let skips_invalid = self.on_invalid.as_deref().map(table::skips_invalid);
        setting_types::within("record.history", self.history, 0, 1000)?;
        let values = ValueSettings {
            prefer: table::clean_names(&self.prefer),
            calendar: Calendar::new(self.timezone, self.date_formats)?.into(),
            thousands_separator: number::separator(&self.thousands_separator)?,
            skips_invalid: skips_invalid.transpose().context("record.on_invalid")? == Some(true),
        };
        let absent = self.absent.map(|marks| {
            let marks = marks.iter().map(|mark| text::clean(mark).into_owned());
            marks.filter(|mark| !mark.is_empty()).collect()
        });
        let table = table::build(rows, &values)?;
        let mut parents = BTreeSet::from([BY_SOURCE, EXTRA, HISTORY].map(ToString::to_string));
        for field in &table {
            parents.extend(
                field
                    .path
                    .names
                    .iter()
                    .rev()
                    .skip(1)
                    .map(ToString::to_string),
            );
        }
        let rules = Rules {
            identifiers: identity::rows(&self.identifiers, &table)?,
            parents,
            extra: self.extra.then(Arc::default),
            sources: Sources::new(&self.sources, &values.prefer, &table)?.into(),
            prefer: values.prefer,
            history: if self.sources.is_empty() {
                0
            } else {
                self.history
            },
            table,
            key_names: (self.key.iter().map(|name| CString::try_from(name.as_str())))
                .try_collect()?,
            key: self.key,
            timestamps: self.timestamps,
            corrections: Arc::default(),
            fold_width: self.fold_width,
            fallback_encoding: self.fallback_encoding.map(encoding).transpose()?,
            calendar: values.calendar,
            thousands_separator: values.thousands_separator,
            absent,
        };
        let mut fields = rules.stored_fields();
        if rules.sources.is_on() {
            fields.push((CHANGED_AT.as_str(), "a time in by_source".into()));
            fields.push((HISTORY.as_str(), "the earlier values in by_source".into()));
        }
        table::ensure_disjoint(&fields)?;
        Ok(rules)
    }

    fn validate_key(&self) -> anyhow::Result<()> {
        ensure!(
            self.key.iter().any(|field| field == NAME),
            "record.key must include \"name\""
        );
        for field in &self.key {
            ensure!(
                !["_id", ABBS, SOURCE, "abbs_observed_at"].contains(&field.as_str()),
                "record.key cannot hold {field:?}, which has its own rule"
            );
            ensure!(
                !field.starts_with('$') && !field.contains(['.', '\0']),
                "record.key: the field {field:?} cannot start with $ or hold a dot"
            );
        }
        Ok(())
    }
}

impl Rules {
    /// The index of `source` in the table.
    pub const SOURCE_ROW: usize = 1;

    /// The index of `name` in a key.
    pub fn name_index(&self) -> usize {
        self.key
            .iter()
            .position(|part| part == NAME)
            .unwrap_or_default()
    }

    pub fn identifier_fields(&self) -> impl Iterator<Item = &Field> {
        self.identifiers.iter().map(|row| &self.table[*row])
    }

    /// The path of every field that the worker writes, with a description for error messages.
    pub fn stored_fields(&self) -> Vec<(&str, String)> {
        let mut fields = vec![("_id", "the document's id".into())];
        for name in &self.key {
            fields.push((name, "a part of record.key".into()));
        }
        for field in &self.table {
            let what = format!("a field with the rule {}", field.rule.name());
            fields.push((field.path.as_str(), what));
            if let Some(stamp) = &field.stamp {
                fields.push((stamp.as_str(), format!("the stamp of {}", field.path)));
            }
        }
        if self.timestamps {
            for name in [CREATED_AT, UPDATED_AT] {
                fields.push((name.as_str(), "one of record.timestamps".into()));
            }
        }
        if self.extra.is_some() {
            fields.push((
                EXTRA.as_str(),
                "the place of fields with no rule, unless record.extra is false".into(),
            ));
        }
        if self.sources.is_on() {
            fields.push((BY_SOURCE.as_str(), "what record.sources remembers".into()));
        }
        fields
    }

    /// What must be read of a document to merge into it.
    pub fn top_level_names(&self) -> impl Iterator<Item = &CStr> {
        let paths = self.table.iter().flat_map(Field::paths);
        let names = paths.filter_map(|path| path.names.first());
        let names = self.key_names.iter().chain(names).map(AsRef::as_ref);
        names
            .chain(self.extra.as_ref().map(|_| EXTRA))
            .chain(self.sources.is_on().then_some(BY_SOURCE))
            .unique()
    }

    pub fn view<'a>(&self, document: &'a RawDocument) -> View<'a> {
        View::new(document, &|name| self.parents.contains(name))
    }

    pub fn key_filter(&self, key: &[String]) -> RawDocumentBuf {
        self.key_names
            .iter()
            .zip(key.iter().map(String::as_str))
            .collect()
    }

    pub fn reads_observed_at(&self) -> bool {
        self.extra.is_some() || self.table.iter().any(|field| field.stamp.is_some())
    }

    /// Whether text counts as no value, in a field of this type.
    pub fn is_absent(&self, text: &str, value_type: Option<&ValueType>) -> bool {
        let text = text.trim_matches(text::is_padding);
        text.is_empty()
            || value_type.is_some() && ValueType::is_blank(text)
            || match &self.absent {
                None => text::is_absent_by_default(text),
                Some(marks) => marks
                    .iter()
                    .map(String::as_str)
                    .contains(&*text::clean(text)),
            }
    }

    pub fn clean_key_part(&self, part: &str) -> String {
        if self.fold_width {
            text::clean(&text::fold_width(part)).into()
        } else {
            text::clean(part).into()
        }
    }
}
