//! A source's earlier values, which its subdocument keeps in `_history`.
//!
//! ```text
//! {began_at, was_named, unknown_until, last_at,
//!  writes: [{at, from, stamp, stamps: [field], values: [{field, was | added | unknown}]}]}
//! ```
//!
//! A write says what its fields held before it. A recrawl moves all stamps at once, so they share one
//! entry, and `stamps: true` repeats the last list of them. With `from`, an entry stands for all the
//! recrawls from then until `at`.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{DateTime, RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::Stamped;
use super::document::{self, Value, View, entries, size};
use super::order::Ordered;
use super::sources::CHANGED_AT;

pub const HISTORY: &CStr = cstr!("_history");
pub const WRITES: &CStr = cstr!("writes");
pub const LAST_AT: &CStr = cstr!("last_at");
/// For all sources of a document together.
pub const MAX_BYTES: usize = 256 << 10;

#[derive(Clone, Default)]
pub struct History<'a> {
    /// When the subdocument was made, if that is known.
    pub began_at: Option<DateTime>,
    /// The company's `source` named this source before that.
    pub was_named: bool,
    /// Nothing is known of the values before the write at this time.
    pub unknown_until: Option<DateTime>,
    /// The time of the last write.
    pub last_at: Option<DateTime>,
    /// By field, the oldest first.
    changes: IndexMap<&'a str, Vec<Change<'a>>>,
}

/// What one field held before one write.
#[derive(Clone)]
pub struct Change<'a> {
    pub at: DateTime,
    /// The first of the writes, if it stands for several that moved only the stamp.
    pub from: Option<DateTime>,
    pub stamp: Option<DateTime>,
    pub before: Before<'a>,
}

#[derive(Clone)]
pub enum Before<'a> {
    /// Only the stamp changed.
    Same,
    Value(Option<Value<'a>>),
    /// A union lacked these entries.
    Without(Value<'a>),
    Unknown,
}

/// A field at an earlier time.
pub enum Past<'a> {
    Unchanged,
    Known(Stamped<'a>),
    Unknown,
}

impl Change<'_> {
    fn is_of_value(&self) -> bool {
        matches!(self.before, Before::Value(_) | Before::Without(_))
    }

    fn bytes(&self) -> usize {
        match &self.before {
            Before::Value(Some(value)) | Before::Without(value) => size(value.get()),
            _ => 0,
        }
    }
}

fn just_before(time: DateTime) -> DateTime {
    DateTime::from_millis(time.timestamp_millis().saturating_sub(1))
}

impl<'a> History<'a> {
    /// A value that has changed with no entry, as under an earlier release, makes the past unknown.
    pub fn of(subdocument: &View<'a>) -> Self {
        let stored = subdocument.get(HISTORY).and_then(RawBsonRef::as_document);
        let mut history = stored.map(Self::read).unwrap_or_default();
        let changed_at = subdocument
            .get(CHANGED_AT)
            .and_then(RawBsonRef::as_datetime);
        if changed_at > history.last_at {
            history.forget(changed_at);
        }
        history
    }

    fn read(stored: &'a RawDocument) -> Self {
        let mut history = Self {
            began_at: stored.get_datetime("began_at").ok(),
            was_named: stored.get_bool("was_named").unwrap_or(false),
            unknown_until: stored.get_datetime("unknown_until").ok(),
            last_at: stored.get_datetime(LAST_AT).ok(),
            changes: IndexMap::new(),
        };
        let mut last_names = None;
        for write in list(stored, WRITES.as_str()).filter_map(RawBsonRef::as_document) {
            let (Ok(at), stamp) = (write.get_datetime("at"), write.get_datetime("stamp").ok())
            else {
                continue;
            };
            let from = write.get_datetime("from").ok();
            if let Some(names) = document::get(write, "stamps") {
                last_names = Some(names)
                    .filter(|names| names.as_array().is_some())
                    .or(last_names);
                for field in last_names
                    .into_iter()
                    .flat_map(entries)
                    .filter_map(RawBsonRef::as_str)
                {
                    let before = Before::Same;
                    history.push(
                        field,
                        Change {
                            at,
                            from,
                            stamp,
                            before,
                        },
                    );
                }
            }
            for entry in list(write, "values").filter_map(RawBsonRef::as_document) {
                let before = match document::get(entry, "added") {
                    Some(added) => Before::Without(Value::Borrowed(added)),
                    None if entry.get_bool("unknown").is_ok() => Before::Unknown,
                    None => Before::Value(document::get(entry, "was").map(Value::Borrowed)),
                };
                if let Ok(field) = entry.get_str("field") {
                    history.push(
                        field,
                        Change {
                            at,
                            from,
                            stamp,
                            before,
                        },
                    );
                }
            }
        }
        history
    }

