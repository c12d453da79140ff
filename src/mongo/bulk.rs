//! Writes of many statements, with a result for each.

use std::ops::Range;
use std::time::Duration;

use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::error::{PASSING_LABELS, describe};
use super::{DUPLICATE_KEY, Error, Mongo, OBJECT_TOO_LARGE, WRITE_DEADLINE};
use crate::text;

/// A command is one BSON document, so it has a document's limit of 16 MiB.
pub const MAX_STATEMENT_BYTES: usize = 16 * 1024 * 1024 - 4096;
const COMMAND_BYTES: usize = 4 * 1024 * 1024;

/// The server runs a command's statements in turn, and goes on past one that fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Insert,
    Update,
    /// Ends at the first statement that fails.
    OrderedUpdate,
    Delete,
}

/// A confirmed result: each statement that was run and has no entry in `errors` has been applied.
#[derive(Default)]
pub struct Written {
    /// Documents inserted, matched or deleted.
    pub n: usize,
    pub modified: usize,
    /// The upserts that inserted.
    pub upserted: usize,
    pub errors: Vec<ItemError>,
}

#[derive(Default)]
pub struct ItemError {
    pub index: usize,
    pub code: i32,
    /// With what a validator objected to.
    pub message: String,
    /// The fields of the index that a duplicate key was met in.
    pub index_fields: Option<Vec<String>>,
    /// Its reply has a label that puts the fault on the server.
    pub is_passing: bool,
}

fn count(fields: &RawDocument, name: &str) -> Result<usize, Error> {
    Ok(match fields.get(name)? {
        Some(RawBsonRef::Int32(number)) => number as usize,
        Some(RawBsonRef::Int64(number)) => number as usize,
        Some(RawBsonRef::Double(number)) => number as usize,
        _ => 0,
    })
}

impl Written {
    /// Adds the reply to a command that had the statements in `range`.
    fn add(&mut self, reply: &RawDocument, range: Range<usize>) -> Result<(), Error> {
        let items = |name| {
            let entries = reply.get(name)?.and_then(RawBsonRef::as_array);
            let indexed = entries.into_iter().flatten().map(|entry| {
                let item = entry?.as_document();
                let index = item.map(|item| count(item, "index")).transpose()?;
                let statement = index.and_then(|index| range.clone().nth(index));
                let unreadable = || Error::Unreadable(format!("a bad entry in {name}"));
                statement.zip(item).ok_or_else(unreadable)
            });
            indexed.collect::<Result<Vec<_>, Error>>()
        };
        self.n += count(reply, "n")?;
        self.modified += count(reply, "nModified")?;
        self.upserted += items("upserted")?.len();
        let labels = reply.get_array("errorLabels").into_iter().flatten();
        let mut labels = labels.flatten().filter_map(RawBsonRef::as_str);
        let is_passing = labels.any(|label| PASSING_LABELS.contains(&label));
        for (statement, item) in items("writeErrors")? {
            let error = ItemError::read(statement, item)?;
            self.errors.push(ItemError {
                is_passing,
                ..error
            });
        }
        // `mongos` lists them by shard.
        self.errors.sort_by_key(|error| error.index);
        Ok(())
    }

    pub fn without_errors(mut self) -> Result<Self, Error> {
        self.errors
            .pop()
            .map_or(Ok(self), |error| Err(error.into()))
    }
}

impl ItemError {
    fn read(index: usize, item: &RawDocument) -> Result<Self, Error> {
        let mut error = Self {
            index,
            ..Self::default()
        };
        let mut info = None;
        for field in item.iter_elements() {
            let field = field?;
            match field.key().as_str() {
                "code" => error.code = field.value()?.as_i32().unwrap_or_default(),
                "errmsg" if let RawBson::String(message) = field.value_utf8_lossy()? => {
                    error.message = text::excerpt(&message, 1000);
                }
                "errInfo" => info = field.value()?.as_document().map(describe),
                "keyPattern" if let Some(pattern) = field.value()?.as_document() => {
                    let names = pattern.iter().flatten().map(|(name, _)| name.to_string());
                    error.index_fields = Some(names.collect());
                }
                _ => {}
            }
        }
        error.message.extend(info.map(|info| format!(" {info}")));
        Ok(error)
    }

    /// Whether it is a duplicate key in the index on exactly `fields`.
    pub fn is_duplicate_in(&self, fields: &[String]) -> bool {
        let is_on_fields = |indexed: &Vec<String>| {
            indexed.len() == fields.len() && fields.iter().all(|field| indexed.contains(field))
        };
        self.code == DUPLICATE_KEY && self.index_fields.as_ref().is_none_or(is_on_fields)
    }
}

impl From<ItemError> for Error {
    fn from(ItemError { code, message, .. }: ItemError) -> Self {
        Self::Server { code, message }
    }
}

impl Mongo {
    pub async fn bulk<S: TryInto<RawDocumentBuf>>(
        &self,
        verb: Verb,
        collection: &str,
        statements: impl IntoIterator<Item = S>,
    ) -> Result<Written, Error>
    where
        Error: From<S::Error>,
    {
        (self.bulk_within(WRITE_DEADLINE, verb, collection, statements)).await
    }

    /// Many statements take several commands, each of which has the deadline.
    pub async fn bulk_within<S: TryInto<RawDocumentBuf>>(
        &self,
        deadline: Duration,
        verb: Verb,
        collection: &str,
        statements: impl IntoIterator<Item = S>,
    ) -> Result<Written, Error>
    where
        Error: From<S::Error>,
    {
        let statements = statements.into_iter().map(|s| Ok(s.try_into()?));
        let statements = statements.collect::<Result<Vec<_>, Error>>()?;
        let mut written = Written::default();
        let mut start = 0;
        while start < statements.len() && (verb != Verb::OrderedUpdate || written.errors.is_empty())
        {
            let chunk = first_chunk(&statements[start..]);
            if chunk[0].as_bytes().len() > MAX_STATEMENT_BYTES {
                written.errors.push(ItemError {
                    index: start,
                    code: OBJECT_TOO_LARGE,
                    message: "the write is larger than 16 MB".into(),
                    ..ItemError::default()
                });
            } else {
                let reply = self.write(verb.command(collection, chunk), deadline);
                written.add(&reply.await?, start..start + chunk.len())?;
            }
            start += chunk.len();
        }
        Ok(written)
    }
}

impl Verb {
    fn command(self, collection: &str, statements: &[RawDocumentBuf]) -> RawDocumentBuf {
        let list: RawArrayBuf = statements.iter().collect();
        match self {
            Self::Insert => rawdoc! {"insert": collection, "documents": list, "ordered": false},
            Self::Update => rawdoc! {"update": collection, "updates": list, "ordered": false},
            Self::OrderedUpdate => rawdoc! {"update": collection, "updates": list, "ordered": true},
            Self::Delete => rawdoc! {"delete": collection, "deletes": list, "ordered": false},
        }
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
