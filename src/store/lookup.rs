//! Looks companies up by an identifier, or by the spellings of a name.

use itertools::Itertools;
use mongodb::bson::{Bson, Document, RawDocument, RawDocumentBuf, Regex, doc};

use super::Store;
use crate::merge::identity::{self, Found, Lookup, MAX_HOLDERS};
use crate::merge::{Key, NAME};
use crate::mongo::{DefaultCollation, Error, WRITE_DEADLINE};

/// With this many, neither a command nor its reply reaches 16 MB.
const MAX_LOOKUPS: usize = 500;

impl Store {
    pub async fn look_up(
        &self,
        lookups: &[Lookup],
        collation: DefaultCollation,
    ) -> Result<Found, Error> {
        let (mut names, mut identifiers) = (Vec::new(), Vec::new());
        for lookup in lookups.iter().unique() {
            match lookup {
                Lookup::Spellings(key) => names.push(key),
                Lookup::Identifier(row, value) => identifiers.push((*row, value.as_str())),
            }
        }
        let mut found = Found::new();
        for keys in names.chunks(MAX_LOOKUPS) {
            let reply = self.ask(self.by_spellings(keys)?, collation).await?;
            for company in documents(&reply)? {
                if let Some(key) = self.key_in(company) {
                    let lookup = Lookup::Spellings(identity::folded(&key, &self.rules));
                    found.entry(lookup).or_default().push(key);
                }
            }
        }
        for (row, values) in identifiers.into_iter().into_group_map() {
            for values in values.chunks(MAX_LOOKUPS) {
                let reply = self.ask(self.by_identifier(row, values), collation).await?;
                for group in documents(&reply)? {
                    let holders = group.get_array("holders")?.into_iter().flatten();
                    let keys = holders.filter_map(|holder| self.key_in(holder.as_document()?));
                    found.insert(
                        Lookup::Identifier(row, group.get_str("_id")?.into()),
                        keys.collect(),
                    );
                }
            }
        }
        Ok(found)
    }

    async fn ask(
        &self,
        command: Document,
        collation: DefaultCollation,
    ) -> Result<RawDocumentBuf, Error> {
        let command = RawDocumentBuf::try_from(collation.make_simple(command))?;
        self.mongo.send(command, WRITE_DEADLINE).await
    }

    /// The unique index alone answers it.
    fn by_spellings(&self, keys: &[&Key]) -> Result<Document, Error> {
        let mut names = Vec::new();
        for key in keys {
            let name = &key[self.rules.name_index()];
            match identity::spellings(name) {
                Some(all) => names.extend(all.into_iter().map(Bson::from)),
                None => names.push(in_any_width(name)?.into()),
            }
        }
        let mut filter = self.keys_filter(keys.iter().copied());
        filter.insert(NAME, doc! {"$in": names});
        let mut projection: Document = self
            .rules
            .key
            .iter()
            .map(|part| (part.clone(), 1.into()))
            .collect();
        projection.insert("_id", 0);
        Ok(doc! {
            "find": self.name(),
            "filter": filter,
            "projection": projection,
            "batchSize": i32::MAX,
            "singleBatch": true,
        })
    }

    /// Grouped by the server, since any number of companies can share a value.
    fn by_identifier(&self, row: usize, values: &[&str]) -> Document {
        let path = self.rules.table[row].path.as_str();
        let wanted =
            doc! {"$in": values.iter().flat_map(|value| stored_forms(value)).collect_vec()};
        let key: Document = self
            .rules
            .key
            .iter()
            .map(|part| (part.clone(), format!("${part}").into()))
            .collect();
        doc! {
            "aggregate": self.name(),
            "pipeline": [
                {"$match": {path: &wanted}},
                {"$project": {"_id": 0, "value": format!("${path}"), "key": key}},
                {"$unwind": "$value"},
                {"$match": {"value": &wanted, "$expr": {"$not": {"$isArray": "$value"}}}},
                {"$group": {
                    "_id": {"$toString": "$value"},
                    "holders": {"$firstN": {"input": "$key", "n": MAX_HOLDERS as i32}},
                }},
            ],
            "cursor": {"batchSize": i32::MAX},
        }
    }

    pub fn key_in(&self, company: &RawDocument) -> Option<Key> {
        let part = |name: &String| company.get_str(name).ok().map(String::from);
        self.rules.key.iter().map(part).collect()
    }
}

/// Sites send a code as text or as a number.
pub fn stored_forms(value: &str) -> impl Iterator<Item = Bson> + use<> {
    let number = value
        .parse::<i64>()
        .ok()
        .filter(|number| number.to_string() == value);
    [value.into()].into_iter().chain(number.map(Bson::from))
}

fn documents(reply: &RawDocument) -> Result<impl Iterator<Item = &RawDocument>, Error> {
    let batch = reply.get_document("cursor")?.get_array("firstBatch")?;
    Ok(batch
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.as_document()))
}

fn in_any_width(name: &str) -> Result<Regex, Error> {
    let part = |character: char| match identity::widths(character) {
        Some([half, full]) => format!("[{half}{full}]"),
        None => regex::escape(character.encode_utf8(&mut [0; 4])),
    };
    Ok(Regex {
        pattern: format!("^{}$", name.chars().map(part).join("")).try_into()?,
        options: String::new().try_into()?,
    })
}
