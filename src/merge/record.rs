//! What a message says about one company.

use std::borrow::Cow;
use std::sync::Arc;

use mongodb::bson::{DateTime, RawBson, RawBsonRef};

use super::document::{entries, size};
use super::extra::ExtraUpdate;
use super::rule::distinct;
use super::sources::{OTHER, SourceSet};
use super::{Field, Rules};

/// The values of the fields in `record.key`, in that order.
pub type Key = Arc<[String]>;

/// What one company in a message says, in clean form.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub key: Key,
    /// It came with no name. Parts of its key are empty until its identifier has led to a company.
    pub lacks_name: bool,
    pub observed_at: Option<DateTime>,
    /// `None` until a worker has received it.
    pub arrival: Option<Arrival>,
    /// In the order of `Rules::table`. A field that is absent has none.
    pub updates: Vec<Update>,
    /// Its fields that have no rule.
    pub extra: Vec<ExtraUpdate>,
    /// The sources whose subdocuments it merges into.
    pub sources: SourceSet,
    /// How many values its identifiers have.
    pub identifier_count: usize,
}

/// When a record's message came, which is its time unless it has an `observed_at`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    pub time: DateTime,
    /// The message brought no time, so this is when the worker received it.
    pub is_by_worker: bool,
    /// Another consumer may hold an earlier message of its queue.
    pub is_shared: bool,
}

impl Arrival {
    /// Makes it later than a rejected message of the same millisecond, whose replay would win a tie.
    pub fn follow(&mut self, rejected: DateTime) {
        if self.time == rejected {
            self.time = DateTime::from_millis(rejected.timestamp_millis().saturating_add(1));
        }
    }
}

/// A new value for one field.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// The field's index in `Rules::table`.
    pub row: usize,
    /// Null if the record says that there is none.
    pub value: RawBson,
}

impl Record {
    pub fn time(&self) -> Option<DateTime> {
        self.observed_at
            .or(self.arrival.map(|arrival| arrival.time))
    }

    pub fn has_only_workers_time(&self) -> bool {
        self.observed_at.is_none() && self.arrival.is_some_and(|arrival| arrival.is_by_worker)
    }

    /// Whether it is written for its stamps alone, if it changes no value.
    pub fn needs_its_stamps(&self) -> bool {
        self.observed_at.is_some() || self.arrival.is_some_and(|arrival| arrival.is_shared)
    }

    pub fn value(&self, row: usize) -> Option<RawBsonRef<'_>> {
        let index = self.updates.binary_search_by_key(&row, |update| update.row);
        Some(self.updates[index.ok()?].value.as_raw_bson_ref())
    }

    /// Each of its values, with the field that it is for.
    pub fn values<'a>(
        &'a self,
        rules: &'a Rules,
    ) -> impl Iterator<Item = (&'a Field, RawBsonRef<'a>)> {
        let ruled = self
            .updates
            .iter()
            .map(|update| (&rules.table[update.row], &update.value));
        let extra = self
            .extra
            .iter()
            .map(|update| (&*update.field, &update.value));
        ruled
            .chain(extra)
            .map(|(field, value)| (field, value.as_raw_bson_ref()))
    }

    pub fn set(&mut self, row: usize, value: RawBson) {
        match self.updates.binary_search_by_key(&row, |update| update.row) {
            Ok(index) => self.updates[index].value = value,
            Err(index) => self.updates.insert(index, Update { row, value }),
        }
    }

    /// Adds entries to its field `source`.
    pub fn add_sources(&mut self, names: &[String]) {
        if names.is_empty() {
            return;
        }
        let named = self.value(Rules::SOURCE_ROW).into_iter().flat_map(entries);
        let added = names.iter().map(|name| RawBsonRef::String(name));
        let all = distinct(named.chain(added));
        self.set(Rules::SOURCE_ROW, all.into());
    }

    /// Finds its listed sources, and then corrects its lists. In this order, a record still counts
    /// for a source that the corrections remove. A list that they empty counts as absent.
    pub fn find_sources(&mut self, rules: &Rules) {
        let row = Rules::SOURCE_ROW;
        let named = self.value(row).into_iter().flat_map(entries);
        let named = named.filter_map(|name| Some(rules.corrections.renamed(row, name.as_str()?)));
        self.sources = rules.sources.set_of(named);
        self.updates.retain_mut(|update| {
            let list = update.value.as_array();
            let Some(list) = list.and_then(|list| rules.corrections.list(update.row, list)) else {
                return true;
            };
            let is_left = !list.is_empty();
            update.value = list.into();
            is_left
        });
    }

    /// The record to send on. It may no longer name one of its sources, if the corrections have
    /// removed that, or if it was split from another.
    pub fn naming_its_sources(&self, rules: &Rules) -> Cow<'_, Self> {
        let mut record = Cow::Borrowed(self);
        for source in rules.sources.iter() {
            if self.sources.contains(source) && source.name != OTHER {
                record
                    .to_mut()
                    .add_sources(std::slice::from_ref(&source.name));
            }
        }
        record
    }

    /// Roughly the bytes that it takes in memory on its way to the database.
    pub fn weight(&self) -> usize {
        const OF_A_RECORD: usize = 600;
        const OF_A_VALUE: usize = 100;
        // The matcher keeps each in its maps.
        const OF_AN_IDENTIFIER: usize = 500;
        let key: usize = self.key.iter().map(String::len).sum();
        OF_A_RECORD
            + OF_A_VALUE * (self.key.len() + self.updates.len() + self.extra.len())
            + OF_AN_IDENTIFIER * self.identifier_count
            + key
            + self.stored_bytes()
    }

    /// The least that its values take in a document that holds them all.
    pub fn stored_bytes(&self) -> usize {
        let mut bytes = 0;
        for update in &self.updates {
            let copies = if update.row == Rules::SOURCE_ROW {
                0
            } else {
                self.sources.count()
            };
            bytes += size(update.value.as_raw_bson_ref()) * (1 + copies);
        }
        for update in &self.extra {
            let name = update.field.path.as_str().len();
            bytes += (name + size(update.value.as_raw_bson_ref())) * (1 + self.sources.count());
        }
        bytes
    }
}
