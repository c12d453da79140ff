//! Turns message bodies into records.

mod body;
mod extra;
pub mod fields;
pub mod json;
mod mapping;
mod path;
pub mod tally;
mod time;
mod tree;
mod unset;
mod value;

use std::borrow::Cow;

pub use body::{GZIP_MAGIC, Labels, charset};
pub use mapping::{Dates, Mapping, put};
pub use path::{BODY, KEY};
pub use tree::Json;
pub use value::is_absent;

use self::fields::{Metadata, RecordReader};
use self::tally::Tally;
use crate::merge::{Reason, Record, Rejection, Rules};

/// Turns a message's body into clean records, or says why it cannot.
///
/// One bad record rejects the whole message. It does no I/O, and it does not promise that MongoDB
/// will take what it accepts.
pub struct Decoder {
    pub rules: Rules,
    pub mapping: Mapping,
    canonical: Mapping,
    pub max_bytes: usize,
    watch: Option<Box<dyn Watch>>,
}

/// Is told what the records of each message hold.
pub trait Watch: Send + Sync {
    fn count(&self, tally: &Tally);

    /// Warns once of the paths that match nothing.
    fn judge_paths(&self, tally: &Tally, mapping: &Mapping, rules: &Rules);
}

/// What a delivery says besides its body.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub labels: Labels<'a>,
    /// Whether the body uses the stored field names, so that the mapping does not apply.
    pub is_canonical: bool,
    pub metadata: Metadata<'a>,
}

impl Default for Envelope<'_> {
    fn default() -> Self {
        Self {
            labels: Labels::default(),
            is_canonical: false,
            metadata: &|_| None,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Decoded {
    /// All of them, or the first ones if there is a `rest`.
    pub records: Vec<Record>,
    /// Where the records start that were not kept, for `Decoder::records_from`.
    pub rest: Option<usize>,
    /// With those that were not kept.
    pub count: usize,
    /// Records whose names the corrections block.
    pub blocked: u64,
    pub dropped_fields: u64,
}

impl Decoder {
    pub fn new(rules: Rules, mapping: Mapping, max_bytes: usize) -> Self {
        Self {
            canonical: Mapping::canonical(&rules),
            rules,
            mapping,
            max_bytes,
            watch: None,
        }
    }

    pub fn watched_by(mut self, watch: impl Watch + 'static) -> Self {
        self.watch = Some(Box::new(watch));
        self
    }

    /// The body for a person to read, whether or not it can be stored.
    pub fn readable(&self, bytes: &[u8], labels: Labels) -> String {
        let bytes = body::inflate(bytes, self.max_bytes).unwrap_or(bytes.into());
        let (text, _) = body::decode(&bytes, labels, self.rules.fallback_encoding);
        // Reserializing turns `\u` escapes into readable characters, but takes many times the memory.
        const MAX_PARSED_BYTES: usize = 2 << 20;
        let parsed = (text.len() <= MAX_PARSED_BYTES).then(|| serde_json::from_str::<Json>(&text));
        (parsed.and_then(Result::ok)).map_or_else(|| text.into_owned(), |value| value.to_string())
    }

    /// Rejects a body that is too large by its length alone, so that it need not be read.
    pub fn validate_length(&self, length: usize) -> Result<(), Rejection> {
        body::validate_length(length, self.max_bytes, "")
    }

    /// Calls `on_drop` with the name of each field that no rule stores.
    pub fn decode(
        &self,
        bytes: &[u8],
        envelope: Envelope,
        on_drop: impl Fn(&str),
    ) -> Result<Decoded, Rejection> {
        let body = self.parse(bytes, envelope.labels, self.max_bytes)?;
        self.validate(&body, envelope, usize::MAX, on_drop)
    }

    /// The first half of `decode`. With `max_bytes`, a caller can lower the limit on the body.
    pub fn parse(&self, bytes: &[u8], labels: Labels, max_bytes: usize) -> Result<Json, Rejection> {
        let inflated = body::inflate(bytes, max_bytes.min(self.max_bytes))?;
        json::parse(&body::text(
            &inflated,
            labels,
            self.rules.fallback_encoding,
        )?)
    }

    /// The second half. It reads every record, and keeps the first ones up to `max_weight`.
    pub fn validate(
        &self,
        body: &Json,
        envelope: Envelope,
        max_weight: usize,
        on_drop: impl Fn(&str),
    ) -> Result<Decoded, Rejection> {
        let (mapping, mut reader) = self.reader(body, envelope);
        let read = records(body, mapping, &mut reader, max_weight, on_drop);
        if let Some(watch) = &self.watch {
            watch.count(&reader.tally);
            if !envelope.is_canonical {
                watch.judge_paths(&reader.tally, mapping, &self.rules);
            }
        }
        read.map_err(|rejection| {
            if mapping.root.is_none() && is_celery_envelope(body) {
                Reason::Invalid.because(CELERY_ADVICE)
            } else {
                rejection
            }
        })
    }

    /// Reads again, one at a time, the records that `validate` has found valid and not kept. One
    /// can fail this time, if the clock has stepped back.
    pub fn records_from<'a>(
        &'a self,
        start: usize,
        body: &'a Json,
        envelope: Envelope,
    ) -> impl Iterator<Item = Result<Record, Rejection>> + use<'a> {
        let (mapping, mut reader) = self.reader(body, envelope);
        let found = fields::objects(body, mapping.root.as_deref()).into_iter();
        let objects = found
            .flat_map(|(objects, _)| objects)
            .enumerate()
            .skip(start);
        objects.filter_map(move |(index, (key, object))| {
            reader.set_key(key);
            reader
                .read(object, &mut |_| {})
                .map_err(|why| why.at_index(index))
                .transpose()
        })
    }

    fn reader(&self, body: &Json, envelope: Envelope) -> (&Mapping, RecordReader<'_>) {
        let mapping = if envelope.is_canonical {
            &self.canonical
        } else {
            &self.mapping
        };
        let outside = |path: &str| match path.strip_prefix(&BODY[1..]) {
            Some(path) => body.select(path).map(Cow::into_owned),
            None => (envelope.metadata)(path),
        };
        (mapping, RecordReader::new(&self.rules, mapping, &outside))
    }
}

