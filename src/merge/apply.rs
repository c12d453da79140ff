//! The merge: what the records of one key do to its document.

use mongodb::bson::oid::ObjectId;
use mongodb::bson::{DateTime, RawBsonRef};

use super::document::{NOTHING, Value, View, entries, is_identical, size};
use super::extra::{EXTRA, Usage};
use super::history::{self, History};
use super::rule::distinct;
use super::sources::{BY_SOURCE, CHANGED_AT, OTHER, Source};
use super::target::{Target, write_histories};
use super::{
    CREATED_AT, Conflict, Edit, Edits, Field, ID, Record, Rule, Rules, SOURCE, SourceValue,
    Stamped, UPDATED_AT, derive, resolve,
};

pub struct Merged<'a> {
    pub edits: Edits<'a>,
    /// The fields for which `extra` has no room.
    pub left_out: Vec<&'a Field>,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub now: DateTime,
    /// The most that the document's histories may take.
    pub history_bytes: usize,
    /// Other writers keep changing the document, so the histories are only added to.
    pub is_contended: bool,
}

impl From<DateTime> for Options {
    fn from(now: DateTime) -> Self {
        Self {
            now,
            history_bytes: history::MAX_BYTES,
            is_contended: false,
        }
    }
}

/// Applies the records in turn to a stored company. The result guards whatever it was computed
/// from, so it is right for any later state of the document that passes those guards.
pub fn merge<'a>(
    company: &View<'a>,
    records: &[&'a Record],
    rules: &'a Rules,
    options: impl Into<Options>,
) -> Result<Merged<'a>, Conflict> {
    Merge::new(company, Edits::default(), rules, options.into()).run(records)
}

/// For a company that is not stored yet. Applied to `NOTHING`, the edits give its document.
pub fn new_document<'a>(
    records: &[&'a Record],
    rules: &'a Rules,
    now: DateTime,
) -> Result<Merged<'a>, Conflict> {
    let mut edits = Edits::default();
    edits.put(ID, Edit::Set(Value::owned(ObjectId::new())));
    let key = records.iter().take(1).flat_map(|record| record.key.iter());
    for (name, part) in rules.key_names.iter().zip(key) {
        edits.put(name, Edit::Set(Value::Borrowed(RawBsonRef::String(part))));
    }
    for field in &rules.table[..=Rules::SOURCE_ROW] {
        edits.put_at(&field.path.names, Edit::Set(Value::empty_list()));
    }
    Merge::new(&NOTHING, edits, rules, now.into()).run(records)
}

/// The subdocument of `other` with which a company starts that was stored without
/// `record.sources`: a copy of its values, since nobody knows any more who sent them.
pub fn adopted<'a>(company: &View<'a>, rules: &'a Rules, now: DateTime) -> Edits<'a> {
    let mut copy = Edits::default();
    for field in rules.table.iter().filter(|field| field.is_remembered()) {
        for path in field.paths() {
            if let Ok(Some(value)) = path.get(company) {
                copy.put_at(&path.names, Edit::Set(Value::Borrowed(value)));
            }
        }
    }
    if let Some(extra) = company.object(EXTRA).filter(|_| rules.extra.is_some()) {
        copy.put(EXTRA, Edit::Inside(copy_of(extra)));
    }
    copy.put(CHANGED_AT, Edit::Overwrite(Value::owned(now)));
    copy
}

/// Field by field, so that later edits can replace single ones.
fn copy_of<'a>(object: &View<'a>) -> Edits<'a> {
    let mut copy = Edits::default();
    for (name, value) in object.fields() {
        match object
            .object(name)
            .filter(|inner| inner.fields().next().is_some())
        {
            Some(inner) => copy.put(name, Edit::Inside(copy_of(inner))),
            None => copy.put(name, Edit::Set(Value::Borrowed(value))),
        }
    }
    copy
}

struct Merge<'v, 'a> {
    rules: &'a Rules,
    options: Options,
    /// Some record changes a value, if only until the next one changes it back.
    has_news: bool,
    company: Target<'v, 'a>,
    /// One for each of `Rules::sources`.
    subdocuments: Vec<(&'a Source, Target<'v, 'a>)>,
}

/// One record's value for one field.
struct Sent<'a> {
    record: &'a Record,
    field: &'a Field,
    value: RawBsonRef<'a>,
}

impl<'v, 'a> Merge<'v, 'a> {
    fn new(company: &'v View<'a>, edits: Edits<'a>, rules: &'a Rules, options: Options) -> Self {
        Self {
            rules,
            options,
            has_news: company.raw().is_none(),
            company: Target::new(company, edits, options.now),
            subdocuments: Vec::new(),
        }
    }

