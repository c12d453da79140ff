//! Reads CSV and TSV: finds the delimiter along with the header, and checks each row's width.

mod delimited;

use std::io::Read;

use anyhow::{Context, ensure};
use itertools::Itertools;

use self::delimited::Rows;
use super::options::Options;
use super::row::{Objects, Row};
use super::table;
use super::table::cell::{Cell, Kind};
use super::table::header::{self, Header, MAX_TITLE_ROWS};
use crate::merge::{Reason, Rejection};

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// For a table of one column, whose cells are never split.
const NO_DELIMITER: char = '\0';

pub fn read<'a>(
    input: impl Read + 'a,
    sample: &str,
    options: &'a Options,
) -> anyhow::Result<Objects<'a>> {
    let (mut candidates, mut shapes) = (Vec::new(), Vec::new());
    for delimiter in DELIMITERS {
        for Row { line, content } in sample_rows(sample, delimiter).take(MAX_TITLE_ROWS) {
            let titles = content.unwrap_or_default();
            shapes.push(match titles.len() {
                0 | 1 => (NO_DELIMITER, 1),
                width => (delimiter, width),
            });
            let titles = cells(&titles);
            candidates.push(Header { line, titles });
        }
    }
    let chosen = header::choose(&candidates, options.columns).context("there is no header row")?;
    let (header, (delimiter, width)) = (&candidates[chosen], shapes[chosen]);
    ensure!(
        !header.titles.iter().any(|title| title.text.contains('\0')),
        "this is not a text file in a known charset; see --encoding"
    );

    let below = sample_rows(sample, delimiter).filter(|row| row.line > header.line);
    let width = width + usize::from(all_end_in_a_delimiter(below, width));
    let rows = Rows::new(input, delimiter, options.max_row_bytes);
    let rows = rows.map_ok(move |Row { line, content }| Row {
        line,
        content: content.map(|texts| (cells(&texts), validate_width(texts.len(), width))),
    });
    table::objects(header, rows, options)
}

fn sample_rows(sample: &str, delimiter: char) -> impl Iterator<Item = Row<Vec<String>>> {
    Rows::new(sample.as_bytes(), delimiter, sample.len()).flatten()
}

/// Some programs write a trailing delimiter on every row except the header.
fn all_end_in_a_delimiter(rows: impl Iterator<Item = Row<Vec<String>>>, width: usize) -> bool {
    let rows = rows.flat_map(|row| row.content).filter(|row| row.len() > 1);
    let rows = rows.take(MAX_TITLE_ROWS).collect_vec();
    let trails = |row: &Vec<String>| row.len() == width + 1 && cells(&row[width..]).is_empty();
    rows.len() > 1 && rows.iter().all(trails)
}

fn cells(texts: &[String]) -> Vec<Cell> {
    let cell = |(column, text): (u32, &String)| {
        // Exports for Excel write ="000001" so that it keeps the zeros.
        let formula = text.strip_prefix("=\"").and_then(|t| t.strip_suffix('"'));
        Cell::new(
            column,
            formula.filter(|t| !t.contains('"')).unwrap_or(text),
            Kind::Text,
        )
    };
    (0..).zip(texts).filter_map(cell).collect()
}

fn validate_width(count: usize, width: usize) -> Result<usize, Rejection> {
    Err(Reason::Malformed.because(match count {
        1 if width > 1 => "the row has no delimiter, so it may be a note and not a company".into(),
        // Even a blank extra cell is an error: a stray delimiter may have shifted the others.
        _ if count > width => format!(
            "the row has {count} cells and the header {width}; quote a cell that holds the delimiter"
        ),
        _ => return Ok(count),
    }))
}
