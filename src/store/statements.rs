//! Builds the inserts and atomic updates that merge records into their documents.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::raw::{CStr, CString, cstr};
use mongodb::bson::{DateTime, rawdoc};
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::pipeline::pipeline;
use super::values::Values;
use crate::merge::document::Indexed;
use crate::merge::sources::{BY_SOURCE, CHANGED_AT, Speakers};
use crate::merge::{CREATED_AT, FieldPath, Record, Rules, UPDATED_AT, Update};

fn key_filter(record: &Record, rules: &Rules) -> RawDocumentBuf {
    let parts = record.key.iter().map(String::as_str);
    rules.key_names.iter().zip(parts).collect()
}

pub fn new_document(record: &Record, rules: &Rules) -> RawDocumentBuf {
    let empty = RawArrayBuf::new();
    let mut fields = Vec::new();
    let mut stamps = Vec::new();
    for (row, field) in rules.table.iter().enumerate() {
        let update = record.update(row);
        let value = update.map(|update| update.value.as_raw_bson_ref());
        let value = value.or(field.is_built_in().then_some((&empty).into()));
        fields.extend(value.map(|value| (&*field.path.names, value)));
        let stamp = field
            .own_stamp()
            .zip(update.and_then(|update| update.stamp_to_store));
        stamps.extend(stamp.map(|(path, time)| (&*path.names, time.into())));
        // The stored order is `abbs`, `source`, the stamp of `abbs`, then each field and its stamp.
        if row >= Rules::SOURCE_ROW {
            fields.append(&mut stamps);
        }
    }
    let mut document = rawdoc! {"_id": ObjectId::new()};
    for (name, part) in rules.key_names.iter().zip(record.key.iter()) {
        document.append(name, part.as_str());
    }
    append_nested(&mut document, &fields);
    if rules.timestamps {
        let now = DateTime::now();
        document.append(CREATED_AT, now);
        document.append(UPDATED_AT, now);
    }
    if rules.sources.is_on() {
        document.append(BY_SOURCE, first_said(record, rules));
    }
    document
}

/// The `by_source` of a new document.
fn first_said(record: &Record, rules: &Rules) -> RawDocumentBuf {
    let mut fields = Vec::new();
    for update in &record.updates {
        let field = &rules.table[update.row];
        if field.is_remembered() {
            fields.push((&*field.path.names, update.value.as_raw_bson_ref()));
            let stamp = field.own_stamp().zip(update.stamp_to_store);
            fields.extend(stamp.map(|(path, time)| (&*path.names, time.into())));
        }
    }
    let mut said = RawDocumentBuf::new();
    append_nested(&mut said, &fields);
    said.append(CHANGED_AT, DateTime::now());
    let speakers = rules.sources.speaking(record.speakers);
    speakers
        .map(|source| (&source.stored_name, &said))
        .collect()
}

/// Appends values by their paths, with one subdocument for those that share a parent.
fn append_nested(document: &mut RawDocumentBuf, fields: &[(&[CString], RawBsonRef)]) {
    let mut parents = IndexMap::<_, Vec<_>>::new();
    for &(path, value) in fields {
        match path {
            [name] => document.append(name, value),
            [parent, rest @ ..] => parents.entry(parent).or_default().push((rest, value)),
            [] => {}
        }
    }
    for (name, fields) in parents {
        let mut parent = RawDocumentBuf::new();
        append_nested(&mut parent, &fields);
        document.append(name, parent);
    }
}

/// What a record still has to do to a document that was read.
///
/// A statement made from it matches nothing if that document is gone or has been renamed, and is
/// right whatever else has been written to it since.
pub struct Remainder<'a> {
    record: &'a Record,
    stored: &'a RawDocument,
    updates: Vec<Update>,
    /// A stored value is one that its rule cannot merge into, such as text in place of `source`.
    has_conflict: bool,
    /// Something other than a date stands in the place of a stamp.
    has_odd_stamp: bool,
}

/// What the documents of one multi-update must have in common.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape {
    is_stamped: bool,
    /// The updated subfields and derived fields. Other fields can be optional within a statement,
    /// but setting a subfield creates its parent, and a derived field is always computed again.
    rows: Vec<usize>,
    speakers: Speakers,
    is_new_to_sources: bool,
}

impl<'a> Remainder<'a> {
    pub fn new(record: &'a Record, stored: &'a RawDocument, rules: &Rules) -> Self {
        let speakers = rules.sources.speaking(record.speakers);
        let subdocuments = Result::<Vec<_>, _>::from_iter(speakers.map(|s| s.target(stored)));
        let mut has_conflict = subdocuments.is_err();
        let subdocuments = Vec::from_iter(subdocuments.into_iter().flatten().map(Indexed::new));
        let (company, mut has_odd_stamp) = (Indexed::new(stored), false);
        let mut needed_by = |document: &Indexed, update: &Update| {
            let field = &rules.table[update.row];
            let read = field.read_indexed(document);
            let is_there = |path: &FieldPath| matches!(path.get_indexed(document), Ok(Some(_)));
            has_odd_stamp |= read.as_ref().is_ok_and(|read| read.stamp.is_none())
                && field.stamp.as_ref().is_some_and(is_there);
            has_conflict |= !read.as_ref().is_ok_and(|read| field.accepts(*read));
            match read.ok().and_then(|read| read.value) {
                Some(value) if !has_conflict => (field.rule.remainder)(field, value, update),
                _ => Some(update.clone()),
            }
        };
        let remainder = |update: &Update| {
            let (field, needed) = (&rules.table[update.row], needed_by(&company, update));
            if !rules.sources.is_on() {
                return needed;
            } else if !field.is_remembered() {
                return Some(update.clone());
            }
            // What another source has said can be retracted at any moment. So an update is left out
            // only if the record's own sources hold it too.
            let lacking = (subdocuments.iter()).filter(|said| needed_by(said, update).is_some());
            (lacking.count() > 0 || needed.is_some() || field.is_derived()).then(|| update.clone())
        };
        Self {
            record,
            stored,
            updates: record.updates.iter().filter_map(remainder).collect(),
            has_conflict,
            has_odd_stamp,
        }
    }

