//! Reads the documents that records will merge into.

use std::collections::HashMap;

use mongodb::bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};

use super::{CollectionInfo, Store};
use crate::mongo::{Error, WRITE_DEADLINE};
use crate::record::{Key, Rules};

impl Store {
    /// A document that does not fit the one reply is taken for absent, and gets an upsert later.
    pub(super) async fn read(
        &self,
        keys: Vec<&Key>,
        info: &CollectionInfo,
    ) -> Result<RawDocumentBuf, Error> {
        let rules = &self.rules;
        let any_of = |(part, name)| {
            let parts = keys.iter().filter_map(|key| key.get(part));
            let parts: RawArrayBuf = parts.map(String::as_str).collect();
            (name, rawdoc! {"$in": parts})
        };
        let filter: RawDocumentBuf = rules.key_names.iter().enumerate().map(any_of).collect();
        let projection: RawDocumentBuf = rules.top_level_names().map(|name| (name, 1)).collect();
        let majority = self.mongo.config.writes_to_majority();
        let command = rawdoc! {
            "find": self.name(),
            "filter": filter,
            "projection": projection,
            "batchSize": i32::MAX,
            "singleBatch": true,
            "readConcern": {"level": if majority { "majority" } else { "local" }},
        };
        let command = info.with_simple_collation(command);
        self.mongo.send(command, WRITE_DEADLINE).await
    }
}

/// The documents in the reply to a read.
pub struct Documents<'r>(HashMap<Vec<&'r str>, &'r RawDocument>);

impl<'r> Documents<'r> {
    pub fn new(reply: &'r RawDocument, rules: &Rules) -> Self {
        let found = reply
            .get_document("cursor")
            .and_then(|cursor| cursor.get_array("firstBatch"));
        let keyed = |document: &'r RawDocument| {
            let parts = rules.key.iter().map(|field| document.get_str(field).ok());
            Some((parts.collect::<Option<_>>()?, document))
        };
        let found = found.into_iter().flatten().flatten();
        Self(
            found
                .filter_map(|entry| keyed(entry.as_document()?))
                .collect(),
        )
    }

    pub fn get(&self, key: &Key) -> Option<&'r RawDocument> {
        let parts: Vec<_> = key.iter().map(String::as_str).collect();
        let documents: &HashMap<Vec<&str>, &'r RawDocument> = &self.0;
        documents.get(&parts).copied()
    }
}
