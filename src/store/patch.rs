//! The guarded update. It holds computed values and no rule.
//!
//! A patch has these parts, each an object by field name, and left out if it is empty:
//!
//! | part | holds |
//! |---|---|
//! | `was` | The guarded values, as they were read. |
//! | `absent` | A null for each guarded field that was missing. |
//! | `set` | The new values. |
//! | `unset` | A null for each field to remove. |
//! | `add` | The entries to append to a list, unless it has them by then. |
//! | `in` | A patch for a subdocument. |
//!
//! The whole patch applies, or none of it. A document that fails a guard stays as it is, so a miss
//! shows in the number of modified documents.

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use mongodb::bson::raw::{BindRawBsonRef, CStr, cstr};
use mongodb::bson::{
    RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawbson, rawdoc,
};

use crate::merge::document::{Entry, NOTHING, View, size, with_room};
use crate::merge::{Edit, Edits};
use crate::mongo::MAX_STATEMENT_BYTES;

/// Leaves room for the statement around the patch.
const MAX_PATCH_BYTES: usize = MAX_STATEMENT_BYTES - (1 << 20);
const SMALL_VALUE_BYTES: usize = 1024;

pub fn patch(edits: &Edits, stored: &View) -> RawDocumentBuf {
    // If the old and the new values do not fit one command, only their stamps guard the largest.
    let mut max_bytes = MAX_STATEMENT_BYTES;
    loop {
        let patch = patch_guarding(max_bytes, edits, stored);
        if patch.as_bytes().len() <= MAX_PATCH_BYTES || max_bytes <= SMALL_VALUE_BYTES {
            return patch;
        }
        max_bytes /= 8;
    }
}

/// A part that costs nothing while it is empty, as most are.
#[derive(Default)]
struct Part(Option<RawDocumentBuf>);

impl Part {
    fn put(&mut self, name: &CStr, value: impl BindRawBsonRef) {
        self.0
            .get_or_insert_with(|| with_room(0))
            .append(name, value);
    }
}

fn patch_guarding(max_bytes: usize, edits: &Edits, stored: &View) -> RawDocumentBuf {
    let [mut was, mut absent, mut set, mut unset, mut add, mut inside]: [Part; 6] =
        Default::default();
    let mut guard = |name: &CStr| match stored.entry(name).map(Entry::value) {
        None => absent.put(name, RawBsonRef::Null),
        Some(Some(value)) if size(value) <= max_bytes => was.put(name, value),
        Some(_) => {}
    };
    for (name, edit) in edits.iter() {
        match edit {
            Edit::Guard => guard(name),
            Edit::Remove => {
                guard(name);
                unset.put(name, RawBsonRef::Null);
            }
            Edit::Set(value) => {
                guard(name);
                set.put(name, value.get());
            }
            Edit::Overwrite(value) => set.put(name, value.get()),
            Edit::Append { entries, .. } => add.put(name, entries),
            Edit::Inside(edits) => match stored.object(name) {
                Some(parent) => inside.put(name, patch_guarding(max_bytes, edits, parent)),
                None => {
                    guard(name);
                    if edits.has_changes() {
                        set.put(name, edits.apply(&NOTHING));
                    }
                }
            },
        }
    }
    let parts = [
        (cstr!("was"), was),
        (cstr!("absent"), absent),
        (cstr!("set"), set),
        (cstr!("unset"), unset),
        (cstr!("add"), add),
        (cstr!("in"), inside),
    ];
    let filled = || {
        parts
            .iter()
            .filter_map(|(name, part)| Some((*name, part.0.as_ref()?)))
    };
    let mut patch = with_room(filled().map(|(_, part)| part.as_bytes().len()).sum());
    for (name, part) in filled() {
        patch.append(name, part);
    }
    patch
}

/// An update of the one document that matches `filter`.
pub fn own_statement(filter: RawDocumentBuf, patch: RawDocumentBuf) -> RawDocumentBuf {
    let mut shape = Shape::default();
    shape.add(&patch);
    let update = shape.pipeline(rawbson!({"$literal": patch.clone()}));
    rawdoc! {"q": filter, "u": update}
}

