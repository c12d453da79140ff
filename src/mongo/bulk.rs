//! Unordered writes of many statements, with a result for each.

use mongodb::bson::{Document, RawArrayBuf, RawDocumentBuf, deserialize_from_document, rawdoc};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{DUPLICATE_KEY, Error, Mongo, WRITE_DEADLINE};

/// A command is one BSON document, so it has a document's limit of 16 MiB.
const MAX_STATEMENT_BYTES: usize = 16 * 1024 * 1024 - 4096;
const COMMAND_BYTES: usize = 4 * 1024 * 1024;
const OBJECT_TOO_LARGE: i32 = 10334;

#[derive(Clone, Copy)]
pub enum Verb {
    Insert,
    Update,
    Delete,
}

/// A confirmed result: each statement without an entry in `errors` has been applied.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Written {
    /// Documents inserted, matched or deleted.
    pub n: usize,
    #[serde(rename = "nModified")]
    pub modified: usize,
    pub upserted: Vec<IgnoredAny>,
    #[serde(rename = "writeErrors")]
    pub errors: Vec<ItemError>,
}

#[derive(Default, Deserialize)]
pub struct ItemError {
    pub index: usize,
    pub code: i32,
    #[serde(default, rename = "errmsg")]
    pub message: String,
    /// The index that a duplicate key was met in.
    #[serde(rename = "keyPattern")]
    pub key_pattern: Option<Document>,
    /// What a validator objected to.
    #[serde(rename = "errInfo")]
    pub info: Option<Document>,
}

impl Written {
    pub fn without_errors(mut self) -> Result<Self, Error> {
        self.errors
            .pop()
            .map_or(Ok(self), |error| Err(error.into()))
    }
}

impl ItemError {
    /// Whether it is a duplicate key in the index on exactly `fields`.
    pub fn is_duplicate_in(&self, fields: &[String]) -> bool {
        let is_theirs = |key: &Document| {
            key.len() == fields.len() && fields.iter().all(|field| key.contains_key(field))
        };
        self.code == DUPLICATE_KEY && self.key_pattern.as_ref().is_none_or(is_theirs)
    }
}

impl From<ItemError> for Error {
    fn from(ItemError { code, message, .. }: ItemError) -> Self {
        Self::Server { code, message }
    }
}

impl Mongo {
    pub async fn bulk(
        &self,
        verb: Verb,
        collection: &str,
        statements: impl IntoIterator<Item = Document>,
    ) -> Result<Written, Error> {
        // One at a time, because a `Document` takes many times the memory of its bytes.
        let statements = statements
            .into_iter()
            .map(|statement| RawDocumentBuf::try_from(&statement));
        let statements = statements.collect::<Result<Vec<_>, _>>()?;
        let mut total = Written::default();
        let mut start = 0;
        while start < statements.len() {
            let chunk = first_chunk(&statements[start..]);
            let written = self.write_chunk(verb, collection, chunk).await?;
            total.n += written.n;
            total.modified += written.modified;
            total.upserted.extend(written.upserted);
            for error in written.errors {
                if error.index >= chunk.len() {
                    return Err(error.into());
                }
                let index = start + error.index;
                total.errors.push(ItemError { index, ..error });
            }
            start += chunk.len();
        }
        Ok(total)
    }

    async fn write_chunk(
        &self,
        verb: Verb,
        collection: &str,
        chunk: &[RawDocumentBuf],
    ) -> Result<Written, Error> {
        if chunk
            .iter()
            .any(|s| s.as_bytes().len() > MAX_STATEMENT_BYTES)
        {
            let errors = vec![ItemError {
                code: OBJECT_TOO_LARGE,
                message: "the write is larger than 16 MB".into(),
                ..ItemError::default()
            }];
            return Ok(Written {
                errors,
                ..Written::default()
            });
        }
        let list: RawArrayBuf = chunk.iter().collect();
        let command = match verb {
            Verb::Insert => rawdoc! {"insert": collection, "documents": list, "ordered": false},
            Verb::Update => rawdoc! {"update": collection, "updates": list, "ordered": false},
            Verb::Delete => rawdoc! {"delete": collection, "deletes": list, "ordered": false},
        };
        let reply = self.write(command, WRITE_DEADLINE).await?;
        Ok(deserialize_from_document(reply)?)
    }
}

/// As many statements as fit a command, and at least one.
fn first_chunk(statements: &[RawDocumentBuf]) -> &[RawDocumentBuf] {
    let mut bytes = 0;
    let fitting = statements.iter().take_while(|statement| {
        bytes += statement.as_bytes().len();
        bytes <= COMMAND_BYTES
    });
    &statements[..fitting.count().max(1)]
}
