//! The clean form of text, and text for messages to users.

use std::borrow::Cow;

use itertools::Itertools;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// White space, or an invisible character that comes along when text is copied from a page.
pub fn is_padding(c: char) -> bool {
    let is_direction_mark = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    c.is_whitespace()
        || is_direction_mark
        || matches!(c, '\u{ad}' | '\u{200b}' | '\u{2060}' | '\u{feff}')
}

/// Also true of empty text.
pub fn is_dashes(text: &str) -> bool {
    let is_dash = |c| {
        matches!(
            c,
            '-' | '\u{2010}'..='\u{2015}' | '\u{2212}' | '﹘' | '﹣' | '－'
        )
    };
    text.chars().all(is_dash)
}

/// The default of `record.absent`. It has no mark that is also a name or a ticker, as `NA` is.
pub fn is_absent_by_default(text: &str) -> bool {
    is_dashes(text)
        || matches!(text, "N/A" | "n/a" | "null" | "NULL" | "暂无")
        || is_spreadsheet_error(text)
}

/// What Excel, LibreOffice and Google Sheets show for a formula that has failed.
pub fn is_spreadsheet_error(text: &str) -> bool {
    const ERRORS: [&str; 16] = [
        "N/A",
        "REF!",
        "NAME?",
        "VALUE!",
        "DIV/0!",
        "NULL!",
        "NUM!",
        "SPILL!",
        "CALC!",
        "FIELD!",
        "BLOCKED!",
        "CONNECT!",
        "BUSY!",
        "UNKNOWN!",
        "GETTING_DATA",
        "ERROR!",
    ];
    if let Some(code) = text.strip_prefix("Err:") {
        return code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_digit());
    }
    text.strip_prefix('#')
        .is_some_and(|name| ERRORS.contains(&name))
}

/// Refuses clean text such as `9.13101E+17`, which is how a spreadsheet shows a code of 12 digits
/// or more. The error completes a sentence that starts with the field's name.
pub fn ensure_not_rounded(text: &str) -> Result<(), String> {
    let is_rounded = || {
        let (digits, exponent) = text.split_once('+')?;
        let digits = digits.strip_suffix(['E', 'e'])?.replace(',', ".");
        let digits: f64 = digits.parse().ok()?;
        Some((1.0..10.0).contains(&digits) && exponent.parse::<u8>().ok()? >= 11)
    };
    if text.starts_with(|c: char| c.is_ascii_digit()) && is_rounded() == Some(true) {
        return Err(format!(
            "is {:?}, a code that a spreadsheet has rounded; save the column as text",
            excerpt(text, 60)
        ));
    }
    Ok(())
}

/// Advice if clean text is a usual mark for "no value". `NA` is left out, since it is a ticker too.
pub fn absent_advice(text: &str) -> Option<&'static str> {
    const MARKS: [&str; 14] = [
        "n/a",
        "n.a.",
        "#n/a",
        "null",
        "(null)",
        "\\n",
        "none",
        "nan",
        "nat",
        "undefined",
        "/",
        "无",
        "暂无",
        "未公开",
    ];
    let is_mark = is_dashes(text) || MARKS.iter().any(|mark| mark.eq_ignore_ascii_case(text));
    (is_mark && !text.is_empty()).then_some(
        "if that means no value, list it in record.absent, with the usual marks that you need",
    )
}

/// "1 group", "2 groups".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Trimmed and in NFC.
pub fn clean(text: &str) -> Cow<'_, str> {
    let trimmed = text.trim_matches(is_padding);
    // ASCII and the common Han characters never combine, so they need no look-up in the tables.
    let is_plain = |c: char| c.is_ascii() || matches!(c, '\u{4e00}'..='\u{9fff}');
    if !trimmed.chars().all(is_plain) && is_nfc_quick(trimmed.chars()) != IsNormalized::Yes {
        trimmed.nfc().collect()
    } else {
        trimmed.into()
    }
}

/// The clean form of text that is matched with other text: a field's name or a correction.
/// Inside it too, a no-break space is a space and a byte order mark is nothing, as a reader sees them.
pub fn clean_name(text: &str) -> Cow<'_, str> {
    const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];
    const MARK: char = '\u{feff}';
    if text.is_ascii() {
        return text.trim().into();
    } else if !text.contains(|c| c == MARK || NO_BREAK_SPACES.contains(&c)) {
        return clean(text);
    }
    let plain = text.replace(MARK, "").replace(NO_BREAK_SPACES, " ");
    clean(&plain).into_owned().into()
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
