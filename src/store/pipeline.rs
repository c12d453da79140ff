//! Puts the rules' expressions together into one update pipeline.

use indexmap::IndexSet;
use itertools::Itertools;
use mongodb::bson::raw::CStr;
use mongodb::bson::{DateTime, rawbson, rawdoc};
use mongodb::bson::{RawArrayBuf, RawBson, RawDocument, RawDocumentBuf};

use super::values::{LOOKED_UP, Values};
use crate::merge::rule::conflict_error;
use crate::merge::sources::{CHANGED_AT, Source, Speakers, derived};
use crate::merge::{CREATED_AT, Field, FieldPath, Rules, UPDATED_AT, Update};

/// A pipeline's stages, in their order. The server allows only 200, so none is for a single field.
#[derive(Default)]
struct Stages {
    /// The fields that must be objects, or else the update fails.
    parents: IndexSet<String>,
    /// Removes what is no date from the places of stamps.
    stamps: RawDocumentBuf,
    /// The rules share one stage, so that each sees the document as it was.
    rules: RawDocumentBuf,
    /// `prefer` and `current` see the subdocuments as the rules have left them.
    derived: RawDocumentBuf,
    times: RawDocumentBuf,
}

/// `stored` is what a read has shown. It may be out of date, and only saves needless guards.
pub fn pipeline(
    values: &Values,
    speakers: Speakers,
    stored: Option<&RawDocument>,
    rules: &Rules,
    may_insert: bool,
) -> RawBson {
    let (mut all, mut stages, now) = (RawArrayBuf::new(), Stages::default(), DateTime::now());
    if let Values::Many { lookup, .. } = values {
        let looked_up = RawDocumentBuf::from_iter([(LOOKED_UP, lookup)]);
        all.push(rawdoc! {"$set": looked_up});
        stages.rules.append(LOOKED_UP, "$$REMOVE");
    }
    if rules.sources.is_on() && (may_insert || stored.is_none_or(|d| rules.sources.is_new_to(d))) {
        all.push(adopt(rules, now));
    }
    stages.merge(values, speakers, stored, rules, may_insert);
    if rules.timestamps {
        let created = rawbson!({"$cond": [is_insert(), now, "$created_at"]});
        stages.rules.append(CREATED_AT, created);
        let fields = values.updates().iter().map(|u| &rules.table[u.row]);
        stages.note_change(UPDATED_AT, fields, is_insert(), now);
    }
    for source in rules.sources.speaking(speakers) {
        let said = stored.and_then(|stored| source.target(stored).ok());
        stages.remember(values, source, said, rules, now);
    }
    if !stages.parents.is_empty() {
        all.push(require_objects(&stages.parents));
    }
    if !stages.stamps.is_empty() {
        all.push(rawdoc! {"$set": stages.stamps});
    }
    all.push(rawdoc! {"$set": stages.rules});
    for set in [stages.derived, stages.times] {
        if !set.is_empty() {
            all.push(rawdoc! {"$set": set});
        }
    }
    all.into()
}

impl Stages {
    /// Merges the values into the company's own fields.
    fn merge(
        &mut self,
        values: &Values,
        speakers: Speakers,
        stored: Option<&RawDocument>,
        rules: &Rules,
        may_insert: bool,
    ) {
        let (updates, sources, mut stamps) = (values.updates(), &rules.sources, Vec::new());
        for (row, field) in rules.table.iter().enumerate() {
            match updates.binary_search_by_key(&row, |update| update.row).ok() {
                Some(place) => {
                    let mut merged =
                        values.merged(place, field, stored.and_then(|d| field.value(d)));
                    if field.is_derived() {
                        let is_released = updates[place].stamp.is_some()
                            && derived::may_release(field, sources.speaking(speakers));
                        if is_released {
                            merged = derived::release(field, row, sources, merged);
                        }
                        let value = derived::expression(field, row, sources, is_released);
                        self.derived.append(&field.path, value);
                    }
                    self.rules.append(&field.path, merged);
                    stamps.extend(values.latest_stamp(place, field));
                }
                None if may_insert && field.is_built_in() => {
                    let empty = rawbson!({"$cond": [is_insert(), [], field.path.reference()]});
                    self.rules.append(&field.path, empty);
                }
                None => {}
            }
            if row >= Rules::SOURCE_ROW {
                for (path, time) in stamps.drain(..) {
                    self.rules.append(path, time);
                }
            }
        }
        let paths = updates.iter().map(|update| &rules.table[update.row].path);
        (self.parents).extend(paths.flat_map(|path| path.parents()).map(String::from));
        let stamped = updates.iter().filter(|update| is_stamped(update));
        let stamps = stamped.filter_map(|update| rules.table[update.row].stamp.as_ref());
        for stamp in stamps.unique_by(|stamp| stamp.as_str()) {
            if stored.is_none_or(|stored| has_odd_stamp(stored, stamp)) {
                self.stamps.append(stamp, only_if_date(stamp));
            }
        }
    }

