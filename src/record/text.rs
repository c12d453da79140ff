//! The clean form of text, and text for messages to users.

use std::borrow::Cow;

use itertools::Itertools;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

pub fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}')
}

/// "1 group", "2 groups".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Trimmed and in NFC.
pub fn clean(text: &str) -> Cow<'_, str> {
    let trimmed = text.trim_matches(is_padding);
    if !trimmed.is_ascii() && is_nfc_quick(trimmed.chars()) != IsNormalized::Yes {
        trimmed.nfc().collect()
    } else {
        trimmed.into()
    }
}

/// Full-width ASCII forms become half-width, and runs of white space one space.
pub fn fold_width(text: &str) -> String {
    const FULL_WIDTH_OFFSET: u32 = '！' as u32 - '!' as u32;
    let narrow = |c| match c {
        '！'..='～' => char::from_u32(c as u32 - FULL_WIDTH_OFFSET).unwrap_or(c),
        _ => c,
    };
    let narrowed: String = text.chars().map(narrow).collect();
    narrowed.split_whitespace().join(" ")
}

/// At most `max_bytes` of `text`, for a message that quotes input.
pub fn excerpt(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(max_bytes)])
}