    pub fn push(&mut self, field: &'a str, change: Change<'a>) {
        self.last_at = self.last_at.max(Some(change.at));
        let changes = self.changes.entry(field).or_default();
        changes.insert(
            changes.partition_point(|other| other.at <= change.at),
            change,
        );
    }

    /// Gives up all that is known up to the write at this time, which is the last.
    pub fn forget(&mut self, time: Option<DateTime>) {
        self.changes.clear();
        (self.unknown_until, self.last_at) = (time, time);
    }

    /// The time of a write that is made now. Each is later than the last, whatever the clocks say.
    pub fn next_time(&self, now: DateTime) -> DateTime {
        match self.last_at {
            Some(last) if last >= now => {
                DateTime::from_millis(last.timestamp_millis().saturating_add(1))
            }
            _ => now,
        }
    }

    pub fn changes(&self, field: &str) -> &[Change<'a>] {
        self.changes.get(field).map_or(&[], Vec::as_slice)
    }

    /// When the field last got a value or a stamp, if that is known.
    pub fn written_at(&self, field: &str) -> Option<DateTime> {
        match self.changes(field).last() {
            Some(change) => Some(change.at),
            None => self.began_at.filter(|_| self.unknown_until.is_none()),
        }
    }

    /// What the field held before the writes at `since` and later, given what it holds now.
    pub fn past(&self, field: &str, now: &Stamped<'a>, since: DateTime) -> Past<'a> {
        if self.began_at >= Some(since) {
            return Past::Known(Stamped::default());
        }
        if self.unknown_until >= Some(since) {
            return Past::Unknown;
        }
        let changes = self.changes(field);
        let later = &changes[changes.partition_point(|change| change.at < since)..];
        let mut past = now.clone();
        for change in later.iter().rev() {
            // Amid recrawls that share an entry, the latest stamp that is possible is the likeliest.
            let is_amid = change.from.is_some_and(|from| from < since);
            let latest = past.stamp.min(Some(just_before(since))).filter(|_| is_amid);
            past.stamp = change.stamp.max(latest);
            past.value = match &change.before {
                Before::Same => past.value,
                Before::Value(value) => value.clone(),
                Before::Without(added) => past.value.map(|list| without(list.get(), added.get())),
                Before::Unknown => return Past::Unknown,
            };
        }
        if later.is_empty() {
            Past::Unchanged
        } else {
            Past::Known(past)
        }
    }

    /// Takes the field's writes at `since` and later out. What was unknown stays so before that.
    pub fn undo(&mut self, field: &str, since: DateTime) {
        let Some(changes) = self.changes.get_mut(field) else {
            return;
        };
        let later = changes.split_off(changes.partition_point(|change| change.at < since));
        if later
            .iter()
            .any(|change| matches!(change.before, Before::Unknown))
        {
            let (at, before) = (just_before(since), Before::Unknown);
            *changes = vec![Change {
                at,
                from: None,
                stamp: None,
                before,
            }];
        } else if let Some(first) = later.into_iter().next()
            && first.from.is_some_and(|from| from < since)
        {
            changes.push(Change {
                at: just_before(since),
                ..first
            });
        }
    }

    /// After `undo` for every field. Returns when a value has last changed.
    pub fn end_before(
        &mut self,
        since: DateTime,
        changed_at: Option<DateTime>,
    ) -> Option<DateTime> {
        self.changes.retain(|_, changes| {
            changes.retain(|change| change.at < since);
            !changes.is_empty()
        });
        self.unknown_until = self.unknown_until.min(Some(just_before(since)));
        let start = self.began_at.max(self.unknown_until);
        let all = || self.changes.values().flatten();
        let of_values = all().filter(|change| !matches!(change.before, Before::Same));
        let changed_at = (changed_at.filter(|time| *time < since))
            .or(of_values.map(|change| change.at).max().max(start))
            .or(Some(just_before(since)));
        self.last_at = all().map(|change| change.at).max().max(changed_at);
        changed_at
    }

    /// The history of one subdocument that is made of several, so far with no changes.
    pub fn of_merged(histories: &[Self]) -> Self {
        let all = || histories.iter();
        Self {
            began_at: all().map(|history| history.began_at).min().flatten(),
            was_named: all().any(|history| history.was_named),
            unknown_until: all().filter_map(|history| history.unknown_until).max(),
            last_at: all().filter_map(|history| history.last_at).max(),
            changes: IndexMap::new(),
        }
    }

    /// For a field that is moved out of `extra`.
    pub fn rename(&mut self, from: &str, to: &'a str) {
        for change in self.changes.shift_remove(from).unwrap_or_default() {
            self.push(to, change);
        }
    }

    /// Keeps the last `most` values of each field, and as many of its recrawls.
    pub fn trim(&mut self, most: usize) {
        let of_values = self
            .changes
            .values()
            .flatten()
            .filter(|change| change.is_of_value());
        let times: BTreeSet<_> = of_values.map(|change| change.at).collect();
        let value_writes: Vec<_> = times.into_iter().rev().take(most).collect();
        for changes in self.changes.values_mut() {
            while trim_one(changes, most, &value_writes) {}
        }
    }

    pub fn to_document(&self) -> RawDocumentBuf {
        let mut stored = RawDocumentBuf::new();
        for (name, time) in [
            (cstr!("began_at"), self.began_at),
            (cstr!("unknown_until"), self.unknown_until),
            (LAST_AT, self.last_at),
        ] {
            if let Some(time) = time {
                stored.append(name, time);
            }
        }
        if self.was_named {
            stored.append(cstr!("was_named"), true);
        }
        stored.append(WRITES, self.writes());
        stored
    }

    pub fn writes(&self) -> RawArrayBuf {
        let mut by_write = BTreeMap::<_, (Vec<&str>, RawArrayBuf)>::new();
        for (field, changes) in &self.changes {
            for change in changes {
                let (stamps, values) = by_write
                    .entry((change.at, change.from, change.stamp))
                    .or_default();
                let (name, value) = match &change.before {
                    Before::Same => {
                        stamps.push(field);
                        continue;
                    }
                    Before::Value(value) => (cstr!("was"), value.as_ref().map(Value::get)),
                    Before::Without(added) => (cstr!("added"), Some(added.get())),
                    Before::Unknown => (cstr!("unknown"), Some(true.into())),
                };
                let mut entry = rawdoc! {"field": *field};
                if let Some(value) = value {
                    entry.append(name, value);
                }
                values.push(entry);
            }
        }
        let (mut writes, mut last_names) = (RawArrayBuf::new(), Vec::new());
        for ((at, from, stamp), (names, values)) in by_write {
            let mut write = rawdoc! {"at": at};
            for (name, time) in [(cstr!("from"), from), (cstr!("stamp"), stamp)] {
                if let Some(time) = time {
                    write.append(name, time);
                }
            }
            if !names.is_empty() && names == last_names {
                write.append(cstr!("stamps"), true);
            } else if !names.is_empty() {
                write.append(
                    cstr!("stamps"),
                    RawArrayBuf::from_iter(names.iter().copied()),
                );
                last_names = names;
            }
            if !values.is_empty() {
                write.append(cstr!("values"), values);
            }
            writes.push(write);
        }
        writes
    }
}

fn list<'a>(object: &'a RawDocument, name: &str) -> impl Iterator<Item = RawBsonRef<'a>> + use<'a> {
    document::get(object, name).into_iter().flat_map(entries)
}

