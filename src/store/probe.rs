//! Writes that match nothing. They need a primary, permission and the write concern.

use mongodb::bson::oid::ObjectId;
use mongodb::bson::{Bson, bson, doc};

use super::Store;
use super::collection::INSPECT_DEADLINE;
use crate::merge::Key;
use crate::mongo::{Error, Verb};

/// BadValue, FailedToParse, TypeMismatch, CommandNotSupported, NotImplemented, and Amazon
/// DocumentDB's code for a feature that it lacks.
const UNSUPPORTED: [i32; 6] = [2, 9, 14, 115, 238, 303];

/// As an update operator. In a list, it is a pipeline.
fn change() -> Bson {
    bson!({"$set": {"probe": true}})
}

impl Store {
    /// Whether the server takes writes of the kind that the worker sends.
    pub async fn probe(&self) -> Result<(), Error> {
        // With the whole key in the filter, it goes to one shard.
        let key = [Key::from(vec![String::new(); self.rules.key.len()])];
        if let Err(error) = self.probe_keys(&key).await {
            let may_lack_pipelines = error.code().is_some_and(|c| UNSUPPORTED.contains(&c));
            if may_lack_pipelines && self.update_nothing(&key, change()).await.is_ok() {
                return Err(Error::Setup {
                    cause: format!("this server does not take updates with a pipeline ({error})"),
                    remedy: "use MongoDB 6.0 or later, since the guarded write needs such updates",
                });
            }
            return Err(error);
        }
        self.mongo.mark_healthy().await;
        Ok(())
    }

    /// Whether the collection takes writes on each shard that has one of these keys.
    pub async fn probe_keys(&self, keys: &[Key]) -> Result<(), Error> {
        self.update_nothing(keys, bson!([change()])).await
    }

    async fn update_nothing(&self, keys: &[Key], change: Bson) -> Result<(), Error> {
        let statement = |key: &Key| {
            let mut nothing = self.key_filter(key);
            nothing.insert("_id", ObjectId::new());
            doc! {"q": nothing, "u": &change}
        };
        let statements: Vec<_> = keys.iter().map(statement).collect();
        let written =
            (self.mongo).bulk_within(INSPECT_DEADLINE, Verb::Update, self.name(), statements);
        written.await?.without_errors().map(drop)
    }
}
