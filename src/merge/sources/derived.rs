//! The value that `prefer` or the rule `current` gives a field, from the subdocuments. Like a rule,
//! it is said twice: in memory, and to MongoDB.

use itertools::Itertools;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, rawbson};

use super::list::{Source, Sources};
use crate::merge::Field;
use crate::merge::document::entries;
use crate::merge::rule::{distinct, literal};

fn preferred<'a>(field: &'a Field, sources: &'a Sources) -> impl Iterator<Item = &'a Source> {
    field.prefer.iter().filter_map(|name| sources.named(name))
}

/// What a source's subdocument holds for the field.
pub fn said<'a>(company: &'a RawDocument, field: &Field, by: &Source) -> Option<RawBsonRef<'a>> {
    field.value(by.said(company)?)
}

/// The entries of a stored value. A scalar counts as a list of one.
pub fn listed<'a>(field: &Field, value: RawBsonRef<'a>) -> impl Iterator<Item = RawBsonRef<'a>> {
    let is_one = value.as_array().is_none() && !field.is_gap(Some(value));
    entries(value).chain(is_one.then_some(value))
}

/// The value of the first preferred source that has one. While there is one, the field is pinned.
pub fn pinned<'a>(
    company: &'a RawDocument,
    field: &Field,
    sources: &Sources,
) -> Option<RawBsonRef<'a>> {
    let mut values = preferred(field, sources).filter_map(|source| said(company, field, source));
    values.find(|value| listed(field, *value).next().is_some())
}

/// The pinned value, or under `current` the sources' lists joined. `None` if the rule decides.
pub fn value(company: &RawDocument, field: &Field, sources: &Sources) -> Option<RawBson> {
    if let Some(value) = pinned(company, field, sources) {
        return Some(value.into());
    } else if !field.rule.joins_sources {
        return None;
    }
    let lists = sources
        .iter()
        .filter_map(|source| said(company, field, source));
    let mut lists = lists.peekable();
    lists.peek()?;
    Some(distinct(lists.flat_map(|list| listed(field, list))).into())
}

fn has_no_value(path: &str) -> RawBson {
    rawbson!({"$in": [{"$ifNull": [path, ""]}, literal(rawbson!(["", f64::NAN, []]))]})
}

fn references<'a>(row: usize, of: impl Iterator<Item = &'a Source>) -> Vec<String> {
    let fields = of.filter_map(|source| source.field(row));
    fields.map(|field| field.path.reference()).collect()
}

/// `value` as an expression, for the stage after the rules. `is_released` says that the rule's
/// expression was passed through `release`.
pub fn expression(field: &Field, row: usize, sources: &Sources, is_released: bool) -> RawBson {
    let by_rule = field.path.reference();
    let otherwise = if field.rule.joins_sources {
        let list = |path: &str| {
            let of_one = rawbson!({"$cond": [has_no_value(path), [], [path]]});
            rawbson!({"$cond": [{"$isArray": path}, path, of_one]})
        };
        let lists = references(row, sources.iter());
        let lists: RawArrayBuf = lists.iter().map(|path| list(path)).collect();
        // `$setDifference` drops repeated entries, and keeps the order of the rest.
        rawbson!({"$setDifference": [{"$concatArrays": lists}, []]})
    } else if is_released {
        // `release` has set the field to null if it was pinned before this write. It then takes the
        // newest value, which is the greatest `[stamp, value]`.
        let pair = |own: &Field| {
            Some(rawbson!([
                own.stamp.as_ref()?.reference(),
                own.path.reference()
            ]))
        };
        let fields = sources.iter().filter_map(|source| source.field(row));
        let pairs: RawArrayBuf = fields.filter_map(pair).collect();
        rawbson!({"$ifNull": [by_rule, {"$last": {"$max": pairs}}]})
    } else {
        by_rule.into()
    };
    let branch = |path: String| rawbson!({"case": {"$not": [has_no_value(&path)]}, "then": path});
    let branches = references(row, preferred(field, sources)).into_iter();
    match RawArrayBuf::from_iter(branches.map(branch)) {
        none if none.is_empty() => otherwise,
        branches => rawbson!({"$switch": {"branches": branches, "default": otherwise}}),
    }
}

/// Whether a stamped value from these sources can unpin the field, as `[]` from a preferred one
/// does.
///
/// The field must then get the newest value of all sources, which only the subdocuments still hold.
/// The rule alone would compare the new value only with the pinned one.
pub fn may_release<'a>(field: &Field, mut from: impl Iterator<Item = &'a Source>) -> bool {
    !field.rule.joins_sources && from.any(|source| field.prefer.contains(&source.name))
}

/// The rule's expression, or null while the field is pinned, so that `expression` decides afresh.
pub fn release(field: &Field, row: usize, sources: &Sources, by_rule: RawBson) -> RawBson {
    let paths = references(row, preferred(field, sources));
    let are_empty = paths.iter().map(|path| has_no_value(path)).collect_vec();
    rawbson!({"$cond": [{"$and": RawArrayBuf::from_iter(are_empty)}, by_rule, null]})
}