fn without<'a>(list: RawBsonRef, added: RawBsonRef) -> Value<'a> {
    let added: BTreeSet<_> = entries(added).map(Ordered).collect();
    let kept = entries(list).filter(|entry| !added.contains(&Ordered(*entry)));
    Value::owned(RawArrayBuf::from_iter(kept))
}

/// Drops one change if there are too many, and says whether it did.
///
/// A change of a stamp alone goes into the one before it. The first of them since a new value of any
/// field stays and does not count, so the stamps from just before a bad crawl are kept however often
/// it is repeated. Of the others, the one goes that tells the least for its age.
fn trim_one(changes: &mut Vec<Change>, most: usize, value_writes: &[DateTime]) -> bool {
    let is_repeat = |index: usize| {
        let (earlier, change) = (&changes[index - 1], &changes[index]);
        matches!(
            (&earlier.before, &change.before),
            (Before::Same, Before::Same)
        ) && !value_writes
            .iter()
            .any(|at| earlier.at < *at && *at <= change.at)
    };
    let repeats: Vec<_> = (1..changes.len())
        .filter(|index| is_repeat(*index))
        .collect();
    let stamp = |index: usize| {
        changes[index]
            .stamp
            .map_or(0.0, |stamp| stamp.timestamp_millis() as f64)
    };
    let last = changes.len().saturating_sub(1);
    let loss = |index: usize| {
        let start = stamp(index - 1);
        (stamp(last.min(index + 1)) - start) / (stamp(last) - start).max(1.0)
    };
    let least = repeats
        .iter()
        .min_by(|a, b| loss(**a).total_cmp(&loss(**b)));
    if let Some(&index) = least.filter(|_| repeats.len() > most) {
        let at = changes.remove(index).at;
        let earlier = &mut changes[index - 1];
        (earlier.from, earlier.at) = (earlier.from.or(Some(earlier.at)), at);
        return true;
    }
    let values = changes.iter().filter(|change| change.is_of_value()).count();
    let oldest = changes
        .iter()
        .position(Change::is_of_value)
        .filter(|_| values > most);
    oldest.map(|index| forget_up_to(changes, index)).is_some()
}

