//! Records, and the rules by which they merge into a document. No I/O.

mod apply;
mod corrections;
pub mod document;
mod field;
mod fingerprint;
mod fold;
mod number;
pub mod order;
mod rejection;
pub mod rule;
mod settings;
pub mod sources;
pub mod stored;
mod table;
pub mod time;
mod time_text;
mod value_type;

use std::borrow::Cow;
use std::sync::Arc;

use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{DateTime, RawBson, rawbson};

pub use apply::adopted;
pub use corrections::{Correction, Corrections};
pub use field::{Field, FieldPath};
pub use fold::{fold, repeatable_prefix};
pub use number::integer;
pub use rejection::{Reason, Rejection};
pub use settings::{RecordSettings, Rules};
pub use value_type::ValueType;

pub const NAME: &str = "name";
pub const ABBS: &str = "abbs";
pub const SOURCE: &str = "source";
pub const OBSERVED_AT: &str = "observed_at";
pub const STAMP: &str = "abbs_observed_at";
pub const CREATED_AT: &CStr = cstr!("created_at");
pub const UPDATED_AT: &CStr = cstr!("updated_at");
pub const MAX_KEY_BYTES: usize = 1024;

/// The values of the fields in `record.key`, in that order.
pub type Key = Arc<[String]>;

/// What one company in a message says, in clean form, or what several that were folded say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub key: Key,
    pub observed_at: Option<DateTime>,
    /// In the order of `Rules::table`. A field that is absent has none.
    pub updates: Vec<Update>,
    /// The sources that the updates are remembered for.
    pub speakers: sources::Speakers,
}

/// A new value for one field.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// The field's place in `Rules::table`.
    pub row: usize,
    pub value: RawBson,
    /// The `observed_at` of its record, if the field's rule uses one.
    pub stamp: Option<DateTime>,
    /// What the field's own stamp rises to. After a fold, an unstamped value can have one too.
    pub stamp_to_store: Option<DateTime>,
}

impl Update {
    /// What a new document would hold after it.
    pub fn as_stored(&self) -> rule::Stored<'_> {
        rule::Stored {
            value: Some(self.value.as_raw_bson_ref()),
            stamp: self.stamp_to_store,
        }
    }
}

impl Record {
    pub fn update(&self, row: usize) -> Option<&Update> {
        let place = self.updates.binary_search_by_key(&row, |update| update.row);
        self.updates.get(place.ok()?)
    }

    /// Replaces the field's update, or adds it in its place.
    pub fn put(&mut self, update: Update) {
        match self.updates.binary_search_by_key(&update.row, |u| u.row) {
            Ok(place) => self.updates[place] = update,
            Err(place) => self.updates.insert(place, update),
        }
    }

    pub fn add_sources(&mut self, sites: &[String], rules: &Rules) {
        let (row, field) = (Rules::SOURCE_ROW, &rules.table[Rules::SOURCE_ROW]);
        for site in sites {
            let new = rules.update(row, rawbson!([site.as_str()]), None);
            let stored = self.update(row).map(Update::as_stored).unwrap_or_default();
            if let Ok(Some(value)) = field.merge(stored, &new) {
                self.put(Update { value, ..new });
            }
        }
    }

    /// A list that the corrections empty counts as absent.
    pub fn correct_lists(&mut self, rules: &Rules) {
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

    /// Call this before the corrections, which can remove a source that the record still speaks for.
    pub fn find_speakers(&mut self, rules: &Rules) {
        let row = Rules::SOURCE_ROW;
        let lists = self.update(row).map(|list| list.value.as_raw_bson_ref());
        let named = lists.into_iter().flat_map(document::entries);
        let named = named.filter_map(|name| Some(rules.corrections.renamed(row, name.as_str()?)));
        self.speakers = rules.sources.speakers(named);
    }

    /// The record to send on. It may no longer name a source that it speaks for, if the corrections
    /// have removed that, or if it was split from another.
    pub fn naming_its_speakers(&self, rules: &Rules) -> Cow<'_, Self> {
        let mut record = Cow::Borrowed(self);
        for source in rules.sources.speaking(self.speakers) {
            if source.name != sources::OTHER {
                (record.to_mut()).add_sources(std::slice::from_ref(&source.name), rules);
            }
        }
        record
    }

    /// Roughly the bytes that it takes in memory on its way to the database.
    pub fn weight(&self) -> usize {
        const OF_A_RECORD: usize = 600;
        const OF_A_VALUE: usize = 100;
        let of_value = |update: &Update| match &update.value {
            RawBson::String(text) => text.len(),
            RawBson::Array(entries) => entries.as_bytes().len(),
            RawBson::Document(fields) => fields.as_bytes().len(),
            _ => 0,
        };
        let copies = 1 + self.speakers.count();
        let sizes = (self.key.iter().map(String::len)).chain(self.updates.iter().map(of_value));
        OF_A_RECORD + sizes.map(|size| OF_A_VALUE + size * copies).sum::<usize>()
    }
}

#[cfg(test)]
pub mod tests;
