//! Computes a document as it would be if one source's records, or its later ones, had never come.

use std::collections::BTreeSet;

use mongodb::bson::{DateTime, RawArrayBuf, RawBsonRef, RawDocumentBuf};

use super::document::{Value, View, entries};
use super::extra::EXTRA;
use super::history::{HISTORY, History, LAST_AT, Past};
use super::order::Ordered;
use super::sources::{BY_SOURCE, CHANGED_AT, Source, Subdocument, values_of};
use super::stored::{self, Reading};
use super::{
    Edit, Edits, FORMER_NAMES, Field, ID, MERGED_IDS, Rule, Rules, SOURCE, SourceValue, Stamped,
    UPDATED_AT, follow,
};

pub struct Retraction<'a> {
    pub rules: &'a Rules,
    pub source: &'a Source,
    /// The fields to take back, or their parents. If empty, the whole source is taken back.
    pub fields: Vec<String>,
    /// Only what the worker has written at this time or later.
    pub since: Option<DateTime>,
}

#[derive(Debug, PartialEq)]
pub struct Retracted {
    pub document: RawDocumentBuf,
    /// The fields in which the source has got an earlier value back.
    pub restored: BTreeSet<String>,
    /// Those whose value of that time is no longer known, and so was taken away.
    pub unknown: BTreeSet<String>,
}

