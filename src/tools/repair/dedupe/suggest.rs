//! Finds companies that share a value, such as a stock code, and so may be one that was renamed.

use std::cmp::Ordering;
use std::iter::successors;
use std::pin::pin;

use futures_util::TryStreamExt;
use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{DateTime, RawBsonRef, RawDocument, doc};
use serde::{Deserialize, Serialize};

use super::key;
use super::sorter::{Sortable, Sorter};
use crate::merge::document::View;
use crate::merge::sources::{BY_SOURCE, CHANGED_AT, OTHER};
use crate::merge::stored::{self, Reading};
use crate::merge::{Field, FieldPath, NAME, Rules, SOURCE, document};
use crate::store::Store;
use crate::text;
use crate::tools::repair::{Progress, SAMPLES, scan};

/// A value that more names than this share is a placeholder or a site's mistake.
pub const MAX_NAMES: usize = 4;
/// A longer value identifies nothing.
const MAX_VALUE_BYTES: usize = 1000;
/// These bound the memory, and are far more than anyone can review.
const MAX_RENAMES: usize = 100_000;
const MAX_RENAME_BYTES: usize = 32 << 20;
const MAX_CHAIN: usize = 100;
const MAX_SOURCES: usize = 33;
const MAX_VALUES_OF_A_SOURCE: usize = 10;

/// A company with one of its values for the field.
#[derive(Clone, Serialize, Deserialize)]
struct Holder {
    /// The value, and then the key's other parts, since a rename merges only if those are equal.
    shared: Vec<String>,
    name: String,
    /// The field's own stamp, the company's latest stamp, and its place in `_id` order.
    recency: (Option<DateTime>, Option<DateTime>, i64),
    by_source: Vec<SourceValues>,
}

/// What one source gives a company for the field.
#[derive(Clone, Serialize, Deserialize)]
pub struct SourceValues {
    pub source: String,
    /// None if the collection does not remember who said what.
    pub values: Vec<String>,
    pub observed_at: Option<String>,
}

impl Sortable for Holder {
    /// By what is shared, and then the most recent first.
    fn order(&self, other: &Self) -> Ordering {
        (&self.shared, other.recency).cmp(&(&other.shared, self.recency))
    }
}

pub struct Rename {
    pub to: String,
    /// The value that both companies have.
    pub value: String,
    /// Of the old and of the new name.
    pub sources: [Vec<SourceValues>; 2],
}

#[derive(Default)]
pub struct Suggestions {
    /// By old name. No name leads back to itself.
    pub renames: IndexMap<String, Rename>,
    /// Whether any document has a value for the field.
    pub has_values: bool,
    /// How many values were left out because over `MAX_NAMES` names share them, and some of them.
    pub crowded: (u64, Vec<String>),
    /// Renames left out because they contradict one that another value gave.
    pub conflicts: u64,
    /// Renames left out because one source gives the two companies different values.
    pub told_apart: u64,
    /// Renames left out for lack of room.
    pub overflow: u64,
    bytes: usize,
}

/// Names are taken as the corrections leave them, so the result can be added to those.
pub async fn suggest(
    store: &Store,
    path: &FieldPath,
    progress: &mut impl Progress,
) -> anyhow::Result<Suggestions> {
    let rules = &store.rules;
    progress.begin("reading", Some(store.count().await?));
    let stamps = rules.table.iter().filter_map(|field| field.stamp.as_ref());
    let paths = stamps.chain([path]).filter_map(|path| path.names.first());
    let names = rules.key_names.iter().chain(paths).map(ToString::to_string);
    let names = names.chain([SOURCE.into(), BY_SOURCE.to_string()]);
    let mut documents = pin!(scan::projected(store, doc! {}, names).await?);

    let (mut sorter, mut position) = (Sorter::default(), 0);
    while let Some((document, _)) = documents.try_next().await? {
        for holder in holders(&document, position, path, rules) {
            sorter.push(holder)?;
        }
        position += 1;
        progress.advance(1);
    }
    let mut suggestions = Suggestions::default();
    sorter.sorted()?.process_results(|holders| {
        for (shared, holders) in &holders.chunk_by(|holder| holder.shared.clone()) {
            let holders = holders.unique_by(|holder| holder.name.clone());
            suggestions.add(&shared[0], &holders.take(MAX_NAMES + 1).collect_vec());
        }
    })?;
    Ok(suggestions)
}

/// A holder for each value of the field. A company that is blocked, or has no usable key, has none.
fn holders(
    document: &RawDocument,
    position: i64,
    path: &FieldPath,
    rules: &Rules,
) -> impl Iterator<Item = Holder> {
    let view = View::new(document, &|_| true);
    let field = rules.table.iter().find(|field| field.path == *path);
    let values = values_in(&view, path, field, rules);
    let by_source = by_source(&view, path, field, rules);

    let stamp = |field: &Field| field.stamped(&view).stamp;
    let recency = (
        field.and_then(stamp),
        rules.table.iter().filter_map(stamp).max(),
        position,
    );
    let key = key::of(document, rules).ok().flatten();
    values.into_iter().filter_map(move |value| {
        let mut shared = key.as_ref()?.to_vec();
        let name = shared.remove(rules.key.iter().position(|part| part == NAME)?);
        shared.insert(0, value);
        Some(Holder {
            shared,
            name,
            recency,
            by_source: by_source.clone(),
        })
    })
}

