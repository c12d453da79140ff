//! What a merge writes to the company's own fields, or to one source's subdocument. The two have the
//! same layout, but only a subdocument has a history.

use mongodb::bson::{DateTime, RawArrayBuf, RawBsonRef};

use super::document::{Value, View, entries, is_identical, size};
use super::extra::Usage;
use super::history::{self, Before, Change, HISTORY, History, LAST_AT, WRITES};
use super::rule::as_listed;
use super::sources::CHANGED_AT;
use super::{Edit, Edits, Field, Options, Rule, Stamped};

pub struct Target<'v, 'a> {
    pub stored: &'v View<'a>,
    pub edits: Edits<'a>,
    /// The time of this write.
    pub time: DateTime,
    /// A value changes, and not only a stamp.
    pub has_new_value: bool,
    pub extra: Option<Usage>,
    /// `None` unless the records are for this subdocument, and it keeps one.
    pub history: Option<History<'a>>,
    /// What the fields that change held before.
    changes: Vec<(&'a str, Change<'a>)>,
}

impl<'v, 'a> Target<'v, 'a> {
    pub fn new(stored: &'v View<'a>, edits: Edits<'a>, time: DateTime) -> Self {
        Self {
            stored,
            edits,
            time,
            has_new_value: false,
            extra: None,
            history: None,
            changes: Vec::new(),
        }
    }

    /// `is_named` says whether the company's `source` already names this one.
    pub fn open_history(&mut self, now: DateTime, is_named: impl FnOnce() -> bool) {
        let mut history = History::of(self.stored);
        self.time = history.next_time(now);
        if self.stored.raw().is_none() {
            (history.began_at, history.was_named) = (Some(self.time), is_named());
        }
        self.history = Some(history);
    }

    pub fn write(&mut self, field: &'a Field, before: &Stamped<'a>, after: Stamped<'a>) {
        self.has_new_value = self.has_new_value || after.differs(before);
        if is_identical(before.get(), after.get()) {
            self.remember(field, before.stamp, Before::Same);
        } else {
            self.remember(field, before.stamp, Before::Value(before.value.clone()));
        }
        field.write(&mut self.edits, before, after);
        field.guard(&mut self.edits);
    }

    /// A union is appended to with no guard, so writers that add to one list never miss because of
    /// each other. Without `sent`, only the entries that it lacks are sent.
    pub fn write_by_rule(
        &mut self,
        field: &'a Field,
        before: &Stamped<'a>,
        after: Stamped<'a>,
        sent: Option<RawArrayBuf>,
    ) {
        let (Rule::Union, Some(stored @ RawBsonRef::Array(_)), Some(list)) =
            (field.rule, before.get(), &after.value)
        else {
            return self.write(field, before, after);
        };
        let added: RawArrayBuf = entries(list.get()).skip(entries(stored).count()).collect();
        self.has_new_value |= !added.is_empty();
        if self.history.is_some() {
            self.remember(field, None, Before::Without(Value::owned(added.clone())));
        }
        if let Some(list) = after.value {
            let entries = sent.map_or(added, |sent| as_listed(list.get(), &sent));
            self.edits
                .put_at(&field.path.names, Edit::Append { entries, list });
        }
    }

    /// A new subdocument needs no changes, since all of it goes back to nothing.
    fn remember(&mut self, field: &'a Field, stamp: Option<DateTime>, before: Before<'a>) {
        if self.history.is_some() && self.stored.raw().is_some() {
            let at = self.time;
            self.changes.push((
                field.path.as_str(),
                Change {
                    at,
                    from: None,
                    stamp,
                    before,
                },
            ));
        }
    }

    fn stored_history_bytes(&self) -> usize {
        self.stored.get(HISTORY).map_or(0, size)
    }

    /// With no guard and nothing dropped, so that it lands whatever others add.
    fn append_history(&mut self) -> bool {
        // Only a whole history can say that a value has changed with no entry.
        let last_at = self
            .stored
            .object(HISTORY)
            .and_then(|history| history.get(LAST_AT));
        let [changed_at, last_at] =
            [self.stored.get(CHANGED_AT), last_at].map(|time| time?.as_datetime());
        if changed_at > last_at {
            return false;
        }
        let writes = self
            .stored
            .object(HISTORY)
            .and_then(|history| history.get(WRITES));
        let Some(mut list) = writes.and_then(RawBsonRef::as_array).map(ToOwned::to_owned) else {
            return false;
        };
        let mut added = History::default();
        for (field, change) in &self.changes {
            added.push(field, change.clone());
        }
        let added = added.writes();
        if list.as_bytes().len() + added.as_bytes().len() > history::MAX_BYTES / 4 {
            return false;
        }
        for write in entries((&added).into()) {
            list.push(write);
        }
        let mut edits = Edits::default();
        edits.put(
            WRITES,
            Edit::Append {
                entries: added,
                list: Value::owned(list),
            },
        );
        edits.put(LAST_AT, Edit::Overwrite(Value::owned(self.time)));
        self.edits.put(HISTORY, Edit::Inside(edits));
        true
    }
}

/// Adds this write to the history of each subdocument that it changes, and keeps all within bounds.
pub fn write_histories(mut targets: Vec<&mut Target>, most_changes: usize, options: Options) {
    let mut bytes = 0;
    for target in &mut targets {
        let changes_it = target.edits.has_changes() || target.has_new_value;
        let history = target.history.take().filter(|_| changes_it);
        let Some(mut history) =
            history.filter(|_| !(options.is_contended && target.append_history()))
        else {
            bytes += target.stored_history_bytes();
            continue;
        };
        for (field, change) in target.changes.drain(..) {
            history.push(field, change);
        }
        history.last_at = Some(target.time);
        history.trim(most_changes);
        let document = history.to_document();
        bytes += document.as_bytes().len();
        target.edits.put(HISTORY, Edit::Set(Value::owned(document)));
        target.history = Some(history);
    }
    if bytes <= options.history_bytes {
        return;
    }
    for target in targets
        .iter_mut()
        .filter(|target| target.stored_history_bytes() > 0)
    {
        target
            .history
            .get_or_insert_with(|| History::of(target.stored));
    }
    let mut histories: Vec<_> = targets
        .iter_mut()
        .filter_map(|target| target.history.as_mut())
        .collect();
    history::shrink(&mut histories, options.history_bytes);
    for target in targets {
        // With no room at all, `changed_at` alone says that the past is unknown.
        match target.history.as_ref().map(History::to_document) {
            Some(_) if options.history_bytes == 0 => target.edits.put(HISTORY, Edit::Remove),
            Some(document) => target.edits.put(HISTORY, Edit::Set(Value::owned(document))),
            None => {}
        }
    }
}
