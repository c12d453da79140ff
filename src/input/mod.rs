//! Turns message bodies and files into records.

mod body;
pub mod corrections;
pub mod fields;
pub mod file;
mod json;
mod mapping;
mod path;
mod time;
mod tree;
mod value;

pub use body::{Labels, charset, is_compressed};
pub use mapping::Mapping;
pub use tree::Json;

use self::fields::Metadata;
use crate::record::{Reason, Record, Rejection, Rules};

/// Turns a message's body into clean records, or says why it cannot.
///
/// One bad record rejects the whole message. It does no I/O, and it does not promise that MongoDB
/// will take what it accepts.
pub struct Decoder {
    pub rules: Rules,
    pub mapping: Mapping,
    identity: Mapping,
    pub max_bytes: usize,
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
    pub records: Vec<Record>,
    /// Records whose names the corrections block.
    pub blocked: u64,
    pub dropped_fields: u64,
}

impl Decoder {
    pub fn new(rules: Rules, mapping: Mapping, max_bytes: usize) -> Self {
        Self {
            identity: Mapping::identity(&rules),
            rules,
            mapping,
            max_bytes,
        }
    }

    /// The body for a person to read, whether or not it can be stored.
    pub fn readable(&self, bytes: &[u8], labels: Labels) -> String {
        let bytes = body::inflate(bytes, self.max_bytes).unwrap_or(bytes.into());
        let guess = (self.rules.fallback_encoding).unwrap_or_else(|| body::detect(&bytes));
        let (text, _) = body::decode(&bytes, labels, Some(guess));
        // Reserializing turns `\u` escapes into readable characters.
        serde_json::from_str::<Json>(&text)
            .map_or_else(|_| text.to_string(), |value| value.to_string())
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
        let inflated = body::inflate(bytes, self.max_bytes)?;
        let text = body::text(&inflated, envelope.labels, self.rules.fallback_encoding)?;
        let body: Json = json::parse(&text)?;
        let mapping = if envelope.is_canonical {
            &self.identity
        } else {
            &self.mapping
        };
        let read = self.records(&body, mapping, envelope.metadata, on_drop);
        read.map_err(
            |rejection| match mapping.root.is_none() && is_celery_envelope(&body) {
                true => Reason::Invalid.because(CELERY_ADVICE),
                false => rejection,
            },
        )
    }

    fn records(
        &self,
        body: &Json,
        mapping: &Mapping,
        metadata: Metadata,
        on_drop: impl Fn(&str),
    ) -> Result<Decoded, Rejection> {
        let roots = match &mapping.root {
            Some(root) => (body.all_at(root))
                .ok_or_else(|| fields::missing(std::slice::from_ref(root), body))?,
            None => vec![body],
        };
        let is_one = matches!(roots[..], [root] if !matches!(root, Json::Array(_)));
        let objects = roots.into_iter().flat_map(|root| match root {
            Json::Array(entries) => entries,
            single => std::slice::from_ref(single),
        });
        let mut decoded = Decoded::default();
        for (index, object) in objects.enumerate() {
            let record = fields::record(object, &self.rules, mapping, metadata);
            match record.map_err(|why| if is_one { why } else { why.at_index(index) })? {
                Some(record) => decoded.records.push(record),
                None => decoded.blocked += 1,
            }
            for name in object.names().filter(|name| !mapping.uses(name)) {
                decoded.dropped_fields += 1;
                on_drop(name);
            }
        }
        Ok(decoded)
    }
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
