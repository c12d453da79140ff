//! Puts the rules' expressions together into one update pipeline.

use itertools::Itertools;
use mongodb::bson::{DateTime, rawbson, rawdoc};
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::record::rule::{Operands, conflict_error, literal};
use crate::record::{CREATED_AT, FieldPath, Rules, UPDATED_AT, Update};

/// The new values for one document, or for several that get the same kinds of update.
pub enum Values<'a> {
    One(&'a [Update]),
    /// Each document finds its updates by the place of its `_id` in `ids`.
    Many {
        ids: &'a RawArrayBuf,
        updates: Vec<&'a [Update]>,
    },
}

impl<'a> Values<'a> {
    fn first(&self) -> &'a [Update] {
        match self {
            Self::One(updates) => updates,
            Self::Many { updates, .. } => updates.first().copied().unwrap_or_default(),
        }
    }

    /// An expression for one part of the update at `place`.
    fn operand(&self, place: usize, part: impl Fn(&'a Update) -> RawBsonRef<'a>) -> RawBson {
        match self {
            Self::One(updates) => literal(part(&updates[place])),
            Self::Many { ids, updates } => {
                let parts: RawArrayBuf = updates.iter().map(|all| part(&all[place])).collect();
                let index = rawbson!({"$indexOfArray": [literal((*ids).clone()), "$_id"]});
                rawbson!({"$arrayElemAt": [literal(parts), index]})
            }
        }
    }

    /// The same for a stamp. `None` if the update has none.
    fn stamp(&self, place: usize, stamp: fn(&Update) -> Option<DateTime>) -> Option<RawBson> {
        let part = |update| stamp(update).map_or(RawBsonRef::Null, RawBsonRef::DateTime);
        stamp(&self.first()[place]).map(|_| self.operand(place, part))
    }
}

/// The rules share one stage, so that each sees the document as it was.
pub fn pipeline(
    values: &Values,
    stored: Option<&RawDocument>,
    rules: &Rules,
    may_insert: bool,
) -> RawBson {
    let updates = values.first();
    let (mut set, mut stamps) = (RawDocumentBuf::new(), Vec::new());
    for (row, field) in rules.table.iter().enumerate() {
        match updates.iter().position(|update| update.row == row) {
            Some(place) => {
                let read = stored.and_then(|stored| field.path.get(stored).ok()?);
                let new = Operands {
                    value: values.operand(place, |update| update.value.as_raw_bson_ref()),
                    stamp: values.stamp(place, |update| update.stamp),
                };
                set.append(&field.path, field.rule.expression(field, read, new));
                let stamp = values.stamp(place, |update| update.stamp_to_store);
                stamps.extend(field.own_stamp().zip(stamp));
            }
            None if may_insert && field.is_built_in() => {
                let empty = rawbson!({"$cond": [is_insert(), [], field.path.reference()]});
                set.append(&field.path, empty);
            }
            None => {}
        }
        if row >= Rules::SOURCE_ROW {
            for (path, time) in stamps.drain(..) {
                set.append(path, rawbson!({"$max": [time, path.reference()]}));
            }
        }
    }
    let paths = || updates.iter().map(|update| &rules.table[update.row].path);
    let mut stages = RawArrayBuf::new();
    for parent in paths().flat_map(|path| path.parents()).unique() {
        stages.push(require_object(parent));
    }
    let stamps = updates
        .iter()
        .filter(|update| update.stamp.or(update.stamp_to_store).is_some());
    let stamps = stamps.filter_map(|update| rules.table[update.row].stamp.as_ref());
    for stamp in stamps.unique_by(|stamp| stamp.as_str()) {
        if stored.is_none_or(|stored| has_odd_stamp(stored, stamp)) {
            stages.push(drop_unless_date(stamp));
        }
    }
    if !rules.timestamps {
        stages.push(rawdoc! {"$set": set});
        return stages.into();
    }
    // For one stage, `updated_at` also holds the old values, to compare the new ones with.
    let fields: RawArrayBuf = paths().map(|path| path.reference()).collect();
    let now = DateTime::now();
    set.append(
        CREATED_AT,
        rawbson!({"$cond": [is_insert(), now, "$created_at"]}),
    );
    set.append(UPDATED_AT, rawbson!(["$updated_at", fields.clone()]));
    let has_changed = rawbson!({"$or": [is_insert(), {"$ne": [{"$last": "$updated_at"}, fields]}]});
    let unchanged = rawbson!({"$ifNull": [{"$first": "$updated_at"}, "$$REMOVE"]});
    stages.push(rawdoc! {"$set": set});
    stages.push(rawdoc! {"$set": {"updated_at": {"$cond": [has_changed, now, unchanged]}}});
    stages.into()
}

/// Whether the document holds anything but a date in place of this stamp.
pub fn has_odd_stamp(stored: &RawDocument, stamp: &FieldPath) -> bool {
    matches!(stamp.get(stored), Ok(Some(value)) if value.as_datetime().is_none())
}

/// Anything but a date counts as no stamp. Each expression costs the server time, so this is left
/// out where a read has shown that it is not needed.
fn drop_unless_date(stamp: &FieldPath) -> RawDocumentBuf {
    let is_date = rawbson!({"$eq": [{"$type": stamp.reference()}, "date"]});
    let value = rawbson!({"$cond": [is_date, stamp.reference(), "$$REMOVE"]});
    rawdoc! {"$set": RawDocumentBuf::from_iter([(stamp, value)])}
}

/// `$set` on a subfield would replace a parent that is a scalar, and go into one that is a list.
fn require_object(parent: &str) -> RawDocumentBuf {
    let is_fit =
        rawbson!({"$in": [{"$type": format!("${parent}")}, ["object", "missing", "null"]]});
    rawdoc! {"$replaceWith": {"$cond": [is_fit, "$$ROOT", conflict_error(parent, "an object")]}}
}

/// An upsert gives a new document its `_id` only after the pipeline has run.
fn is_insert() -> RawBson {
    rawbson!({"$eq": [{"$type": "$_id"}, "missing"]})
}
