//! Streams the rows of a file, telling its format from its content. This serves `publish` and the
//! corrections file, and never a delivery.

mod columns;
pub mod corrections;
mod csv;
mod decode;
mod json;
mod lines;
mod list_cell;
mod options;
mod peek;
mod row;
mod split;
mod table;
mod unsupported;
pub mod workbook;

use std::io::{self, Read};

use anyhow::bail;
use flate2::read::MultiGzDecoder;

pub use self::columns::{Column, Role, columns};
pub use self::options::Options;
use self::peek::{SAMPLE_BYTES, peek};
use self::row::Objects;
pub use self::row::Row;
pub use self::split::split_lists;
use self::workbook::Content;
use crate::decode::GZIP_MAGIC;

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
    let input: Box<dyn Read> = match magic.starts_with(GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(input)),
        false => Box::new(input),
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

    let (sample, input) = peek(decode::to_utf8(input, options)?, SAMPLE_BYTES)?;
    let sample = String::from_utf8_lossy(&sample);
    if let Some(layout) = json::layout(&sample, options.root.is_some()) {
        let rows = json::read(input, layout, options);
        return Ok(requiring(options.columns, rows));
    } else if let Some(what) = unsupported::text(&sample) {
        bail!(what);
    }
    ignore(options.root, "--root", "JSON");
    csv::read(input, &sample, options)
}

/// Ends with an error if no row had a field that was asked for, which is then likely misspelt.
fn requiring<'a>(columns: &'a [Column], mut rows: Objects<'a>) -> Objects<'a> {
    // A missing name is reported for each row.
    let is_checked = |column: &&Column| column.is_required && column.role != Role::Name;
    let mut unseen: Vec<_> = columns.iter().filter(is_checked).collect();
    Box::new(std::iter::from_fn(move || {
        let row = rows.next();
        if let Some(Ok(Row {
            content: Ok(object),
            ..
        })) = &row
            && !unseen.is_empty()
        {
            unseen.retain(|column| {
                column
                    .titles
                    .iter()
                    .all(|path| object.select(path).is_none())
            });
        }
        let complaint = |column: &Column| {
            let why = format!("no record has the field {}", column.quoted());
            Err(io::Error::other(why))
        };
        row.or_else(|| unseen.pop().map(complaint))
    }))
}
