//! What a field holds, given what each source has said about it.

use mongodb::bson::RawBsonRef;

use super::document::Value;
use super::rule::distinct;
use super::sources::Source;
use super::stored::{self, Reading};
use super::{Field, Rule, Rules, Stamped};

/// One subdocument's value for a field.
pub struct SourceValue<'a> {
    /// `None` for a source that is no longer listed.
    pub source: Option<&'a Source>,
    pub value: Stamped<'a>,
}

/// The field as it follows from the subdocuments alone, which come with the most trusted first.
/// Its stamp is the latest of any source.
pub fn resolve<'a>(field: &Field, sources: &[SourceValue<'a>], rules: &Rules) -> Stamped<'a> {
    let values = || sources.iter().map(|source| &source.value);
    let value = derive(field, sources).or_else(|| combine(field, values(), rules).value);
    let stamp = values().filter_map(|value| value.stamp).max();
    Stamped::new(value, stamp)
}

/// The value that `prefer` or the rule `current` gives. `None` if the rule decides.
pub fn derive<'a>(field: &Field, sources: &[SourceValue<'a>]) -> Option<Value<'a>> {
    if let Some(pin) = pinned(field, sources) {
        return pin.value.value.clone();
    }
    if field.rule != Rule::Current {
        return None;
    }
    let listed = sources.iter().filter(|source| source.source.is_some());
    let lists: Vec<RawBsonRef> = listed.filter_map(|source| source.value.get()).collect();
    if lists.is_empty() {
        return None;
    }
    let entries = lists.into_iter().flat_map(|list| field.entries(list));
    Some(Value::owned(distinct(entries)))
}

/// The first preferred source that has a value other than `[]`.
pub fn pinned<'s, 'a>(
    field: &Field,
    sources: &'s [SourceValue<'a>],
) -> Option<&'s SourceValue<'a>> {
    for name in &field.prefer {
        for candidate in sources {
            let is_preferred = candidate.source.is_some_and(|source| source.name == *name);
            if is_preferred && field.has_entries(candidate.value.get()) {
                return Some(candidate);
            }
        }
    }
    None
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
                let value = Some(Value::Owned(value));
                let read = Stamped::new(value, stored.stamp);
                if is_lost {
                    emptied.get_or_insert(read);
                } else {
                    usable.push(read);
                }
            }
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
