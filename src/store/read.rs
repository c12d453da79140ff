//! Reads the documents that records will merge into.

use foldhash::{HashMap, HashMapExt};
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};

use super::Store;
use crate::merge::Key;
use crate::mongo::{DefaultCollation, Error, WRITE_DEADLINE, has_cluster_time};

/// Where a projection puts the size of the whole document.
pub const SIZE: &CStr = cstr!("company-worker size");

pub struct Read {
    pub concern: RawDocumentBuf,
    pub collation: DefaultCollation,
    /// A reply ends at 16 MB, so a plain read can miss a document. An exact one asks again until no
    /// further document turns up, and gives each its `SIZE`.
    pub is_exact: bool,
}

impl Store {
    /// Shows `visit` the index of each key and its document, for as long as it returns `true`.
    /// Returns whether the replies rule out a standalone server.
    pub async fn read(
        &self,
        keys: &[&Key],
        how: &Read,
        mut visit: impl FnMut(usize, Option<&RawDocument>) -> bool,
    ) -> Result<bool, Error> {
        let mut unread: Vec<usize> = (0..keys.len()).collect();
        let mut is_replicated = true;
        while !unread.is_empty() {
            let command = self.find_command(unread.iter().map(|&index| keys[index]), how);
            let reply = self.mongo.send(command, WRITE_DEADLINE).await?;
            is_replicated &= has_cluster_time(&reply);
            let documents = self.documents_in(&reply, unread.len())?;
            let mut parts = Vec::new();
            let mut found = Vec::with_capacity(unread.len());
            for &index in &unread {
                parts.clear();
                parts.extend(keys[index].iter().map(String::as_str));
                found.push((index, documents.get(&parts).copied()));
            }
            let may_be_cut = how.is_exact && found.iter().any(|(_, document)| document.is_some());
            unread.clear();
            for (index, document) in found {
                if document.is_none() && may_be_cut {
                    unread.push(index);
                } else if !visit(index, document) {
                    return Ok(is_replicated);
                }
            }
        }
        Ok(is_replicated)
    }

    fn find_command<'k>(
        &self,
        keys: impl Iterator<Item = &'k Key> + Clone,
        how: &Read,
    ) -> RawDocumentBuf {
        let rules = &self.rules;
        let mut filter = RawDocumentBuf::new();
        if how.is_exact && rules.key.len() > 1 {
            // `$in` also matches other mixes of the parts, which could fill the reply.
            let each: RawArrayBuf = keys.map(|key| rules.key_filter(key)).collect();
            filter.append(cstr!("$or"), each);
        } else {
            for (index, name) in rules.key_names.iter().enumerate() {
                let parts: RawArrayBuf = keys.clone().map(|key| key[index].as_str()).collect();
                filter.append(name, rawdoc! {"$in": parts});
            }
        }
        let mut projection: RawDocumentBuf =
            rules.top_level_names().map(|name| (name, 1)).collect();
        if how.is_exact {
            projection.append(SIZE, rawdoc! {"$bsonSize": "$$ROOT"});
        }
        how.collation.make_raw_simple(rawdoc! {
            "find": self.name(),
            "filter": filter,
            "projection": projection,
            "batchSize": i32::MAX,
            "singleBatch": true,
            "readConcern": how.concern.clone(),
        })
    }

    fn documents_in<'r>(
        &self,
        reply: &'r RawDocument,
        expected: usize,
    ) -> Result<HashMap<Vec<&'r str>, &'r RawDocument>, Error> {
        let mut documents = HashMap::with_capacity(expected);
        for entry in reply.get_document("cursor")?.get_array("firstBatch")? {
            let Some(document) = entry?.as_document() else {
                continue;
            };
            let parts = self
                .rules
                .key
                .iter()
                .map(|name| document.get_str(name).ok());
            if let Some(key) = parts.collect() {
                documents.insert(key, document);
            }
        }
        Ok(documents)
    }
}
