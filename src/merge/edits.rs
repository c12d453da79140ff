//! The changes to one document, and what they depend on.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mongodb::bson::raw::CStr;
use mongodb::bson::{RawArrayBuf, RawBsonRef, RawDocumentBuf};

use super::document::{NOTHING, Value, View, with_room};

/// By field name. They can be applied in memory, or sent to MongoDB as a patch.
#[derive(Default)]
pub struct Edits<'a>(IndexMap<&'a CStr, Edit<'a>, RandomState>);

/// The first three are guarded: they hold only while the field is as it was read.
pub enum Edit<'a> {
    Set(Value<'a>),
    Remove,
    /// Changes nothing. Other edits were computed from this field.
    Guard,
    /// Sets a value that depends on nothing, such as the time of the write.
    Overwrite(Value<'a>),
    /// Adds those of `entries` that the list lacks by then. For the list as read, that gives `list`.
    Append {
        entries: RawArrayBuf,
        list: Value<'a>,
    },
    Inside(Edits<'a>),
}

impl<'a> Edits<'a> {
    /// Replaces any earlier edit of that field, unless this one only guards it.
    pub fn put(&mut self, name: &'a CStr, edit: Edit<'a>) {
        if !matches!(edit, Edit::Guard) || !self.0.contains_key(name) {
            self.0.insert(name, edit);
        }
    }

    pub fn put_at(&mut self, path: &'a [impl AsRef<CStr>], edit: Edit<'a>) {
        match path {
            [] => {}
            [name] => self.put(name.as_ref(), edit),
            [parent, rest @ ..] => {
                let parent = self.0.entry(parent.as_ref());
                if let Edit::Inside(inside) = parent.or_insert(Edit::Inside(Self::default())) {
                    inside.put_at(rest, edit);
                }
            }
        }
    }

    /// Guards a field even if it is only appended to.
    pub fn guard_at(&mut self, path: &'a [impl AsRef<CStr>]) {
        self.put_at(path, Edit::Guard);
        let Some((name, rest)) = path.split_first() else {
            return;
        };
        match self.0.get_mut(name.as_ref()) {
            Some(Edit::Inside(inside)) => inside.guard_at(rest),
            Some(edit) => {
                if let Edit::Append { list, .. } = edit {
                    *edit = Edit::Set(list.clone());
                }
            }
            None => {}
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a CStr, &Edit<'a>)> {
        self.0.iter().map(|(name, edit)| (*name, edit))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_changes(&self) -> bool {
        self.0.values().any(Edit::is_change)
    }

    /// Drops all but the changed fields of the object `name`, if it has any. Says whether it had.
    pub fn narrow_to(&mut self, name: &CStr) -> bool {
        match self.0.get_mut(name) {
            Some(Edit::Inside(inside)) if inside.has_changes() => {
                inside.0.retain(|_, edit| edit.is_change());
                self.0.retain(|other, _| *other == name);
                true
            }
            _ => false,
        }
    }

    /// The document afterwards, built in one pass. A field that exists keeps its place.
    pub fn apply(&self, before: &View) -> RawDocumentBuf {
        let mut after = with_room(before.raw().map_or(0, |raw| raw.as_bytes().len()));
        for (name, stored) in before.fields() {
            match self.0.get(name) {
                Some(edit) => edit.append_to(&mut after, name, Some(stored), before),
                None => after.append(name, stored),
            }
        }
        for (name, edit) in self.iter() {
            if before.entry(name).is_none() {
                edit.append_to(&mut after, name, None, before);
            }
        }
        after
    }
}

impl Edit<'_> {
    fn is_change(&self) -> bool {
        match self {
            Self::Guard => false,
            Self::Inside(inside) => inside.has_changes(),
            _ => true,
        }
    }

    fn append_to(
        &self,
        after: &mut RawDocumentBuf,
        name: &CStr,
        stored: Option<RawBsonRef>,
        before: &View,
    ) {
        match self {
            Self::Set(value) | Self::Overwrite(value) | Self::Append { list: value, .. } => {
                after.append(name, value.get());
            }
            Self::Remove => {}
            Self::Inside(inside) if inside.has_changes() => {
                let parent = before.object(name).unwrap_or(&NOTHING);
                let object = inside.apply(parent);
                // A parent goes with its last field.
                if !object.is_empty() {
                    after.append(name, object);
                } else if let Some(stored) = stored.filter(|_| parent.fields().next().is_none()) {
                    after.append(name, stored);
                }
            }
            Self::Guard | Self::Inside(_) => {
                if let Some(stored) = stored {
                    after.append(name, stored);
                }
            }
        }
    }
}
