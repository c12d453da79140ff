//! Reads numbers from text. An error completes a sentence that starts with the field's name.

use std::borrow::Cow;

use anyhow::Context;
use mongodb::bson::RawBson;

use crate::text;

const SEPARATORS: [char; 4] = [',', '.', ' ', '\''];

/// Validates `record.thousands_separator`, which is unset if it is empty.
pub fn separator(setting: &str) -> anyhow::Result<Option<char>> {
    let known = setting.parse().ok().filter(|c| SEPARATORS.contains(c));
    let why = r#"record.thousands_separator must be ",", ".", " " or "'""#;
    (!setting.is_empty())
        .then(|| known.context(why))
        .transpose()
}

/// The narrowest integer type that holds it.
pub fn integer(number: i64) -> RawBson {
    i32::try_from(number).map_or(number.into(), RawBson::from)
}

/// With no separator set, it reads what can mean only one number.
pub fn read(written: &str, separator: Option<char>) -> Result<RawBson, String> {
    let number = &*in_ascii(written);
    let by_any = || SEPARATORS.iter().find_map(|mark| grouped(number, *mark));
    let read = match separator {
        Some(separator) => grouped(number, separator),
        // `1,000` is one or a thousand, depending on the country.
        None if number.matches(SEPARATORS).eq([","]) => None,
        // So is `1.000`, but not `0.125` or `1.25`.
        None if number.matches(SEPARATORS).eq(["."]) && grouped(number, '.').is_some() => None,
        None => plain(number).or_else(by_any),
    };
    read.ok_or_else(|| {
        let advice = match text::absent_advice(written) {
            Some(advice) => format!("; {advice}"),
            None if by_any().is_some() => "; see record.thousands_separator".into(),
            None => String::new(),
        };
        let written = text::excerpt(written, 60);
        format!("must be a number, or text such as \"-12.5\", not {written:?}{advice}")
    })
}

/// Typeset and full-width signs and digits, and spaces of any width, become their plain forms.
fn in_ascii(number: &str) -> Cow<'_, str> {
    if number.is_ascii() {
        return number.into();
    }
    let narrow = text::fold_width(number);
    narrow.replace('\u{2212}', "-").replace('’', "'").into()
}

/// Reads a number with this thousands separator. If it has any, it must have one at every thousand.
fn grouped(number: &str, separator: char) -> Option<RawBson> {
    let mark = if separator == '.' { ',' } else { '.' };
    let (whole, fraction) = number.split_at(number.find(mark).unwrap_or(number.len()));
    if let Some((first, others)) = whole.trim_start_matches(['-', '+']).split_once(separator) {
        let is_first = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if !is_first || others.split(separator).any(|group| group.len() != 3) {
            return None;
        }
    }
    plain(&(whole.replace(separator, "") + &fraction.replacen(mark, ".", 1)))
}

/// Reads digits with a sign and a point. An exponent is refused: spreadsheets drop digits with one.
pub fn plain(number: &str) -> Option<RawBson> {
    let digits = number.strip_prefix(['-', '+']).unwrap_or(number);
    if !digits.bytes().all(|b| b.is_ascii_digit() || b == b'.') {
        return None;
    } else if !digits.contains('.') {
        return number.parse().ok().map(integer);
    }
    let number: f64 = number.parse().ok()?;
    number.is_finite().then_some(number.into())
}