fn forget_up_to(changes: &mut Vec<Change>, index: usize) {
    changes[index].before = Before::Unknown;
    changes.drain(..index);
}

/// Forgets the oldest values of a document's histories, until together they fit.
pub fn shrink(histories: &mut [&mut History], max_bytes: usize) {
    let excess = |histories: &[&mut History]| {
        let sizes = histories
            .iter()
            .map(|history| history.to_document().as_bytes().len());
        sizes.sum::<usize>().saturating_sub(max_bytes)
    };
    let mut to_free = excess(histories);
    let mut values = Vec::new();
    for (index, history) in histories.iter().enumerate() {
        for (field, changes) in history.changes.values().enumerate() {
            let sized = changes.iter().filter(|change| change.bytes() > 0);
            // A value that could never fit must not push the others out.
            values.extend(sized.map(|change| {
                (
                    change.bytes() <= max_bytes,
                    change.at,
                    change.bytes(),
                    index,
                    field,
                )
            }));
        }
    }
    values.sort_unstable();
    for (_, at, bytes, index, field) in values {
        let changes = &mut histories[index].changes[field];
        if let Some(position) = changes
            .iter()
            .position(|change| change.at == at)
            .filter(|_| to_free > 0)
        {
            forget_up_to(changes, position);
            to_free = to_free.saturating_sub(bytes);
        }
    }
    histories.sort_by_key(|history| history.last_at);
    for index in 0..histories.len() {
        if excess(histories) == 0 {
            break;
        }
        let last_at = histories[index].last_at;
        histories[index].forget(last_at);
    }
}
