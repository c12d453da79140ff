//! Finds and builds unique indexes, and keeps comparisons exact whatever the default collation.

use std::time::Duration;

use itertools::Itertools;
use mongodb::bson::raw::cstr;
use mongodb::bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};

use super::{Error, Mongo, Topology, WRITE_DEADLINE};

const BAD_VALUE: i32 = 2;
const NAMESPACE_NOT_FOUND: i32 = 26;

pub struct Index {
    pub name: String,
    pub fields: Vec<String>,
    pub unique: bool,
    pub collated: bool,
    /// It deletes documents after a time.
    pub expiring: bool,
    /// It is a text or a geospatial index.
    pub special: bool,
    partial: bool,
    hidden: bool,
}

impl Index {
    fn read(spec: &Document) -> Result<Self, Error> {
        Ok(Self {
            name: spec.get_str("name")?.into(),
            fields: spec.get_document("key")?.keys().cloned().collect(),
            unique: !matches!(spec.get("unique"), None | Some(Bson::Boolean(false))),
            collated: spec
                .get_document("collation")
                .is_ok_and(|collation| collation.get_str("locale").ok() != Some("simple")),
            expiring: spec.contains_key("expireAfterSeconds"),
            special: spec
                .get_document("key")?
                .values()
                .any(|kind| kind.as_str().is_some_and(|kind| kind != "hashed")),
            partial: spec.contains_key("partialFilterExpression"),
            hidden: spec.get_bool("hidden").unwrap_or(false),
        })
    }

    pub fn is_on(&self, fields: &[impl AsRef<str>]) -> bool {
        let has = |field: &str| self.fields.iter().any(|ours| ours == field);
        self.fields.len() == fields.len() && fields.iter().all(|field| has(field.as_ref()))
    }

    /// Whether, once built, it finds every document by an exact value of `field`.
    pub fn serves(&self, field: &str) -> bool {
        let is_limited = self.collated || self.partial || self.hidden || self.special;
        self.fields.first().is_some_and(|first| first == field) && !is_limited
    }

    /// Whether, once built, it allows only one document for each exact value of `fields`.
    pub fn guards(&self, fields: &[impl AsRef<str>]) -> bool {
        self.is_on(fields) && self.unique && !self.collated && !self.partial
    }
}

/// Not the default name, which an older index that is not unique may have.
pub fn unique_index_name(fields: &[impl AsRef<str>]) -> String {
    format!("{}_unique", fields.iter().map(AsRef::as_ref).join("_"))
}

impl Mongo {
    pub async fn default_collation(
        &self,
        collection: &str,
        deadline: Duration,
    ) -> Result<DefaultCollation, Error> {
        match self.indexes(collection, deadline).await {
            // A view, or a user who may only read. Naming the collation is right in any case.
            Err(Error::Server { .. }) => Ok(DefaultCollation::Other),
            indexes => Ok(DefaultCollation::among(&indexes?)),
        }
    }

    pub async fn indexes(&self, collection: &str, deadline: Duration) -> Result<Vec<Index>, Error> {
        let command = doc! {"listIndexes": collection};
        match self.list(command, deadline).await {
            Err(error) if error.code() == Some(NAMESPACE_NOT_FOUND) => Ok(Vec::new()),
            entries => entries?.iter().map(Index::read).collect(),
        }
    }

