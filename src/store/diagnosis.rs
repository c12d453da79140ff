//! What can lose records, and what can never work: the table behind `check` and the start of `run`.

use itertools::Itertools;
use mongodb::options::Acknowledgment;

use super::Store;
use super::facts::{Facts, Kind};
use crate::finding::Finding;
use crate::mongo::{Error, Index, Topology, unique_index_name};

const CHECKS: [fn(&Facts) -> Option<Finding>; 9] = [
    server,
    version,
    write_concern,
    kind,
    shard_key,
    index_name,
    other_unique_indexes,
    expiring_index,
    validator,
];

impl Store {
    /// Fails only if the server cannot be asked.
    pub async fn diagnose(&self) -> Result<Vec<Finding>, Error> {
        let facts = self.facts().await?;
        Ok(CHECKS.iter().filter_map(|check| check(&facts)).collect())
    }

    /// Separate from `diagnose`, because it needs no server.
    pub fn diagnose_url(&self) -> Option<Finding> {
        let names = self.mongo.config.ignored_options().join(", ");
        let detail = format!("these options are ignored: {names}");
        let remedy = "remove them from mongo.url, or fix their names or values";
        (!names.is_empty()).then(|| Finding::warn("mongo.url", detail, remedy))
    }
}

impl Facts<'_> {
    fn lacks_unique_index(&self) -> bool {
        !self.indexes.iter().any(|index| index.guards(self.key))
    }

    fn index_names(&self, is_meant: impl Fn(&&Index) -> bool) -> Option<String> {
        let mut names = self.indexes.iter().filter(is_meant).map(|i| &i.name);
        Some(names.join(", ")).filter(|names| !names.is_empty())
    }
}

fn server(facts: &Facts) -> Option<Finding> {
    let detail = format!("reached, {:?}", facts.topology);
    Some(Finding::ok("mongodb", detail))
}

fn version(facts: &Facts) -> Option<Finding> {
    Some(Finding::of_version(
        "mongodb version",
        &facts.version,
        [6, 0],
        8,
    ))
}

fn write_concern(facts: &Facts) -> Option<Finding> {
    const CHECK: &str = "write concern";
    const REMEDY: &str = "remove w and journal from mongo.url";
    let concern = &facts.config.write_concern;
    let is_standalone = facts.topology == Topology::Standalone;
    let is_majority = facts.config.writes_to_majority();
    Some(
        if is_standalone && !is_majority && concern.w != Some(Acknowledgment::Nodes(1)) {
            Finding::fail(
                CHECK,
                "a standalone server cannot meet the w in mongo.url",
                REMEDY,
            )
        } else if (is_majority || is_standalone) && concern.journal == Some(true) {
            Finding::ok(CHECK, "durable")
        } else {
            let detail = "not durable: a crash or a failover can lose acked records";
            Finding::warn(CHECK, detail, REMEDY)
        },
    )
}

fn kind(facts: &Facts) -> Option<Finding> {
    const CHECK: &str = "collection";
    const REMEDY: &str = "set mongo.collection to an ordinary collection, or to a new name";
    let name = &facts.config.collection;
    Some(match &facts.kind {
        Ok(Kind::Ordinary) => return None,
        Ok(Kind::View) => Finding::fail(
            CHECK,
            format!("{name} is a view, which cannot be written"),
            REMEDY,
        ),
        Ok(Kind::TimeSeries) => {
            let detail =
                format!("{name} is a time-series collection, which cannot have a unique index");
            Finding::fail(CHECK, detail, REMEDY)
        }
        Ok(Kind::Capped) => Finding::warn(
            CHECK,
            format!("{name} is capped, so MongoDB deletes the oldest companies to make room"),
            "copy it to an ordinary collection with $out, and set mongo.collection to that",
        ),
        Err(error) => Finding::warn(
            CHECK,
            format!("could not check whether {name} is capped, a view or a time series: {error}"),
            "make sure that it is an ordinary collection",
        ),
    })
}

/// A unique index must start with the shard key's fields.
fn shard_key(facts: &Facts) -> Option<Finding> {
    const CHECK: &str = "shard key";
    if !facts.lacks_unique_index() {
        return None;
    }
    let good = format!("{{{}: \"hashed\"}}", facts.key.first()?);
    match &facts.shard_key {
        Ok(None) => None,
        Ok(Some(shard_key)) if shard_key.keys().eq(facts.key.iter().take(shard_key.len())) => None,
        Ok(Some(shard_key)) => Some(Finding::fail(
            CHECK,
            format!(
                "the shard key {shard_key} forbids a unique index on {}",
                facts.key.join(", ")
            ),
            format!("reshard the collection on {good}"),
        )),
        Err(error) => Some(Finding::warn(
            CHECK,
            format!("could not check that it allows the unique index: {error}"),
            format!("if the collection is sharded, make sure that it is on {good}"),
        )),
    }
}

fn index_name(facts: &Facts) -> Option<Finding> {
    let name = unique_index_name(facts.key);
    let is_taken = facts.indexes.iter().any(|index| index.name == name);
    (is_taken && facts.lacks_unique_index()).then(|| {
        Finding::fail(
            "unique index",
            format!("an index called {name} exists, but does not keep every key unique"),
            "drop it, and create it under another name if it is needed",
        )
    })
}

fn other_unique_indexes(facts: &Facts) -> Option<Finding> {
    let names = facts.index_names(|i| i.unique && !i.is_on(facts.key) && !i.is_on(&["_id"]))?;
    Some(Finding::warn(
        "other unique index",
        format!("records that collide in {names} are rejected"),
        "drop it if that is not meant",
    ))
}

fn expiring_index(facts: &Facts) -> Option<Finding> {
    let names = facts.index_names(|index| index.expiring)?;
    Some(Finding::warn(
        "TTL index",
        format!("MongoDB deletes the companies that expire by {names}"),
        "drop it if that is not meant",
    ))
}

fn validator(facts: &Facts) -> Option<Finding> {
    let fields = facts.forbidden.join(", ");
    (!fields.is_empty()).then(|| {
        Finding::fail(
            "validator",
            format!("the collection's validator forbids {fields}, so records would be refused"),
            "allow each with collMod: a stamp as a date, a list as an array, and by_source and extra as objects; \
             or set record.extra = false to drop the fields that have no rule",
        )
    })
}
