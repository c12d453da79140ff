//! Finds where JSON values end without parsing them, in bounded memory.

use std::io::{self, BufReader, Read};
use std::iter::Peekable;

use crate::decode::json::StringTracker;
use crate::tools::publish::file::Row;

pub struct Scanner<R: Read> {
    bytes: Peekable<io::Bytes<BufReader<R>>>,
    max_bytes: usize,
    /// Whether a line break ends a value, as in JSON Lines.
    by_line: bool,
    pub line: u64,
}

impl<R: Read> Scanner<R> {
    pub fn new(input: R, max_bytes: usize, by_line: bool) -> Self {
        Self {
            bytes: BufReader::new(input).bytes().peekable(),
            max_bytes,
            by_line,
            line: 1,
        }
    }

    pub fn peek(&mut self) -> io::Result<Option<u8>> {
        match self.bytes.peek() {
            Some(Ok(byte)) => Ok(Some(*byte)),
            _ => self.bytes.next().transpose(),
        }
    }

    /// Like `peek`, but `None` also at the end of a line that no value may span.
    pub fn peek_within(&mut self) -> io::Result<Option<u8>> {
        let byte = self.peek()?;
        Ok(byte.filter(|byte| !(self.by_line && matches!(byte, b'\n' | b'\r'))))
    }

    pub fn advance(&mut self) {
        self.line += u64::from(match self.bytes.next() {
            Some(Ok(b'\r')) => !matches!(self.bytes.peek(), Some(Ok(b'\n'))),
            byte => matches!(byte, Some(Ok(b'\n'))),
        });
    }

    /// Passes over what matches, and peeks within the line at what follows.
    pub fn skip(&mut self, matches: impl Fn(u8) -> bool) -> io::Result<Option<u8>> {
        while self.peek_within()?.is_some_and(&matches) {
            self.advance();
        }
        self.peek_within()
    }

    /// The value or the field's name that starts here.
    pub fn value(&mut self) -> io::Result<Row<Vec<u8>>> {
        let line = self.line;
        let (mut value, mut open) = (Vec::new(), Vec::new());
        let mut strings = StringTracker::default();
        let mut previous = b' ';
        while let Some(byte) = self.peek_within()? {
            let bare = !strings.is_inside(byte);
            let may_end = open.is_empty() && !value.is_empty();
            match byte {
                _ if !bare => {}
                b',' | b']' | b'}' | b'\n' | b'\r' | b'{' if may_end => break,
                b':' if may_end && previous == b'"' => break,
                // A byte order mark is no part of the array after it.
                b'[' if value == "\u{feff}".as_bytes() => break,
                // No object can start here, so this is the next row after one that was left open.
                b'{' if open.last() == Some(&b'{') && previous != b':' => break,
                b'{' | b'[' if open.len() <= self.max_bytes => open.push(byte),
                b']' => {
                    open.pop_if(|last| *last == b'[');
                }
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
        Ok(Row::bounded(line, value, self.max_bytes))
    }
}
