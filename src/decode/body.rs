//! From a message's bytes to its text.

use std::borrow::Cow;
use std::io::Read;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::{MultiGzDecoder, ZlibDecoder};

use crate::merge::Reason::{Malformed, TooLarge};
use crate::merge::Rejection;

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// The content type and encoding that the producer set on a message.
#[derive(Clone, Copy, Default)]
pub struct Labels<'a> {
    pub content_type: Option<&'a str>,
    pub content_encoding: Option<&'a str>,
}

pub fn validate_length(length: usize, max_bytes: usize, when: &str) -> Result<(), Rejection> {
    if length <= max_bytes {
        return Ok(());
    }
    Err(TooLarge.because(format!(
        "the body is over worker.max_message_bytes ({max_bytes}){when}"
    )))
}

fn is_compressed(bytes: &[u8]) -> bool {
    bytes.starts_with(GZIP_MAGIC)
        || matches!(*bytes, [method, flags, ..] if is_zlib_header(method, flags))
}

pub fn inflate(bytes: &[u8], max_bytes: usize) -> Result<Cow<'_, [u8]>, Rejection> {
    validate_length(bytes.len(), max_bytes, "")?;
    let (format, reader): (_, Box<dyn Read>) = match *bytes {
        _ if bytes.starts_with(GZIP_MAGIC) => ("gzip", Box::new(MultiGzDecoder::new(bytes))),
        _ if is_compressed(bytes) => ("zlib", Box::new(ZlibDecoder::new(bytes))),
        _ => return Ok(bytes.into()),
    };
    let mut inflated = Vec::new();
    reader
        .take(max_bytes as u64 + 1)
        .read_to_end(&mut inflated)
        .map_err(|error| Malformed.because(format!("damaged {format} data: {error}")))?;
    validate_length(inflated.len(), max_bytes, " after inflating")?;
    Ok(inflated.into())
}

fn is_zlib_header(method: u8, flags: u8) -> bool {
    method & 0x8f == 0x08 && u16::from_be_bytes([method, flags]).is_multiple_of(31)
}

/// Decodes lossily. Also returns the charset if the bytes are invalid in it. The charset comes from
/// a byte order mark, else from the labels, else it is UTF-8 if that fits, else `fallback`.
pub fn decode<'a>(
    bytes: &'a [u8],
    labels: Labels,
    fallback: Option<&'static Encoding>,
) -> (Cow<'a, str>, Option<&'static Encoding>) {
    let fallback = || fallback.filter(|_| str::from_utf8(bytes).is_err());
    let encoding = named_charset(labels, bytes).or_else(fallback);
    let (text, used, is_damaged) = encoding.unwrap_or(UTF_8).decode(bytes);
    (text, is_damaged.then_some(used))
}

/// Decodes strictly, with no guessing or replacement, since a garbled key would be stored for good.
pub fn text<'a>(
    bytes: &'a [u8],
    labels: Labels,
    fallback: Option<&'static Encoding>,
) -> Result<Cow<'a, str>, Rejection> {
    if let Some(format) = serialization_format(bytes) {
        return Err(Malformed.because(format!("this looks like {format}; send JSON instead")));
    }
    let why = match decode(bytes, labels, fallback) {
        (text, None) => return Ok(text),
        (_, Some(tried)) if tried == UTF_8 && named_charset(labels, bytes).is_none() => {
            "the body is not UTF-8; name its charset in content_type, or set \
             record.fallback_encoding"
                .into()
        }
        (_, Some(tried)) => format!(
            "the body is not valid {}; name its real charset in content_type",
            tried.name()
        ),
    };
    Err(Malformed.because(why))
}

fn serialization_format(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x80, 2..=5, ..] | [b'(', b'd' | b'l', b'p', ..] | [b'}' | b']', b'q', ..] => {
            Some("a Python pickle")
        }
        [0xac, 0xed, ..] => Some("Java serialization"),
        _ => None,
    }
}

fn named_charset(labels: Labels, bytes: &[u8]) -> Option<&'static Encoding> {
    let parameters = labels.content_type.into_iter().flat_map(|t| t.split(';'));
    let in_type = parameters
        .filter_map(|parameter| parameter.split_once('='))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("charset"))
        .map(|(_, label)| label);
    let in_encoding = labels
        .content_encoding
        .into_iter()
        .flat_map(|e| e.split(','));
    let encoding = in_type.chain(in_encoding).find_map(charset)?;
    // Plain "utf-16" names no byte order, but JSON starts with an ASCII character.
    Some(match bytes {
        [0, ..] if encoding == UTF_16LE => UTF_16BE,
        _ => encoding,
    })
}

/// A charset by its web label or its usual Python name.
pub fn charset(label: &str) -> Option<&'static Encoding> {
    let label = label.trim().trim_matches(['"', '\'']).to_ascii_lowercase();
    let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    match label.replace(['-', '_'], "").as_str() {
        // The web reads "ascii" as windows-1252, which would garble mislabelled UTF-8.
        "utf8" | "utf8sig" | "ascii" | "usascii" => Some(UTF_8),
        "utf16" | "utf16le" => Some(UTF_16LE),
        "utf16be" => Some(UTF_16BE),
        "cp936" | "ms936" => known("gbk"),
        "cp932" => known("shift_jis"),
        "cp949" => known("euc-kr"),
        "macroman" => known("macintosh"),
        "cp950" => known("big5"),
        bare => (known(&label).or_else(|| known(&label.replace('_', "-")))).or_else(|| known(bare)),
    }
}
