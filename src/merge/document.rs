//! Reads a document in its raw form, which takes a tenth of the memory of a parsed one.

use mongodb::bson::raw::CStr;
use mongodb::bson::spec::ElementType;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::extra::EXTRA;
use super::sources::BY_SOURCE;

/// A document's fields by name. A raw document is searched from its start for each, which for all of
/// a wide one takes quadratic time.
#[derive(Default)]
pub struct View<'a> {
    /// `None` for a document that does not exist.
    raw: Option<&'a RawDocument>,
    /// Sorted by name.
    fields: Vec<(&'a str, Entry<'a>)>,
}

pub enum Entry<'a> {
    Value(RawBsonRef<'a>),
    Object(View<'a>),
    /// Such as text that is not UTF-8.
    Unreadable,
}

/// Stands for a document or a subdocument that does not exist.
pub static NOTHING: View<'static> = View {
    raw: None,
    fields: Vec::new(),
};

impl<'a> View<'a> {
    /// Only the objects whose name `is_parent` are indexed too. Any other is just a value, and may
    /// have a million fields.
    pub fn new(raw: &'a RawDocument, is_parent: &dyn Fn(&str) -> bool) -> Self {
        Self::index(raw, is_parent, false)
    }

    fn index(
        raw: &'a RawDocument,
        is_parent: &dyn Fn(&str) -> bool,
        are_all_parents: bool,
    ) -> Self {
        let mut fields = Vec::with_capacity(8);
        for element in raw.iter_elements().flatten() {
            let name = element.key().as_str();
            let entry = match element.value() {
                // It is small, and its parents depend on the inputs' paths.
                Ok(RawBsonRef::Document(object))
                    if name == EXTRA.as_str() && object.as_bytes().len() < 1 << 20 =>
                {
                    Entry::Object(Self::index(object, &|_| true, false))
                }
                Ok(RawBsonRef::Document(object)) if are_all_parents || is_parent(name) => {
                    Entry::Object(Self::index(object, is_parent, name == BY_SOURCE.as_str()))
                }
                Ok(value) => Entry::Value(value),
                Err(_) => Entry::Unreadable,
            };
            fields.push((name, entry));
        }
        fields.sort_by_key(|(name, _)| *name);
        Self {
            raw: Some(raw),
            fields,
        }
    }

    pub fn raw(&self) -> Option<&'a RawDocument> {
        self.raw
    }

    /// Of two fields with one name the last counts, as in the server's `$mergeObjects`.
    pub fn entry(&self, name: impl AsRef<str>) -> Option<&Entry<'a>> {
        let name = name.as_ref();
        let end = self.fields.partition_point(|(other, _)| *other <= name);
        let (found, entry) = self.fields[..end].last()?;
        (*found == name).then_some(entry)
    }

    pub fn get(&self, name: impl AsRef<str>) -> Option<RawBsonRef<'a>> {
        self.entry(name)?.value()
    }

    pub fn object(&self, name: impl AsRef<str>) -> Option<&Self> {
        match self.entry(name)? {
            Entry::Object(object) => Some(object),
            _ => None,
        }
    }

    /// In their stored order.
    pub fn fields(&self) -> impl Iterator<Item = (&'a CStr, RawBsonRef<'a>)> + use<'a> {
        self.raw.into_iter().flatten().flatten()
    }
}

impl<'a> Entry<'a> {
    pub fn value(&self) -> Option<RawBsonRef<'a>> {
        match self {
            Self::Value(value) => Some(*value),
            Self::Object(object) => object.raw.map(RawBsonRef::Document),
            Self::Unreadable => None,
        }
    }
}

/// A value that is taken as it is from a document or a record, or that was computed.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Borrowed(RawBsonRef<'a>),
    Owned(RawBson),
}

impl Value<'_> {
    pub fn get(&self) -> RawBsonRef<'_> {
        match self {
            Self::Borrowed(value) => *value,
            Self::Owned(value) => value.as_raw_bson_ref(),
        }
    }

    pub fn owned(value: impl Into<RawBson>) -> Self {
        Self::Owned(value.into())
    }

    pub fn empty_list() -> Self {
        Self::owned(RawArrayBuf::new())
    }
}

/// An empty document with room for `bytes` and a few more fields. A new one starts at 8 bytes, and
/// is moved each time that it doubles.
pub fn with_room(bytes: usize) -> RawDocumentBuf {
    let mut empty = Vec::with_capacity(bytes + 128);
    empty.extend([5, 0, 0, 0, 0]);
    RawDocumentBuf::from_bytes(empty).unwrap_or_default()
}

pub fn get(document: &RawDocument, name: impl AsRef<str>) -> Option<RawBsonRef<'_>> {
    document.get(name).ok()?
}

/// The entries of a list. Any other value has none.
pub fn entries(list: RawBsonRef<'_>) -> impl Iterator<Item = RawBsonRef<'_>> {
    list.as_array().into_iter().flatten().flatten()
}

/// Whether two values have the same bytes. With `==`, NaN would differ from itself.
pub fn is_identical(a: Option<RawBsonRef>, b: Option<RawBsonRef>) -> bool {
    match (a, b) {
        (Some(RawBsonRef::Double(a)), Some(RawBsonRef::Double(b))) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

/// The bytes of a value that can be large. Any other counts as none.
pub fn size(value: RawBsonRef) -> usize {
    match value {
        RawBsonRef::String(text) => text.len(),
        RawBsonRef::Array(list) => list.as_bytes().len(),
        RawBsonRef::Document(fields) => fields.as_bytes().len(),
        RawBsonRef::Binary(binary) => binary.bytes.len(),
        _ => 0,
    }
}

/// What MongoDB's `$type` calls it.
pub fn type_name(value: RawBsonRef) -> String {
    match value.element_type() {
        ElementType::EmbeddedDocument => "object".into(),
        ElementType::Boolean => "bool".into(),
        ElementType::DateTime => "date".into(),
        ElementType::Int32 => "int".into(),
        ElementType::Int64 => "long".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

/// Fails for a value that cannot be read, such as text that is not UTF-8. `Edits::apply` passes
/// over such a value, so a document must pass this before it is replaced.
pub fn validate(value: RawBsonRef) -> mongodb::bson::error::Result<()> {
    match value {
        RawBsonRef::Document(fields) => fields.iter().try_for_each(|field| validate(field?.1)),
        RawBsonRef::Array(list) => list.into_iter().try_for_each(|entry| validate(entry?)),
        _ => Ok(()),
    }
}
