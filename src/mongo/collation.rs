//! Keeps comparisons exact. A command names a collation only if its collection has another default,
//! because some servers that speak MongoDB's protocol refuse the option.

use std::time::Duration;

use mongodb::bson::{Document, doc};

use super::{Error, Index, Mongo};

/// How a collection compares text unless a statement says otherwise.
#[derive(Clone, Copy, PartialEq)]
pub enum DefaultCollation {
    Simple,
    Other,
}

impl DefaultCollation {
    /// The index on `_id` always has the collection's collation.
    pub fn among(indexes: &[Index]) -> Self {
        match indexes.iter().any(|i| i.collated && i.is_on(&["_id"])) {
            true => Self::Other,
            false => Self::Simple,
        }
    }

    /// Makes a command, a statement or an index compare text byte by byte.
    pub fn make_simple(self, mut statement: Document) -> Document {
        if self == Self::Other {
            statement.insert("collation", doc! {"locale": "simple"});
        }
        statement
    }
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
}
