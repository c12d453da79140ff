//! Makes sure that the collection can be written, and learns how.

use std::time::Duration;

use mongodb::bson::{Document, doc};

use super::Store;
use crate::mongo::{DUPLICATE_KEY, DefaultCollation, Error, Index, Topology, UNAUTHORIZED};

/// Short enough for readiness to follow a lost server within 15 s.
pub const INSPECT_DEADLINE: Duration = Duration::from_secs(7);
const BUILD_DEADLINE: Duration = Duration::from_hours(24);
/// CannotCreateIndex, InvalidOptions, IndexOptionsConflict, IndexKeySpecsConflict and
/// CommandNotSupportedOnView: asking again cannot help.
const BUILD_REFUSALS: [i32; 5] = [67, 72, 85, 86, 166];

/// What the write path must know about a collection that has its unique index.
#[derive(Clone)]
pub struct CollectionInfo {
    index: String,
    pub(super) topology: Topology,
    pub collation: DefaultCollation,
    /// The identifiers that have no index yet.
    pub unindexed: Vec<String>,
    /// A validator or another unique index may refuse a value.
    pub may_refuse: bool,
    /// So may a text or a geospatial index, though seldom.
    pub(super) has_special_index: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "duplicates prevent the unique index, such as {0}; see them with `company-worker dedupe` \
         and merge them with `company-worker dedupe --apply`"
    )]
    Duplicates(String),
    #[error(
        "the unique index {0} has a collation, so it can treat different names as one, while the \
         worker compares them exactly; drop that index and the worker builds its own"
    )]
    Collation(String),
    #[error(
        "the collection cannot have the unique index ({0}); remove that cause, or set \
         mongo.collection to another collection"
    )]
    IndexRefused(String),
    #[error(transparent)]
    Mongo(#[from] Error),
}

impl Store {
    /// `None` while the unique index is missing. Changes nothing.
    pub async fn inspect(&self) -> Result<Option<CollectionInfo>, Obstacle> {
        let key = &self.rules.key;
        let indexes = self.indexes().await?;
        if let Some(index) = indexes
            .iter()
            .find(|i| i.unique && i.collated && i.is_on(key))
        {
            return Err(Obstacle::Collation(index.name.clone()));
        }
        let guard = (self.mongo).guard_among(self.name(), &indexes, key, INSPECT_DEADLINE);
        let topology = self.mongo.topology(INSPECT_DEADLINE);
        let (guard, topology, has_validator) = tokio::join!(guard, topology, self.has_validator());
        let Some(index) = guard? else {
            return Ok(None);
        };
        Ok(Some(CollectionInfo {
            index: index.name.clone(),
            unindexed: self.unindexed_identifiers(&indexes).await?,
            topology: topology?,
            collation: DefaultCollation::among(&indexes),
            has_special_index: indexes.iter().any(|index| index.special),
            may_refuse: indexes.iter().any(|i| i.unique && !i.is_on(key)) || has_validator?,
        }))
    }

    pub(super) async fn unindexed_identifiers(
        &self,
        indexes: &[Index],
    ) -> Result<Vec<String>, Error> {
        let mut unindexed = Vec::new();
        for field in self.rules.identifier_fields() {
            match indexes
                .iter()
                .find(|index| index.serves(field.path.as_str()))
            {
                Some(index)
                    if self
                        .mongo
                        .is_built(self.name(), index, INSPECT_DEADLINE)
                        .await? => {}
                _ => unindexed.push(field.path.to_string()),
            }
        }
        Ok(unindexed)
    }

    pub async fn build_identifier_index(&self, path: &str) -> Result<(), Error> {
        let index = doc! {"key": {path: 1}, "name": format!("{path}_identifier"), "sparse": true};
        self.mongo
            .build_index(self.name(), index, BUILD_DEADLINE)
            .await
    }

    /// `false` too if the index or the whole collection has been dropped since it was inspected.
    pub(super) async fn index_has_entries(&self, info: &CollectionInfo) -> bool {
        let found = self
            .mongo
            .first_entry(self.name(), &info.index, INSPECT_DEADLINE)
            .await;
        found.is_ok_and(|entry| entry.is_some())
    }

    pub async fn indexes(&self) -> Result<Vec<Index>, Error> {
        self.mongo.indexes(self.name(), INSPECT_DEADLINE).await
    }

    async fn has_validator(&self) -> Result<bool, Error> {
        // Assuming a validator costs only speed.
        Ok((self.options().await?).is_none_or(|options| options.contains_key("validator")))
    }

    /// What the collection was created with. `None` if the user may not see that.
    pub(super) async fn options(&self) -> Result<Option<Document>, Error> {
        let command = doc! {"listCollections": 1, "filter": {"name": self.name()}};
        let entry = match self.mongo.list(command, INSPECT_DEADLINE).await {
            Err(error) if error.code() == Some(UNAUTHORIZED) => return Ok(None),
            entries => entries?.pop().unwrap_or_default(),
        };
        Ok(Some(
            entry.get_document("options").cloned().unwrap_or_default(),
        ))
    }

    pub async fn build_index(&self) -> Result<(), Obstacle> {
        match self
            .mongo
            .build_unique_index(self.name(), &self.rules.key, BUILD_DEADLINE)
            .await
        {
            Err(error) if error.code() == Some(DUPLICATE_KEY) => {
                let samples = self
                    .mongo
                    .sample_duplicates(self.name(), &self.rules.key)
                    .await
                    .ok()
                    .flatten();
                Err(Obstacle::Duplicates(samples.unwrap_or(error.to_string())))
            }
            Err(Error::Server { code, message }) if BUILD_REFUSALS.contains(&code) => {
                let cause = message.rsplit(":: caused by :: ").next();
                Err(Obstacle::IndexRefused(cause.unwrap_or_default().into()))
            }
            built => Ok(built?),
        }
    }
}
