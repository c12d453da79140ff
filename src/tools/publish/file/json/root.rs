//! Walks down to `--root` in each JSON value of a file, holding one record at a time.
//! It finds what `Json::all_at` finds in a message.

use std::io::{self, Read};

use super::scanner::Scanner;
use crate::decode::{Json, KEY, json};
use crate::merge::{Reason, Rejection};
use crate::text;
use crate::tools::publish::file::{Row, decode};

const MAX_LISTING_BYTES: usize = 300;

type Step = io::Result<Option<Row<Vec<u8>>>>;

pub struct Walker<'a, R: Read> {
    scanner: Scanner<R>,
    root: &'a str,
    reads_key: bool,
    /// The objects and arrays that are open, at most one more than the root has names.
    open: Vec<Level<'a>>,
}

struct Level<'a> {
    line: u64,
    is_object: bool,
    /// What is left of the root. With nothing left, this is the array of records.
    path: Option<&'a str>,
    next_index: usize,
    /// The name of the field that is being read, if a `*` goes through this object.
    key: Option<String>,
    phase: Phase,
    /// The first field names seen, for an error message.
    listing: String,
    /// Why a field that starts the path did not lead to its end.
    dead_end: Option<Rejection>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Searching,
    /// Found inside a field whose name is a prefix of the path.
    FoundWithin,
    FoundExactly,
}

impl Level<'_> {
    fn takes_all(&self) -> bool {
        self.path
            .is_none_or(|path| path == "*" || path.starts_with("*."))
    }
}

impl<'a, R: Read> Walker<'a, R> {
    pub fn new(scanner: Scanner<R>, root: &'a str, reads_key: bool) -> Self {
        let open = Vec::new();
        Self {
            scanner,
            root,
            reads_key,
            open,
        }
    }

    fn read(&mut self) -> Step {
        loop {
            let is_gap = |byte: u8| byte == b',' || byte.is_ascii_whitespace();
            let byte = self.scanner.skip(is_gap)?;
            let row = match (byte, self.open.last().map(|level| level.is_object)) {
                (None, None) if self.scanner.peek()?.is_none() => return Ok(None),
                (None, None) => {
                    self.scanner.advance();
                    None
                }
                (None, Some(_)) => self.give_up("the JSON is cut short")?,
                (Some(b'}'), Some(true)) | (Some(b']'), Some(false)) => self.close(),
                (Some(b'}' | b']'), _) => self.give_up("broken JSON: a bracket is not matched")?,
                (Some(_), None) => self.enter(Some(self.root))?,
                (Some(_), Some(true)) => match self.name()? {
                    Some(name) => self.member(&name)?,
                    None => self.give_up("broken JSON: expected a field's name")?,
                },
                (Some(_), Some(false)) => self.entry()?,
            };
            if let Some(row) = row {
                return Ok(Some(row.map(|record| self.with_key(record))));
            }
        }
    }

    /// Gives the record a field `@key`, so that later steps need not know of that path.
    fn with_key(&self, record: Vec<u8>) -> Vec<u8> {
        let key = self
            .open
            .iter()
            .rev()
            .find_map(|level| level.key.as_deref());
        let (Some(key), Some(fields)) = (key, record.strip_prefix(b"{")) else {
            return record;
        };
        let comma = if fields.trim_ascii_start().starts_with(b"}") {
            ""
        } else {
            ","
        };
        let start = format!("{{\"{KEY}\":{}{comma}", Json::from(key));
        [start.as_bytes(), fields].concat()
    }

    /// Reads up to the field's value.
    fn name(&mut self) -> io::Result<Option<String>> {
        let quoted = self.scanner.value()?.content.unwrap_or_default();
        if self.scanner.skip(|byte| byte.is_ascii_whitespace())? != Some(b':') {
            return Ok(None);
        }
        self.scanner.advance();
        Ok(json::parse(&String::from_utf8_lossy(&quoted)).ok())
    }

    fn entry(&mut self) -> Step {
        match self.open.last_mut() {
            Some(level) if level.path.is_some() => {
                level.next_index += 1;
                let index = level.next_index - 1;
                self.member(&index.to_string())
            }
            _ => self.scanner.value().map(Some),
        }
    }

