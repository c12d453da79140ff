//! The process that opens a workbook: it reads the file from standard input, and writes one `Item`
//! a line to standard output.

use std::io::{self, BufWriter, Cursor, Read, Seek, Write};

use anyhow::{Context, anyhow, bail, ensure};
use calamine::{
    Data, Dimensions, Ods, OdsError, Reader, SheetType, SheetVisible, Xls, XlsError, XlsOptions,
    Xlsx, XlsxError,
};
use itertools::Itertools;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use zip::ZipArchive;

use super::rewrite;
use super::sheet::RowSender;
use crate::text;
use crate::tools::publish::file::header;
use crate::tools::publish::file::table::Cell;

/// Leaves room for the parent process and the program's code within the 256 MiB that `publish`
/// promises.
pub const MAX_MEMORY_MIB: u64 = 208;

/// An allocation beyond the limit aborts the process, which is how the parent learns of it.
pub fn run(request: &Request) -> anyhow::Result<()> {
    let (allowed, _) = getrlimit(Resource::RLIMIT_DATA)?;
    let limit = allowed.min(MAX_MEMORY_MIB << 20);
    setrlimit(Resource::RLIMIT_DATA, limit, limit)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;

    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    // Spare room counts towards the limit, and shrinking in place would not give it back.
    bytes = bytes.to_vec();
    if !bytes.starts_with(ZIP_MAGIC) {
        // If this fails, calamine says what is wrong with the file.
        let _ = rewrite::xls(&mut bytes);
    }
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut send = |item| {
        serde_json::to_writer(&mut out, &item)?;
        Ok(out.write_all(b"\n")?)
    };
    match read(&bytes, request, &mut send) {
        Ok(None) => {}
        Ok(Some((mut archive, index))) => {
            send(Item::File)?;
            io::copy(&mut archive.by_index(index)?, &mut out)?;
        }
        Err(error) => send(Item::Failure(format!("{error:#}")))?,
    }
    Ok(out.flush()?)
}

/// What the child tells its parent.
#[derive(Deserialize, Serialize)]
pub enum Item {
    Remark(String),
    /// A row that is not blank, by its number. It has no cells if it is too large.
    Row(u64, Option<Vec<Cell>>),
    /// This is an archive of one file, whose bytes are the rest of the output.
    File,
    Failure(String),
}

pub type Sink<'a> = &'a mut dyn FnMut(Item) -> anyhow::Result<()>;

pub const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
pub const DAMAGED: &str =
    "this is a damaged workbook or archive, or neither; save the sheet as .xlsx or CSV";
const LOCKED: &str = "the workbook or archive has a password; save it without one";
const MAX_UNPACKED_MIB: u64 = 256;
/// A larger table of shared strings is unlikely to fit the memory limit, so it is refused unread.
const MAX_SHARED_TEXT_MIB: u64 = 128;
/// calamine loads an .xls sheet as a full rectangle, so blank cells take memory too.
const MAX_XLS_CELLS: usize = 4_000_000;

// The arguments of the child process.
#[derive(clap::Args)]
pub struct Request {
    max_row_bytes: usize,
    #[arg(long)]
    sheet: Option<String>,
}

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// Sends the rows of a workbook. For an archive of one file, returns it with that file's index.
fn read<'a>(
    bytes: &'a [u8],
    request: &Request,
    sink: Sink,
) -> anyhow::Result<Option<(Archive<'a>, usize)>> {
    if !bytes.starts_with(ZIP_MAGIC) {
        let merged = |workbook: &Xls<_>, name: &str| {
            workbook.merge_cells_by_sheet_name(name).unwrap_or_default()
        };
        return read_loaded(open_xls(bytes)?, merged, request, sink).map(|()| None);
    }
    let mut archive = ZipArchive::new(Cursor::new(bytes)).context(DAMAGED)?;
    validate_size(&mut archive)?;
    let has = |name| archive.index_for_name(name).is_some();
    if has("xl/workbook.bin") {
        bail!("this is an .xlsb file; save the sheet as .xlsx or CSV");
    } else if has("[Content_Types].xml") || has("xl/workbook.xml") {
        read_xlsx(&rewrite::xlsx(bytes).context(DAMAGED)?, request, sink)?;
    } else if has("mimetype") && has("content.xml") {
        match rewrite::ods(bytes) {
            Ok(plain) => read_loaded(open_ods(&plain)?, |_, _| Vec::new(), request, sink)?,
            // A password makes the content unreadable too, and calamine says so.
            Err(error) => return open_ods(bytes).and(Err(error.context(DAMAGED))),
        }
    } else {
        return only_file(&archive).map(|index| Some((archive, index)));
    }
    Ok(None)
}

/// Inflates every entry, since an archive's stated sizes may be false. That also finds damage
/// before any row is read.
fn validate_size(archive: &mut Archive) -> anyhow::Result<()> {
    let mut left = MAX_UNPACKED_MIB << 20;
    for index in 0..archive.len() {
        ensure!(
            !archive.by_index_raw(index).context(DAMAGED)?.encrypted(),
            LOCKED
        );
        let part = archive.by_index(index).context(DAMAGED)?;
        let is_shared_text = part
            .name()
            .is_ok_and(|name| name.ends_with("/sharedStrings.xml"));
        ensure!(
            !is_shared_text || part.size() <= MAX_SHARED_TEXT_MIB << 20,
            "the workbook's texts take over {MAX_SHARED_TEXT_MIB} MiB; save the sheet as CSV"
        );
        let size = match part.size() {
            stated if stated > left => stated,
            _ => io::copy(&mut part.take(left + 1), &mut io::sink()).context(DAMAGED)?,
        };
        left = left.checked_sub(size).with_context(|| {
            format!(
                "the workbook or archive unpacks to over {MAX_UNPACKED_MIB} MiB; save the sheet \
                 as CSV, or unpack the archive"
            )
        })?;
    }
    Ok(())
}

