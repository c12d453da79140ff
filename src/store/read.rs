//! Reads the documents that records will merge into.

use std::collections::HashMap;

use mongodb::bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};

use super::{CollectionInfo, Store};
use crate::merge::{Key, Rules};
use crate::mongo::{Error, WRITE_DEADLINE};

/// Which state of the documents a read shows.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// One that is as durable as the worker's writes, and no older than the read.
    Durable,
    /// The newest, which a failover may take back.
    Latest,
}

impl Store {
    /// Documents that do not fit the one reply are left out.
    pub(super) async fn read(
        &self,
        keys: Vec<&Key>,
        view: View,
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
        let concern = match view == View::Durable && self.mongo.config.writes_to_majority() {
            true => self.mongo.current_majority(WRITE_DEADLINE).await?,
            false => rawdoc! {"level": "local"},
        };
        let command = rawdoc! {
            "find": self.name(),
            "filter": filter,
            "projection": projection,
            "batchSize": i32::MAX,
            "singleBatch": true,
            "readConcern": concern,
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
