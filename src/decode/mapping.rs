//! Where in a message, or in a row of a file, the records and their fields are.

use anyhow::{bail, ensure};
use foldhash::HashMap;
use itertools::Itertools;
use mongodb::bson::{RawBson, RawBsonRef};
use serde_json::{Map, Value, json};

use crate::merge::sources::BY_SOURCE;
use crate::merge::{CREATED_AT, ID, OBSERVED_AT, Record, Rules, UNSET, UPDATED_AT, time};
use crate::setting_types::FieldPaths;
use crate::text;

/// The paths of one field. The first that is present wins, but a union takes all. With none, the
/// field is ignored.
pub type Paths = Vec<String>;

#[derive(Clone, PartialEq)]
pub struct Mapping {
    /// The path to the record, or to an array of them.
    pub root: Option<String>,
    /// Added to each record.
    pub sources: Vec<String>,
    /// In the order of `Rules::key`.
    pub key: Vec<Paths>,
    /// In the order of `Rules::table`.
    pub table: Vec<Paths>,
    pub observed_at: Paths,
    /// `extract` has been applied already, and a second time could give another value.
    pub is_extracted: bool,
    /// What the paths make of each name and dotted path that they touch.
    reach: HashMap<String, Reach>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// No path reads it.
    None,
    Whole,
    /// Some paths lead into it.
    Inside,
    /// The worker writes a field of this name itself.
    Own,
}

/// How `Mapping::to_json` writes a date.
#[derive(Clone, Copy)]
pub enum Dates {
    Text,
    /// `{"$date": ...}`, to which neither `record.date_formats` nor a pattern applies.
    Wrapped,
}

impl Mapping {
    /// Each field is found under its own name.
    pub fn identity(rules: &Rules) -> Self {
        let mapping = Self {
            reach: HashMap::default(),
            root: None,
            is_extracted: false,
            sources: Vec::new(),
            key: rules.key.iter().map(|name| vec![name.clone()]).collect(),
            table: (rules.table.iter().map(|f| vec![f.path.to_string()])).collect(),
            observed_at: vec![OBSERVED_AT.into()],
        };
        mapping.with_reach(rules)
    }

    /// For the records that `publish` has already read.
    pub fn canonical(rules: &Rules) -> Self {
        Self {
            is_extracted: true,
            ..Self::identity(rules)
        }
    }

    fn with_reach(mut self, rules: &Rules) -> Self {
        let mut reach = HashMap::default();
        let stamps = rules.table.iter().filter_map(|field| field.stamp.as_ref());
        let mut own = vec![UNSET, ID.as_str(), BY_SOURCE.as_str()];
        own.extend(stamps.map(|path| path.as_str()));
        if rules.timestamps {
            own.extend([CREATED_AT.as_str(), UPDATED_AT.as_str()]);
        }
        for name in own {
            reach.insert(name.into(), Reach::Own);
        }
        let names = rules.table.iter().map(|field| field.path.as_str());
        let fields = names
            .chain([OBSERVED_AT])
            .zip(self.all().skip(self.key.len()));
        let ignored = fields
            .filter(|(_, paths)| paths.is_empty())
            .map(|(name, _)| name);
        for path in self.all().flatten().map(String::as_str).chain(ignored) {
            // All that a `*` goes through counts as read.
            let read = path.split(".*").next().unwrap_or(path);
            for (end, _) in read.match_indices('.') {
                reach
                    .entry(text::clean_name(&read[..end]).into())
                    .or_insert(Reach::Inside);
            }
            reach.insert(text::clean_name(read).into(), Reach::Whole);
        }
        self.reach = reach;
        self
    }

