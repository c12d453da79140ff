//! Cuts delimited text into rows of cells.
//!
//! In the `csv` crate, a stray quote silently joins the following rows into one cell. Here such a
//! row is reported, and reading resumes on its next line.

use std::collections::VecDeque;
use std::io::{self, Read};

use crate::merge::Reason;
use crate::tools::publish::file::lines::Lines;
use crate::tools::publish::file::row::{Row, row_text};

pub struct Rows<R> {
    lines: Lines<R>,
    /// Lines read in search of a closing quote.
    ahead: VecDeque<Row<Vec<u8>>>,
    delimiter: char,
    max_bytes: usize,
}

impl<R: Read> Rows<R> {
    pub fn new(input: R, delimiter: char, max_bytes: usize) -> Self {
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
            Ok(text) => (self.complete(text)?)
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
