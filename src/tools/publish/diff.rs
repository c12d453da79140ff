//! `publish --diff`: compares records with the stored documents, a batch at a time.
//!
//! Each record is compared with the document as it is now, and not as earlier records would leave
//! it, since that would take memory for each company.

use mongodb::bson::{DateTime, RawBsonRef, RawDocument, rawdoc};

use crate::merge::document::size;
use crate::merge::time::is_ahead;
use crate::merge::{Arrival, Key, Record, Rules, merge};
use crate::store::{Read, Store};
use crate::text;
use crate::tools::repair::brief;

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
    /// Records with no name, whose identifier no stored company has, or several.
    pub unmatched: Cases,
    /// In the order of `Rules::table`, and then all of `extra` as one.
    pub fields: Vec<FieldChanges>,
}

pub struct Diff {
    store: Store,
    how: Read,
    batch: Vec<Record>,
    weight: usize,
    changes: Changes,
}

impl Diff {
    pub async fn new(store: Store) -> anyhow::Result<Self> {
        Ok(Self {
            how: Read {
                concern: rawdoc! {"level": "local"},
                collation: store.default_collation().await?,
                is_exact: true,
            },
            batch: Vec::new(),
            weight: 0,
            changes: Changes {
                fields: vec![FieldChanges::default(); store.rules.table.len() + 1],
                ..Changes::default()
            },
            store,
        })
    }

    pub async fn push(&mut self, mut record: Record) -> anyhow::Result<()> {
        let time = DateTime::now();
        record
            .observed_at
            .take_if(|observed| is_ahead(*observed, time));
        record.arrival = Some(Arrival {
            time,
            is_by_worker: true,
            is_shared: false,
        });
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

    async fn flush(&mut self) -> anyhow::Result<()> {
        let rules = &self.store.rules;
        let lookups = Vec::from_iter(self.batch.iter().flat_map(|record| record.lookups(rules)));
        let found = self.store.look_up(&lookups, self.how.collation).await?;
        let mut batch = Vec::new();
        for record in self.batch.drain(..) {
            match record.company(&record.lookups(rules), &found, rules) {
                Ok(key) => batch.push(Record { key, ..record }),
                Err(why) => self.changes.unmatched.add(&Key::default(), || why.detail),
            }
        }
        self.weight = 0;
        let keys: Vec<&Key> = batch.iter().map(|record| &record.key).collect();
        let compare = |index, stored: Option<&RawDocument>| {
            self.changes.add(&batch[index], stored, &self.store.rules);
            true
        };
        self.store.read(&keys, &self.how, compare).await?;
        Ok(())
    }
}

impl Changes {
    fn add(&mut self, record: &Record, stored: Option<&RawDocument>, rules: &Rules) {
        let Some(before) = stored.map(|stored| rules.view(stored)) else {
            return self.new.add(&record.key, String::new);
        };
        let after = match merge(&before, &[record], rules, DateTime::now()) {
            Ok(merged) => merged.edits.apply(&before),
            Err(conflict) => {
                let why = || {
                    format!(
                        ": the rule of {} cannot use its stored value",
                        conflict.path
                    )
                };
                return self.refused.add(&record.key, why);
            }
        };
        let after = rules.view(&after);
        for (field, _) in record.values(rules) {
            let changes = &mut self.fields[field.row];
            let (old, new) = (
                field.value(&before),
                field.value(&after).unwrap_or(RawBsonRef::Null),
            );
            match old.filter(|_| field.has_entries(old)) {
                None if field.has_entries(Some(new)) => {
                    changes
                        .filled
                        .add(&record.key, || format!(": {}", sample(new)));
                }
                Some(old) if field.differs(&before, &after) => {
                    changes.changed.add(&record.key, || {
                        format!(": {} -> {}", sample(old), sample(new))
                    });
                }
                _ => {}
            }
        }
    }
}

fn sample(value: RawBsonRef) -> String {
    match value {
        RawBsonRef::Array(list) if size(value) > 4 * MAX_SAMPLE_BYTES => {
            format!("a list of {}", list.into_iter().count())
        }
        _ => text::excerpt(&brief(value).to_string(), MAX_SAMPLE_BYTES),
    }
}
