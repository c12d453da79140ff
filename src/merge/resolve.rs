//! What a field holds, given what each source has said about it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use mongodb::bson::{DateTime, RawBson, RawBsonRef};

use super::document::Value;
use super::order::Ordered;
use super::rule::distinct;
use super::sources::Source;
use super::stored::{self, Reading};
use super::{Field, Rule, Rules, Stamped};

/// One subdocument's value for a field.
#[derive(Clone)]
pub struct SourceValue<'a> {
    /// `None` for a source that is no longer listed.
    pub source: Option<&'a Source>,
    pub value: Stamped<'a>,
    /// When the worker wrote it, if the history tells.
    pub written_at: Option<DateTime>,
}

/// The field as it follows from the subdocuments alone, which come with the most trusted first.
/// Its stamp is the latest of any source.
pub fn resolve<'a>(field: &Field, sources: &[SourceValue<'a>], rules: &Rules) -> Stamped<'a> {
    let stamp = latest_stamp(sources);
    if let Some(derived) = derive(field, sources) {
        return Stamped::new(derived.value, stamp);
    }
    let mut ranked: Vec<_> = sources.iter().collect();
    match field.rule {
        Rule::Newest => ranked.sort_by_key(|source| Reverse(source.written_at)),
        Rule::First => ranked.sort_by_key(|source| source.written_at),
        _ => {}
    }
    let best = combine(field, ranked.iter().map(|source| &source.value), rules);
    Stamped::new(best.value, stamp)
}

fn latest_stamp(sources: &[SourceValue]) -> Option<DateTime> {
    sources.iter().filter_map(|source| source.value.stamp).max()
}

/// What `prefer` or the rule `current` gives, which may be no value. `None` if the rule decides.
pub fn derive<'a>(field: &Field, sources: &[SourceValue<'a>]) -> Option<Stamped<'a>> {
    if let Some(pin) = pinned(field, sources) {
        return Some(pin.value.clone());
    }
    if field.rule != Rule::Current {
        return None;
    }
    let listed = || sources.iter().filter(|source| source.source.is_some());
    let lists: Vec<RawBsonRef> = listed().filter_map(|source| source.value.get()).collect();
    if lists.is_empty() {
        return listed()
            .any(|source| source.value.is_unset())
            .then(Stamped::default);
    }
    let entries = lists.into_iter().flat_map(|list| field.entries(list));
    Some(Stamped::new(Some(Value::owned(distinct(entries))), None))
}

/// The first preferred source that has a value other than `[]`, or has said that there is none.
pub fn pinned<'s, 'a>(
    field: &Field,
    sources: &'s [SourceValue<'a>],
) -> Option<&'s SourceValue<'a>> {
    for name in &field.prefer {
        for candidate in sources {
            let is_preferred = candidate.source.is_some_and(|source| source.name == *name);
            if is_preferred
                && (candidate.value.is_unset() || field.has_entries(candidate.value.get()))
            {
                return Some(candidate);
            }
        }
    }
    None
}

/// The company's field once its subdocuments have gone from `before` to `after`. A value or a list
/// entry that none of `before` holds was edited by hand, and stays.
pub fn follow<'a>(
    field: &Field,
    stored: &Stamped<'a>,
    before: &[SourceValue],
    after: &[SourceValue<'a>],
    rules: &Rules,
) -> Stamped<'a> {
    let mut result = resolve(field, after, rules);
    let held = Held::by(field, before, rules);
    let is_derived = derive(field, after).is_some();
    let is_by_hand = match stored.get().filter(|value| field.has_entries(Some(*value))) {
        None => !held.values.is_empty() && !held.has_none,
        Some(list) if field.rule.takes_list() => {
            result.value = with_entries_by_hand(field, list, result.get(), &held, is_derived);
            false
        }
        Some(value) => !held.holds(value, field),
    };
    if is_by_hand && stored.stamp > latest_stamp(before) {
        result.stamp = result.stamp.max(stored.stamp);
    }
    let is_by_order = !is_derived && is_by_arrival(field, stored, after);
    if is_by_hand || is_by_order || !result.differs(stored) {
        result.value = stored.value.clone();
    }
    if result.value.is_none() && field.is_built_in() && stored.value.is_some() {
        result.value = Some(Value::empty_list());
    }
    result
}

/// What some subdocuments hold for a field: as it is stored, and converted and corrected.
struct Held {
    values: Vec<RawBson>,
    /// One of them is empty, unset, or removed by the corrections.
    has_none: bool,
}