    fn run(mut self, records: &[&'a Record]) -> Result<Merged<'a>, Conflict> {
        self.open_subdocuments(records)?;
        let mut sent = Vec::new();
        for &record in records {
            for (field, value) in record.values(self.rules) {
                sent.push(Sent {
                    record,
                    field,
                    value,
                });
            }
        }
        // Field by field, so that a long list is scanned once for all the records.
        if records.len() > 1 {
            sent.sort_by_key(|sent| (sent.field.row, sent.field.path.as_str()));
        }
        let mut left_out = Vec::new();
        for sent in sent.chunk_by(|a, b| a.field.path.as_str() == b.field.path.as_str()) {
            let field = sent[0].field;
            if field.row < self.rules.table.len() || self.make_room(field, sent) {
                self.merge_field(field, sent)?;
            } else {
                left_out.push(field);
            }
        }
        let mut targets = self.subdocuments.iter().map(|(_, target)| target);
        let has_news = self.has_news
            || self.company.has_new_value
            || targets.any(|target| target.has_new_value);
        let is_needed = has_news || records.iter().any(|record| record.needs_its_stamps());
        let edits = if is_needed {
            self.finish()
        } else {
            Edits::default()
        };
        Ok(Merged { edits, left_out })
    }

    /// Whether `extra` can take the field, in the company and in the subdocuments that it is for.
    fn make_room(&mut self, field: &Field, sent: &[Sent]) -> bool {
        let Some(largest) = sent
            .iter()
            .map(|sent| sent.value)
            .max_by_key(|value| size(*value))
        else {
            return true;
        };
        let is_sent = |source| sent.iter().any(|sent| sent.record.sources.contains(source));
        let subdocuments = self
            .subdocuments
            .iter_mut()
            .filter(|(source, _)| is_sent(source));
        let mut claims = Vec::new();
        for target in subdocuments
            .map(|(_, target)| target)
            .chain([&mut self.company])
        {
            let usage = *target.extra.get_or_insert_with(|| Usage::of(target.stored));
            let stored = field.path.get(target.stored);
            match stored
                .ok()
                .and_then(|stored| usage.with(field, stored, largest))
            {
                Some(usage) => claims.push((target, usage)),
                None => return false,
            }
        }
        for (target, usage) in claims {
            target.extra = Some(usage);
        }
        true
    }

    fn open_subdocuments(&mut self, records: &[&Record]) -> Result<(), Conflict> {
        let (rules, company, now) = (self.rules, self.company.stored, self.options.now);
        for source in rules.sources.iter() {
            let stored = source.subdocument(company).unwrap_or(&NOTHING);
            let mut target = Target::new(stored, Edits::default(), now);
            if source.name == OTHER && company.raw().is_some() && rules.sources.is_new_to(company) {
                self.has_news = true;
                target = Target::new(company, adopted(company, rules, now), now);
                target.history = (rules.history > 0).then(History::default);
                for field in rules.table.iter().filter(|field| field.is_remembered()) {
                    field.guard(&mut self.company.edits);
                }
            } else if records.iter().any(|record| record.sources.contains(source)) {
                // Reading this fails if something that is no object is in the subdocument's way.
                target.has_new_value = source.changed_at.get(company)?.is_none();
                if rules.history > 0 {
                    let mut labels = company.get(SOURCE).into_iter().flat_map(entries);
                    target.open_history(now, || {
                        labels.any(|label| label.as_str() == Some(&source.name))
                    });
                }
            }
            self.subdocuments.push((source, target));
        }
        Ok(())
    }

    fn merge_field(&mut self, field: &'a Field, sent: &[Sent<'a>]) -> Result<(), Conflict> {
        let new = stamped(field, sent.iter(), self.options.now);
        let before = field.read(self.company.stored)?;
        let mut after = field.rule.apply(field, before.clone(), &new)?;
        let is_left_over = self.is_left_over(field, sent, &before, &after);
        let needs_sources = field.is_derived() || is_left_over;
        let (sources, has_source_changed) = self.merge_into_sources(field, sent, needs_sources)?;
        if is_left_over && sources.iter().all(|source| source.value.differs(&before)) {
            after.value = resolve(field, &sources, self.rules).value;
        }
        let may_unpin = may_unpin(field, sent, self.rules);
        if may_unpin {
            let value = resolve(field, &sources, self.rules).value;
            let stamp = before.stamp;
            after = field.rule.apply(field, Stamped::new(value, stamp), &new)?;
        }
        let derived = derive(field, &sources);
        let is_by_rule = derived.is_none() && !may_unpin;
        if let Some(derived) = derived {
            after.value = derived.value;
        }
        if after.value.is_none() && field.is_built_in() {
            after.value = Some(Value::empty_list());
        }

        let mut winners = new
            .iter()
            .filter(|new| field.rule.has_stamp() && new.is_as_late_as(before.stamp));
        let has_won = winners.clone().next().is_some();
        self.has_news = self.has_news || is_by_rule && winners.any(|new| new.differs(&before));
        // A value that wins is guarded even if it is the stored one, so that its record wins whole.
        if !has_won && !has_source_changed && after.is_identical(&before) {
            return Ok(());
        }
        // `retract` may be taking away what another source has said. So a value that lost against
        // that is guarded too, and entries that the list already has are sent all the same.
        let sent_entries = sent.iter().flat_map(|sent| entries(sent.value));
        let entries =
            (has_source_changed && field.rule == Rule::Union).then(|| distinct(sent_entries));
        if is_by_rule {
            self.company.write_by_rule(field, &before, after, entries);
        } else {
            self.company.write(field, &before, after);
        }
        for (source, target) in &mut self.subdocuments {
            if field.rule == Rule::Current || may_unpin || field.prefer.contains(&source.name) {
                field.guard(&mut target.edits);
            }
        }
        Ok(())
    }

    /// Whether a source loses against its own stored value, as under a pin that has been removed. If
    /// that value stayed with no source to hold it, it would pass for an edit by hand.
    fn is_left_over(
        &self,
        field: &Field,
        sent: &[Sent],
        before: &Stamped,
        after: &Stamped,
    ) -> bool {
        if field.rule.takes_list() || !field.has_entries(before.get()) || after.differs(before) {
            return false;
        } else if before.stamp > Some(self.options.now) {
            // Under a stamp that is ahead, the last record with no time has rightly won.
            return false;
        }
        let mut others = sent
            .iter()
            .filter(|sent| !is_identical(Some(sent.value), before.get()));
        others.any(|sent| {
            let mut own = self
                .subdocuments
                .iter()
                .filter(|(source, _)| sent.record.sources.contains(source));
            own.any(|(_, target)| !field.stamped(target.stored).differs(before))
        })
    }

    /// Returns each source's value afterwards if `needs_sources`, and whether any subdocument changes.
    fn merge_into_sources(
        &mut self,
        field: &'a Field,
        sent: &[Sent<'a>],
        needs_sources: bool,
    ) -> Result<(Vec<SourceValue<'a>>, bool), Conflict> {
        let (mut values, mut has_changed) = (Vec::new(), false);
        if !field.is_remembered() {
            return Ok((values, has_changed));
        }
        for (source, target) in &mut self.subdocuments {
            let its_own = sent
                .iter()
                .filter(|sent| sent.record.sources.contains(source));
            let new = stamped(field, its_own, self.options.now);
            let mut after = None;
            if !new.is_empty() {
                let inside = |conflict: Conflict| conflict.inside(source);
                let before = field.read(target.stored).map_err(inside)?;
                let merged = field
                    .rule
                    .apply(field, before.clone(), &new)
                    .map_err(inside)?;
                after = needs_sources.then(|| merged.clone());
                if !merged.is_identical(&before) {
                    has_changed = true;
                    target.write_by_rule(field, &before, merged, None);
                }
            }
            if needs_sources {
                values.push(SourceValue {
                    source: Some(*source),
                    written_at: None,
                    value: after.unwrap_or_else(|| field.stamped(target.stored)),
                });
            }
        }
        Ok((values, has_changed))
    }

    fn finish(mut self) -> Edits<'a> {
        if self.rules.history > 0 {
            let targets = self.subdocuments.iter_mut().map(|(_, target)| target);
            write_histories(targets.collect(), self.rules.history, self.options);
        }
        let time = || Edit::Overwrite(Value::owned(self.options.now));
        let is_new = self.company.stored.raw().is_none();
        let mut edits = self.company.edits;
        if self.rules.timestamps && is_new {
            edits.put(CREATED_AT, time());
        }
        if self.rules.timestamps && (is_new || self.company.has_new_value) {
            edits.put(UPDATED_AT, time());
        }
        let mut by_source = Edits::default();
        for (source, mut target) in self.subdocuments {
            if target.has_new_value {
                target
                    .edits
                    .put(CHANGED_AT, Edit::Overwrite(Value::owned(target.time)));
            }
            if !target.edits.is_empty() {
                by_source.put(&source.stored_name, Edit::Inside(target.edits));
            }
        }
        if !by_source.is_empty() {
            edits.put(BY_SOURCE, Edit::Inside(by_source));
        }
        edits
    }
}

fn stamped<'s, 'a: 's>(
    field: &Field,
    sent: impl Iterator<Item = &'s Sent<'a>>,
    now: DateTime,
) -> Vec<Stamped<'a>> {
    let with_time = |sent: &Sent<'a>| Stamped {
        value: (sent.value != RawBsonRef::Null).then_some(Value::Borrowed(sent.value)),
        stamp: sent.record.time().filter(|_| field.rule.has_stamp()),
        clock: sent.record.has_only_workers_time().then_some(now),
    };
    sent.map(with_time).collect()
}

/// Whether a preferred source sends `[]`. The field may then need the newest value of all sources,
/// which only the subdocuments still hold.
fn may_unpin(field: &Field, sent: &[Sent], rules: &Rules) -> bool {
    let mut preferred = field
        .prefer
        .iter()
        .filter_map(|name| rules.sources.named(name));
    field.rule == Rule::Newest
        && preferred.any(|source| {
            let mut its_own = sent
                .iter()
                .filter(|sent| sent.record.sources.contains(source));
            its_own
                .any(|sent| sent.value != RawBsonRef::Null && !field.has_entries(Some(sent.value)))
        })
}
