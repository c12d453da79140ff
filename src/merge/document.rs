//! Changes a document in its raw form, which takes a tenth of the memory of a parsed one.

use std::collections::HashMap;

use mongodb::bson::error::Error;
use mongodb::bson::raw::{CStr, RawElement};
use mongodb::bson::{RawBsonRef, RawDocument, RawDocumentBuf};

/// A document's fields by name. A raw document is searched from its start for each, which for all of
/// a wide one takes quadratic time.
pub struct Indexed<'a> {
    document: &'a RawDocument,
    /// `None` for a document that is too small to gain, or that cannot be read to its end.
    by_name: Option<HashMap<&'a str, RawElement<'a>>>,
}

impl<'a> Indexed<'a> {
    const MIN_BYTES: usize = 512;

    pub fn new(document: &'a RawDocument) -> Self {
        let elements =
            (document.as_bytes().len() >= Self::MIN_BYTES).then(|| document.iter_elements());
        let elements = elements.and_then(|all| Result::<Vec<_>, _>::from_iter(all).ok());
        // Of two fields with one name, the first counts.
        let by_name = elements.map(|all| {
            all.into_iter()
                .rev()
                .map(|e| (e.key().as_str(), e))
                .collect()
        });
        Self { document, by_name }
    }

    pub fn get(&self, name: &str) -> Result<Option<RawBsonRef<'a>>, Error> {
        match &self.by_name {
            Some(fields) => fields.get(name).map(RawElement::value).transpose(),
            None => self.document.get(name),
        }
    }
}

/// Sets the value at a path, unless a parent is neither an object nor null.
pub fn set<'a>(
    document: &mut RawDocumentBuf,
    path: &[impl AsRef<CStr>],
    value: impl Into<RawBsonRef<'a>>,
) {
    put(document, path, Some(value.into()));
}

/// Removes the value at a path, and any parent that held nothing else.
pub fn remove(document: &mut RawDocumentBuf, path: &[impl AsRef<CStr>]) {
    put(document, path, None);
}

/// `set`, or without a value `remove`. A field that exists keeps its place.
pub fn put(document: &mut RawDocumentBuf, path: &[impl AsRef<CStr>], value: Option<RawBsonRef>) {
    let Some((name, rest)) = path.split_first() else {
        return;
    };
    let name = name.as_ref();
    let (old, mut inner) = (get(document, name), RawDocumentBuf::new());
    let new = match old {
        _ if rest.is_empty() => value,
        Some(RawBsonRef::Document(parent)) if !parent.is_empty() || value.is_some() => {
            inner = parent.to_owned();
            put(&mut inner, rest, value);
            (!inner.is_empty()).then_some((&inner).into())
        }
        None | Some(RawBsonRef::Null) if value.is_some() => {
            put(&mut inner, rest, value);
            Some((&inner).into())
        }
        _ => return,
    };
    if old.is_some() {
        let replace = |(theirs, kept)| Some((theirs, if theirs == name { new? } else { kept }));
        *document = document.iter().flatten().filter_map(replace).collect();
    } else if let Some(new) = new {
        document.append(name, new);
    }
}

pub fn get(document: &RawDocument, name: impl AsRef<str>) -> Option<RawBsonRef<'_>> {
    document.get(name).ok()?
}

/// The entries of a list. Any other value has none.
pub fn entries(list: RawBsonRef<'_>) -> impl Iterator<Item = RawBsonRef<'_>> {
    list.as_array().into_iter().flatten().flatten()
}

/// Whether two values have the same bytes. With `==`, NaN would differ from itself.
pub fn is_identical(a: RawBsonRef, b: RawBsonRef) -> bool {
    match (a, b) {
        (RawBsonRef::Double(a), RawBsonRef::Double(b)) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

/// Fails for a value that cannot be read, such as text that is not UTF-8. The functions above pass
/// over such a value, so a document must pass this before it is changed.
pub fn validate(value: RawBsonRef) -> mongodb::bson::error::Result<()> {
    match value {
        RawBsonRef::Document(fields) => fields.iter().try_for_each(|field| validate(field?.1)),
        RawBsonRef::Array(list) => list.into_iter().try_for_each(|entry| validate(entry?)),
        _ => Ok(()),
    }
}