impl Held {
    fn by(field: &Field, sources: &[SourceValue], rules: &Rules) -> Self {
        let (mut values, mut has_none) = (Vec::new(), false);
        for source in sources {
            let stored = source.value.get();
            let reading = stored::read_value(stored, field, rules);
            has_none |= reading.is_lost() || source.value.is_unset();
            if !field.has_entries(stored) {
                has_none |= stored.is_some();
                continue;
            }
            values.extend(stored.map(RawBson::from));
            if let Reading::Value { value, .. } = reading {
                values.push(value);
            }
        }
        Self { values, has_none }
    }

    fn entries(&self, field: &Field) -> BTreeSet<Ordered<'_>> {
        let lists = self.values.iter().map(RawBson::as_raw_bson_ref);
        lists
            .flat_map(|list| field.entries(list))
            .map(Ordered)
            .collect()
    }

    /// An earlier rule may have put a list together from several.
    fn holds(&self, value: RawBsonRef, field: &Field) -> bool {
        if self
            .values
            .iter()
            .any(|held| Ordered(held.as_raw_bson_ref()) == Ordered(value))
        {
            return true;
        }
        let held = self.entries(field);
        field
            .entries(value)
            .all(|entry| held.contains(&Ordered(entry)))
    }
}

/// `resolved` and the entries of `stored` that no source held. A union keeps its stored order.
fn with_entries_by_hand<'a>(
    field: &Field,
    stored: RawBsonRef,
    resolved: Option<RawBsonRef>,
    held: &Held,
    is_derived: bool,
) -> Option<Value<'a>> {
    let held = held.entries(field);
    let of_sources = || resolved.into_iter().flat_map(|list| field.entries(list));
    let stays: BTreeSet<_> = of_sources().map(Ordered).collect();
    let kept = field
        .entries(stored)
        .filter(|entry| stays.contains(&Ordered(*entry)) || !held.contains(&Ordered(*entry)));
    let list = if is_derived {
        distinct(of_sources().chain(kept))
    } else {
        distinct(kept.chain(of_sources()))
    };
    (resolved.is_some() || !list.is_empty()).then(|| Value::owned(list))
}

/// Whether the order of arrival has chosen the stored value, for all that the subdocuments tell.
fn is_by_arrival(field: &Field, stored: &Stamped, sources: &[SourceValue]) -> bool {
    let with_value = || {
        sources
            .iter()
            .filter(|source| source.value.value.is_some() || source.value.is_unset())
    };
    let mut holders = with_value().filter(|source| !source.value.differs(stored));
    match field.rule {
        Rule::Newest => holders.any(|source| source.value.stamp == latest_stamp(sources)),
        Rule::First if !field.is_gap(stored.get()) => {
            let candidates = with_value().filter(|source| !field.is_gap(source.value.get()));
            let earliest = candidates.map(|source| source.written_at).min().flatten();
            holders.any(|source| earliest.is_none() || source.written_at == earliest)
        }
        _ => false,
    }
}

/// Merges stored values as if each came in a record, converted and corrected. Where arrival would
/// decide, the first wins. A value that the rule cannot use counts only if there is no other.
pub fn combine<'s, 'a: 's>(
    field: &Field,
    values: impl Iterator<Item = &'s Stamped<'a>>,
    rules: &Rules,
) -> Stamped<'a> {
    let (mut usable, mut emptied, mut unusable) = (Vec::new(), None, None);
    for stored in values {
        let reading = stored::read_value(stored.get(), field, rules);
        let is_lost = reading.is_lost();
        match reading {
            Reading::Value { value, .. } => {
                let read = Stamped::new(Some(Value::Owned(value)), stored.stamp);
                if is_lost {
                    emptied.get_or_insert(read);
                } else {
                    usable.push(read);
                }
            }
            Reading::Gap if stored.is_unset() => usable.push(stored.clone()),
            Reading::Unconvertible if unusable.is_none() => unusable = stored.value.clone(),
            _ => {}
        }
    }
    if usable.len() > 1 {
        if field.rule.has_stamp() {
            usable.reverse();
        }
        let merged = field.rule.apply(field, Stamped::default(), &usable);
        return merged.unwrap_or_default();
    }
    usable
        .pop()
        .or(emptied)
        .unwrap_or(Stamped::new(unusable, None))
}
