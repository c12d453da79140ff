//! `record.sources`: the listed sources, each of which has a subdocument in `by_source`.
//!
//! A subdocument is laid out like the company itself, and a record merges into both by the same
//! rules. So whatever reads or merges a field of a document does so for a subdocument too.

use anyhow::{Context, ensure};
use itertools::Itertools;
use mongodb::bson::RawBsonRef;
use mongodb::bson::raw::{CStr, CString, cstr};

use super::document::View;
use super::history::History;
use super::{Field, FieldPath, SourceValue};
use crate::text;

pub const BY_SOURCE: &CStr = cstr!("by_source");
pub const CHANGED_AT: &CStr = cstr!("changed_at");
/// Stands for every source that is not listed.
pub const OTHER: &str = "other";
const MAX_SOURCES: usize = 32;

/// The most trusted first, and `other` last. Empty without the setting.
#[derive(Default)]
pub struct Sources(Vec<Source>);

pub struct Source {
    pub name: String,
    /// The name of its subdocument, with `_` for each dot, which a path would read as nesting.
    pub stored_name: CString,
    pub changed_at: FieldPath,
    /// Its bit in a `SourceSet`.
    bit: u64,
}

/// Some of `Sources`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SourceSet(u64);

impl SourceSet {
    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn contains(self, source: &Source) -> bool {
        self.0 & source.bit != 0
    }
}

impl Sources {
    pub fn new(listed: &[String], prefer: &[String], table: &[Field]) -> anyhow::Result<Self> {
        ensure!(
            listed.len() <= MAX_SOURCES,
            "record.sources can list at most {MAX_SOURCES} sources, not {}",
            listed.len()
        );
        let mut all = Self::default();
        let other = (!listed.is_empty()).then_some(OTHER);
        for name in listed.iter().map(String::as_str).chain(other) {
            let name = text::clean(name);
            let source = Source::new(&name, all.0.len()).with_context(|| {
                format!("record.sources: {name:?} cannot be stored in by_source")
            })?;
            all.0.push(source);
        }
        for [a, b] in all.iter().array_combinations() {
            ensure!(
                a.stored_name != b.stored_name,
                "record.sources: {:?} and {:?} clash, since both would be stored as by_source.{}",
                a.name,
                b.name,
                a.stored_name
            );
        }
        ensure!(
            prefer.is_empty() || all.is_on(),
            "record.prefer needs record.sources"
        );
        all.validate_prefer("record.prefer", prefer)?;
        table.iter().try_for_each(|field| all.validate(field))?;
        Ok(all)
    }

    fn validate(&self, field: &Field) -> anyhow::Result<()> {
        let path = &field.path;
        ensure!(
            !field.is_derived() || self.is_on(),
            "record.merge.{path}: prefer and the rule current need record.sources"
        );
        self.validate_prefer(&format!("record.merge.{path}"), &field.prefer)
    }

    fn validate_prefer(&self, setting: &str, prefer: &[String]) -> anyhow::Result<()> {
        for name in prefer {
            ensure!(
                self.listed().contains(name.as_str()),
                "{setting}: prefer can only name what record.sources lists ({}), not \
                 {name:?}",
                self.listed().join(", ")
            );
        }
        Ok(())
    }

    pub fn is_on(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Source> + Clone {
        self.0.iter()
    }

    /// The names in `record.sources`.
    pub fn listed(&self) -> impl Iterator<Item = &str> {
        let names = self.iter().map(|source| source.name.as_str());
        names.filter(|name| *name != OTHER)
    }

    pub fn named(&self, name: &str) -> Option<&Source> {
        self.iter().find(|source| source.name == name)
    }

    /// The sources of a record with these entries in `source`: the listed ones, or else `other`.
    pub fn set_of<'a>(&self, named: impl Iterator<Item = &'a str>) -> SourceSet {
        let Some((other, listed)) = self.0.split_last() else {
            return SourceSet::default();
        };
        let mut bits = 0;
        for name in named {
            if let Some(source) = listed.iter().find(|source| source.name == name) {
                bits |= source.bit;
            }
        }
        SourceSet(if bits == 0 { other.bit } else { bits })
    }

    /// Whether `record.sources` is set, and the document has not been written since.
    pub fn is_new_to(&self, company: &View) -> bool {
        self.is_on() && matches!(company.get(BY_SOURCE), None | Some(RawBsonRef::Null))
    }

    /// Every subdocument, the most trusted first. Those of sources no longer listed come last.
    pub fn subdocuments<'v, 'a>(&'a self, company: &'v View<'a>) -> Vec<Subdocument<'v, 'a>> {
        let Some(by_source) = company.object(BY_SOURCE) else {
            return Vec::new();
        };
        let mut all = Vec::new();
        for (name, _) in by_source.fields() {
            if let Some(fields) = by_source.object(name) {
                let source = self.iter().find(|source| source.stored_name == *name);
                let name = source.map_or(name.as_str(), |source| &source.name);
                all.push(Subdocument {
                    name,
                    source,
                    fields,
                    history: History::of(fields),
                });
            }
        }
        all.sort_by_key(|found| found.source.map_or(u64::MAX, |source| source.bit));
        all
    }
}

pub struct Subdocument<'v, 'a> {
    pub name: &'a str,
    /// `None` if it is no longer listed.
    pub source: Option<&'a Source>,
    pub fields: &'v View<'a>,
    pub history: History<'a>,
}

impl<'v, 'a> Subdocument<'v, 'a> {
    /// Until its first write under `record.sources`, all that a company holds belongs to `other`.
    pub fn of_all(company: &'v View<'a>) -> Self {
        Self {
            name: OTHER,
            source: None,
            fields: company,
            history: History::default(),
        }
    }
}

/// Each subdocument's value for one field.
pub fn values_of<'a>(field: &Field, subdocuments: &[Subdocument<'_, 'a>]) -> Vec<SourceValue<'a>> {
    let value = |subdocument: &Subdocument<'_, 'a>| SourceValue {
        source: subdocument.source,
        value: field.stamped(subdocument.fields),
        written_at: subdocument.history.written_at(field.path.as_str()),
    };
    subdocuments.iter().map(value).collect()
}

/// The name of a source's subdocument.
pub fn stored_name(source: &str) -> String {
    source.replace('.', "_")
}

impl Source {
    fn new(name: &str, index: usize) -> anyhow::Result<Self> {
        let stored_name = stored_name(name);
        Ok(Self {
            name: name.into(),
            changed_at: FieldPath::new(&format!("{BY_SOURCE}.{stored_name}.{CHANGED_AT}"))?,
            stored_name: CString::try_from(stored_name)?,
            bit: 1 << index,
        })
    }

    pub fn subdocument<'v, 'a>(&self, company: &'v View<'a>) -> Option<&'v View<'a>> {
        company.object(BY_SOURCE)?.object(self.stored_name.as_str())
    }
}