    /// The index that `guards` these fields, if there is one and its build has finished.
    pub async fn guard_among<'a>(
        &self,
        collection: &str,
        indexes: &'a [Index],
        fields: &[impl AsRef<str>],
        deadline: Duration,
    ) -> Result<Option<&'a Index>, Error> {
        // A hidden index cannot be hinted, so it is taken as built.
        let index = match indexes.iter().find(|index| index.guards(fields)) {
            Some(index) if !index.hidden => index,
            found => return Ok(found),
        };
        Ok(self
            .is_built(collection, index, deadline)
            .await?
            .then_some(index))
    }

    /// An index that is still being built is listed like a finished one, but cannot be read.
    pub async fn is_built(
        &self,
        collection: &str,
        index: &Index,
        deadline: Duration,
    ) -> Result<bool, Error> {
        match self.first_entry(collection, &index.name, deadline).await {
            Err(error) if error.code() == Some(BAD_VALUE) => Ok(false),
            found => found.map(|_| true),
        }
    }

    pub async fn first_entry(
        &self,
        collection: &str,
        index: &str,
        deadline: Duration,
    ) -> Result<Option<Document>, Error> {
        let command =
            doc! {"find": collection, "hint": index, "limit": 1, "projection": {"_id": 1}};
        Ok(self.list(command, deadline).await?.pop())
    }

    pub async fn build_unique_index(
        &self,
        collection: &str,
        fields: &[impl AsRef<str>],
        deadline: Duration,
    ) -> Result<(), Error> {
        let fields: Vec<&str> = fields.iter().map(AsRef::as_ref).collect();
        let key: Document = fields.iter().map(|&f| (f.to_owned(), 1.into())).collect();
        let index = doc! {"key": key, "name": unique_index_name(&fields), "unique": true};
        self.build_index(collection, index, deadline).await
    }

    /// Builds the index, or waits for another process's build of it.
    pub async fn build_index(
        &self,
        collection: &str,
        index: Document,
        deadline: Duration,
    ) -> Result<(), Error> {
        let short = deadline.min(WRITE_DEADLINE);
        let collation = self.default_collation(collection, short).await?;
        let mut command =
            doc! {"createIndexes": collection, "indexes": [collation.make_simple(index)]};
        if self.topology(short).await? != Topology::Standalone {
            // By default the build waits for every voting member, even one that is down.
            command.insert("commitQuorum", "majority");
        }
        self.write(RawDocumentBuf::try_from(&command)?, deadline)
            .await?;
        Ok(())
    }

    /// A few keys that several documents share, if there are any.
    pub async fn sample_duplicates(
        &self,
        collection: &str,
        fields: &[impl AsRef<str>],
    ) -> Result<Option<String>, Error> {
        // A unique index takes a missing field for null.
        let mut key = Document::new();
        for field in fields.iter().map(AsRef::as_ref) {
            key.insert(field, doc! {"$ifNull": [format!("${field}"), null]});
        }
        let command = doc! {
            "aggregate": collection,
            "pipeline": [
                {"$group": {"_id": key, "n": {"$sum": 1}}},
                {"$match": {"n": {"$gt": 1}}},
                {"$limit": 5},
            ],
            "allowDiskUse": true,
            "cursor": {},
        };
        let collation = self.default_collation(collection, WRITE_DEADLINE).await?;
        let groups = self
            .list(collation.make_simple(command), WRITE_DEADLINE)
            .await?;
        let mut keys = groups
            .into_iter()
            .filter_map(|mut group| group.remove("_id"));
        Ok(Some(keys.join(", ")).filter(|samples| !samples.is_empty()))
    }
}

/// How a collection compares text unless a statement says otherwise. A command names a collation
/// only for `Other`, because some servers that speak MongoDB's protocol refuse the option.
#[derive(Clone, Copy, PartialEq)]
pub enum DefaultCollation {
    Simple,
    Other,
}

impl DefaultCollation {
    /// The index on `_id` always has the collection's collation.
    pub fn among(indexes: &[Index]) -> Self {
        if indexes.iter().any(|i| i.collated && i.is_on(&["_id"])) {
            Self::Other
        } else {
            Self::Simple
        }
    }

    /// `make_simple` for a raw statement.
    pub fn make_raw_simple(self, mut statement: RawDocumentBuf) -> RawDocumentBuf {
        if self == Self::Other {
            statement.append(cstr!("collation"), rawdoc! {"locale": "simple"});
        }
        statement
    }

    /// Makes a command, a statement or an index compare text byte by byte.
    pub fn make_simple(self, mut statement: Document) -> Document {
        if self == Self::Other {
            statement.insert("collation", doc! {"locale": "simple"});
        }
        statement
    }
}
