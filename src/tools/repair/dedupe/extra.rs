//! Moves a field out of `extra` once it has a rule. No I/O.

use mongodb::bson::{DateTime, RawBsonRef, RawDocumentBuf};

use crate::merge::document::{Value, View};
use crate::merge::extra::{EXTRA, STAMP_SUFFIX};
use crate::merge::history::{HISTORY, History};
use crate::merge::sources::BY_SOURCE;
use crate::merge::stored::{self, Reading};
use crate::merge::{Edit, Edits, Field, Rule, Rules, Stamped, combine};

/// The company with those fields moved, in its subdocuments too. `None` if it has none.
pub fn out_of_extra(company: &View, rules: &Rules) -> Option<RawDocumentBuf> {
    let moved = of_one(company, rules);
    let mut by_source = Edits::default();
    if let Some(subdocuments) = company.object(BY_SOURCE).filter(|_| rules.sources.is_on()) {
        for (name, _) in subdocuments.fields() {
            if let Some(moved) = subdocuments.object(name).and_then(|own| of_one(own, rules)) {
                by_source.put(name, Edit::Set(Value::owned(moved)));
            }
        }
    }
    if by_source.is_empty() {
        return moved;
    }
    let mut edits = Edits::default();
    edits.put(BY_SOURCE, Edit::Inside(by_source));
    Some(match &moved {
        Some(moved) => edits.apply(&rules.view(moved)),
        None => edits.apply(company),
    })
}

fn of_one(document: &View, rules: &Rules) -> Option<RawDocumentBuf> {
    let extra = document.object(EXTRA).filter(|_| rules.extra.is_some())?;
    let mut moves = Vec::new();
    for field in rules.table.iter().filter(|field| !field.is_built_in()) {
        let Some(value) = field.value(extra) else {
            continue;
        };
        // A value that its rule cannot use stays where it does no harm.
        let is_unusable = |reading| matches!(reading, Reading::Unconvertible);
        if !is_unusable(stored::read_value(Some(value), field, rules))
            && !is_unusable(stored::read(document, field, rules))
        {
            moves.push((field, value, rules.extra_field(field.path.as_str())?));
        }
    }
    if moves.is_empty() {
        return None;
    }
    let mut edits = Edits::default();
    for (field, value, in_extra) in &moves {
        let stamp = stamp_in(extra, field).filter(|_| field.rule.has_stamp());
        let (before, moved) = (
            field.stamped(document),
            Stamped::new(Some(Value::Borrowed(*value)), stamp),
        );
        // It came before the rule, and so before any value that the field has got since.
        let both = if matches!(field.rule, Rule::First | Rule::Union) {
            [&moved, &before]
        } else {
            [&before, &moved]
        };
        let after = combine(field, both.into_iter(), rules);
        if after.value.is_some() {
            field.write(&mut edits, &before, after);
        }
        in_extra.remove(&mut edits);
    }
    if document.get(HISTORY).is_some() {
        let mut history = History::of(document);
        for (field, _, in_extra) in &moves {
            history.rename(in_extra.path.as_str(), field.path.as_str());
        }
        edits.put(HISTORY, Edit::Set(Value::owned(history.to_document())));
    }
    let moved = edits.apply(document);
    Some(without_lone_stamps(
        moved,
        &moves.iter().map(|(field, ..)| *field).collect::<Vec<_>>(),
        rules,
    ))
}

/// The field's own stamp, or that of a parent that was stored as one value.
fn stamp_in(extra: &View, field: &Field) -> Option<DateTime> {
    let (mut parent, mut stamp) = (Some(extra), None);
    for name in &field.path.names {
        let own = parent?.get(format!("{name}{STAMP_SUFFIX}"));
        stamp = own.and_then(RawBsonRef::as_datetime).or(stamp);
        parent = parent?.object(name.as_str());
    }
    stamp
}

/// Removes the stamp of each parent whose last field has been moved.
fn without_lone_stamps(
    document: RawDocumentBuf,
    moved: &[&Field],
    rules: &Rules,
) -> RawDocumentBuf {
    let mut parents = Vec::new();
    for field in moved {
        let path = field.path.as_str();
        parents.extend(
            path.match_indices('.')
                .filter_map(|(end, _)| rules.extra_field(&path[..end])),
        );
    }
    let (view, mut edits) = (rules.view(&document), Edits::default());
    for parent in parents
        .iter()
        .filter(|parent| parent.value(&view).is_none())
    {
        parent.remove(&mut edits);
    }
    edits.apply(&view)
}
