//! Finds what keeps a collection from holding locks.

use mongodb::bson::doc;

use super::{DEADLINE, Error, KEY, Locks, USE_ANOTHER};
use crate::finding::Finding;
use crate::mongo::{self, Index, UNAUTHORIZED};

const CHECK: &str = "locks collection";

impl Locks {
    /// At most a warning, because ingest works without locks. Writes nothing.
    pub async fn diagnose(&self) -> Option<Finding> {
        let name = self.collection_name();
        match self.find_obstacle().await {
            Ok(obstacle) => obstacle.map(|what| {
                let detail = format!("{name} has {what}, which can break every lock");
                Finding::warn(CHECK, detail, USE_ANOTHER)
            }),
            Err(error) if error.code() == Some(UNAUTHORIZED) => Some(Finding::warn(
                CHECK,
                format!("could not check {name}, because the user may not read it"),
                "locks, `dedupe --apply` and `dead replay` need find, insert, update, listIndexes and createIndex on it",
            )),
            Err(error @ mongo::Error::Server { .. }) => {
                let detail = format!("could not check {name}: {error}");
                Some(Finding::warn(CHECK, detail, USE_ANOTHER))
            }
            // The store's diagnosis reports a server that cannot be reached.
            Err(_) => None,
        }
    }

    pub(super) async fn find_obstacle(&self) -> Result<Option<String>, mongo::Error> {
        let indexes = self.mongo.indexes(self.collection_name(), DEADLINE).await?;
        let is_foreign = |i: &&Index| i.unique && !i.is_on(&KEY) && !i.is_on(&["_id"]);
        Ok(if self.has_foreign_documents().await? {
            Some("documents of another program".into())
        } else if let Some(index) = indexes.iter().find(|index| index.expiring) {
            Some(format!("the TTL index {}", index.name))
        } else {
            let foreign = indexes.iter().find(is_foreign);
            foreign.map(|index| format!("the unique index {}", index.name))
        })
    }

    async fn has_foreign_documents(&self) -> Result<bool, mongo::Error> {
        let ours = doc! {"name": {"$type": "string"}, "locked": {"$exists": true}};
        let command = doc! {
            "find": self.collection_name(),
            "filter": {"$nor": [ours]},
            "projection": {"_id": 1},
            "limit": 1,
        };
        Ok(!self.mongo.list(command, DEADLINE).await?.is_empty())
    }

    /// The error to report when building the unique index fails on a duplicate key.
    pub(super) async fn explain_duplicates(&self) -> Result<Error, mongo::Error> {
        // Do not advise `lock break` for another program's documents: it could not name them, or
        // would delete them.
        if self.has_foreign_documents().await? {
            return Ok(Error::Foreign("documents"));
        }
        let names = self.mongo.sample_duplicates(self.collection_name(), &KEY);
        Ok(Error::Duplicates(names.await?.unwrap_or_default()))
    }
}
