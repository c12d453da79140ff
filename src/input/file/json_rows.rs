//! Cuts JSON files into rows before parsing them, so that a broken row spoils no other.

use std::io::{self, BufReader, Read};

use itertools::Itertools;
use serde_json::Value;

use super::lines::Lines;
use super::{Row, Values, row_text, too_large};
use crate::input::json::{self, StringTracker};
use crate::record::{Reason, text};

#[derive(Clone, Copy)]
pub enum Layout {
    /// A value on each line.
    Lines,
    /// Arrays of objects, or objects one after another, with line breaks anywhere.
    Free,
}

/// `None` if the sample is not JSON.
pub fn layout(sample: &str) -> Option<Layout> {
    let lines = sample
        .split(['\n', '\r'])
        .map(|line| line.trim_matches(text::is_padding));
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).take(20).collect();
    let is_whole = |line: &str| matches!(json::parse(line), Ok(Value::Object(_) | Value::Array(_)));
    let start: String = lines
        .iter()
        .flat_map(|line| line.chars())
        .filter(|c| !c.is_whitespace())
        .take(2)
        .collect();
    let opens = |line: &&&str| line.starts_with('{') || line.starts_with("\"{");

    let most_lines_are_objects = 2 * lines.iter().filter(opens).count() >= lines.len();
    if lines.first() == Some(&"{") {
        Some(Layout::Free)
    } else if start.starts_with('[') && !(lines.len() > 1 && is_whole(lines[0])) {
        // A table's title may start with a bracket too.
        let is_array = ["[", "[{", "[]"].contains(&start.as_str()) || is_whole(lines[0]);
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

pub fn read<'a>(input: impl Read + 'a, layout: Layout, max_bytes: usize) -> Values<'a> {
    match layout {
        Layout::Lines => Box::new(Lines::new(input, max_bytes).map_ok(parse).flatten_ok()),
        Layout::Free => Box::new(Splitter::new(input, max_bytes).map_ok(parse).flatten_ok()),
    }
}

/// A row that is an array stands for its entries, and a blank one for nothing.
fn parse(Row { line, content }: Row<Vec<u8>>) -> Vec<Row<Value>> {
    let parsed = content.and_then(
        |bytes| match row_text(&bytes)?.trim_matches(text::is_padding) {
            "" => Ok(Value::Array(Vec::new())),
            text => json::parse(text.strip_suffix(',').unwrap_or(text)),
        },
    );
    let contents = match parsed {
        Ok(Value::Array(entries)) => entries.into_iter().map(Ok).collect(),
        single => vec![single],
    };
    contents
        .into_iter()
        .map(|content| Row { line, content })
        .collect()
}

struct Splitter<R: Read> {
    bytes: std::iter::Peekable<io::Bytes<BufReader<R>>>,
    max_bytes: usize,
    line: u64,
    in_array: bool,
}

impl<R: Read> Splitter<R> {
    fn new(input: R, max_bytes: usize) -> Self {
        Self {
            bytes: BufReader::new(input).bytes().peekable(),
            max_bytes,
            line: 1,
            in_array: false,
        }
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        match self.bytes.peek() {
            Some(Ok(byte)) => Ok(Some(*byte)),
            _ => self.bytes.next().transpose(),
        }
    }

    fn advance(&mut self) {
        self.line += u64::from(matches!(self.bytes.next(), Some(Ok(b'\n'))));
    }

    fn read(&mut self) -> io::Result<Option<Row<Vec<u8>>>> {
        loop {
            match self.peek()? {
                Some(b'[') if !self.in_array => self.in_array = true,
                Some(b']') => self.in_array = false,
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {}
                Some(_) => return self.read_value().map(Some),
                None => {
                    return Ok(std::mem::take(&mut self.in_array).then(|| Row {
                        line: self.line,
                        content: Err(Reason::Malformed.because("the file ends inside its array")),
                    }));
                }
            }
            self.advance();
        }
    }

    fn read_value(&mut self) -> io::Result<Row<Vec<u8>>> {
        let line = self.line;
        let (mut value, mut open) = (Vec::new(), Vec::new());
        let mut strings = StringTracker::default();
        let mut previous = b' ';
        while let Some(byte) = self.peek()? {
            let bare = !strings.is_inside(byte);
            match byte {
                _ if !bare => {}
                b',' | b']' | b'\n' | b'{' if open.is_empty() && !value.is_empty() => break,
                // No object can start here, so this is the next row after one that was left open.
                b'{' if open.last() == Some(&b'{') && previous != b':' => break,
                b'{' | b'[' if open.len() <= self.max_bytes => open.push(byte),
                b']' => _ = open.pop_if(|last| *last == b'['),
                b'}' => while open.pop() == Some(b'[') {},
                _ => {}
            }
            self.advance();
            if value.len() <= self.max_bytes {
                value.push(byte);
            }
            if !byte.is_ascii_whitespace() {
                previous = byte;
            }
            if bare && byte == b'}' && open.is_empty() {
                break;
            }
        }
        let content = if value.len() > self.max_bytes {
            Err(too_large(self.max_bytes))
        } else {
            Ok(value)
        };
        Ok(Row { line, content })
    }
}

impl<R: Read> Iterator for Splitter<R> {
    type Item = io::Result<Row<Vec<u8>>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
