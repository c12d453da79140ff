//! Finds the company that a person means.

use std::pin::pin;

use anyhow::bail;
use futures_util::{StreamExt, TryStreamExt};
use itertools::Itertools;
use mongodb::bson::doc;

use super::repair::scan;
use crate::merge::{ABBS, FORMER_NAMES, Key, NAME, Record, identity};
use crate::store::{Store, stored_forms};

/// A larger collection takes too long to search by a field with no index.
const MAX_SCANNED: u64 = 200_000;
const MAX_LISTED: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum By {
    /// The name, or else a former one.
    Names,
    /// Or else an identifier or a short name.
    Anything,
}

#[derive(Default)]
pub struct Matches {
    pub keys: Vec<Key>,
    /// The fields that were not searched, for lack of an index.
    pub unsearched: Vec<String>,
}

/// `given` has a value for each field of the key, in which that for the name is searched for.
pub async fn find(store: &Store, given: &[String], by: By) -> anyhow::Result<Matches> {
    let rules = &store.rules;
    let key: Key = given
        .iter()
        .map(|part| rules.clean_key_part(part))
        .collect();
    let mut matches = Matches::default();
    matches.keys.extend(stored_key(store, &key).await?);
    if !matches.keys.is_empty() {
        return Ok(matches);
    }
    let text = &key[rules.name_index()];
    let spellings = identity::spellings(text).unwrap_or(vec![text.clone()]);
    let mut searches = vec![(
        FORMER_NAMES.as_str(),
        spellings.into_iter().map_into().collect_vec(),
    )];
    if by == By::Anything {
        for field in rules.identifier_fields() {
            let extracted = field
                .extract
                .as_ref()
                .and_then(|extract| extract.captures(text)?.get(1));
            let values = [text.as_str()]
                .into_iter()
                .chain(extracted.map(|group| group.as_str()));
            searches.push((field.path.as_str(), values.flat_map(stored_forms).collect()));
        }
        searches.push((ABBS, vec![text.into()]));
    }
    let (indexes, is_small) = (
        store.indexes().await.unwrap_or_default(),
        store.count().await? <= MAX_SCANNED,
    );
    for (path, values) in searches {
        if !is_small && !indexes.iter().any(|index| index.serves(path)) {
            matches.unsearched.push(path.into());
            continue;
        }
        let mut filter = store.key_filter(&key);
        filter.remove(NAME);
        filter.insert(path, doc! {"$in": values});
        let found = scan::projected(store, filter, rules.key.iter().cloned()).await?;
        let mut found = pin!(found.take(MAX_LISTED + 1));
        while let Some((company, _)) = found.try_next().await? {
            matches.keys.extend(
                store
                    .key_in(&company)
                    .filter(|key| !matches.keys.contains(key)),
            );
        }
    }
    Ok(matches)
}

/// The key as it is stored, whatever the width of its brackets.
async fn stored_key(store: &Store, key: &Key) -> anyhow::Result<Option<Key>> {
    let record = Record {
        key: key.clone(),
        ..Record::default()
    };
    let lookups = record.lookups(&store.rules);
    let found = store
        .look_up(&lookups, store.default_collation().await?)
        .await?;
    let key = record.company(&lookups, &found, &store.rules)?;
    let names = store.rules.key.iter().cloned();
    let mut stored = pin!(scan::projected(store, store.key_filter(&key), names).await?);
    Ok(stored.try_next().await?.map(|_| key))
}

impl Matches {
    /// Several are an error that lists them.
    pub fn one(&self) -> anyhow::Result<Option<&Key>> {
        if self.keys.len() > 1 {
            let names = self
                .keys
                .iter()
                .take(MAX_LISTED)
                .map(|key| format!("{:?}", key.join(", ")))
                .join(", ");
            let more = if self.keys.len() > MAX_LISTED {
                " and more"
            } else {
                ""
            };
            bail!("several companies match: {names}{more}");
        }
        Ok(self.keys.first())
    }

    pub fn advice(&self, collection: &str) -> Option<String> {
        let command =
            |path| format!("db.getCollection({collection:?}).createIndex({{{path:?}: 1}})");
        let commands = self.unsearched.iter().map(command).join("; ");
        let paths = self.unsearched.join(" or ");
        (!paths.is_empty()).then(|| {
            format!("not searched by {paths}, for lack of an index; build it with {commands}")
        })
    }
}
