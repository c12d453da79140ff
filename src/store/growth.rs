//! Works out how many bytes a record would add to a document.

use std::collections::{BTreeSet, HashMap};

use mongodb::bson::{RawArrayBuf, RawBsonRef, RawDocument};

use crate::merge::order::Ordered;
use crate::merge::sources::{Source, Speakers};
use crate::merge::{Field, Record, Rules, Update, document};

/// In BSON, a type byte stands before each name and a NUL after it.
const AROUND_A_NAME: usize = 2;
const DATE_BYTES: usize = 8;

/// For records that speak for the same sources.
pub struct Growth<'a> {
    rules: &'a Rules,
    speakers: Speakers,
    company: Part<'a>,
    subdocuments: Vec<Part<'a>>,
}

/// The company's own fields, or one source's subdocument.
struct Part<'a> {
    document: &'a RawDocument,
    /// By row. A list can have a million entries, so it is searched once for all records.
    sets: HashMap<usize, StoredSet<'a>>,
}

struct StoredSet<'a> {
    /// The entries of the records that it lacks.
    missing: BTreeSet<Ordered<'a>>,
    /// An entry's name is its position, in digits.
    name_bytes: usize,
}

fn entries(list: RawBsonRef<'_>) -> impl Iterator<Item = Ordered<'_>> {
    document::entries(list).map(Ordered)
}

fn size(value: RawBsonRef) -> usize {
    match value {
        RawBsonRef::String(text) => text.len() + 5,
        RawBsonRef::Array(list) => list.as_bytes().len(),
        RawBsonRef::Document(fields) => fields.as_bytes().len(),
        // A list of one has eight bytes besides its entry.
        other => RawArrayBuf::from_iter([other]).as_bytes().len() - 8,
    }
}

impl<'a> Growth<'a> {
    /// It takes the speakers of the first record. `None` if their subdocuments are unusable.
    pub fn new(company: &'a RawDocument, records: &[&'a Record], rules: &'a Rules) -> Option<Self> {
        let speakers = records.first()?.speakers;
        let of_source =
            |source: &Source| Some(Part::new(source.target(company).ok()?, records, rules));
        Some(Self {
            rules,
            speakers,
            company: Part::new(company, records, rules),
            subdocuments: (rules.sources.speaking(speakers).map(of_source))
                .collect::<Option<_>>()?,
        })
    }

    /// For one of the records given to `new`. `None` if it cannot be told.
    pub fn of(&self, record: &'a Record) -> Option<isize> {
        let of_update = |update: &'a Update| {
            let field = &self.rules.table[update.row];
            let remembering = self.subdocuments.iter().filter(|_| field.is_remembered());
            let remembered = remembering.map(|part| part.growth(field, update));
            let remembered: isize = remembered.sum::<Option<_>>()?;
            match field.is_derived() {
                // Its value depends on what the other sources say.
                true => (remembered == 0).then_some(0),
                false => Some(remembered + self.company.growth(field, update)?),
            }
        };
        (record.speakers == self.speakers).then(|| record.updates.iter().map(of_update).sum())?
    }
}

impl<'a> Part<'a> {
    fn new(document: &'a RawDocument, records: &[&'a Record], rules: &'a Rules) -> Self {
        let mut sets = HashMap::new();
        for (row, field) in rules.table.iter().enumerate() {
            if let Ok(Some(list @ RawBsonRef::Array(_))) = field.path.get(document)
                && field.rule.collects()
            {
                let updates = records.iter().filter_map(|record| record.update(row));
                let sent = updates.flat_map(|update| entries(update.value.as_raw_bson_ref()));
                let mut missing: BTreeSet<_> = sent.collect();
                let length = entries(list).inspect(|e| _ = missing.remove(e)).count();
                let name_bytes = length.to_string().len();
                sets.insert(
                    row,
                    StoredSet {
                        missing,
                        name_bytes,
                    },
                );
            }
        }
        Self { document, sets }
    }

    fn growth(&self, field: &Field, update: &'a Update) -> Option<isize> {
        if let Some(set) = self.sets.get(&update.row) {
            let added = entries(update.value.as_raw_bson_ref()).filter(|e| set.missing.contains(e));
            let sizes = added.map(|entry| AROUND_A_NAME + set.name_bytes + size(entry.0));
            return Some(sizes.sum::<usize>() as isize);
        }
        let stored = field.read(self.document).ok()?;
        let with_name = |name: &str, bytes| (AROUND_A_NAME + name.len() + bytes) as isize;
        let with_its_name = |value| with_name(field.path.as_str(), size(value));
        let of_value = field.merge(stored, update).ok()?.map_or(0, |merged| {
            with_name(field.path.as_str(), size(merged.as_raw_bson_ref()))
                - stored.value.map_or(0, with_its_name)
        });
        let gets_stamp = update.stamp_to_store.is_some() && stored.stamp.is_none();
        let new_stamp = field.own_stamp().filter(|_| gets_stamp);
        Some(of_value + new_stamp.map_or(0, |path| with_name(path.as_str(), DATE_BYTES)))
    }
}

#[cfg(test)]
mod tests {
    use mongodb::bson::{DateTime, rawbson, rawdoc};
    use serde_json::json;

    use super::*;
    use crate::merge::tests::rules;

    #[test]
    fn it_is_the_difference_in_size() {
        let rules = rules(json!({"merge": {"size": "newest"}}));
        let time = DateTime::from_millis(1);
        let before = rawdoc! {"abbs": ["a long one"], "source": ["a", "b"]};
        let after = rawdoc! {
            "abbs": ["x"], "abbs_observed_at": time, "source": ["a", "b", "new"], "size": 5,
        };
        let updates = vec![
            rules.update(0, rawbson!(["x"]), Some(time)),
            rules.update(1, rawbson!(["b", "new"]), None),
            rules.update(2, rawbson!(5), None),
        ];
        let record = Record {
            updates,
            ..Record::default()
        };
        let growth = |document| Growth::new(document, &[&record], &rules)?.of(&record);
        let difference = after.as_bytes().len() - before.as_bytes().len();
        assert_eq!(growth(&before), Some(difference as isize));
        assert_eq!(growth(&after), Some(0));
    }
}