impl Retraction<'_> {
    /// Whether the source has written at the time that `since` selects. It reads only two times.
    pub fn concerns(&self, company: &View) -> bool {
        let Some(subdocument) = self.source.subdocument(company) else {
            return false;
        };
        let last_at = subdocument
            .object(HISTORY)
            .and_then(|history| history.get(LAST_AT));
        let times = [subdocument.get(CHANGED_AT), last_at].map(|time| time?.as_datetime());
        times.iter().any(|time| *time >= self.since)
    }

    /// `None` if the document stays as it is.
    pub fn apply(&self, company: &View) -> Option<Retracted> {
        let rules = self.rules;
        if !self.concerns(company) {
            return None;
        }
        let all = rules.sources.subdocuments(company);
        let index = all.iter().position(|other| {
            other
                .source
                .is_some_and(|source| source.name == self.source.name)
        })?;
        let (subdocument, mut history) = (all[index].fields, all[index].history.clone());
        let (mut edits, mut of_source) = (Edits::default(), Edits::default());
        let (mut restored, mut unknown) = (BTreeSet::new(), BTreeSet::new());
        let extra = rules.extra_fields_in(&[company]);
        for field in rules
            .fields_with(&extra)
            .filter(|field| self.takes_back(field))
        {
            let (path, now) = (field.path.as_str(), field.stamped(subdocument));
            let past = match self.since {
                Some(since) => history.past(path, &now, since),
                None => Past::Known(Stamped::default()),
            };
            history.undo(path, self.since.unwrap_or(DateTime::MIN));
            let past = match past {
                Past::Unchanged => continue,
                Past::Known(past) if let Some(usable) = self.corrected(field, &past) => usable,
                Past::Known(_) | Past::Unknown => {
                    unknown.extend(now.value.as_ref().map(|_| path.to_owned()));
                    Stamped::default()
                }
            };
            if past.value.is_some() && past.differs(&now) {
                restored.insert(path.to_owned());
            }
            if !past.is_identical(&now) {
                let value = SourceValue {
                    source: all[index].source,
                    value: past.clone(),
                    written_at: history.written_at(path),
                };
                self.follow(field, company, &all, (index, value), &mut edits);
                field.write(&mut of_source, &now, past);
            }
        }

        let id = company.get(ID).and_then(RawBsonRef::as_object_id);
        let began_at = history.began_at.or(id.map(|id| id.timestamp()));
        let came_later = self.since.is_none() || began_at >= self.since;
        let mut by_source = Edits::default();
        if self.fields.is_empty() && came_later {
            by_source.put(&self.source.stored_name, Edit::Remove);
            if self.since.is_none() || !history.was_named {
                self.remove_label(company, &mut edits);
            }
        } else {
            self.write_history(history, subdocument, &mut of_source);
            by_source.put(
                &self.source.stored_name,
                Edit::Set(Value::owned(of_source.apply(subdocument))),
            );
        }
        // An empty `by_source` stays. Without it, the next write would copy the values to `other`.
        let by_source = by_source.apply(company.object(BY_SOURCE)?);
        edits.put(BY_SOURCE, Edit::Set(Value::owned(by_source)));

        let mut document = edits.apply(company);
        let after = rules.view(&document);
        if rules.timestamps
            && rules
                .fields_with(&extra)
                .any(|field| field.differs(company, &after))
        {
            edits.put(UPDATED_AT, Edit::Set(Value::owned(DateTime::now())));
            document = edits.apply(company);
        }
        (Some(&*document) != company.raw()).then_some(Retracted {
            document,
            restored,
            unknown,
        })
    }

    fn takes_back(&self, field: &Field) -> bool {
        let mut rests = self
            .fields
            .iter()
            .filter_map(|name| field.path.as_str().strip_prefix(name));
        field.is_remembered()
            && (self.fields.is_empty()
                || rests.any(|rest| rest.is_empty() || rest.starts_with('.')))
    }

    /// An earlier value may be one that the corrections have since replaced or removed.
    /// `None` if its present rule cannot use it.
    fn corrected<'a>(&self, field: &Field, past: &Stamped<'a>) -> Option<Stamped<'a>> {
        Some(match stored::read_value(past.get(), field, self.rules) {
            reading if reading.is_lost() => Stamped::default(),
            Reading::Value { value, .. } => Stamped::new(Some(Value::Owned(value)), past.stamp),
            Reading::Unconvertible => return None,
            _ => past.clone(),
        })
    }

    /// Brings the company's field in line with the new value of the subdocument at this index.
    fn follow<'a>(
        &'a self,
        field: &'a Field,
        company: &View<'a>,
        subdocuments: &[Subdocument<'_, 'a>],
        (index, value): (usize, SourceValue<'a>),
        edits: &mut Edits<'a>,
    ) {
        let (stored, before) = (field.stamped(company), values_of(field, subdocuments));
        let mut after = before.clone();
        after[index] = value;
        let mut result = follow(field, &stored, &before, &after, self.rules);
        // An entry that the sources had and the union lacks was removed by hand.
        if let (Rule::Union, false, Some(stored), Some(list)) =
            (field.rule, field.is_derived(), stored.get(), result.get())
        {
            let had: BTreeSet<_> = field.entries(stored).map(Ordered).collect();
            let lists = before.iter().filter_map(|source| source.value.get());
            let held: BTreeSet<_> = lists
                .flat_map(|list| field.entries(list))
                .map(Ordered)
                .collect();
            let kept = entries(list)
                .filter(|entry| had.contains(&Ordered(*entry)) || !held.contains(&Ordered(*entry)));
            result.value = Some(Value::owned(RawArrayBuf::from_iter(kept)));
        }
        field.write(edits, &stored, result);
    }

    fn remove_label<'a>(&'a self, company: &View, edits: &mut Edits<'a>) {
        if let Some(labels @ RawBsonRef::Array(_)) = company.get(SOURCE) {
            let kept = entries(labels).filter(|label| label.as_str() != Some(&self.source.name));
            let path = &self.rules.table[Rules::SOURCE_ROW].path.names;
            edits.put_at(path, Edit::Set(Value::owned(RawArrayBuf::from_iter(kept))));
        }
    }

    fn write_history(&self, mut history: History, subdocument: &View, edits: &mut Edits) {
        if let Some(since) = self.since.filter(|_| self.fields.is_empty()) {
            let changed_at = subdocument
                .get(CHANGED_AT)
                .and_then(RawBsonRef::as_datetime);
            if let Some(time) = history.end_before(since, changed_at) {
                edits.put(CHANGED_AT, Edit::Set(Value::owned(time)));
            }
        }
        if subdocument.get(HISTORY).is_some() {
            edits.put(HISTORY, Edit::Set(Value::owned(history.to_document())));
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
        // An ObjectId has only whole seconds.
        let second = self
            .since
            .map(|time| DateTime::from_millis(time.timestamp_millis().div_euclid(1000) * 1000));
        if has_listed || created < second {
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
        for name in [FORMER_NAMES, MERGED_IDS] {
            without_ours.put(name, Edit::Remove);
        }
        let (rest, own) = (without_ours.apply(after), rules.stored_fields());
        let mut rest = rest.iter().flatten();
        rest.all(|(name, _)| own.iter().any(|(path, _)| name == *path))
    }
}
