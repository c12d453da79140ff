//! Computes the merged document of a group. No I/O.
//!
//! Merging the result with the same twins again changes nothing, so a killed run can be repeated.

use itertools::Itertools;
use mongodb::bson::{RawArrayBuf, RawDocumentBuf};

use super::fields::merge_fields;
use super::{by_source, key};
use crate::merge::stored::{self, Reading};
use crate::merge::{CREATED_AT, Key, Rules, document};

/// `group` is oldest first. Unless it `is_last`, more twins will be merged into the result.
pub fn merge(
    group: &[RawDocumentBuf],
    key: &Key,
    is_last: bool,
    rules: &Rules,
) -> Option<RawDocumentBuf> {
    let group = group.iter().map(AsRef::as_ref).collect_vec();
    let in_use = group.iter().position(|d| key::is_in(d, key, rules));
    let mut merged = merge_fields(&group, in_use, rules)?;
    by_source::merge(&mut merged, &group, in_use, rules);
    // Having the key marks the document in use. So the result does not get it while that document
    // may still be among the twins to come.
    if is_last || in_use.is_some() {
        key::set(&mut merged, key, rules);
    }
    for (row, field) in rules.table.iter().enumerate() {
        let is_gap = || matches!(stored::read(&merged, row, rules), Reading::Gap);
        if is_last && field.is_built_in() && is_gap() {
            document::set(&mut merged, &field.path.names, &RawArrayBuf::new());
        }
    }
    let created = group.iter().filter_map(|d| d.get_datetime(CREATED_AT).ok());
    if let Some(first) = created.min().filter(|_| rules.timestamps) {
        document::set(&mut merged, &[CREATED_AT], first);
    }
    Some(merged)
}