fn records(
    body: &Json,
    mapping: &Mapping,
    reader: &mut RecordReader,
    max_weight: usize,
    on_drop: impl Fn(&str),
) -> Result<Decoded, Rejection> {
    let (objects, is_one) = fields::objects(body, mapping.root.as_deref())?;
    let (mut decoded, mut weight) = (Decoded::default(), 0);
    for (index, (key, object)) in objects.enumerate() {
        reader.set_key(key);
        let record = reader.read(object, &mut |name| {
            decoded.dropped_fields += 1;
            on_drop(name);
        });
        let record = record.map_err(|why| if is_one { why } else { why.at_index(index) })?;
        decoded.count += usize::from(record.is_some());
        match record {
            Some(_) if weight >= max_weight => _ = decoded.rest.get_or_insert(index),
            Some(record) => {
                weight += record.weight();
                decoded.records.push(record);
            }
            None => decoded.blocked += 1,
        }
    }
    Ok(decoded)
}

const CELERY_ADVICE: &str = "this is a Celery task envelope; give its queue an input with \
    root = \"0.0\" for the first argument or \"1\" for the keyword arguments (\"args.0\" or \
    \"kwargs\" in protocol 1), and read a time as in fields.observed_at = \"observed_at.__value__\"";

/// Protocol 2 is `[args, kwargs, embed]`; protocol 1 is an object.
fn is_celery_envelope(value: &Json) -> bool {
    match value {
        Json::Array(parts) => matches!(
            **parts,
            [
                Json::Array(_),
                Json::Object(_),
                Json::Object(_) | Json::Null
            ]
        ),
        _ => ["task", "id", "args"]
            .iter()
            .all(|field| value.names().any(|name| name == *field)),
    }
}

#[cfg(test)]
mod tests;
