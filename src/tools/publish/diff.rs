//! `publish --diff`: compares records with the stored documents, a batch at a time.
//!
//! Each record is compared with the document as it is now, and not as earlier records would leave
//! it, since that would take memory for each company.

use std::collections::HashMap;

use itertools::Itertools;
use mongodb::bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};

use crate::merge::order::Ordered;
use crate::merge::rule::Conflict;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Key, Record, Update};
use crate::mongo::{DefaultCollation, WRITE_DEADLINE};
use crate::store::{self, Store};
use crate::text;

const BATCH_RECORDS: usize = 1000;
const BATCH_WEIGHT: usize = 4 << 20;
const MAX_SAMPLES: usize = 3;
const MAX_SAMPLE_BYTES: usize = 120;

/// How often something happens, with its first few cases for a person to read.
#[derive(Clone, Default)]
pub struct Cases {
    pub count: u64,
    pub samples: Vec<String>,
}

impl Cases {
    fn add(&mut self, key: &Key, detail: impl FnOnce() -> String) {
        self.count += 1;
        if self.samples.len() < MAX_SAMPLES {
            let sample = text::excerpt(&key.join(", "), MAX_SAMPLE_BYTES) + &detail();
            if !self.samples.contains(&sample) {
                self.samples.push(sample);
            }
        }
    }
}

/// What records would do to one field of the stored companies.
#[derive(Clone, Default)]
pub struct FieldChanges {
    pub filled: Cases,
    pub changed: Cases,
}

#[derive(Default)]
pub struct Changes {
    pub records: u64,
    /// Records of companies that are not stored.
    pub new: Cases,
    /// Records that would be refused, because a rule cannot use the stored value.
    pub refused: Cases,
    /// In the order of `Rules::table`.
    pub fields: Vec<FieldChanges>,
}

pub struct Diff {
    store: Store,
    collation: DefaultCollation,
    batch: Vec<Record>,
    weight: usize,
    changes: Changes,
}

impl Diff {
    pub async fn new(store: Store) -> anyhow::Result<Self> {
        Ok(Self {
            collation: store.default_collation().await?,
            batch: Vec::new(),
            weight: 0,
            changes: Changes {
                fields: vec![FieldChanges::default(); store.rules.table.len()],
                ..Changes::default()
            },
            store,
        })
    }

    pub async fn push(&mut self, record: Record) -> anyhow::Result<()> {
        self.changes.records += 1;
        self.weight += record.weight();
        self.batch.push(record);
        if self.batch.len() >= BATCH_RECORDS || self.weight >= BATCH_WEIGHT {
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> anyhow::Result<Changes> {
        self.flush().await?;
        Ok(self.changes)
    }

    /// A reply is cut off at 16 MB, so the keys that it lacks are read again. They count as new
    /// only once a read finds none of them.
    async fn flush(&mut self) -> anyhow::Result<()> {
        let mut left = std::mem::take(&mut self.batch);
        self.weight = 0;
        while !left.is_empty() {
            let reply = self.read(&left).await?;
            let mut documents = HashMap::new();
            for document in reply.get_document("cursor")?.get_array("firstBatch")? {
                let keyed = document?
                    .as_document()
                    .and_then(|d| Some((self.key_of(d)?, d)));
                documents.extend(keyed);
            }
            let before = left.len();
            left.retain(|record| {
                let stored = documents.get(&record.key);
                stored
                    .map(|document| self.compare(record, document))
                    .is_none()
            });
            if left.len() == before {
                break;
            }
        }
        for record in left {
            self.changes.new.add(&record.key, String::new);
        }
        Ok(())
    }

    async fn read(&self, records: &[Record]) -> anyhow::Result<RawDocumentBuf> {
        let store = &self.store;
        let keys = records.iter().map(|record| &record.key);
        let filter = match store.rules.key.len() {
            1 => store.keys_filter(keys),
            // `keys_filter` also matches other mixes of the parts, which could fill the reply.
            _ => doc! {"$or": keys.map(|key| store.key_filter(key)).collect_vec()},
        };
        let names = store.rules.top_level_names();
        let projection: Document = names.map(|name| (name.to_string(), 1.into())).collect();
        let command = self.collation.make_simple(doc! {
            "find": store.name(),
            "filter": filter,
            "projection": projection,
            "batchSize": i32::MAX,
            "singleBatch": true,
        });
        let command = RawDocumentBuf::try_from(&command)?;
        Ok(store.mongo.send(command, WRITE_DEADLINE).await?)
    }

    fn key_of(&self, document: &RawDocument) -> Option<Key> {
        let fields = self.store.rules.key.iter();
        (fields.map(|field| document.get_str(field).ok().map(String::from))).collect()
    }

    fn compare(&mut self, record: &Record, document: &RawDocument) {
        let table = &self.store.rules.table;
        let Ok(after) = record.apply(document, &self.store.rules) else {
            let mut fields = record
                .updates
                .iter()
                .map(|update| (update, &table[update.row]));
            let at_fault = fields.find(|(update, field)| {
                (field.read(document)).and_then(|old| field.merge(old, update)) == Err(Conflict)
            });
            let name = at_fault.map_or(BY_SOURCE.as_str(), |(_, field)| field.path.as_str());
            let why = || format!(": the rule of {name} cannot use its stored value");
            return self.changes.refused.add(&record.key, why);
        };
        for &Update { row, .. } in &record.updates {
            let (old, Some(new)) = (table[row].value(document), table[row].value(&after)) else {
                continue;
            };
            let is_value = |value: &RawBsonRef| {
                let is_empty = value.as_array().is_some_and(|list| list.is_empty());
                !is_empty && !table[row].is_gap(Some(*value))
            };
            let changes = &mut self.changes.fields[row];
            match old.filter(is_value) {
                None if is_value(&new) => changes
                    .filled
                    .add(&record.key, || format!(": {}", shown(new))),
                Some(old) if Ordered(old) != Ordered(new) => {
                    let both = || format!(": {} -> {}", shown(old), shown(new));
                    changes.changed.add(&record.key, both);
                }
                _ => {}
            }
        }
    }
}

fn shown(value: RawBsonRef) -> String {
    match value {
        RawBsonRef::Array(list) if list.as_bytes().len() > 4 * MAX_SAMPLE_BYTES => {
            format!("a list of {}", list.into_iter().count())
        }
        RawBsonRef::Document(fields) if fields.as_bytes().len() > 1 << 20 => {
            "a large object".into()
        }
        _ => {
            let json = store::to_json(Bson::try_from(value).unwrap_or_default());
            text::excerpt(&json.to_string(), MAX_SAMPLE_BYTES)
        }
    }
}
