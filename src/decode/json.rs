//! Lenient JSON parsing, for the mistakes that producers commonly make.

use std::borrow::Cow;

use serde::de::DeserializeOwned;

use super::Json;
use crate::merge::{Reason, Rejection};
use crate::text;

/// Replaces a lone surrogate until it is known whether that is in a key, which rejects the record.
/// These are noncharacters, which Unicode reserves for internal use.
pub const HALF_SURROGATE: &str = "\u{fdd0}\u{fdef}";
/// Starts the text that replaces an integer of over 64 bits, which the parser would round.
pub const HUGE_INTEGER: &str = "\u{fdd0}\u{fdee}";

/// Text as it was sent: the digits, if it stands for a huge integer.
pub fn unmarked(text: &str) -> &str {
    text.strip_prefix(HUGE_INTEGER).unwrap_or(text)
}

/// An object or a list that was encoded twice is decoded twice.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Rejection> {
    let inner = trim(text)
        .starts_with('"')
        .then(|| parse_once::<String>(text));
    match inner.transpose()? {
        Some(inner) if trim(&inner).starts_with(['{', '[']) => parse_once(&inner),
        _ => parse_once(text),
    }
}

/// What Extended JSON such as `{"$numberDecimal": "1200.50"}` stands for.
pub fn extended_number(value: &Json) -> Option<Json> {
    const KINDS: [&str; 4] = [
        "$numberInt",
        "$numberLong",
        "$numberDouble",
        "$numberDecimal",
    ];
    match value.fields() {
        [(kind, Json::String(digits))] if KINDS.contains(&&**kind) => parse(digits).ok(),
        _ => None,
    }
}

fn trim(text: &str) -> &str {
    text.trim_matches(text::is_padding)
}

fn parse_once<T: DeserializeOwned>(text: &str) -> Result<T, Rejection> {
    let text = &*mark_huge_integers(trim(text));
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&mark_half_surrogates(&non_numbers_as_null(text))))
        .map_err(|error| Reason::Malformed.because(diagnose(text, &error)))
}

fn mark_huge_integers(text: &str) -> Cow<'_, str> {
    const MIN_DIGITS: usize = 19;
    // So many digits fill one of these chunks, which is much quicker to rule out.
    let mut chunks = text.as_bytes().chunks_exact(MIN_DIGITS.div_ceil(2));
    let mut runs = text.as_bytes().split(|byte| !byte.is_ascii_digit());
    if !chunks.any(|chunk| chunk.iter().all(u8::is_ascii_digit))
        || runs.all(|digits| digits.len() < MIN_DIGITS)
    {
        return text.into();
    }
    let (mut marked, mut strings) = (String::with_capacity(text.len()), StringTracker::default());
    let is_of_number = |c: char| c.is_ascii_digit() || "-+.eE".contains(c);
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let is_number = !strings.is_inside(u8::try_from(c).unwrap_or(0)) && is_of_number(c);
        let length = if is_number {
            rest.len() - rest.trim_start_matches(is_of_number).len()
        } else {
            c.len_utf8()
        };
        let token;
        (token, rest) = rest.split_at(length);
        let digits = token.strip_prefix('-').unwrap_or(token);
        let is_long = digits.len() >= MIN_DIGITS && digits.bytes().all(|b| b.is_ascii_digit());
        if is_long && token.parse::<i64>().is_err() {
            marked.extend(["\"", HUGE_INTEGER, token, "\""]);
        } else {
            marked.push_str(token);
        }
    }
    marked.into()
}

/// Python writes `NaN` and `Infinity` bare, which JSON does not allow.
fn non_numbers_as_null(text: &str) -> String {
    let mut valid = String::with_capacity(text.len());
    let mut strings = StringTracker::default();
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let bare = !strings.is_inside(u8::try_from(c).unwrap_or(0));
        let after_word = ["NaN", "Infinity", "-Infinity"]
            .iter()
            .find_map(|word| rest.strip_prefix(word));
        match after_word {
            Some(after) if bare => {
                valid.push_str("null");
                rest = after;
            }
            _ => {
                valid.push(c);
                rest = &rest[c.len_utf8()..];
            }
        }
    }
    valid
}

/// A producer that counts in UTF-16 can cut a text between the two escapes of one character.
fn mark_half_surrogates(text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let (mut valid, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(at) = rest.find('\\') {
        valid.push_str(&rest[..at]);
        rest = &rest[at..];
        let length = match (unit(rest), rest.get(6..).and_then(unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                valid.push_str(HALF_SURROGATE);
                rest = &rest[6..];
                continue;
            }
            _ => rest.ceil_char_boundary(2),
        };
        valid.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    valid + rest
}

fn diagnose(text: &str, error: &serde_json::Error) -> String {
    let inner = text.trim_start_matches(|c: char| matches!(c, '[' | '{') || c.is_whitespace());
    let quoted_the_python_way = ["'", "u'", "b'"].iter().any(|q| inner.starts_with(q));
    if text.is_empty() {
        "the body is empty; send a JSON object".into()
    } else if quoted_the_python_way {
        "this looks like a Python repr; send json.dumps(record), not str(record)".into()
    } else if text.contains('\0') {
        "the body holds NUL bytes, like UTF-16; name its charset in content_type".into()
    } else if error.is_eof() {
        format!("the JSON is cut short: {error}")
    } else {
        format!("broken JSON: {error}")
    }
}

/// Follows JSON text byte by byte, to tell strings from structure.
#[derive(Default)]
pub struct StringTracker {
    open: bool,
    escaped: bool,
}

impl StringTracker {
    /// Whether `byte` belongs to a string, its quotes included.
    pub fn is_inside(&mut self, byte: u8) -> bool {
        let was_open = self.open;
        match byte {
            // No string spans lines, so a missing quote affects one line at most.
            b'\n' => *self = Self::default(),
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = self.open,
            b'"' => self.open = !self.open,
            _ => {}
        }
        was_open || self.open
    }
}