    /// Merges the values into one source's subdocument, of which a read has shown `said`.
    fn remember(
        &mut self,
        values: &Values,
        source: &Source,
        said: Option<&RawDocument>,
        rules: &Rules,
        now: DateTime,
    ) {
        let fields = (values.updates().iter().enumerate())
            .filter_map(|(place, update)| Some((place, update, source.field(update.row)?)));
        let is_fit = |said| (fields.clone()).all(|(_, u, _)| rules.table[u.row].read(said).is_ok());
        if !said.is_some_and(is_fit) {
            let paths = fields.clone().map(|(_, _, own)| &own.path);
            let paths = [&source.changed_at].into_iter().chain(paths);
            (self.parents).extend(paths.flat_map(|path| path.parents()).map(String::from));
        }
        for (place, update, own) in fields.clone() {
            let field = &rules.table[update.row];
            let read = said.and_then(|said| field.value(said));
            self.rules
                .append(&own.path, values.merged(place, own, read));
            if let Some((path, time)) = values.latest_stamp(place, own) {
                self.rules.append(path, time);
            }
            if let Some((stamp, own_stamp)) = field.own_stamp().zip(own.own_stamp())
                && is_stamped(update)
                && said.is_none_or(|said| has_odd_stamp(said, stamp))
            {
                self.stamps.append(own_stamp, only_if_date(own_stamp));
            }
        }
        let is_new = rawbson!({"$not": [{"$first": source.changed_at.reference()}]});
        let fields = fields.map(|(_, _, own)| own);
        self.note_change(source.changed_at.as_ref(), fields, is_new, now);
    }

    /// Sets `time` if one of the fields changes, or if `is_new`. Until the last stage, `time` also
    /// holds the old values, to compare the new ones with.
    fn note_change<'f>(
        &mut self,
        time: &CStr,
        fields: impl Iterator<Item = &'f Field>,
        is_new: RawBson,
        now: DateTime,
    ) {
        let fields: RawArrayBuf = fields.map(|field| field.path.reference()).collect();
        let held = &*format!("${time}");
        self.rules.append(time, rawbson!([held, fields.clone()]));
        let has_changed = rawbson!({"$or": [is_new, {"$ne": [{"$last": held}, fields]}]});
        let unchanged = rawbson!({"$ifNull": [{"$first": held}, "$$REMOVE"]});
        (self.times).append(time, rawbson!({"$cond": [has_changed, now, unchanged]}));
    }
}

fn is_stamped(update: &Update) -> bool {
    update.stamp.or(update.stamp_to_store).is_some()
}

/// Gives `other` a copy of what a document held before its first write under `record.sources`.
fn adopt(rules: &Rules, now: DateTime) -> RawDocumentBuf {
    let mut other = copy(&rules.remembered_paths().collect_vec(), 0);
    other.append(CHANGED_AT, now);
    let first = rawbson!({"$cond": [is_insert(), {"$literal": {}}, {"other": other}]});
    rawdoc! {"$set": {"by_source": {"$ifNull": ["$by_source", first]}}}
}

/// An object with those of the paths that exist, from the name at `depth` on.
fn copy(paths: &[&FieldPath], depth: usize) -> RawDocumentBuf {
    let firsts = paths.iter().unique_by(|path| path.names[depth].as_str());
    let entry = |first: &&FieldPath| {
        let name = first.names[depth].clone();
        let Some(parent) = first.parents().nth(depth) else {
            return (name, first.reference().into());
        };
        let inner = paths.iter().copied().filter(|p| p.names[depth] == name);
        let inner = inner.collect_vec();
        let types: RawArrayBuf = inner
            .iter()
            .map(|p| rawbson!({"$type": p.reference()}))
            .collect();
        let has_any = rawbson!({"$and": [
            {"$eq": [{"$type": format!("${parent}")}, "object"]},
            {"$ne": [{"$setUnion": [types]}, ["missing"]]},
        ]});
        (
            name,
            rawbson!({"$cond": [has_any, copy(&inner, depth + 1), "$$REMOVE"]}),
        )
    };
    firsts.map(entry).collect()
}

/// Whether the document holds anything but a date in place of this stamp.
fn has_odd_stamp(stored: &RawDocument, stamp: &FieldPath) -> bool {
    matches!(stamp.get(stored), Ok(Some(value)) if value.as_datetime().is_none())
}

/// Anything but a date counts as no stamp. Each expression costs the server time, so this is left
/// out where a read has shown that it is not needed.
fn only_if_date(stamp: &FieldPath) -> RawBson {
    let is_date = rawbson!({"$eq": [{"$type": stamp.reference()}, "date"]});
    rawbson!({"$cond": [is_date, stamp.reference(), "$$REMOVE"]})
}

/// `$set` on a subfield would replace a parent that is a scalar, and go into one that is a list.
fn require_objects(parents: &IndexSet<String>) -> RawDocumentBuf {
    let branch = |parent: &String| {
        let is_fit =
            rawbson!({"$in": [{"$type": format!("${parent}")}, ["object", "missing", "null"]]});
        rawbson!({"case": {"$not": [is_fit]}, "then": conflict_error(parent, "an object")})
    };
    let branches: RawArrayBuf = parents.iter().map(branch).collect();
    rawdoc! {"$replaceWith": {"$switch": {"branches": branches, "default": "$$ROOT"}}}
}

/// An upsert gives a new document its `_id` only after the pipeline has run.
fn is_insert() -> RawBson {
    rawbson!({"$eq": [{"$type": "$_id"}, "missing"]})
}
