//! Computes a document as it would be if one source's records had never come.

use std::collections::BTreeSet;

use mongodb::bson::{DateTime, RawArrayBuf, RawBsonRef, RawDocumentBuf};

use super::document::{Value, View, entries};
use super::extra::EXTRA;
use super::order::Ordered;
use super::rule::distinct;
use super::sources::{BY_SOURCE, CHANGED_AT, Source, Subdocument, values_of};
use super::stored::{self, Reading};
use super::{Edit, Edits, Field, ID, Rules, SOURCE, SourceValue, UPDATED_AT, derive, resolve};

pub struct Retraction<'a> {
    pub rules: &'a Rules,
    pub source: &'a Source,
    /// The fields to take back, or their parents. If empty, the whole source is taken back.
    pub fields: Vec<String>,
    /// Only from companies in which the source has changed something at this time or later.
    pub since: Option<DateTime>,
}

impl Retraction<'_> {
    /// Whether the source has a subdocument that `since` selects. Reads only its `changed_at`.
    pub fn concerns(&self, company: &View) -> bool {
        let Some(subdocument) = self.source.subdocument(company) else {
            return false;
        };
        subdocument
            .get(CHANGED_AT)
            .and_then(RawBsonRef::as_datetime)
            >= self.since
    }

    /// The document afterwards, or `None` if it stays as it is.
    pub fn apply(&self, company: &View) -> Option<RawDocumentBuf> {
        let (rules, is_whole) = (self.rules, self.fields.is_empty());
        let subdocument = self
            .source
            .subdocument(company)
            .filter(|_| self.concerns(company))?;
        let all = rules.sources.subdocuments(company);
        let (mut edits, mut of_source) = (Edits::default(), Edits::default());
        let extra = rules.extra_fields_in(&[company]);
        for field in rules.fields_with(&extra) {
            if field.is_remembered() && (is_whole || self.names(field)) {
                self.take_back(field, company, &all, &mut edits);
                field.remove(&mut of_source);
            }
        }
        if is_whole && let Some(labels @ RawBsonRef::Array(_)) = company.get(SOURCE) {
            let kept = entries(labels).filter(|label| label.as_str() != Some(&self.source.name));
            let path = &rules.table[Rules::SOURCE_ROW].path.names;
            edits.put_at(path, Edit::Set(Value::owned(RawArrayBuf::from_iter(kept))));
        }

        let mut by_source = Edits::default();
        let left = Value::owned(of_source.apply(subdocument));
        by_source.put(
            &self.source.stored_name,
            if is_whole {
                Edit::Remove
            } else {
                Edit::Set(left)
            },
        );
        // An empty `by_source` stays. Without it, the next write would copy the values to `other`.
        let by_source = by_source.apply(company.object(BY_SOURCE)?);
        edits.put(BY_SOURCE, Edit::Set(Value::owned(by_source)));

        let mut after = edits.apply(company);
        let view = rules.view(&after);
        if rules.timestamps
            && rules
                .fields_with(&extra)
                .any(|field| field.differs(company, &view))
        {
            edits.put(UPDATED_AT, Edit::Set(Value::owned(DateTime::now())));
            after = edits.apply(company);
        }
        (Some(&*after) != company.raw()).then_some(after)
    }

    fn names(&self, field: &Field) -> bool {
        let mut rests = self
            .fields
            .iter()
            .filter_map(|name| field.path.as_str().strip_prefix(name));
        rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Sets one field to what the other sources give, as far as this source has given it.
    fn take_back<'a>(
        &'a self,
        field: &'a Field,
        company: &View<'a>,
        subdocuments: &[Subdocument<'_, 'a>],
        edits: &mut Edits<'a>,
    ) {
        let mut others = values_of(field, subdocuments);
        let was_derived = derive(field, &others).is_some();
        let is_ours =
            |other: &SourceValue| other.source.is_some_and(|s| s.name == self.source.name);
        let Some(index) = others.iter().position(is_ours) else {
            return;
        };
        let retracted = others.remove(index).value;
        let before = field.stamped(company);
        let mut after = resolve(field, &others, self.rules);

        match (before.get(), retracted.get()) {
            (Some(list @ RawBsonRef::Array(_)), Some(retracted)) if field.rule.takes_list() => {
                let derived = after.get().filter(|_| was_derived);
                let left = entries_left(field, list, retracted, &others, derived);
                if !left.is_empty() || after.value.is_some() {
                    after.value = Some(Value::owned(left));
                }
            }
            (Some(stored), Some(retracted)) if self.is_same(field, stored, retracted) => {}
            _ if retracted.stamp.is_some() && retracted.stamp == before.stamp => {
                after.value = before.value.clone();
            }
            _ => return,
        }
        if field.is_built_in() && before.value.is_some() {
            after.value.get_or_insert_with(Value::empty_list);
        }
        field.write(edits, &before, after);
    }

    /// An earlier retraction may have put the source's value there converted or corrected.
    fn is_same(&self, field: &Field, stored: RawBsonRef, retracted: RawBsonRef) -> bool {
        match stored::read_value(Some(retracted), field, self.rules) {
            Reading::Value { value, .. } if Ordered((&value).into()) == Ordered(stored) => true,
            _ => Ordered(retracted) == Ordered(stored),
        }
    }

    /// Whether the document that `apply` gave exists only because of this source.
    pub fn leaves_nothing(&self, after: &View) -> bool {
        let rules = self.rules;
        let by_source = after.object(BY_SOURCE);
        if by_source.is_none_or(|by_source| by_source.fields().next().is_some()) {
            return false;
        }
        let created = after
            .get(ID)
            .and_then(RawBsonRef::as_object_id)
            .map(|id| id.timestamp());
        let mut labels = after.get(SOURCE).into_iter().flat_map(entries);
        let has_listed = labels.any(|label| {
            rules
                .sources
                .listed()
                .any(|name| Some(name) == label.as_str())
        });
        if has_listed || created < self.since {
            return false;
        }
        if after.get(EXTRA).is_some() {
            return false;
        }
        let mut without_ours = Edits::default();
        for field in &rules.table {
            // Such a value is an edit by hand, or came from a replica without the setting.
            if field.is_remembered() && !field.is_gap(field.value(after)) {
                return false;
            }
            field.remove(&mut without_ours);
        }
        let (rest, own) = (without_ours.apply(after), rules.stored_fields());
        let mut rest = rest.iter().flatten();
        rest.all(|(name, _)| own.iter().any(|(path, _)| name == *path))
    }
}

/// The list without the entries that only the retracted value holds. For a derived field, `derived`
/// is what the others now give, and the result is that plus the entries that no source held.
fn entries_left(
    field: &Field,
    list: RawBsonRef,
    retracted: RawBsonRef,
    others: &[SourceValue],
    derived: Option<RawBsonRef>,
) -> RawArrayBuf {
    let mut gone: BTreeSet<_> = field.entries(retracted).map(Ordered).collect();
    let held = others.iter().filter_map(|other| other.value.get());
    for entry in held.flat_map(|value| field.entries(value)) {
        if derived.is_some() {
            gone.insert(Ordered(entry));
        } else {
            gone.remove(&Ordered(entry));
        }
    }
    let kept = entries(list).filter(|entry| !gone.contains(&Ordered(*entry)));
    match derived {
        Some(derived) => distinct(field.entries(derived).chain(kept)),
        None => kept.collect(),
    }
}
