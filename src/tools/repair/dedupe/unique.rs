//! Under a unique index, the survivor can take a value only once no twin has it.
//!
//! Until the twins are gone it keeps its own, and holds the merged one in `_deferred`. So a run that
//! is killed in between loses nothing.

use itertools::Itertools;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{RawDocument, RawDocumentBuf, rawdoc};

use crate::merge::document::{Value, entries, get, is_identical};
use crate::merge::rule::distinct;
use crate::merge::{Edit, Edits, Rules};
use crate::mongo::Index;

/// `{field: {own, merged}}`.
pub const DEFERRED: &CStr = cstr!("_deferred");

/// The top-level names of the fields that are in a unique index.
pub fn names(indexes: &[Index]) -> Vec<&str> {
    let paths = indexes
        .iter()
        .filter(|index| index.unique)
        .flat_map(|index| &index.fields);
    paths
        .filter_map(|path| path.split('.').next())
        .unique()
        .collect()
}

/// `merged` with the survivor's own values for those of `names` outside the key. `None` if it has them.
pub fn defer(
    merged: &RawDocument,
    survivor: &RawDocument,
    names: &[&str],
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let (mut edits, mut deferred) = (Edits::default(), RawDocumentBuf::new());
    for (name, value) in merged.iter().flatten() {
        let own = get(survivor, name);
        let is_key = rules.key.iter().any(|part| part == name.as_str());
        if names.contains(&name.as_str()) && !is_key && !is_identical(own, Some(value)) {
            let mut both = rawdoc! {};
            both.append(cstr!("merged"), value);
            if let Some(own) = own {
                both.append(cstr!("own"), own);
            }
            deferred.append(name, both);
            edits.put(
                name,
                own.map(Value::Borrowed).map_or(Edit::Remove, Edit::Set),
            );
        }
    }
    if deferred.is_empty() {
        return None;
    }
    edits.put(DEFERRED, Edit::Set(Value::owned(deferred)));
    Some(edits.apply(&rules.view(merged)))
}

/// The document with its deferred values in place, if it has any. A value that has been written
/// since is newer and stays, but a list gets the entries of both.
pub fn with_deferred(document: &RawDocument, rules: &Rules) -> Option<RawDocumentBuf> {
    let deferred = document.get_document(DEFERRED).ok()?;
    let mut edits = Edits::default();
    for (name, both) in deferred.iter().flatten() {
        let part = |part: &str| get(both.as_document()?, part);
        match (get(document, name), part("merged")) {
            (now, Some(merged)) if is_identical(now, part("own")) => {
                edits.put(name, Edit::Set(Value::Borrowed(merged)));
            }
            (Some(now), Some(merged)) if now.as_array().and(merged.as_array()).is_some() => {
                let united = distinct(entries(merged).chain(entries(now)));
                edits.put(name, Edit::Set(Value::owned(united)));
            }
            _ => {}
        }
    }
    edits.put(DEFERRED, Edit::Remove);
    Some(edits.apply(&rules.view(document)))
}
