//! Finds what is wrong with one document. No I/O.

use itertools::Itertools;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument};

use super::extra::out_of_extra;
use super::key;
use super::report::{Summary, Tally};
use super::sources::merge_sources;
use super::unique::DEFERRED;
use crate::merge::document::{self, NOTHING, View, entries, is_identical};
use crate::merge::extra::EXTRA;
use crate::merge::sources::BY_SOURCE;
use crate::merge::stored::{self, Reading};
use crate::merge::{Field, Key, NAME, Rules};
use crate::tools::repair::{Change, brief, key_of, shown};

/// What one field needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Need {
    List,
    Conversion,
    CorrectedList,
    CorrectedValue,
    FixByHand,
}

/// The document's key, which is empty if it is to be removed, and whether it can stay as it is.
pub fn examine(stored: &RawDocument, rules: &Rules, report: &mut Summary) -> (Key, bool) {
    let add = |tally: &mut Tally, line: &dyn Fn() -> String| {
        tally.add(|| (brief(stored.into()), line()));
    };
    let show = |name: &str| shown(&document::get(stored, name).map(brief).unwrap_or_default());
    let company = || key_of(stored, rules).iter().map(shown).join(", ");
    let key = match key::of(stored, rules) {
        Ok(Some(key)) => key,
        Ok(None) => {
            add(&mut report.blocked, &company);
            return (Key::default(), false);
        }
        Err(why) => {
            let line = || format!("_id {}: {}", show("_id"), why.detail);
            add(&mut report.keyless, &line);
            return (Key::default(), false);
        }
    };
    let mut is_clean = key::is_in(stored, &key, rules);
    if !is_clean {
        let tally = match name_correction(stored, rules) {
            Some(_) => &mut report.renamed,
            None => &mut report.unclean_keys,
        };
        let new = key.iter().map(|part| shown(&part.as_str().into()));
        add(tally, &|| {
            format!("{} -> {}", company(), new.clone().join(", "))
        });
    }

    let view = rules.view(stored);
    let mut all_needs = Vec::new();
    for field in &rules.table {
        all_needs.extend(
            needs(&view, field, rules)
                .into_iter()
                .flatten()
                .map(|need| (need, field)),
        );
    }
    // The report counts documents, so each need counts once however many fields have it.
    for (need, field) in all_needs.into_iter().unique_by(|(need, _)| *need) {
        let tally = match need {
            Need::List => &mut report.not_lists,
            Need::Conversion => &mut report.convertible,
            Need::CorrectedList => &mut report.corrected_lists,
            Need::CorrectedValue => &mut report.corrected_values,
            Need::FixByHand => &mut report.unconvertible,
        };
        add(tally, &|| {
            let after = match stored::read(&view, field, rules) {
                Reading::Value { value, .. } => Some(value),
                Reading::Gap => Some(RawBson::from(RawArrayBuf::new())),
                Reading::Removed => None,
                Reading::Unconvertible => {
                    let top = field.path.names.first().map_or("", |name| name.as_str());
                    return format!("{}  {top}: {}", company(), show(top));
                }
            };
            let before = field.value(&view);
            let after = after.as_ref().map(RawBson::as_raw_bson_ref);
            Change::new(stored, rules, &field.path, before, after).to_string()
        });
        is_clean &= need == Need::FixByHand;
    }
    if view.get(DEFERRED).is_some() {
        add(&mut report.half_merged, &company);
        is_clean = false;
    }
    if let Some(moved) = out_of_extra(&view, rules) {
        add(&mut report.in_extra, &|| {
            let [before, after] = [stored, &moved].map(|document| document::get(document, EXTRA));
            Change::new(stored, rules, EXTRA, before, after).to_string()
        });
        is_clean = false;
    }
    if let Some(change) = change_by_source(&view, rules) {
        add(&mut report.out_of_line, &|| change.to_string());
        is_clean = false;
    }
    (key, is_clean)
}

/// The first thing that changes when `by_source` is corrected and the fields are derived from it.
fn change_by_source(before: &View, rules: &Rules) -> Option<Change> {
    let stored = before.raw().filter(|_| rules.sources.is_on())?;
    let fixed = merge_sources(&stored.to_owned(), &[before], None, rules)
        .filter(|fixed| **fixed != *stored)?;
    let after = rules.view(&fixed);
    let mut pairs = vec![(String::new(), before, &after)];
    for source in rules.sources.iter() {
        let [before, after] =
            [before, &after].map(|company| source.subdocument(company).unwrap_or(&NOTHING));
        pairs.push((
            format!("{BY_SOURCE}.{}.", source.stored_name),
            before,
            after,
        ));
    }
    for (parent, before, after) in pairs {
        if let Some(field) = rules
            .table
            .iter()
            .find(|field| field.differs(before, after))
        {
            let path = format!("{parent}{}", field.path);
            return Some(Change::new(
                stored,
                rules,
                path,
                field.value(before),
                field.value(after),
            ));
        }
    }
    Some(Change::new(
        stored,
        rules,
        BY_SOURCE,
        before.get(BY_SOURCE),
        after.get(BY_SOURCE),
    ))
}

fn needs(stored: &View, field: &Field, rules: &Rules) -> [Option<Need>; 2] {
    let before = field.value(stored);
    let lacks_list = field.is_built_in() && before.and_then(RawBsonRef::as_array).is_none();
    let need = match stored::read(stored, field, rules) {
        Reading::Gap => None,
        Reading::Unconvertible => Some(Need::FixByHand),
        Reading::Removed => Some(Need::CorrectedValue),
        Reading::Value {
            is_corrected: true, ..
        } if field.is_list() => Some(Need::CorrectedList),
        Reading::Value {
            is_corrected: true, ..
        } => Some(Need::CorrectedValue),
        Reading::Value { value, .. } => {
            let is_same = is_identical(before, Some(value.as_raw_bson_ref()));
            (!is_same && !lacks_list).then_some(Need::Conversion)
        }
    };
    [lacks_list.then_some(Need::List), need]
}

fn name_correction(stored: &RawDocument, rules: &Rules) -> Option<usize> {
    let name = rules.clean_key_part(stored.get_str(NAME).ok()?);
    rules.corrections.find_name(&name)
}

/// Sets `has_matched` for each correction that applies to the document.
pub fn mark_corrections(stored: &RawDocument, rules: &Rules, has_matched: &mut [bool]) {
    let mut matched = Vec::from_iter(name_correction(stored, rules));
    let company = rules.view(stored);
    let subdocuments = rules.sources.subdocuments(&company);
    let documents = subdocuments
        .iter()
        .map(|subdocument| subdocument.fields)
        .chain([&company]);
    for (document, field) in documents.cartesian_product(&rules.table) {
        let reading = stored::uncorrected(field.value(document), field);
        let value = match &reading {
            Reading::Value { value, .. } => Some(value.as_raw_bson_ref()),
            _ => field.value(document),
        };
        for value in value
            .into_iter()
            .flat_map(|value| entries(value).chain([value]))
        {
            matched.extend(rules.corrections.index(Some(field.row), value));
        }
    }
    for index in matched {
        has_matched[index] = true;
    }
}
