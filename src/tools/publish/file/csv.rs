//! Reads CSV and TSV: finds the delimiter along with the header, and checks each row's width.
//!
//! In the `csv` crate, a stray quote silently joins the following rows into one cell. Here such a
//! row is reported, and reading resumes on its next line.

use std::collections::VecDeque;
use std::io::{self, Read};

use anyhow::{Context, ensure};
use itertools::Itertools;

use super::header::{self, Header, MAX_TITLE_ROWS};
use super::lines::Lines;
use super::table::{self, Cell, Kind};
use super::{Objects, Options, Row, decode, row_text};
use crate::merge::{Reason, Rejection};

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// For a table of one column, whose cells are never split.
const NO_DELIMITER: char = '\0';

pub fn read<'a>(
    input: impl Read + 'a,
    sample: &str,
    is_valid_text: bool,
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
    let is_damage = |c| c == '\0' || c == char::REPLACEMENT_CHARACTER && !is_valid_text;
    ensure!(
        !header
            .titles
            .iter()
            .any(|title| title.text.contains(is_damage)),
        "line {}: the header has bytes that do not fit the charset; {}",
        header.line,
        decode::ADVICE
    );

    let below = sample_rows(sample, delimiter).filter(|row| row.line > header.line);
    let width = width + usize::from(all_end_in_a_delimiter(below, width));
    let rows = Rows::new(input, delimiter, options.max_row_bytes);
    let rows = rows
        .map_ok(move |row| row.map(|texts| (cells(&texts), validate_width(texts.len(), width))));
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
    let mut cells = Vec::new();
    for (column, text) in (0..).zip(texts) {
        // Exports for Excel write ="000001" so that it keeps the zeros.
        let formula = text.strip_prefix("=\"").and_then(|t| t.strip_suffix('"'));
        let text = formula.filter(|t| !t.contains('"')).unwrap_or(text);
        cells.extend(Cell::new(column, text, Kind::Text));
    }
    cells
}

fn validate_width(count: usize, width: usize) -> Result<usize, Rejection> {
    if count == 1 && width > 1 {
        let why = "the row has no delimiter, so it may be a note and not a company";
        return Err(Reason::Malformed.because(why));
    }
    // Even a blank extra cell is an error: a stray delimiter may have shifted the others.
    if count > width {
        return Err(Reason::Malformed.because(format!(
            "the row has {count} cells and the header {width}; quote a cell that holds the delimiter"
        )));
    }
    Ok(count)
}

/// Cuts delimited text into rows of cells.
struct Rows<R> {
    lines: Lines<R>,
    /// Lines read in search of a closing quote.
    ahead: VecDeque<Row<Vec<u8>>>,
    delimiter: char,
    max_bytes: usize,
}

impl<R: Read> Rows<R> {
    fn new(input: R, delimiter: char, max_bytes: usize) -> Self {
        Self {
            lines: Lines::new(input, max_bytes),
            ahead: VecDeque::new(),
            delimiter,
            max_bytes,
        }
    }

    fn read(&mut self) -> io::Result<Option<Row<Vec<String>>>> {
        let first = self.ahead.pop_front().map(Ok).or_else(|| self.lines.next());
        let Some(Row { line, content }) = first.transpose()? else {
            return Ok(None);
        };
        let content = match content.and_then(|bytes| row_text(&bytes).map(str::to_owned)) {
            Ok(text) => self
                .complete(text)?
                .ok_or_else(|| Reason::Malformed.because("a quote is opened and not closed")),
            Err(rejection) => Err(rejection),
        };
        Ok(Some(Row { line, content }))
    }

    /// Takes further lines while a quoted cell is open.
    fn complete(&mut self, mut text: String) -> io::Result<Option<Vec<String>>> {
        let mut used = 0;
        loop {
            match split(&text, self.delimiter) {
                Split::Whole(cells) => {
                    self.ahead.drain(..used);
                    return Ok(Some(cells));
                }
                Split::Broken => return Ok(None),
                Split::Open => {}
            }
            loop {
                if used == self.ahead.len() {
                    self.ahead.extend(self.lines.next().transpose()?);
                }
                let next = self
                    .ahead
                    .get(used)
                    .and_then(|row| row.content.as_ref().ok());
                let next = next.and_then(|bytes| row_text(bytes).ok());
                let Some(next) = next.filter(|_| text.len() <= self.max_bytes) else {
                    return Ok(None);
                };
                text.push('\n');
                text.push_str(next);
                used += 1;
                if next.replace("\"\"", "").contains('"') {
                    break;
                }
            }
        }
    }
}

impl<R: Read> Iterator for Rows<R> {
    type Item = io::Result<Row<Vec<String>>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

enum Split {
    Whole(Vec<String>),
    Open,
    Broken,
}

fn split(row: &str, delimiter: char) -> Split {
    let mut cells = Vec::new();
    let mut rest = Some(row.trim_start_matches('\u{feff}'));
    while let Some(text) = rest {
        if let Some(quoted) = text.trim_start_matches(' ').strip_prefix('"') {
            let Some(end) = closing_quote(quoted) else {
                return Split::Open;
            };
            let (cell, after) = (&quoted[..end], quoted[end + 1..].trim_start_matches(' '));
            if after.is_empty() || after.starts_with(delimiter) {
                cells.push(cell.replace("\"\"", "\""));
                rest = after.strip_prefix(delimiter);
                continue;
            }
            // As in `"Acme" Ltd`, the quotes are plain text, unless that would move a cell's end.
            if cell.contains([delimiter, '\n']) {
                return Split::Broken;
            }
        }
        let cut = text.split_once(delimiter);
        cells.push(cut.map_or(text, |(cell, _)| cell).to_owned());
        rest = cut.map(|(_, after)| after);
    }
    Split::Whole(cells)
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut from = 0;
    loop {
        let at = from + text[from..].find('"')?;
        if !text[at + 1..].starts_with('"') {
            return Some(at);
        }
        from = at + 2;
    }
}