    /// Remainders of one shape can share a multi-update. `None` if the document needs a pipeline of
    /// its own, or has an `_id` of a type whose values the server may take for equal.
    pub fn shape(&self, rules: &Rules) -> Option<Shape> {
        let time = self.updates.iter().find_map(|update| update.stamp);
        let is_usual = |update: &Update| {
            let field = &rules.table[update.row];
            // Folded records can leave each field with a stamp of its own.
            update.stamp == field.stamp.as_ref().and(time)
                && update.stamp_to_store == field.own_stamp().and(time)
        };
        let has_object_id = self.stored.get_object_id("_id").is_ok();
        if self.has_conflict
            || self.has_odd_stamp
            || !has_object_id
            || !self.updates.iter().all(is_usual)
        {
            return None;
        }
        let must_be_in_all = |&row: &usize| {
            let field = &rules.table[row];
            field.path.names.len() > 1 || field.is_derived()
        };
        Some(Shape {
            is_stamped: time.is_some(),
            rows: self.rows().filter(must_be_in_all).collect(),
            speakers: self.record.speakers,
            is_new_to_sources: rules.sources.is_new_to(self.stored),
        })
    }

    /// The rows that it updates.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.updates.iter().map(|update| update.row)
    }

    /// An update by key and `_id`.
    pub fn update(&self, rules: &Rules) -> RawDocumentBuf {
        let mut filter = key_filter(self.record, rules);
        let is_plain = !self.has_conflict && !rules.sources.is_on();
        let operators = is_plain.then(|| operators(&self.updates, rules)).flatten();
        let (values, speakers) = (Values::One(&self.updates), self.record.speakers);
        let change = operators.map_or_else(
            || pipeline(&values, speakers, Some(self.stored), rules, false),
            RawBson::from,
        );
        if let Ok(Some(id)) = self.stored.get("_id") {
            filter.append(cstr!("_id"), id);
        }
        rawdoc! {"q": filter, "u": change}
    }
}

/// One statement for remainders of one shape, which the server parses and plans only once.
///
/// Each document changes atomically. An error stops the statement, and the reply does not say which
/// documents were changed before that.
pub fn multi_update(remainders: &[Remainder], rules: &Rules) -> RawDocumentBuf {
    let id = |remainder: &Remainder| remainder.stored.get_object_id("_id").ok();
    let ids: RawArrayBuf = remainders.iter().filter_map(id).collect();
    let updates = remainders.iter().flat_map(|remainder| &remainder.updates);
    let mut samples = BTreeMap::new();
    updates.for_each(|update| _ = samples.insert(update.row, update));
    let samples = Vec::from_iter(samples.into_values().cloned());
    // With its key, so that a document that has been renamed fails the statement.
    let fields = rules.key.iter().map(|name| format!("${name}"));
    let identity = RawArrayBuf::from_iter(fields.chain(["$_id".into()]));
    let documents = remainders.iter().zip(&ids).map(|(remainder, id)| {
        let key = remainder
            .record
            .key
            .iter()
            .map(|part| RawBsonRef::String(part));
        (
            RawArrayBuf::from_iter(key.chain(id)).into(),
            &*remainder.updates,
        )
    });
    let values = Values::many(&samples, identity.into(), &Vec::from_iter(documents));
    let first = remainders.first();
    let speakers = first.map(|r| r.record.speakers).unwrap_or_default();
    let change = pipeline(&values, speakers, first.map(|r| r.stored), rules, false);
    rawdoc! {"q": {"_id": {"$in": ids}}, "u": change, "multi": true}
}

/// An update by key, which inserts the document if it is missing.
pub fn upsert(record: &Record, stored: Option<&RawDocument>, rules: &Rules) -> RawDocumentBuf {
    let values = Values::One(&record.updates);
    let change = pipeline(&values, record.speakers, stored, rules, true);
    rawdoc! {"q": key_filter(record, rules), "u": change, "upsert": true}
}

/// `None` if some rule needs a pipeline.
fn operators(updates: &[Update], rules: &Rules) -> Option<RawDocumentBuf> {
    if updates.is_empty() {
        // It changes nothing, and still waits until what was read is durable.
        return Some(rawdoc! {"$setOnInsert": {"source": []}});
    } else if rules.timestamps {
        return None;
    }
    let mut operators: Vec<(&CStr, RawDocumentBuf)> = Vec::new();
    for update in updates {
        let field = &rules.table[update.row];
        let (name, operand) = (field.rule.operator)(update)?;
        match operators.iter_mut().find(|(known, _)| *known == name) {
            Some((_, fields)) => fields.append(&field.path, operand),
            None => operators.push((name, [(&field.path, operand)].into_iter().collect())),
        }
    }
    Some(operators.into_iter().collect())
}
