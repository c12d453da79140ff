//! The merge rules: how new values combine with a stored one.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use mongodb::bson::{RawArrayBuf, RawBsonRef};

use super::document::{Value, entries};
use super::order::Ordered;
use super::{Conflict, Field, Stamped};

/// Applying the same values twice must equal applying them once, because delivery is at least
/// once. A rule need not give the same result in any order. Its options are in the `Field`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// The value with the latest time, and of equal times the one that is applied later.
    Newest,
    /// A set that only grows, in order of first arrival.
    Union,
    /// The value is set while the document has none.
    First,
    Min,
    Max,
    /// The entries that some source lists now. Each source's own list is its newest.
    Current,
}

impl Rule {
    pub const ALL: [Self; 6] = [
        Self::Newest,
        Self::Union,
        Self::First,
        Self::Min,
        Self::Max,
        Self::Current,
    ];

    /// As in the settings.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn takes_list(self) -> bool {
        matches!(self, Self::Union | Self::Current)
    }

    pub fn has_stamp(self) -> bool {
        matches!(self, Self::Newest | Self::Current)
    }

    pub fn needs_type(self) -> bool {
        matches!(self, Self::Min | Self::Max)
    }

    /// What the field holds after the new values, taken in turn.
    pub fn apply<'a>(
        self,
        field: &Field,
        stored: Stamped<'a>,
        new: &[Stamped<'a>],
    ) -> Result<Stamped<'a>, Conflict> {
        let value = match self {
            Self::Newest | Self::Current => return Ok(newest(stored, new)),
            Self::Union => union(field, stored, new)?,
            Self::First => first(field, stored, new),
            Self::Min => extreme(field, stored, new, Ordering::Less)?,
            Self::Max => extreme(field, stored, new, Ordering::Greater)?,
        };
        Ok(Stamped::new(value, None))
    }
}

fn newest<'a>(mut best: Stamped<'a>, new: &[Stamped<'a>]) -> Stamped<'a> {
    for next in new {
        if next.is_as_late_as(best.stamp) {
            best.value = next.value.clone();
            best.stamp = best.stamp.max(next.stamp);
        }
    }
    best
}

fn first<'a>(field: &Field, mut best: Stamped<'a>, new: &[Stamped<'a>]) -> Option<Value<'a>> {
    for next in new {
        if field.is_gap(best.get()) {
            best = next.clone();
        }
    }
    best.value
}

/// Stored text is compared as the field's type, if it converts. `wins` is how a new value that
/// wins compares with the stored one.
fn extreme<'a>(
    field: &Field,
    mut best: Stamped<'a>,
    new: &[Stamped<'a>],
    wins: Ordering,
) -> Result<Option<Value<'a>>, Conflict> {
    for next in new {
        if let Some(value) = best.get().filter(|value| !field.is_gap(Some(*value))) {
            let typed = field.typed(value)?;
            let typed = Some(Ordered(typed.as_raw_bson_ref()));
            if next.get().map(Ordered).cmp(&typed) != wins {
                continue;
            }
        }
        best = next.clone();
    }
    Ok(best.value)
}

/// A stored scalar counts as a list of one, except in `abbs` and `source`.
fn union<'a>(
    field: &Field,
    stored: Stamped<'a>,
    new: &[Stamped<'a>],
) -> Result<Option<Value<'a>>, Conflict> {
    let sent = || new.iter().filter_map(Stamped::get).flat_map(entries);
    let list = match stored.get() {
        Some(RawBsonRef::Array(list)) => list,
        Some(other) if field.is_built_in() => {
            return Err(Conflict::new(&field.path, other, "a list"));
        }
        scalar => {
            let first = scalar.filter(|_| !field.is_gap(scalar));
            return Ok(Some(Value::owned(distinct(
                first.into_iter().chain(sent()),
            ))));
        }
    };
    // The stored list can have a million entries, so it is only scanned, and once for all records.
    let mut lacking: BTreeSet<_> = sent().map(identity).collect();
    for entry in entries(list.into()) {
        lacking.remove(&identity(entry));
    }
    if lacking.is_empty() {
        return Ok(stored.value.clone());
    }
    let mut united = list.to_owned();
    for entry in sent() {
        if lacking.remove(&identity(entry)) {
            united.push(entry);
        }
    }
    Ok(Some(Value::owned(united)))
}

/// What tells the entries of a list apart. An integer and its digits as text are one entry, but
/// `"007"` is not 7.
fn identity(entry: RawBsonRef<'_>) -> Ordered<'_> {
    if let RawBsonRef::String(text) = entry
        && (text == "0" || !text.trim_start_matches('-').starts_with(['0', '+']))
        && let Ok(number) = text.parse()
    {
        return Ordered(RawBsonRef::Int64(number));
    }
    Ordered(entry)
}

/// The entries as `list` has them, for the server, to which 7 and `"7"` differ.
pub fn as_listed<'a>(list: RawBsonRef<'a>, sent: &'a RawArrayBuf) -> RawArrayBuf {
    let mut wanted: BTreeSet<_> = sent.into_iter().flatten().map(identity).collect();
    entries(list)
        .filter(|entry| wanted.remove(&identity(*entry)))
        .collect()
}

/// The first of each value.
pub fn distinct<'a>(entries: impl Iterator<Item = RawBsonRef<'a>>) -> RawArrayBuf {
    let mut seen = BTreeSet::new();
    entries
        .filter(|entry| seen.insert(identity(*entry)))
        .collect()
}

#[cfg(test)]
mod tests {
    use mongodb::bson::rawbson;
    use serde_json::json;

    use super::*;
    use crate::merge::settings::RecordSettings;

    #[test]
    fn an_integer_and_its_digits_are_one_entry_of_a_stored_list() -> anyhow::Result<()> {
        let settings: RecordSettings = serde_json::from_value(json!({"merge": {"v": "union"}}))?;
        let rules = settings.validate()?;
        let stamped = |list| Stamped::new(Some(Value::owned(list)), None);
        let (stored, sent) = (rawbson!([1, "2"]), rawbson!(["1", 2, "02"]));
        let united = Rule::Union.apply(&rules.table[2], stamped(stored), &[stamped(sent)])?;
        let expected = rawbson!([1, "2", "02"]);
        assert_eq!(united.get(), Some(expected.as_raw_bson_ref()));

        let listed = as_listed(expected.as_raw_bson_ref(), &RawArrayBuf::from_iter(["1"]));
        assert_eq!(listed, RawArrayBuf::from_iter([1]));
        Ok(())
    }
}
