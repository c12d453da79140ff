//! The company collection.

mod batch;
mod check;
mod classify;
mod collection;
mod diagnosis;
mod facts;
mod patch;
mod plan;
mod probe;
mod read;
mod upsert;
mod validator;

use mongodb::bson::{Bson, Document, doc};
use serde_json::{Value, json};

pub use batch::{Batch, Outcome, Report, Rest, Run, RunReport, Statements};
pub use classify::{Class, Failure, is_outage, is_overload};
pub use collection::{CollectionInfo, Obstacle};
pub use read::{Read, SIZE};

use crate::merge::{Key, Rules};
use crate::mongo::{DefaultCollation, Error, Mongo, MongoConfig, WRITE_DEADLINE};

/// Reads and writes the company collection.
///
/// It keeps nothing between calls and waits out no fault. Every write is atomic, and applies only
/// if it is still right. It does not order the writes of separate calls.
pub struct Store {
    pub mongo: Mongo,
    pub rules: Rules,
}

impl Store {
    pub fn new(config: MongoConfig, rules: Rules) -> Self {
        let mongo = Mongo::new(config);
        Self { mongo, rules }
    }

    pub fn name(&self) -> &str {
        &self.mongo.config.collection
    }

    /// From the collection's metadata, so it takes no time at any size.
    pub async fn count(&self) -> Result<u64, Error> {
        let reply = self
            .mongo
            .run(doc! {"count": self.name()}, WRITE_DEADLINE)
            .await?;
        Ok(mongodb::bson::deserialize_from_bson(
            reply.get("n").cloned().unwrap_or_default(),
        )?)
    }

    pub async fn find(&self, key: &[String]) -> Result<Option<Value>, Error> {
        let command = doc! {"find": self.name(), "filter": self.key_filter(key), "limit": 1};
        let command = self.default_collation().await?.make_simple(command);
        let found = self.mongo.list(command, WRITE_DEADLINE).await?.pop();
        Ok(found.map(|document| to_json(document.into())))
    }

    pub async fn default_collation(&self) -> Result<DefaultCollation, Error> {
        self.mongo
            .default_collation(self.name(), WRITE_DEADLINE)
            .await
    }

    pub fn key_filter(&self, key: &[String]) -> Document {
        let parts = key.iter().map(Bson::from);
        self.rules.key.iter().cloned().zip(parts).collect()
    }

    /// Matches at least the documents with these keys; with a compound key, perhaps others too.
    pub fn keys_filter<'a>(&self, keys: impl Iterator<Item = &'a Key> + Clone) -> Document {
        let any_of = |(place, field): (usize, &String)| {
            let parts: Vec<_> = keys.clone().filter_map(|key| key.get(place)).collect();
            (field.clone(), doc! {"$in": parts}.into())
        };
        self.rules.key.iter().enumerate().map(any_of).collect()
    }
}

/// Extended JSON, with dates that a person can read. A subdocument that would pass for a date or
/// another type is wrapped in `$literal`.
pub fn to_json(value: Bson) -> Value {
    match value {
        Bson::Document(fields) => {
            let marks = [
                "$date",
                "$oid",
                "$numberInt",
                "$numberLong",
                "$numberDouble",
                "$numberDecimal",
            ];
            let is_look_alike = marks.iter().any(|mark| fields.contains_key(mark));
            let fields: Value = fields.into_iter().map(|(f, v)| (f, to_json(v))).collect();
            if is_look_alike {
                json!({"$literal": fields})
            } else {
                fields
            }
        }
        Bson::Array(entries) => entries.into_iter().map(to_json).collect(),
        Bson::DateTime(time) if let Ok(text) = time.try_to_rfc3339_string() => {
            json!({"$date": text})
        }
        other => serde_json::to_value(other).unwrap_or_default(),
    }
}
