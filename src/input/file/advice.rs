//! Advice for a row that was probably not read as the user meant.

use itertools::Itertools;

use super::{Column, Role};
use crate::input::Json;

const MAX_DEPTH: usize = 4;
const USUAL_SEPARATORS: [char; 6] = [',', ';', '|', '，', '；', '、'];

/// Advice if the column's text is ambiguous: it may be a list, or have a thousands separator.
pub fn on_text(object: &Json, column: &Column) -> Option<String> {
    let advice = |(path, text): (&str, &str)| match column.role {
        Role::List | Role::ShortNames => {
            let mark = text.chars().find(|c| USUAL_SEPARATORS.contains(c))?;
            Some(format!(
                "`{path}` holds '{mark}' and is read as one entry; if it is a list, use --split '{mark}'"
            ))
        }
        Role::Number => {
            let (whole, fraction) = text.trim_start_matches('-').split_once('.')?;
            let may_be_thousands = whole.len() <= 3 && whole != "0" && fraction.len() == 3;
            may_be_thousands
                .then(|| format!("`{path}` is {text}, and its point is read as a decimal point"))
        }
        Role::Text | Role::Name => None,
    };
    column.texts(object).find_map(advice)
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
