//! The merge rule in MongoDB's terms. `record::Company::merge` says the same in memory.

use indexmap::IndexSet;
use jiff::Timestamp;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::{Bson, DateTime, Document, RawDocument, bson, doc};
use serde_json::Value;

use crate::record::{ABBS, Change, Company, Edit, SOURCE, STAMP};

pub fn new_document(key: Document, change: &Change) -> Document {
    let mut company = Company::default();
    company.merge(change);
    let mut document = doc! {"_id": ObjectId::new()};
    document.extend(key);
    document.insert(ABBS, company.abbs);
    document.insert(SOURCE, company.source);
    if let Some(time) = company.observed_at {
        document.insert(STAMP, date(time));
    }
    for (field, value) in company.kept {
        document.insert(field, to_bson(value));
    }
    document
}

/// Whether the change would leave the document as it is.
pub fn is_stored(change: &Change, document: &RawDocument) -> bool {
    let Some(before) = read_company(document) else {
        return false;
    };
    let mut after = before.clone();
    after.merge(change);
    // Bytes, because documents that differ only in the order of their fields count as equal.
    let bytes = |value: &Bson| doc! {"": value}.to_vec().ok();
    let is_there = |(field, value): &(&str, &Value)| {
        let stored = document
            .get(field)
            .ok()
            .flatten()
            .and_then(|raw| Bson::try_from(raw).ok());
        stored.is_some_and(|stored| bytes(&stored) == bytes(&to_bson(value)))
    };
    std::mem::take(&mut after.kept).iter().all(is_there) && after == before
}

/// `None` for a document of another shape, which only the server can judge.
fn read_company(document: &RawDocument) -> Option<Company<'_>> {
    let list = |field| {
        let entries = document.get_array(field).ok()?.into_iter();
        entries
            .map(|entry| entry.ok()?.as_str())
            .collect::<Option<_>>()
    };
    let observed_at = match document.get(STAMP).ok()? {
        Some(stamp) => {
            Some(Timestamp::from_millisecond(stamp.as_datetime()?.timestamp_millis()).ok()?)
        }
        None => None,
    };
    Some(Company {
        abbs: list(ABBS)?,
        source: list(SOURCE)?,
        observed_at,
        kept: Vec::new(),
    })
}

/// One atomic update. It holds nothing that was read, so it is right whatever the document is by now.
pub fn update(change: &Change) -> Bson {
    match change.edits[..] {
        [] => operators(change, &Edit::default()).into(),
        [edit] if edit.observed_at.is_none() && is_flat(edit) => operators(change, edit).into(),
        _ => pipeline(change).into(),
    }
}

/// Whether the change is one stamped list that is newer than the document's.
pub fn is_newer(change: &Change, document: &RawDocument) -> bool {
    let stored = document.get_datetime(STAMP).ok();
    matches!(change.edits[..], [edit] if edit.abbs.is_some() && is_flat(edit) && edit.observed_at.map(date) > stored)
}

/// A change that was seen to be newer needs no pipeline: its filter misses if it no longer is.
pub fn update_by_id(change: &Change, id: &Bson, is_newer: bool) -> Document {
    match change.edits[..] {
        [edit] if is_newer => {
            let filter = doc! {"_id": id, STAMP: {"$not": {"$gte": edit.observed_at.map(date)}}};
            doc! {"q": filter, "u": operators(change, edit)}
        }
        _ => doc! {"q": {"_id": id}, "u": update(change)},
    }
}

/// `$set` would read meaning into some field names inside a nested value.
fn is_flat(edit: &Edit) -> bool {
    !edit
        .kept
        .values()
        .any(|value| value.is_object() || value.is_array())
}

/// Cheaper for the server than a pipeline, but it cannot compare stamps.
fn operators(change: &Change, edit: &Edit) -> Document {
    let mut set: Document = edit
        .kept
        .iter()
        .map(|(f, v)| (f.clone(), to_bson(v)))
        .collect();
    set.extend(
        edit.observed_at
            .map(|time| (STAMP.to_owned(), date(time).into())),
    );
    let (mut add, mut on_insert) = (Document::new(), Document::new());
    for (field, entries) in [(ABBS, &change.added_abbs), (SOURCE, &change.source)] {
        match &edit.abbs {
            Some(abbs) if field == ABBS => set.insert(ABBS, abbs),
            _ if entries.is_empty() => on_insert.insert(field, Bson::Array(Vec::new())),
            _ => add.insert(field, doc! {"$each": list(entries)}),
        };
    }
    [
        ("$set", set),
        ("$addToSet", add),
        ("$setOnInsert", on_insert),
    ]
    .into_iter()
    .filter(|(_, fields)| !fields.is_empty())
    .map(|(operator, fields)| (operator.to_owned(), fields.into()))
    .collect()
}

fn pipeline(change: &Change) -> Vec<Document> {
    let lists = doc! {ABBS: union(ABBS, &change.added_abbs), SOURCE: union(SOURCE, &change.source)};
    let edits = change.edits.iter().map(|edit| overwrite(edit));
    let stages = std::iter::once(lists).chain(edits);
    stages.map(|fields| doc! {"$set": fields}).collect()
}

/// `$setUnion` would lose the order.
fn union(field: &str, entries: &IndexSet<&str>) -> Bson {
    let path = format!("${field}");
    let stored = bson!({"$cond": [{"$eq": [{"$type": &path}, "missing"]}, [], &path]});
    if entries.is_empty() {
        return stored;
    }
    let is_new = doc! {"$not": {"$in": ["$$this", &stored]}};
    let new = doc! {"$filter": {"input": {"$literal": list(entries)}, "cond": is_new}};
    bson!({"$concatArrays": [stored, new]})
}

fn overwrite(edit: &Edit) -> Document {
    let stamp = format!("${STAMP}");
    let time = edit.observed_at.map(date);
    // Anything but a date counts as no stamp, and null sorts before every date.
    let stored = bson!({"$cond": [{"$eq": [{"$type": &stamp}, "date"]}, &stamp, null]});
    let set_if = |condition: &Bson, field: &str, value: Bson| match time {
        Some(_) => bson!({"$cond": [condition, {"$literal": value}, format!("${field}")]}),
        None => bson!({"$literal": value}),
    };

    let mut fields = Document::new();
    if let Some(abbs) = &edit.abbs {
        let wins = bson!({"$gt": [[time, {"$literal": abbs}], [&stored, format!("${ABBS}")]]});
        fields.insert(ABBS, set_if(&wins, ABBS, abbs.into()));
        if time.is_some() {
            fields.insert(STAMP, doc! {"$max": [time, &stored]});
        }
    }
    for (field, value) in &edit.kept {
        let is_current = bson!({"$gte": [time, &stored]});
        fields.insert(field, set_if(&is_current, field, to_bson(value)));
    }
    fields
}

fn list(entries: &IndexSet<&str>) -> Bson {
    entries.iter().copied().collect()
}

fn date(time: Timestamp) -> DateTime {
    DateTime::from_millis(time.as_millisecond())
}

/// Plain JSON: `{"$oid": ...}` and its like stay data.
fn to_bson(value: &Value) -> Bson {
    match value {
        Value::Null => Bson::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => i32::try_from(whole).map_or(whole.into(), Bson::from),
            None => number.as_f64().into(),
        },
        Value::String(text) => text.into(),
        Value::Array(entries) => entries.iter().map(to_bson).collect(),
        Value::Object(fields) => Bson::Document(
            fields
                .iter()
                .map(|(f, v)| (f.clone(), to_bson(v)))
                .collect(),
        ),
    }
}
