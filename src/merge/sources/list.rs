//! The listed sources, and their subdocuments.

use std::sync::LazyLock;

use anyhow::{Context, ensure};
use itertools::Itertools;
use mongodb::bson::raw::{CStr, CString, cstr};
use mongodb::bson::{DateTime, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::merge::rule::Conflict;
use crate::merge::{Field, FieldPath, document};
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
    /// For each row of the table that is remembered, that field inside the subdocument.
    fields: Vec<Option<Field>>,
}

/// The sources that a record speaks for, as a bit for each place in `Sources`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Speakers(u64);

impl Speakers {
    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }
}

impl Sources {
    pub fn new(listed: &[String], table: &[Field]) -> anyhow::Result<Self> {
        ensure!(
            listed.len() <= MAX_SOURCES,
            "record.sources can list at most {MAX_SOURCES} sources, not {}",
            listed.len()
        );
        let names = listed.iter().map(|name| text::clean(name));
        let names = names.chain((!listed.is_empty()).then_some(OTHER.into()));
        let source = |name: std::borrow::Cow<str>| {
            Source::new(&name, table)
                .with_context(|| format!("record.sources: {name:?} cannot be stored in by_source"))
        };
        let all = Self(names.map(source).try_collect()?);
        for [a, b] in all.iter().array_combinations() {
            ensure!(
                a.stored_name != b.stored_name,
                "record.sources: {:?} and {:?} clash, since both would be stored as by_source.{}",
                a.name,
                b.name,
                a.stored_name
            );
        }
        table.iter().try_for_each(|field| all.validate(field))?;
        Ok(all)
    }

    fn validate(&self, field: &Field) -> anyhow::Result<()> {
        let path = &field.path;
        ensure!(
            !field.is_derived() || self.is_on(),
            "record.merge.{path}: prefer and the rule current need record.sources"
        );
        for name in &field.prefer {
            ensure!(
                self.listed().contains(name.as_str()),
                "record.merge.{path}: prefer can only name what record.sources lists ({}), not \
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

    /// Who a record with these entries in `source` speaks for.
    pub fn speakers<'a>(&self, named: impl Iterator<Item = &'a str>) -> Speakers {
        let Some(other) = self.0.len().checked_sub(1) else {
            return Speakers::default();
        };
        let places = named.filter_map(|name| self.listed().position(|listed| listed == name));
        match places.fold(0, |bits, place| bits | 1 << place) {
            0 => Speakers(1 << other),
            bits => Speakers(bits),
        }
    }

    pub fn speaking(&self, speakers: Speakers) -> impl Iterator<Item = &Source> + Clone {
        let all = self.iter().enumerate();
        all.filter_map(move |(place, source)| (speakers.0 >> place & 1 == 1).then_some(source))
    }

    /// Whether `record.sources` is set, and the document has not been written since.
    pub fn is_new_to(&self, company: &RawDocument) -> bool {
        self.is_on() && lacks_by_source(company)
    }

    /// Every subdocument, the most trusted first. Those of sources no longer listed come last.
    pub fn all_in<'a>(&self, company: &'a RawDocument) -> Vec<(&'a CStr, &'a RawDocument)> {
        let stored = company
            .get_document(BY_SOURCE)
            .into_iter()
            .flatten()
            .flatten();
        let stored = stored.filter_map(|(name, said)| Some((name, said.as_document()?)));
        let rank = |name: &CStr| self.iter().take_while(|s| s.stored_name != *name).count();
        stored.sorted_by_key(|(name, _)| rank(name)).collect()
    }

    /// `all_in` without the names.
    pub fn subdocuments<'a>(&self, company: &'a RawDocument) -> Vec<&'a RawDocument> {
        let named = self.all_in(company).into_iter();
        named.map(|(_, said)| said).collect()
    }
}

fn lacks_by_source(company: &RawDocument) -> bool {
    matches!(
        document::get(company, BY_SOURCE),
        None | Some(RawBsonRef::Null)
    )
}

impl Source {
    fn new(name: &str, table: &[Field]) -> anyhow::Result<Self> {
        let stored_name = name.replace('.', "_");
        let inside = |path: &str| FieldPath::new(&format!("{BY_SOURCE}.{stored_name}.{path}"));
        let field = |field: &Field| {
            let stamp = field.stamp.as_ref().map(|stamp| inside(stamp.as_str()));
            Ok::<_, anyhow::Error>(Field {
                path: inside(field.path.as_str())?,
                stamp: stamp.transpose()?,
                ..field.clone()
            })
        };
        let fields = (table.iter()).map(|f| f.is_remembered().then(|| field(f)).transpose());
        Ok(Self {
            name: name.into(),
            changed_at: inside(CHANGED_AT.as_str())?,
            fields: fields.try_collect()?,
            stored_name: CString::try_from(stored_name)?,
        })
    }

    /// The field of this row inside its subdocument, with its path from the top of the company.
    pub fn field(&self, row: usize) -> Option<&Field> {
        self.fields[row].as_ref()
    }

    /// The path of its subdocument.
    pub fn path(&self) -> [&CStr; 2] {
        [BY_SOURCE, &self.stored_name]
    }

    /// Its subdocument.
    pub fn said<'a>(&self, company: &'a RawDocument) -> Option<&'a RawDocument> {
        document::get(
            company.get_document(BY_SOURCE).ok()?,
            self.stored_name.as_str(),
        )?
        .as_document()
    }

    /// The subdocument that a record of this source will merge into. For `other` and a company with
    /// no `by_source` yet, it is the company itself, because the write first copies that to
    /// `other`.
    pub fn target<'a>(&self, company: &'a RawDocument) -> Result<&'a RawDocument, Conflict> {
        static EMPTY: LazyLock<RawDocumentBuf> = LazyLock::new(RawDocumentBuf::new);
        match self.said(company) {
            Some(said) => Ok(said),
            None if self.name == OTHER && lacks_by_source(company) => Ok(company),
            // Reading the path fails if something that is no object is in the subdocument's way.
            None => self.changed_at.get(company).map(|_| &**EMPTY),
        }
    }

    pub fn last_change(&self, company: &RawDocument) -> Option<DateTime> {
        self.said(company)?.get_datetime(CHANGED_AT).ok()
    }
}
