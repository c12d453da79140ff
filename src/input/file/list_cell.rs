//! Lists inside a table's cells.

use serde_json::Value;

use crate::input::json;
use crate::record::{Reason, Rejection};

/// A list as JSON or Python writes it. Other text in brackets, such as `[ST]`, stays text.
pub fn parse(field: &str, cell: &str) -> Result<Option<Value>, Rejection> {
    let Some(inner) = cell.strip_prefix('[') else {
        return Ok(None);
    };
    match json::parse(cell).or_else(|_| json::parse(&python_as_json(cell))) {
        Ok(list) => Ok(Some(list)),
        Err(_) if inner.trim_start().starts_with(['"', '\'']) => {
            Err(Reason::Malformed.because(format!("`{field}` starts like a list and is not one")))
        }
        Err(_) => Ok(None),
    }
}

fn python_as_json(list: &str) -> String {
    let mut json = String::new();
    let mut bare = String::new();
    let mut chars = list.chars();
    let translate = |bare: &str| bare.replace("None", "null").replace("nan", "null");
    while let Some(c) = chars.next() {
        if c != '\'' && c != '"' {
            bare.extend(Some(c).filter(|c| !c.is_whitespace()));
            continue;
        }
        json.push_str(&translate(std::mem::take(&mut bare).trim_end_matches('u')));
        match python_string(&mut chars, c) {
            Some(text) => json.push_str(&Value::from(text).to_string()),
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
