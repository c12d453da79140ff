//! Finds what is wrong with one document. No I/O.

use itertools::Itertools;
use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument};

use super::report::{Summary, Tally};
use super::{by_source, key};
use crate::merge::document::{self, entries, is_identical};
use crate::merge::sources::BY_SOURCE;
use crate::merge::stored::{self, Reading};
use crate::merge::{Key, NAME, Rules};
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

    let needs = (0..rules.table.len()).flat_map(|row| {
        let needs = needs(stored, row, rules).into_iter().flatten();
        needs.map(move |need| (need, row))
    });
    // The report counts documents, so each need counts once however many fields have it.
    for (need, row) in needs.unique_by(|(need, _)| *need) {
        let tally = match need {
            Need::List => &mut report.not_lists,
            Need::Conversion => &mut report.convertible,
            Need::CorrectedList => &mut report.corrected_lists,
            Need::CorrectedValue => &mut report.corrected_values,
            Need::FixByHand => &mut report.unconvertible,
        };
        add(tally, &|| {
            let field = &rules.table[row];
            let after = match stored::read(stored, row, rules) {
                Reading::Value { value, .. } => Some(value),
                Reading::Gap => Some(RawBson::from(RawArrayBuf::new())),
                Reading::Removed => None,
                Reading::Unconvertible => {
                    let top = field.path.names.first().map_or("", |name| name.as_str());
                    return format!("{}  {top}: {}", company(), show(top));
                }
            };
            let before = field.value(stored);
            let after = after.as_ref().map(RawBson::as_raw_bson_ref);
            Change::new(stored, rules, &field.path, before, after).to_string()
        });
        is_clean &= need == Need::FixByHand;
    }
    if let Some(change) = change_by_source(stored, rules) {
        add(&mut report.out_of_line, &|| change.to_string());
        is_clean = false;
    }
    (key, is_clean)
}

/// The first thing that changes when `by_source` is corrected and the fields are derived from it.
fn change_by_source(stored: &RawDocument, rules: &Rules) -> Option<Change> {
    let mut fixed = rules.sources.is_on().then(|| stored.to_owned())?;
    by_source::merge(&mut fixed, &[stored], None, rules);
    if *fixed == *stored {
        return None;
    }
    let rows = || 0..rules.table.len();
    let inner = (rules.sources.iter()).flat_map(|s| rows().filter_map(|row| s.field(row)));
    let changed = (rules.table.iter().chain(inner)).find(|field| field.differs(stored, &fixed));
    let (name, [before, after]) = match changed {
        Some(field) => (
            field.path.as_str(),
            [stored, &fixed].map(|d| field.value(d)),
        ),
        None => (
            BY_SOURCE.as_str(),
            [stored, &fixed].map(|d| document::get(d, BY_SOURCE)),
        ),
    };
    Some(Change::new(stored, rules, name, before, after))
}

fn needs(stored: &RawDocument, row: usize, rules: &Rules) -> [Option<Need>; 2] {
    let field = &rules.table[row];
    let before = field.value(stored);
    let lacks_list = field.is_built_in() && before.and_then(RawBsonRef::as_array).is_none();
    let need = match stored::read(stored, row, rules) {
        Reading::Gap => None,
        Reading::Unconvertible => Some(Need::FixByHand),
        Reading::Removed => Some(Need::CorrectedValue),
        Reading::Value { is_corrected, .. } if is_corrected => Some(match field.is_list() {
            true => Need::CorrectedList,
            false => Need::CorrectedValue,
        }),
        Reading::Value { value, .. } => {
            let is_same = before.is_some_and(|old| is_identical(old, value.as_raw_bson_ref()));
            (!is_same && !lacks_list).then_some(Need::Conversion)
        }
    };
    [lacks_list.then_some(Need::List), need]
}

fn name_correction(stored: &RawDocument, rules: &Rules) -> Option<usize> {
    let name = rules.clean_key_part(stored.get_str(NAME).ok()?);
    rules.corrections.place(None, name.as_str().into())
}

/// Sets `has_matched` for each correction that applies to the document.
pub fn mark_corrections(stored: &RawDocument, rules: &Rules, has_matched: &mut [bool]) {
    let mut mark = |place: Option<usize>| place.into_iter().for_each(|p| has_matched[p] = true);
    mark(name_correction(stored, rules));
    let subdocuments = rules.sources.subdocuments(stored).into_iter();
    let fields = rules.table.iter().enumerate();
    for (stored, (row, field)) in subdocuments.chain([stored]).cartesian_product(fields) {
        let reading = stored::uncorrected(stored, field);
        let value = match &reading {
            Reading::Value { value, .. } => Some(value.as_raw_bson_ref()),
            _ => field.value(stored),
        };
        for value in value.into_iter().flat_map(|v| entries(v).chain([v])) {
            mark(rules.corrections.place(Some(row), value));
        }
    }
}
