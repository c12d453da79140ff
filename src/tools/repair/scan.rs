//! Reads the collection as a stream.

use futures_util::{Stream, TryStreamExt};
use mongodb::bson::{Bson, Document, RawArrayBuf, RawDocument, RawDocumentBuf, doc};
use mongodb::options::{Collation, FindOptions, ReadConcern};

use crate::merge::document;
use crate::mongo::{DefaultCollation, Error, WRITE_DEADLINE};
use crate::store::{SIZE, Store};

/// A batch, whose whole documents are in memory at once, ends when it reaches either of these.
pub const BATCH_DOCUMENTS: usize = 500;
pub const BATCH_BYTES: usize = 4 << 20;

pub fn id_of(stored: &RawDocument) -> Result<Bson, Error> {
    let id = document::get(stored, "_id").map(Bson::try_from);
    Ok(id.transpose()?.unwrap_or_default())
}

/// The `_id` in a form that can be hashed, whatever its type.
pub fn id_bytes(stored: &RawDocument) -> Vec<u8> {
    let id = RawArrayBuf::from_iter(document::get(stored, "_id"));
    id.as_bytes().into()
}

pub fn with_ids<'a>(ids: impl IntoIterator<Item = &'a Bson>) -> Document {
    doc! {"_id": {"$in": Vec::from_iter(ids)}}
}

/// Streams the matching documents in `_id` order, which counts as oldest first.
pub async fn whole(
    store: &Store,
    filter: Document,
) -> Result<impl Stream<Item = Result<RawDocumentBuf, Error>>, Error> {
    whole_in(store, store.name(), filter).await
}

/// Like `whole`, in another collection of the same database.
pub async fn whole_in(
    store: &Store,
    collection: &str,
    filter: Document,
) -> Result<impl Stream<Item = Result<RawDocumentBuf, Error>>, Error> {
    find(store, collection, filter, None).await
}

/// Like `whole`, with only these fields. Each document comes with the size of the whole one.
pub async fn projected(
    store: &Store,
    filter: Document,
    fields: impl Iterator<Item = String>,
) -> Result<impl Stream<Item = Result<(RawDocumentBuf, usize), Error>>, Error> {
    let mut projection: Document = fields.map(|field| (field, 1.into())).collect();
    projection.insert(SIZE.as_str(), doc! {"$bsonSize": "$$ROOT"});
    let found = find(store, store.name(), filter, Some(projection)).await?;
    Ok(found.map_ok(|projected| {
        let size = projected.get_i32(SIZE).unwrap_or_default();
        let fields = projected.iter().flatten().filter(|(name, _)| *name != SIZE);
        (fields.collect(), size as usize)
    }))
}

async fn find(
    store: &Store,
    collection: &str,
    filter: Document,
    projection: Option<Document>,
) -> Result<impl Stream<Item = Result<RawDocumentBuf, Error>>, Error> {
    let is_collated = store.default_collation().await? == DefaultCollation::Other;
    let options = FindOptions::builder()
        .projection(projection)
        .sort(doc! {"_id": 1})
        .collation(is_collated.then(|| Collation::builder().locale("simple").build()))
        .read_concern(ReadConcern::majority())
        .allow_disk_use(true)
        .batch_size(2000)
        .build();
    let collection = store.mongo.database().await?.collection(collection);
    let cursor = in_time(collection.find(filter).with_options(options).into_future()).await?;
    let next = async |mut cursor: mongodb::Cursor<RawDocumentBuf>| {
        let Some(found) = in_time(cursor.try_next()).await? else {
            return Ok(None);
        };
        document::validate((&found).into())?;
        Ok(Some((found, cursor)))
    };
    Ok(futures_util::stream::try_unfold(cursor, next))
}

/// Applies `WRITE_DEADLINE`. Cancelling a driver future is safe here only because a timeout ends
/// the command.
async fn in_time<T>(call: impl Future<Output = mongodb::error::Result<T>>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(WRITE_DEADLINE, call).await;
    Ok(outcome.map_err(|_| Error::Unanswered(WRITE_DEADLINE))??)
}