fn values_in(
    document: &View,
    path: &FieldPath,
    field: Option<&Field>,
    rules: &Rules,
) -> Vec<String> {
    let value = match field.map(|field| stored::read(document, field, rules)) {
        Some(Reading::Value { value, .. }) => Some(value),
        Some(_) => None,
        None => path.get(document).ok().flatten().map(Into::into),
    };
    let values = (value.iter()).flat_map(|value| match value.as_raw_bson_ref() {
        list @ RawBsonRef::Array(_) => document::entries(list).filter_map(as_text).collect(),
        single => Vec::from_iter(as_text(single)),
    });
    let is_usable = |value: &String| {
        value.len() <= MAX_VALUE_BYTES && !rules.is_absent(value, None) && !text::is_dashes(value)
    };
    values.filter(is_usable).collect()
}

fn by_source(
    company: &View,
    path: &FieldPath,
    field: Option<&Field>,
    rules: &Rules,
) -> Vec<SourceValues> {
    let of = |source: &str, mut values: Vec<String>, document: &View| {
        let stamp = field.and_then(|field| field.stamped(document).stamp);
        let time = stamp.or_else(|| document.get(CHANGED_AT)?.as_datetime());
        values.truncate(MAX_VALUES_OF_A_SOURCE);
        SourceValues {
            source: text::excerpt(source, 200),
            values,
            observed_at: time.and_then(|time| time.try_to_rfc3339_string().ok()),
        }
    };
    let mut by_source = Vec::new();
    for own in rules.sources.subdocuments(company).iter().take(MAX_SOURCES) {
        let values = values_in(own.fields, path, field, rules);
        if !values.is_empty() {
            by_source.push(of(own.name, values, own.fields));
        }
    }
    if by_source.is_empty() {
        let labels = company.get(SOURCE).into_iter().flat_map(document::entries);
        let labels = labels.filter_map(RawBsonRef::as_str).take(MAX_SOURCES);
        by_source.extend(labels.map(|label| of(label, Vec::new(), company)));
    }
    by_source
}

/// `other` stands for several sources, so it proves nothing.
fn are_told_apart(first: &Holder, second: &Holder) -> bool {
    let mut pairs = first.by_source.iter().cartesian_product(&second.by_source);
    pairs.any(|(ours, other)| {
        let is_known = !ours.values.is_empty() && !other.values.is_empty();
        let agree = ours.values.iter().any(|value| other.values.contains(value));
        ours.source == other.source && ours.source != OTHER && is_known && !agree
    })
}

/// A number equals its digits, since sites send a code either way.
fn as_text(value: RawBsonRef) -> Option<String> {
    Some(match value {
        RawBsonRef::String(value) => text::clean(value).into(),
        RawBsonRef::Int32(number) => number.to_string(),
        RawBsonRef::Int64(number) => number.to_string(),
        RawBsonRef::Double(number) if number.is_finite() => number.to_string(),
        RawBsonRef::DateTime(time) => time.try_to_rfc3339_string().ok()?,
        RawBsonRef::ObjectId(id) => id.to_hex(),
        _ => return None,
    })
}

impl Suggestions {
    /// `names` share `value`, and the most recent comes first.
    fn add(&mut self, value: &str, names: &[Holder]) {
        self.has_values = true;
        if names.len() > MAX_NAMES {
            let (count, samples) = &mut self.crowded;
            *count += 1;
            samples.extend((samples.len() < SAMPLES).then(|| value.into()));
        } else if let [to, older @ ..] = names {
            older.iter().for_each(|from| self.rename(from, to, value));
        }
    }

    fn rename(&mut self, old: &Holder, new: &Holder, value: &str) {
        if are_told_apart(old, new) {
            self.told_apart += 1;
            return;
        }
        let (from, to) = (old.name.as_str(), new.name.as_str());
        // The last name that the renames so far lead to. A chain that is too long is a conflict.
        let end = |name| {
            let next = |name: &&str| Some(self.renames.get(*name)?.to.as_str());
            let chain = successors(Some(name), next)
                .take(MAX_CHAIN + 1)
                .collect_vec();
            chain.last().copied().filter(|_| chain.len() <= MAX_CHAIN)
        };
        match (end(from), end(to)) {
            (Some(ours), Some(other)) if ours == other => {}
            (Some(ours), Some(_)) if ours == from => {
                if self.renames.len() == MAX_RENAMES || self.bytes > MAX_RENAME_BYTES {
                    self.overflow += 1;
                    return;
                }
                let sources = [old.by_source.clone(), new.by_source.clone()];
                let of_sources = serde_json::to_vec(&sources).map_or(0, |json| json.len());
                self.bytes += from.len() + to.len() + value.len() + of_sources;
                let (to, value) = (to.into(), value.into());
                self.renames
                    .insert(from.into(), Rename { to, value, sources });
            }
            _ => self.conflicts += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merge::{Correction, Corrections, RecordSettings};

    #[test]
    fn whatever_is_shared_the_renames_are_valid_corrections() {
        let rules = RecordSettings::default().validate().unwrap();
        let (mut random, mut conflicts) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let mut suggestions = Suggestions::default();
            let holder = |name: u8| Holder {
                shared: Vec::new(),
                name: name.to_string(),
                recency: (None, None, 0),
                by_source: Vec::new(),
            };
            let mut names = (0..8).map(holder).collect_vec();
            for _ in 0..10 {
                random.shuffle(&mut names);
                suggestions.add("value", &names[..random.usize(2..=MAX_NAMES)]);
            }
            let rows = suggestions.renames.iter().map(|(from, rename)| {
                let (field, from, to) = (NAME.into(), from.clone(), Some(rename.to.clone()));
                Ok(Correction {
                    line: 2,
                    field,
                    from,
                    to,
                })
            });
            let count = Corrections::new(rows, &rules).unwrap().count();
            assert!(count > 0 && count == suggestions.renames.len());
            conflicts += suggestions.conflicts;
        }
        assert!(conflicts > 0);
    }
}
