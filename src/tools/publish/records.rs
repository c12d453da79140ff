//! From the objects in a file to records.

use mongodb::bson::DateTime;

use crate::decode::fields::{self, RecordReader};
use crate::decode::{Json, is_absent, json};
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Reason, Record, Rejection, Rules};

/// The records in one object, or none if its name is blocked. A document exported from the
/// collection gives one record for each of its stamps, so that publishing it keeps them all.
/// `default_stamp` applies to values that have no stamp.
pub fn records(
    object: &Json,
    rules: &Rules,
    reader: &mut RecordReader,
    default_stamp: Option<DateTime>,
) -> Result<Vec<Record>, Rejection> {
    if rules.sources.is_on() && object.names().any(|name| name == BY_SOURCE.as_str()) {
        return Err(Reason::Invalid.because(
            "the row has `by_source`, so it is a stored document, and publishing it would credit \
             each of its values to all of its sources; copy documents with mongodump and mongorestore",
        ));
    }
    let Some(whole) = reader.read(object)? else {
        return Ok(Vec::new());
    };
    if whole.observed_at.is_some() || whole.updates.is_empty() {
        let observed_at = whole.observed_at.or(default_stamp);
        return Ok(vec![Record {
            observed_at,
            ..whole
        }]);
    }
    let stamp_of = |row: usize| {
        let path = rules.table[row].own_stamp()?.as_str();
        let time = object.at(path).filter(|time| !is_absent(time, None, rules));
        Some(
            time.map(|time| fields::stamp(path, time, rules))
                .transpose(),
        )
    };
    // Fields with no stamp of their own go with the first that has one.
    let first = whole.updates.iter().find_map(|update| stamp_of(update.row));
    let first = first.transpose()?.flatten();
    let mut records: Vec<Record> = Vec::new();
    for update in whole.updates {
        let observed_at = stamp_of(update.row)
            .transpose()?
            .unwrap_or(first)
            .or(default_stamp);
        let update = rules.update(update.row, update.value, observed_at);
        match records.iter_mut().find(|r| r.observed_at == observed_at) {
            Some(record) => record.updates.push(update),
            None => records.push(Record {
                key: whole.key.clone(),
                observed_at,
                updates: vec![update],
                speakers: whole.speakers,
            }),
        }
    }
    Ok(records)
}

/// mongoexport's canonical form writes 360 as `{"$numberInt": "360"}`.
pub fn unwrap_numbers(value: &mut Json) {
    match (json::extended_number(value), value) {
        (Some(number), value) => *value = number,
        (None, Json::Array(entries)) => entries.iter_mut().for_each(unwrap_numbers),
        (None, Json::Object(fields)) => fields.iter_mut().for_each(|(_, v)| unwrap_numbers(v)),
        _ => {}
    }
}
