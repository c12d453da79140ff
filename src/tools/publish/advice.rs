//! Advice for a row that was probably not read as the user meant.

use itertools::Itertools;

use crate::decode::Json;
use crate::merge::{Rules, ValueType};
use crate::text;
use crate::tools::publish::file::Column;

const MAX_DEPTH: usize = 4;
const USUAL_SEPARATORS: [char; 6] = [',', ';', '|', '，', '；', '、'];

type Check = fn(&Json, &Column, &Rules) -> Option<String>;

/// Each gives advice if a column's value is probably not what it is read as.
pub const CHECKS: [Check; 4] = [unsplit_list, decimal_point, absent_mark, rounded_code];

fn unsplit_list(object: &Json, column: &Column, rules: &Rules) -> Option<String> {
    let mut texts = column.role.is_list().then(|| column.texts(object, rules))?;
    texts.find_map(|(path, text)| {
        let mark = text.chars().find(|c| USUAL_SEPARATORS.contains(c))?;
        Some(format!(
            "`{path}` holds '{mark}' and is read as one entry; if it is a list, use --split '{mark}'"
        ))
    })
}

/// Finds a number such as `1.200`, whose point may have been meant to separate thousands.
fn decimal_point(object: &Json, column: &Column, _: &Rules) -> Option<String> {
    if !matches!(column.value_type, Some(ValueType::Number(None))) {
        return None;
    }
    on_entries(object, column, |text| {
        let (whole, fraction) = text.trim_start_matches('-').split_once('.')?;
        let may_be_thousands = whole.len() <= 3 && whole != "0" && fraction.len() == 3;
        may_be_thousands.then_some(
            ", and its point is read as a decimal point; see record.thousands_separator".into(),
        )
    })
}

/// Finds text such as `N/A` that would be stored. A field with a type never stores it.
fn absent_mark(object: &Json, column: &Column, rules: &Rules) -> Option<String> {
    if column.value_type.is_some() {
        return None;
    }
    on_entries(object, column, |text| {
        let advice = text::absent_advice(text).filter(|_| !rules.is_absent(text, None))?;
        Some(format!(", which is read as a value; {advice}"))
    })
}

/// Finds text such as `9.13101E+17`, which is how a spreadsheet shows a code of 12 digits or more.
fn rounded_code(object: &Json, column: &Column, _: &Rules) -> Option<String> {
    if column.value_type.is_some() {
        return None;
    }
    on_entries(object, column, |text| {
        let (digits, exponent) = text.split_once('+')?;
        let digits = digits.strip_suffix(['E', 'e'])?.replace(',', ".");
        let is_rounded = (1.0..10.0).contains(&digits.parse::<f64>().ok()?)
            && exponent.parse::<u8>().ok()? >= 11;
        is_rounded.then_some(
            ", which looks like a code that a spreadsheet has rounded; save the column as text"
                .into(),
        )
    })
}

/// The first advice for the column's text, or for an entry of its list. What `advise` returns is
/// appended to a sentence that quotes the text.
fn on_entries(
    object: &Json,
    column: &Column,
    advise: impl Fn(&str) -> Option<String>,
) -> Option<String> {
    column.titles.iter().find_map(|path| {
        object.select(path)?.entries().iter().find_map(|entry| {
            let Json::String(text) = entry else {
                return None;
            };
            let text = text.trim_matches(text::is_padding);
            advise(text).map(|advice| format!("`{path}` is {:?}{advice}", text::excerpt(text, 60)))
        })
    })
}

/// Advice if `object` seems to wrap records instead of being one. `name` holds the name's paths.
pub fn on_shape(object: &Json, name: &[String]) -> Option<String> {
    let is_split = object.field("columns").is_some() && object.field("data").is_some();
    if is_split
        || name
            .iter()
            .filter_map(|path| object.at(path))
            .any(Json::is_numbered)
    {
        return Some(
            "this is a table by columns, as pandas writes it; use to_json(orient=\"records\")"
                .into(),
        );
    }
    let root = path_to_records(object, name, MAX_DEPTH)?;
    let is_plain = root
        .chars()
        .all(|c| c.is_alphanumeric() || "._-".contains(c));
    let quote = if is_plain { "" } else { "'" };
    Some(format!(
        "if the records are those inside it, use --root {quote}{root}{quote}"
    ))
}

fn path_to_records(value: &Json, name: &[String], depth: usize) -> Option<String> {
    let is_record = |value: &Json| name.iter().any(|path| value.at(path).is_some());
    let holds_records = |value: &Json| match value {
        Json::Array(entries) => entries.first().is_some_and(is_record),
        single => is_record(single),
    };
    let fields = value.fields();
    let is_keyed = value.is_numbered() || fields.len() > 1;
    if is_keyed && fields.iter().all(|(_, value)| holds_records(value)) {
        return Some("*".into());
    }
    let children: Vec<(&str, &Json)> = match value {
        Json::Array(entries) => entries.iter().take(1).map(|first| ("*", first)).collect(),
        _ => fields
            .iter()
            .map(|(name, value)| (&**name, value))
            .collect(),
    };
    // A list is likelier to be meant than one object, such as the file's author.
    let lists_first = children
        .iter()
        .sorted_by_key(|(_, child)| !matches!(child, Json::Array(_)));
    lists_first.into_iter().find_map(|(step, child)| {
        if holds_records(child) {
            return Some((*step).into());
        }
        let rest = path_to_records(child, name, depth.checked_sub(1)?)?;
        Some(format!("{step}.{rest}"))
    })
}