/// One update for several documents, which the server parses and plans only once. Each changes
/// atomically. An error stops it, and the reply does not say which were changed before that.
pub fn shared_statement(ids: RawArrayBuf, patches: &[&RawDocument]) -> RawDocumentBuf {
    let mut shape = Shape::default();
    for patch in patches {
        shape.add(patch);
    }
    let patches: RawArrayBuf = patches.iter().copied().collect();
    let index = rawbson!({"$indexOfArray": [{"$literal": ids.clone()}, "$_id"]});
    let update = shape.pipeline(rawbson!({"$arrayElemAt": [{"$literal": patches}, index]}));
    rawdoc! {"q": {"_id": {"$in": ids}}, "u": update, "multi": true}
}

/// The lists and subdocuments that any patch of a statement has. Only these take an expression each.
#[derive(Default)]
struct Shape<'a> {
    removes: bool,
    lists: IndexSet<&'a CStr, RandomState>,
    inside: IndexMap<&'a CStr, Shape<'a>, RandomState>,
}

impl<'a> Shape<'a> {
    fn add(&mut self, patch: &'a RawDocument) {
        for (part, fields) in patch.iter().flatten() {
            let fields = fields.as_document().into_iter().flatten().flatten();
            match part.as_str() {
                "unset" => self.removes = true,
                "add" => self.lists.extend(fields.map(|(name, _)| name)),
                "in" => {
                    for (name, inner) in fields {
                        if let Some(inner) = inner.as_document() {
                            self.inside.entry(name).or_default().add(inner);
                        }
                    }
                }
                _ => {}
            }
        }
    }

    fn pipeline(&self, patch: RawBson) -> RawBson {
        let (guard, result) = (self.guard("$$ROOT", "$$p"), self.result("$$ROOT", "$$p"));
        let guarded = rawbson!({"$cond": [guard, result, "$$ROOT"]});
        rawbson!([{"$replaceWith": {"$let": {"vars": {"p": patch}, "in": guarded}}}])
    }

    /// The guarded values are still there if writing them back would change nothing. That needs no
    /// expression for each field. It takes null and missing for equal.
    fn guard(&self, stored: &str, patch: &str) -> RawBson {
        let (was, absent) = (&*format!("{patch}.was"), &*format!("{patch}.absent"));
        let mut all = RawArrayBuf::new();
        all.push(rawdoc! {"$eq": [
            {"$mergeObjects": [absent, stored]},
            {"$mergeObjects": [absent, stored, absent, was]},
        ]});
        for name in &self.lists {
            let is_list = rawbson!({"$isArray": format!("{stored}.{name}")});
            all.push(rawdoc! {"$cond": [format!("{patch}.add.{name}"), is_list, true]});
        }
        for (name, inner) in &self.inside {
            let patch = format!("{patch}.in.{name}");
            let parent = format!("{stored}.{name}");
            let is_object = rawbson!({"$eq": [{"$type": parent.as_str()}, "object"]});
            let guard = rawbson!({"$cond": [is_object, inner.guard(&parent, &patch), false]});
            all.push(rawdoc! {"$cond": [patch, guard, true]});
        }
        rawbson!({"$and": all})
    }

    fn result(&self, stored: &str, patch: &str) -> RawBson {
        let mut computed = RawDocumentBuf::new();
        for name in &self.lists {
            let (list, entries) = (
                &*format!("{stored}.{name}"),
                &*format!("{patch}.add.{name}"),
            );
            // `$setDifference` takes linear time. Unlike `$setUnion`, it keeps the order.
            let longer = rawbson!({"$concatArrays": [list, {"$setDifference": [entries, list]}]});
            computed.append(name, rawdoc! {"$cond": [entries, longer, "$$REMOVE"]});
        }
        for (name, inner) in &self.inside {
            let patch = format!("{patch}.in.{name}");
            let result = inner.result(&format!("{stored}.{name}"), &patch);
            computed.append(name, rawdoc! {"$cond": [patch, result, "$$REMOVE"]});
        }
        let merged = rawbson!({"$mergeObjects": [stored, format!("{patch}.set"), computed]});
        if !self.removes {
            return merged;
        }
        let unset = rawbson!({"$objectToArray": {"$ifNull": [format!("{patch}.unset"), {}]}});
        let stays = rawbson!({"$not": [{"$in": ["$$this.k", "$$unset.k"]}]});
        let kept = rawbson!({"$filter": {"input": {"$objectToArray": merged}, "cond": stays}});
        rawbson!({"$arrayToObject": {"$let": {"vars": {"unset": unset}, "in": kept}}})
    }
}