    /// Follows the value that comes next if its name is on the path, and else passes over it.
    fn member(&mut self, name: &str) -> Step {
        self.scanner.skip(|byte| byte.is_ascii_whitespace())?;
        let Some(level) = self.open.last_mut() else {
            return Ok(None);
        };
        if level.is_object && level.listing.len() < MAX_LISTING_BYTES {
            level.listing += &format!("{:?}, ", text::excerpt(name, MAX_LISTING_BYTES));
        }
        if self.reads_key && level.is_object && level.takes_all() {
            level.key = Some(name.into());
        }
        let name = if level.takes_all() { "*" } else { name };
        let rest = level.path.and_then(|path| {
            path.strip_prefix(name)
                .or_else(|| path.strip_prefix(&*text::clean_name(name)))
        });
        match (rest, level.phase) {
            (Some(""), Phase::Searching) => self.enter(None),
            (Some(""), _) if level.takes_all() => self.enter(None),
            // In a message the last match wins, but the first one's records are already emitted.
            (Some(""), _) => self.give_up("more than one field matches --root"),
            (Some(rest), phase) if rest.starts_with('.') && phase != Phase::FoundExactly => {
                self.enter(Some(&rest[1..]))
            }
            _ => self.scanner.value().map(|_| None),
        }
    }

    /// Starts on a value, in which `path` is still to be followed.
    fn enter(&mut self, path: Option<&'a str>) -> Step {
        if let (None, Some(parent)) = (path, self.open.last_mut()) {
            parent.phase = Phase::FoundExactly;
        }
        let (line, byte) = (self.scanner.line, self.scanner.peek()?);
        match (byte, path) {
            (Some(b'['), _) | (Some(b'{'), Some(_)) => {
                self.scanner.advance();
                self.open.push(Level {
                    line,
                    is_object: byte == Some(b'{'),
                    path,
                    next_index: 0,
                    key: None,
                    phase: Phase::Searching,
                    listing: String::new(),
                    dead_end: None,
                });
                Ok(None)
            }
            (_, None) => self.scanner.value().map(Some),
            (_, Some(path)) => {
                let value = self.scanner.value()?.content;
                let is_padding = |bytes| text::clean(&String::from_utf8_lossy(bytes)).is_empty();
                if value.as_deref().is_ok_and(is_padding) {
                    return Ok(None);
                }
                let why = missing(path, "there is no object or array to hold it");
                Ok(self.dead_end(line, why))
            }
        }
    }

    fn close(&mut self) -> Option<Row<Vec<u8>>> {
        self.scanner.advance();
        let level = self.open.pop()?;
        if level.takes_all() || level.phase != Phase::Searching {
            let parent = self.open.last_mut()?;
            if parent.phase == Phase::Searching {
                parent.phase = Phase::FoundWithin;
            }
            return None;
        }
        let there = if level.is_object {
            let listing = level.listing.trim_end_matches([',', ' ']);
            if listing.contains(char::REPLACEMENT_CHARACTER) {
                format!("the fields are [{listing}]; {}", decode::ADVICE)
            } else {
                format!("the fields are [{listing}]")
            }
        } else {
            "an array is there, whose entries take a number or *".into()
        };
        let why = level.dead_end.unwrap_or(missing(level.path?, &there));
        self.dead_end(level.line, why)
    }

    /// Reports a missing path once for each top-level value, or for each value that `*` matches.
    fn dead_end(&mut self, line: u64, why: Rejection) -> Option<Row<Vec<u8>>> {
        match self.open.last_mut() {
            // A later field of the parent may still match the path.
            Some(parent) if !parent.takes_all() => {
                parent.dead_end = Some(why);
                None
            }
            _ => Some(Row::rejected(line, why)),
        }
    }

    /// Reports broken structure and skips the rest of the file, or of the line in JSON Lines, since
    /// the position in the tree is no longer known.
    fn give_up(&mut self, why: &str) -> Step {
        let line = self.scanner.line;
        let rest = match self.scanner.peek_within()? {
            Some(_) => ", so the rest of this value is not read",
            None => "",
        };
        self.open.clear();
        self.scanner.skip(|_| true)?;
        let content = Err(Reason::Malformed.because(format!("{why}{rest}")));
        Ok(Some(Row { line, content }))
    }
}

fn missing(path: &str, there: &str) -> Rejection {
    Reason::Invalid.because(format!("`{path}` of --root is missing; {there}"))
}

impl<R: Read> Iterator for Walker<'_, R> {
    type Item = io::Result<Row<Vec<u8>>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