/// The index of the archive's one file. Folders, and the files that macOS adds, do not count.
fn only_file(archive: &Archive) -> anyhow::Result<usize> {
    let is_content = |name: &str| {
        !name.ends_with(['/', '\\'])
            && !name.starts_with("__MACOSX/")
            && !name.ends_with(".DS_Store")
    };
    let is_file = |index: &usize| {
        let name = archive.name_for_index(*index).and_then(Result::ok);
        name.is_none_or(|name| is_content(&name))
    };
    match (0..archive.len()).filter(is_file).collect_vec()[..] {
        [index] => Ok(index),
        ref files => bail!(
            "this is a zip archive of {} files, and not of one; unpack it first",
            files.len()
        ),
    }
}

/// Streams the cells, so that only the shared strings are in memory.
fn read_xlsx(bytes: &[u8], request: &Request, sink: Sink) -> anyhow::Result<()> {
    let mut workbook = Xlsx::new(Cursor::new(bytes)).context(DAMAGED)?;
    let name = choose_sheet(workbook.sheets_metadata(), request, sink)?;
    let merged = workbook.merge_cells_by_sheet_name(&name).context(DAMAGED)?;
    let mut cells = workbook.worksheet_cells_reader(&name).context(DAMAGED)?;
    let mut rows = RowSender::new(sink, request.max_row_bytes, merged);
    while let Some(cell) = cells.next_cell_with_formula_metadata().context(DAMAGED)? {
        rows.add(cell.pos, &cell.value.into(), cell.formula.is_some())?;
    }
    rows.end_row()
}

/// Reads an .xls or .ods workbook, which calamine has loaded whole.
fn read_loaded<R: Read + Seek, W: Reader<R>>(
    mut workbook: W,
    merged: impl Fn(&W, &str) -> Vec<Dimensions>,
    request: &Request,
    sink: Sink,
) -> anyhow::Result<()> {
    let name = choose_sheet(workbook.sheets_metadata(), request, sink)?;
    let range = workbook.worksheet_range(&name).ok().context(DAMAGED)?;
    let (top, left) = range.start().unwrap_or_default();
    // Only a 0 can be a placeholder, and a copy of the formulas takes memory.
    let is_zero = |(_, _, value): (_, _, &Data)| matches!(value, Data::Float(0.0) | Data::Int(0));
    let has_zero = range.used_cells().any(is_zero);
    let formulas = has_zero.then(|| workbook.worksheet_formula(&name).ok());
    let formulas = formulas.flatten().unwrap_or_default();
    let mut rows = RowSender::new(sink, request.max_row_bytes, merged(&workbook, &name));
    for (row, column, value) in range.used_cells() {
        let position = (top + row as u32, left + column as u32);
        let is_formula = formulas.get_value(position).is_some_and(|f| !f.is_empty());
        rows.add(position, value, is_formula)?;
    }
    rows.end_row()
}

fn open_xls(bytes: &[u8]) -> anyhow::Result<Xls<Cursor<&[u8]>>> {
    let mut limits = XlsOptions::default();
    limits.max_cells = MAX_XLS_CELLS;
    // An .xlsx with a password comes in the container of an .xls.
    let is_locked_xlsx = || matches!(Xlsx::new(Cursor::new(bytes)), Err(XlsxError::Password));
    Xls::new_with_options(Cursor::new(bytes), limits).map_err(|error| match error {
        XlsError::CellLimitExceeded { .. } => anyhow!(
            "the workbook's sheets span over {MAX_XLS_CELLS} cells; save the sheet as .xlsx or CSV"
        ),
        _ if matches!(error, XlsError::Password) || is_locked_xlsx() => anyhow!(LOCKED),
        _ => anyhow!(error).context(DAMAGED),
    })
}

fn open_ods(bytes: &[u8]) -> anyhow::Result<Ods<Cursor<&[u8]>>> {
    Ods::new(Cursor::new(bytes)).map_err(|error| match error {
        OdsError::Password => anyhow!(LOCKED),
        _ => anyhow!(error).context(DAMAGED),
    })
}

/// The sheet that `--sheet` names, or else the first visible one.
fn choose_sheet(
    sheets: &[calamine::Sheet],
    request: &Request,
    sink: Sink,
) -> anyhow::Result<String> {
    let sheets = sheets.iter().filter(|s| s.typ == SheetType::WorkSheet);
    let mut visible = sheets
        .clone()
        .filter(|sheet| sheet.visible == SheetVisible::Visible);
    let listing = sheets.clone().map(|s| format!("{:?}", s.name)).join(", ");
    let listing = text::excerpt(&listing, 2000);
    let Some(wanted) = request.sheet.as_deref() else {
        let first = &visible.next().context("the workbook has no sheet")?.name;
        if visible.next().is_some() {
            sink(Item::Remark(format!(
                "only the sheet {first:?} is read, of {listing}; see --sheet"
            )))?;
        }
        return Ok(first.clone());
    };
    let is_like = |s: &&calamine::Sheet| header::normalize(&s.name) == header::normalize(wanted);
    let exact = sheets.clone().find(|sheet| sheet.name == wanted);
    let found = exact.or_else(|| sheets.filter(is_like).exactly_one().ok());
    let found = found.map(|sheet| sheet.name.clone());
    found.with_context(|| format!("no sheet is called {wanted:?}; the sheets are {listing}"))
}
