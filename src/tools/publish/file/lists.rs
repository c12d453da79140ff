//! Lists that are written as text: in a table's cell, or with the separators of `--split`.

use super::columns::{Column, Role};
use crate::decode::{Json, json};
use crate::merge::{Reason, Rejection, Rules};
use crate::text;

const QUOTES: [char; 2] = ['"', '\''];

/// Parses a list in JSON or Python syntax. `None` for plain text, such as `[ST]`. A collection in
/// any other syntax is rejected, since it would be stored for good as a single value.
pub fn parse(field: &str, cell: &str, role: Role) -> Result<Option<Json>, Rejection> {
    if role == Role::Text {
        return Ok(None);
    }
    if cell.starts_with('[')
        && let Ok(list) = json::parse::<Json>(cell).or_else(|_| json::parse(&python_as_json(cell)))
    {
        let is_wanted = role.is_list() || list.at("0").and_then(Json::as_str).is_some();
        return Ok(is_wanted.then_some(list));
    }
    if !(is_printed_collection(cell) || role.is_list() && is_unquoted_collection(cell)) {
        return Ok(None);
    }
    Err(Reason::Malformed.because(format!(
        "`{field}` looks like a list, set or tuple in a form that is not read: {}; write it as a \
         JSON list, as json.dumps(list(value)) does",
        text::excerpt(cell, 60)
    )))
}

/// As in `{'a'}`, `('a',)`, `['a' 'b']`, `[np.str_('a')]` and `array(['a'])`.
fn is_printed_collection(cell: &str) -> bool {
    let is_code = |c: char| c.is_ascii_lowercase() || "._ [{(".contains(c);
    let rest = cell.trim_start_matches(is_code);
    let opening = cell[..cell.len() - rest.len()].trim_end();
    // A name such as `("Acme")` has brackets and quotes too.
    let is_aside = opening.ends_with('(') && !opening.starts_with('[') && !rest.contains(',');
    let is_opened = opening
        .trim_end_matches(['u', 'b'])
        .ends_with(['[', '{', '(']);
    is_opened && !is_aside && rest.starts_with(QUOTES) && rest.ends_with([']', '}', ')'])
}

/// PostgreSQL's `{a}`, Java's `[a, b]`, a list that was cut short, or only the name of a type.
fn is_unquoted_collection(cell: &str) -> bool {
    let inner = cell.strip_prefix('[').unwrap_or_default().trim_start();
    cell.starts_with('{') && cell.ends_with('}')
        || inner.starts_with(QUOTES)
        || inner.ends_with(']') && inner.contains(',')
        || ["set()", "()", "[object Object]"].contains(&cell)
        || cell.starts_with("System.") && cell.ends_with(']')
}

fn python_as_json(list: &str) -> String {
    let mut json = String::new();
    let mut bare = String::new();
    let mut chars = list.chars();
    let translate = |bare: &str| bare.replace("None", "null").replace("nan", "null");
    while let Some(c) = chars.next() {
        if c != '\'' && c != '"' {
            if !c.is_whitespace() {
                bare.push(c);
            }
            continue;
        }
        json.push_str(&translate(std::mem::take(&mut bare).trim_end_matches('u')));
        match python_string(&mut chars, c) {
            Some(text) => json.push_str(&Json::from(&*text).to_string()),
            None => return String::new(),
        }
    }
    json + &translate(&bare)
}

/// Reads up to the closing `quote`.
fn python_string(chars: &mut std::str::Chars, quote: char) -> Option<String> {
    let code = |chars: &mut std::str::Chars, digits| {
        char::from_u32(u32::from_str_radix(&chars.take(digits).collect::<String>(), 16).ok()?)
    };
    let mut text = String::new();
    loop {
        text.push(match chars.next()? {
            c if c == quote => return Some(text),
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'x' => code(chars, 2)?,
                'u' => code(chars, 4)?,
                'U' => code(chars, 8)?,
                c @ ('\\' | '\'' | '"') => c,
                _ => return None,
            },
            c => c,
        });
    }
}

/// Splits the list fields that hold text. An entry of a real list is never split, and nor is a mark
/// for no value, since `N/A` would become two values.
pub fn split_lists(
    object: Json,
    columns: &[Column],
    separators: &[char],
    rules: &Rules,
) -> Result<Json, Rejection> {
    let mut lists = Vec::new();
    for column in columns.iter().filter(|column| column.role.is_list()) {
        for (path, text) in column.texts(&object, rules) {
            let list = match parse(path, text, Role::List)? {
                Some(list) => list,
                None => Json::Array(text.split(separators).map(Json::from).collect()),
            };
            lists.push((path.into(), list));
        }
    }
    // Appending overrides the text, because the last field with a path's exact name is read.
    Ok(match object {
        Json::Object(fields) => Json::Object(fields.into_iter().chain(lists).collect()),
        other => other,
    })
}
