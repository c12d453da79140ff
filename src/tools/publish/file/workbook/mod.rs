//! Reads a sheet of a workbook, or the one file of a zip archive.
//!
//! calamine holds an `.xlsx` file's shared text, and all of an `.xls` or `.ods` file, and a few
//! kilobytes can stand for gigabytes of either. So it runs in a child process whose memory the
//! system limits. That also contains its panics on damaged files.

pub mod child;
mod rewrite;
mod sheet;

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, ensure};
use itertools::Itertools;

use self::child::Item;
use super::header::{self, Header, MAX_TITLE_ROWS};
use super::table::{self, Cell};
use super::{Objects, Options, Row, too_large};

pub use self::child::Request;

/// The hidden command that runs `child::run`.
pub const COMMAND: &str = "open-workbook";
const MAX_FILE_MIB: u64 = 50;
/// Rows that may be the header are kept in memory, so the search stops once they take this much.
const MAX_TITLE_BYTES: usize = 1 << 20;

pub enum Content<'a> {
    Sheet(Objects<'a>),
    File(Box<dyn Read + 'a>),
}

/// A zip archive, as `.xlsx` and `.ods` files are, or the container of an `.xls` file.
pub fn has_magic(magic: &[u8]) -> bool {
    magic.starts_with(child::ZIP_MAGIC) || magic.starts_with(b"\xd0\xcf\x11\xe0")
}

pub fn open<'a>(input: impl Read, options: &'a Options) -> anyhow::Result<Content<'a>> {
    let mut output = BufReader::new(ChildOutput::start(input, options)?);
    let first = match next_item(&mut output, options)? {
        Some(Item::File) => return Ok(Content::File(Box::new(output))),
        first => first.map(Ok),
    };
    let rest = std::iter::from_fn(move || next_item(&mut output, options).transpose());
    let rows = first.into_iter().chain(rest).map(|item| match item? {
        Item::Row(line, cells) => {
            let content = cells.ok_or_else(|| too_large(options.max_row_bytes));
            Ok(Row { line, content })
        }
        _ => Err(io::Error::other(child::DAMAGED)),
    });
    below_header(rows, options).map(Content::Sheet)
}

fn below_header<'a>(
    mut rows: impl Iterator<Item = io::Result<Row<Vec<Cell>>>> + 'a,
    options: &'a Options,
) -> anyhow::Result<Objects<'a>> {
    let (mut top, mut candidates, mut bytes) = (Vec::new(), Vec::new(), 0);
    while top.len() < MAX_TITLE_ROWS
        && bytes < MAX_TITLE_BYTES
        && let Some(row) = rows.next().transpose()?
    {
        let (line, titles) = (row.line, row.content.clone().unwrap_or_default());
        let size = |cell: &Cell| size_of::<Cell>() + cell.text.len();
        bytes += titles.iter().map(size).sum::<usize>();
        candidates.push(Header { line, titles });
        top.push(Ok(row));
    }
    let Some(chosen) = header::choose(&candidates, options.columns) else {
        return Ok(Box::new(std::iter::empty()));
    };
    // A sheet's rows never end early: every column is there, if only as a blank.
    let rows = top.into_iter().chain(rows);
    let rows = rows.map_ok(|row| row.map(|cells| (cells, Ok(usize::MAX))));
    table::objects(&candidates[chosen], rows, options)
}

/// Passes remarks on, and turns a failure into an error.
fn next_item(output: &mut impl BufRead, options: &Options) -> io::Result<Option<Item>> {
    loop {
        let mut line = Vec::new();
        if output.read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        match serde_json::from_slice(&line)? {
            Item::Remark(remark) => (options.remark)(remark),
            Item::Failure(why) => return Err(io::Error::other(why)),
            item => return Ok(Some(item)),
        }
    }
}

/// The child's output, which ends in an error unless the child has succeeded.
struct ChildOutput {
    child: Child,
    pipe: ChildStdout,
}

impl ChildOutput {
    fn start(input: impl Read, options: &Options) -> anyhow::Result<Self> {
        const NOT_STARTED: &str = "cannot start the process that reads workbooks";
        let mut child = Command::new(std::env::current_exe().context(NOT_STARTED)?)
            .args([COMMAND, &options.max_row_bytes.to_string()])
            .args(options.sheet.map(|name| format!("--sheet={name}")))
            // The limit on its memory would miss what the allocator reserves before that is set.
            .env("MIMALLOC_ARENA_RESERVE", "0")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context(NOT_STARTED)?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (mut to_child, pipe) = pipes.context(NOT_STARTED)?;
        let output = Self { child, pipe };
        // The child writes nothing until it has read all, so neither pipe can block the other.
        let size = io::copy(&mut input.take((MAX_FILE_MIB << 20) + 1), &mut to_child)?;
        ensure!(
            size <= MAX_FILE_MIB << 20,
            "the workbook or archive is over {MAX_FILE_MIB} MiB; save the sheet as CSV, or unpack \
             the archive"
        );
        Ok(output)
    }
}

impl Read for ChildOutput {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.read(out)?;
        if count > 0 || out.is_empty() {
            return Ok(count);
        }
        match self.child.wait()?.code() {
            Some(0) => Ok(0),
            Some(_) => Err(io::Error::other(child::DAMAGED)),
            None => Err(io::Error::other(format!(
                "the workbook takes over {} MiB of memory; save the sheet as CSV",
                child::MAX_MEMORY_MIB
            ))),
        }
    }
}

impl Drop for ChildOutput {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
