//! Recognizes unsupported file formats, to tell the user how to convert them.

use crate::text::is_padding;

/// Recognizes a binary format by its first bytes.
pub fn binary(magic: &[u8]) -> Option<String> {
    const UNPACK: &str = "unpack it first";
    const EXPORT: &str = "export its records as CSV or JSON";
    let (what, remedy) = match magic {
        [b'7', b'z', 0xbc, 0xaf, ..] => ("a 7-Zip archive", UNPACK),
        [b'R', b'a', b'r', b'!', 0x1a, ..] => ("a RAR archive", UNPACK),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("compressed with xz", UNPACK),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => ("compressed with bzip2", UNPACK),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("compressed with zstd", UNPACK),
        [b'P', b'A', b'R', b'1', 0x15, ..] => ("a Parquet file", EXPORT),
        [0x80, 2..=5, ..] => ("a Python pickle", EXPORT),
        _ if magic.starts_with(b"SQLite format 3") => ("an SQLite database", EXPORT),
        _ if magic.starts_with(b"%PDF-") => ("a PDF document", EXPORT),
        [_, _, _, 0, 7, b'_', b'i', b'd', 0, ..] => {
            ("BSON from mongodump", "convert it with bsondump")
        }
        _ => return None,
    };
    Some(format!("this is {what}; {remedy}"))
}

/// Recognizes markup or near-JSON, which would otherwise be read as CSV.
pub fn text(sample: &str) -> Option<&'static str> {
    let sample = sample.trim_start_matches(is_padding);
    let lower = sample.to_ascii_lowercase();
    let is_markup = sample.starts_with('<') || lower.starts_with("mime-version:");
    let opens_json = |line: &str| {
        let mut marks = line.chars().filter(|c| !c.is_whitespace());
        matches!(
            (marks.next(), marks.next()),
            (Some('{'), None | Some('"')) | (Some('['), None | Some('{'))
        )
    };
    if is_markup && lower.contains("<workbook") {
        Some("this is an XML spreadsheet; open it in a spreadsheet program and save it as .xlsx")
    } else if is_markup && lower.contains("<table") {
        Some("this is an HTML table; open it in a spreadsheet program and save it as .xlsx or CSV")
    } else if is_markup && (lower.starts_with("<?xml") || lower.contains("</")) {
        Some("this is HTML or XML; export its records as CSV or JSON")
    } else if sample.starts_with("```") && sample.lines().any(opens_json) {
        Some("this is JSON in a Markdown code block; remove the lines of backticks")
    } else {
        not_json(sample).filter(|_| sample.split(['\n', '\r']).any(opens_json))
    }
}

/// Explains why text that should be JSON does not parse, if the cause is a common one.
pub fn not_json(text: &str) -> Option<&'static str> {
    let shell_types = ["ObjectId(", "ISODate(", "NumberLong(", "NumberInt("];
    let mut lines = text.lines().map(str::trim_start);
    if shell_types.iter().any(|call| text.contains(call)) {
        Some(
            "this is the MongoDB shell's notation, not JSON; export the collection with mongoexport",
        )
    } else if lines.any(|line| ["//", "/*", "#"].iter().any(|mark| line.starts_with(mark))) {
        Some("this has a comment, which JSON does not allow; remove it")
    } else {
        None
    }
}
