//! Splits JSON files into rows before parsing them, so that a broken row affects no other.

mod root;
mod scanner;

use std::io::{self, Read};

use itertools::Itertools;

use self::root::Walker;
use self::scanner::Scanner;
use super::columns::Column;
use super::lines::Lines;
use super::{Objects, Options, Row, row_text, unsupported};
use crate::decode::{BODY, Json, KEY, fields, json};
use crate::merge::{Reason, Rejection};
use crate::text;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// A value on each line.
    Lines,
    /// Arrays of objects, or objects one after another, with line breaks anywhere.
    Free,
}

/// `None` if the sample is not JSON.
pub fn layout(sample: &str, has_root: bool) -> Option<Layout> {
    let lines = sample
        .split(['\n', '\r'])
        .map(|line| line.trim_matches(text::is_padding));
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).take(20).collect();
    let is_whole = |line: &str| matches!(json::parse(line), Ok(Json::Object(_) | Json::Array(_)));
    let start: String = lines
        .iter()
        .flat_map(|line| line.chars())
        .filter(|c| !c.is_whitespace())
        .take(2)
        .collect();
    // A CSV row may start with a brace too, as a GUID does.
    let opens = |line: &&&str| match line.strip_prefix('{').map(str::trim_start) {
        Some(rest) => rest.is_empty() || rest.starts_with(['"', '}']),
        None => line.starts_with("\"{\\"),
    };

    let most_lines_are_objects = 2 * lines.iter().filter(opens).count() >= lines.len();
    // Under a root, the lines of one large value may be whole records too.
    let opens_a_value = |line: &&str| line.starts_with('{') && !is_whole(line);
    if lines.first() == Some(&"{") || has_root && lines.first().is_some_and(opens_a_value) {
        Some(Layout::Free)
    } else if start.starts_with('[') && !(lines.len() > 1 && is_whole(lines[0])) {
        // A table's title may start with a bracket too.
        let is_array =
            ["[", "[{", "[]", "[[", "[\""].contains(&start.as_str()) || is_whole(lines[0]);
        (is_array || most_lines_are_objects).then_some(Layout::Free)
    } else if most_lines_are_objects
        && (lines.is_empty() || lines.iter().any(|line| is_whole(line)))
        || lines.first().is_some_and(|line| is_whole(line))
    {
        Some(Layout::Lines)
    } else {
        (start.starts_with('{') || most_lines_are_objects).then_some(Layout::Free)
    }
}

pub fn read<'a>(input: impl Read + 'a, layout: Layout, options: &'a Options) -> Objects<'a> {
    let (max_bytes, outside) = (options.max_row_bytes, body_paths(options.columns));
    // The value of an `@body` path may follow the records, so their top-level value is read whole.
    let has_body_paths = !outside.is_empty();
    let mut titles = options.columns.iter().flat_map(|column| &column.titles);
    let reads_key = titles.any(|path| path == KEY);
    let rows: Box<dyn Iterator<Item = _>> = match (options.root, layout) {
        (Some(root), _) if !has_body_paths => {
            let scanner = Scanner::new(input, max_bytes, layout == Layout::Lines);
            Box::new(Walker::new(scanner, root, reads_key))
        }
        (_, Layout::Lines) => Box::new(Lines::new(input, max_bytes)),
        (_, Layout::Free) => {
            let (mut scanner, mut in_array) = (Scanner::new(input, max_bytes, false), false);
            let next = move || next_free(&mut scanner, &mut in_array, has_body_paths).transpose();
            Box::new(std::iter::from_fn(next))
        }
    };
    let advice = match options.root {
        _ if has_body_paths => "; a path with @body needs each top-level value to fit",
        Some(_) => "",
        None => "; if it holds many records, say where with --root",
    };
    let values = rows.filter_map_ok(move |Row { line, content }| {
        let content = content.map_err(|why| match why.reason {
            Reason::TooLarge => why.reason.because(why.detail + advice),
            _ => why,
        });
        let content = content.and_then(|bytes| parse(&bytes)).transpose()?;
        Some(Row { line, content })
    });
    if has_body_paths {
        let records = move |row| rows_with_body_paths(row, options.root, &outside, reads_key);
        return Box::new(values.map_ok(records).flatten_ok());
    }
    Box::new(values.map_ok(entries).flatten_ok())
}

/// `None` for a blank row.
fn parse(bytes: &[u8]) -> Result<Option<Json>, Rejection> {
    let text = row_text(bytes)?.trim_matches(text::is_padding);
    if text.is_empty() {
        return Ok(None);
    }
    match json::parse(text.strip_suffix(',').unwrap_or(text)) {
        Ok(value) => Ok(Some(value)),
        Err(_) if let Some(what) = unsupported::not_json(text) => {
            Err(Reason::Malformed.because(what))
        }
        Err(broken) => Err(broken),
    }
}

/// An array gives a row for each entry.
fn entries(Row { line, content }: Row<Json>) -> impl Iterator<Item = Row<Json>> {
    let entries = content.map(|value| match value {
        Json::Array(entries) => entries.into_vec(),
        single => vec![single],
    });
    (std::iter::once(entries).flatten_ok()).map(move |content| Row { line, content })
}

/// The next entry of an array at the top of the file, or the next value outside one. With
/// `keeps_arrays`, such an array is one value.
fn next_free(
    scanner: &mut Scanner<impl Read>,
    in_array: &mut bool,
    keeps_arrays: bool,
) -> io::Result<Option<Row<Vec<u8>>>> {
    loop {
        match scanner.peek()? {
            Some(b'[') if !*in_array && !keeps_arrays => *in_array = true,
            Some(b']') => *in_array = false,
            Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {}
            Some(_) => return scanner.value().map(Some),
            None => {
                let why = Reason::Malformed.because("the file ends inside its array");
                return Ok(std::mem::take(in_array).then(|| Row::rejected(scanner.line, why)));
            }
        }
        scanner.advance();
    }
}

/// The paths that start with `@body.`, which read from the JSON value that holds the records.
fn body_paths(columns: &[Column]) -> Vec<&str> {
    let titles = columns.iter().flat_map(|column| &column.titles);
    titles
        .map(String::as_str)
        .filter(|path| path.starts_with(BODY))
        .collect()
}

/// A row for each record in a top-level value. The value at each of `paths` is copied into the
/// record as a field named after the path, so that later steps need not know of `@body`.
fn rows_with_body_paths(
    Row { line, content }: Row<Json>,
    root: Option<&str>,
    paths: &[&str],
    reads_key: bool,
) -> impl Iterator<Item = Row<Json>> + use<> {
    let mut outside = Vec::new();
    let objects = content.and_then(|body| {
        let select = |path: &&str| {
            let value = body.select(path.strip_prefix(BODY)?)?;
            Some((Box::from(*path), value.into_owned()))
        };
        outside.extend(paths.iter().filter_map(select));
        let keyed = |(key, object): (Option<&str>, &Json)| {
            let key = key
                .filter(|_| reads_key)
                .map(|key| (KEY.into(), key.into()));
            (key, object.clone())
        };
        Ok(fields::objects(&body, root)?.0.map(keyed).collect_vec())
    });
    std::iter::once(objects).flatten_ok().map(move |object| {
        // Of two fields with one name the last counts, so the record's own wins.
        let content = object.map(|(key, object)| match object {
            Json::Object(own) => {
                Json::Object(outside.iter().cloned().chain(key).chain(own).collect())
            }
            other => other,
        });
        Row { line, content }
    })
}