    /// Overrides the paths of `fields`. `setting` names their source in errors.
    pub fn with(
        mut self,
        fields: &FieldPaths,
        rules: &Rules,
        setting: &str,
    ) -> anyhow::Result<Self> {
        let names = Self::identity(rules)
            .all()
            .map(|paths| paths[0].clone())
            .collect_vec();
        for (field, paths) in &fields.0 {
            let Some(index) = names.iter().position(|name| name == field) else {
                bail!(
                    "{setting}: no rule stores the field {field:?}; use one of {}, or add it to \
                     record.merge",
                    names.join(", ")
                );
            };
            ensure!(
                (!paths.is_empty() || index >= self.key.len())
                    && !paths.iter().any(String::is_empty),
                "{setting}: the path of {field} cannot be blank"
            );
            let mut all =
                (self.key.iter_mut().chain(&mut self.table)).chain([&mut self.observed_at]);
            all.nth(index)
                .into_iter()
                .for_each(|ours| ours.clone_from(paths));
        }
        // A field of record.merge may share a path, as `first_seen` may with `observed_at`.
        let lists = self.table.iter().take(Rules::SOURCE_ROW + 1);
        let exclusive = self.key.iter().chain(lists).chain([&self.observed_at]);
        if let Some(twice) = exclusive
            .filter(|paths| !paths.is_empty())
            .duplicates()
            .next()
        {
            bail!("{setting}: the path {:?} is used twice", twice[0]);
        }
        Ok(self.with_reach(rules))
    }

    pub fn all(&self) -> impl Iterator<Item = &Paths> {
        self.key
            .iter()
            .chain(&self.table)
            .chain([&self.observed_at])
    }

    pub fn reach(&self, path: &str) -> Reach {
        let known = self
            .reach
            .get(path)
            .or_else(|| self.reach.get("*").map(|_| &Reach::Whole));
        known.copied().unwrap_or(Reach::None)
    }

    /// Whether each field only goes by another name, so that `to_json` and reading undo each other.
    pub fn only_renames(&self, rules: &Rules) -> bool {
        let is_name = |(paths, own): (&Paths, &Paths)| {
            paths == own || matches!(&paths[..], [path] if !path.contains(['.', '@', '*']))
        };
        self.all().zip(Self::identity(rules).all()).all(is_name) && self.all().all_unique()
    }

    /// The record as a message, with each field at its first path.
    pub fn to_json(&self, record: &Record, rules: &Rules, dates: Dates) -> Value {
        let mut message = Value::Object(Map::new());
        let key = self
            .key
            .iter()
            .zip(record.key.iter())
            .filter(|(_, part)| !part.is_empty())
            .map(|(paths, part)| (paths, part.as_str().into()));
        let updates = record
            .updates
            .iter()
            .filter(|update| update.value != RawBson::Null);
        let updates =
            updates.map(|update| (&self.table[update.row], update.value.as_raw_bson_ref()));
        let time = record
            .observed_at
            .map(|time| (&self.observed_at, time.into()));
        for (paths, value) in key.chain(updates).chain(time) {
            put(&mut message, &paths[0], plain_json(value, dates));
        }
        for update in record
            .extra
            .iter()
            .filter(|update| update.value != RawBson::Null)
        {
            put(
                &mut message,
                update.field.path.as_str(),
                plain_json(update.value.as_raw_bson_ref(), dates),
            );
        }
        let unset = record
            .values(rules)
            .filter(|(_, value)| *value == RawBsonRef::Null);
        let unset = unset.map(|(field, _)| field.path.as_str()).collect_vec();
        if !unset.is_empty() {
            message[UNSET] = unset.into();
        }
        message
    }
}

pub fn put(message: &mut Value, path: &str, value: Value) {
    let mut slot = message;
    for name in path.split('.') {
        if !slot.is_object() {
            *slot = Map::new().into();
        }
        slot = &mut slot[name];
    }
    *slot = value;
}

/// A value as a producer would send it.
fn plain_json(value: RawBsonRef, dates: Dates) -> Value {
    let inner = |value| plain_json(value, dates);
    match value {
        // With no spare room, which would multiply the memory that nested values take.
        RawBsonRef::Array(entries) => {
            let mut list = Vec::with_capacity(entries.into_iter().count());
            list.extend(entries.into_iter().flatten().map(inner));
            list.into()
        }
        RawBsonRef::Document(fields) => {
            let mut object = Map::with_capacity(fields.iter().count());
            object.extend((fields.iter().flatten()).map(|(f, v)| (f.to_string(), inner(v))));
            object.into()
        }
        RawBsonRef::DateTime(time) => match (time::rfc_3339(time.timestamp_millis()), dates) {
            (text, Dates::Text) => json!(text),
            (text, Dates::Wrapped) => json!({"$date": text}),
        },
        plain => serde_json::to_value(plain).unwrap_or_default(),
    }
}
