//! Streams the rows of a file, telling its format from its content. This serves `publish` and the
//! corrections file, and never a delivery.

mod columns;
pub mod corrections;
mod csv;
mod decode;
mod header;
mod json;
mod lines;
mod lists;
mod table;
mod unsupported;
pub mod workbook;

use std::io::{self, Cursor, Read, Seek};

use anyhow::{Context, bail};
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;

use self::workbook::Content;
use crate::decode::{GZIP_MAGIC, Json};
use crate::merge::{Reason, Rejection};

pub use self::columns::{Column, Role, columns};
pub use self::lists::split_lists;

const MAGIC_BYTES: u64 = 16;

/// Streams a JSON object for each row. A table's objects hold only the wanted columns.
///
/// A bad row is an error in its `Row`, and reading goes on. The objects are not yet validated as
/// records.
pub fn objects<'a>(input: impl Read + 'a, options: &'a Options) -> anyhow::Result<Objects<'a>> {
    read(Box::new(input), options, false)
}

fn read<'a>(
    input: Box<dyn Read + 'a>,
    options: &'a Options,
    is_in_archive: bool,
) -> anyhow::Result<Objects<'a>> {
    let (magic, input) = peek(input, MAGIC_BYTES)?;
    let input: Box<dyn Read> = if magic.starts_with(GZIP_MAGIC) {
        Box::new(gunzip(input)?)
    } else {
        Box::new(input)
    };
    let ignore = |option: Option<&str>, flag: &str, kind: &str| {
        if option.is_some() {
            (options.remark)(format!("{flag} does not apply, since this is not {kind}"));
        }
    };
    let (magic, input) = peek(input, MAGIC_BYTES)?;
    if let Some(what) = unsupported::binary(&magic) {
        bail!(what);
    } else if workbook::has_magic(&magic) {
        return match workbook::open(input, options)? {
            Content::Sheet(rows) => {
                ignore(options.root, "--root", "JSON");
                Ok(rows)
            }
            Content::File(_) if is_in_archive => {
                bail!("this archive holds another; unpack it first")
            }
            Content::File(file) => read(file, options, true),
        };
    }
    ignore(options.sheet, "--sheet", "a workbook");

    let (sample, input) = peek(decode::to_utf8(input, options.encoding)?, SAMPLE_BYTES)?;
    let is_valid = str::from_utf8(&sample).map_or_else(|bad| bad.error_len().is_none(), |_| true);
    let sample = String::from_utf8_lossy(&sample);
    if sample.chars().take(2).any(|c| c == '\0') {
        bail!("the file starts with a NUL byte; {}", decode::ADVICE);
    }
    if let Some(layout) = json::layout(&sample, options.root.is_some()) {
        let rows = json::read(input, layout, options);
        return Ok(requiring(options.columns, rows));
    } else if let Some(what) = unsupported::text(&sample) {
        bail!(what);
    }
    ignore(options.root, "--root", "JSON");
    csv::read(input, &sample, is_valid, options)
}

/// Inflates the file twice, since its checksum comes last and a damaged record must not be
/// published. The input may be a pipe, so it is copied first.
fn gunzip(mut input: impl Read) -> anyhow::Result<impl Read + 'static> {
    const MAX_BYTES_IN_MEMORY: usize = 8 << 20;
    let mut copy = tempfile::spooled_tempfile(MAX_BYTES_IN_MEMORY);
    io::copy(&mut input, &mut copy)
        .context("cannot copy the compressed file to the temporary folder (TMPDIR) to check it")?;
    copy.rewind()?;
    io::copy(&mut MultiGzDecoder::new(&mut copy), &mut io::sink())
        .context("the gzip file is damaged, so none of it is read")?;
    copy.rewind()?;
    Ok(MultiGzDecoder::new(copy))
}

/// Ends with an error if no row had a field that was asked for, which is then likely misspelt.
fn requiring<'a>(columns: &'a [Column], mut rows: Objects<'a>) -> Objects<'a> {
    // A missing name is reported for each row.
    let is_checked = |column: &&Column| {
        column.is_required && column.role != Role::Name && column.substitutes.is_empty()
    };
    let mut unseen: Vec<_> = columns.iter().filter(is_checked).collect();
    Box::new(std::iter::from_fn(move || {
        let row = rows.next();
        if let Some(Ok(row)) = &row
            && let Ok(object) = &row.content
        {
            let is_missing = |path: &String| object.select(path).is_none();
            unseen.retain(|column| column.titles.iter().all(is_missing));
        }
        if row.is_some() {
            return row;
        }
        let why = format!("no record has the field {}", unseen.pop()?.quoted());
        Some(Err(io::Error::other(why)))
    }))
}

pub struct Options<'a> {
    pub columns: &'a [Column],
    /// The path to the records of a JSON file.
    pub root: Option<&'a str>,
    pub sheet: Option<&'a str>,
    pub encoding: Option<&'static Encoding>,
    /// Whether a workbook's error, such as `#N/A`, stands for no value. If not, its row is bad.
    pub is_absent: &'a dyn Fn(&str) -> bool,
    pub max_row_bytes: usize,
    /// Called with each remark that the user should see.
    pub remark: &'a dyn Fn(String),
}

pub struct Row<T> {
    /// The line on which the row starts, or in a workbook the row's number.
    pub line: u64,
    pub content: Result<T, Rejection>,
}

impl<T> Row<T> {
    fn rejected(line: u64, why: Rejection) -> Self {
        let content = Err(why);
        Self { line, content }
    }

    fn map<U>(self, change: impl FnOnce(T) -> U) -> Row<U> {
        let Self { line, content } = self;
        let content = content.map(change);
        Row { line, content }
    }
}

impl Row<Vec<u8>> {
    fn bounded(line: u64, bytes: Vec<u8>, max_bytes: usize) -> Self {
        if bytes.len() > max_bytes {
            return Self::rejected(line, too_large(max_bytes));
        }
        let content = Ok(bytes);
        Self { line, content }
    }
}

/// An I/O error is a fault of the whole file, and not of one row.
pub type Objects<'a> = Box<dyn Iterator<Item = io::Result<Row<Json>>> + 'a>;

fn too_large(max_bytes: usize) -> Rejection {
    Reason::TooLarge.because(format!(
        "the row is over worker.max_message_bytes ({max_bytes})"
    ))
}

fn row_text(bytes: &[u8]) -> Result<&str, Rejection> {
    str::from_utf8(bytes).map_err(|_| {
        let advice = decode::ADVICE;
        Reason::Malformed.because(format!(
            "the row has bytes that do not fit the charset; {advice}"
        ))
    })
}

/// How much of a file is enough to tell its layout.
const SAMPLE_BYTES: u64 = 64 * 1024;

/// The first bytes of `input`, and a reader that still starts with them.
fn peek(mut input: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    input.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}
