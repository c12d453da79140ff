//! The company collection.

mod batch;
mod check;
mod classify;
mod collection;
mod diagnosis;
mod facts;
mod json;
mod lookup;
mod patch;
mod plan;
mod probe;
mod read;
mod upsert;
mod validator;

use mongodb::bson::{Bson, Document, doc};

pub use batch::{Batch, Outcome, Report, Rest, Run, RunReport, Statements};
pub use classify::{Class, Failure, is_outage, is_overload};
pub use collection::{CollectionInfo, INSPECT_DEADLINE, Obstacle};
pub use json::{Json, to_json};
pub use lookup::stored_forms;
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
        let any_of = |(index, field): (usize, &String)| {
            let parts: Vec<_> = keys.clone().filter_map(|key| key.get(index)).collect();
            (field.clone(), doc! {"$in": parts}.into())
        };
        self.rules.key.iter().enumerate().map(any_of).collect()
    }
}
