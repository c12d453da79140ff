//! Reads what the diagnosis needs to know about the server and the collection. Changes nothing.

use mongodb::bson::{Document, doc};

use super::collection::INSPECT_DEADLINE;
use super::{Store, validator};
use crate::mongo::{Error, Index, MongoConfig, Topology};

/// `Err` is the server's refusal to tell.
pub type Fact<T> = Result<T, Error>;

pub struct Facts<'a> {
    pub config: &'a MongoConfig,
    pub key: &'a [String],
    pub topology: Topology,
    pub version: String,
    /// Empty if they cannot be listed, which `Store::inspect` reports.
    pub indexes: Vec<Index>,
    pub kind: Fact<Kind>,
    pub shard_key: Fact<Option<Document>>,
    /// The fields that the worker writes, and that the validator can be seen to refuse.
    pub forbidden: Vec<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// An ordinary collection, or one that does not exist yet.
    Ordinary,
    Capped,
    View,
    TimeSeries,
}

/// A server that is down ends the diagnosis, while one that refuses a question does not.
fn fact<T>(answer: Result<T, Error>) -> Result<Fact<T>, Error> {
    match answer {
        Ok(_) | Err(Error::Server { .. }) => Ok(answer),
        Err(error) => Err(error),
    }
}

impl Store {
    pub(super) async fn facts(&self) -> Result<Facts<'_>, Error> {
        let topology = self.mongo.topology(INSPECT_DEADLINE).await?;
        let build = self.mongo.run(doc! {"buildInfo": 1}, INSPECT_DEADLINE);
        // Asked together, since each answer takes a round trip.
        let (build, indexes, kind, options) =
            tokio::join!(build, self.indexes(), self.kind(), self.options());
        let options = fact(options)?.ok().flatten().unwrap_or_default();
        let build = fact(build)?.unwrap_or_default();
        Ok(Facts {
            config: &self.mongo.config,
            key: &self.rules.key,
            topology,
            version: build.get_str("version").unwrap_or_default().into(),
            indexes: fact(indexes)?.unwrap_or_default(),
            kind: fact(kind)?,
            forbidden: validator::forbidden(&options, &self.rules),
            shard_key: match topology {
                Topology::Sharded => fact(self.shard_key().await)?,
                _ => Ok(None),
            },
        })
    }

    /// Needs no privilege beyond `find`, unlike reading the collection's options.
    async fn kind(&self) -> Result<Kind, Error> {
        let command = doc! {
            "listCollections": 1,
            "filter": {"name": self.name()},
            "nameOnly": true,
            "authorizedCollections": true,
        };
        let entry = self.mongo.list(command, INSPECT_DEADLINE).await?.pop();
        Ok(match entry.as_ref().map(|entry| entry.get_str("type")) {
            Some(Ok("view")) => Kind::View,
            Some(Ok("timeseries")) => Kind::TimeSeries,
            Some(_) if self.is_capped().await? => Kind::Capped,
            _ => Kind::Ordinary,
        })
    }

    async fn is_capped(&self) -> Result<bool, Error> {
        if let Some(options) = self.options().await? {
            return Ok(options.get_bool("capped").unwrap_or_default());
        }
        // Only a capped collection can be tailed.
        let tail = doc! {"find": self.name(), "tailable": true};
        let command = doc! {"explain": tail, "verbosity": "queryPlanner"};
        match self.mongo.run(command, INSPECT_DEADLINE).await {
            Err(Error::Server { message, .. }) if message.contains("non capped") => Ok(false),
            explained => explained.map(|_| true),
        }
    }

    async fn shard_key(&self) -> Result<Option<Document>, Error> {
        let namespace = format!("{}.{}", self.mongo.config.database, self.name());
        // From 8.0, collections that are not sharded can be listed too.
        let filter = doc! {"_id": namespace, "unsplittable": {"$ne": true}};
        let command = doc! {"find": "collections", "filter": filter};
        let found = self.mongo.list_in("config", command, INSPECT_DEADLINE);
        let entry = found.await?.pop();
        Ok(entry.and_then(|entry| entry.get_document("key").ok().cloned()))
    }
}
