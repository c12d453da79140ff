//! Reads a sheet of an Excel workbook. Neither format can be streamed, so all sizes are limited.

use std::io::{self, Cursor, Read};
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Context, anyhow, bail, ensure};
use calamine::{Reader, SheetType, SheetVisible, Xls, XlsError, XlsOptions, Xlsx, XlsxError};
use itertools::Itertools;
use zip::ZipArchive;

use super::header::{self, Header, MAX_TITLE_ROWS};
use super::sheet::Sheet;
use super::{Options, Row, Values, table};
use crate::record::text;

const MAX_FILE_MIB: u64 = 50;
const MAX_UNPACKED_MIB: u64 = 256;
/// An .xls sheet is held as a rectangle, with its blank cells.
const MAX_XLS_CELLS: usize = 4_000_000;
const DAMAGED: &str = "this is a damaged workbook or no workbook; save the sheet as .xlsx or CSV";
const LOCKED: &str = "the workbook has a password; save it without one";

#[derive(Clone, Copy)]
pub enum Format {
    Xlsx,
    Xls,
}

impl Format {
    pub fn of(magic: &[u8]) -> Option<Self> {
        match magic {
            [b'P', b'K', 3, 4, ..] => Some(Self::Xlsx),
            [0xd0, 0xcf, 0x11, 0xe0, ..] => Some(Self::Xls),
            _ => None,
        }
    }
}

pub fn read<'a>(
    input: impl Read,
    format: Format,
    options: &'a Options,
) -> anyhow::Result<Values<'a>> {
    let mut bytes = Vec::new();
    (input.take((MAX_FILE_MIB << 20) + 1)).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_MIB << 20,
        "the workbook is over {MAX_FILE_MIB} MiB; save the sheet as CSV"
    );
    let rows = without_panic(|| match format {
        Format::Xlsx => read_xlsx(&bytes, options),
        Format::Xls => read_xls(&bytes, options),
    })?;
    let rows = rows.into_rows(options.max_row_bytes);
    let candidate = |row: &Row<Vec<_>>| Header {
        line: row.line,
        titles: row.content.clone().unwrap_or_default(),
    };
    let candidates = rows.iter().take(MAX_TITLE_ROWS).map(candidate);
    let candidates = candidates.collect_vec();
    let Some(chosen) = header::choose(&candidates, options.columns) else {
        return Ok(Box::new(std::iter::empty()));
    };
    let rows = rows.into_iter().map(|Row { line, content }| {
        let content = content.map(|cells| (cells, Ok(())));
        Ok(Row { line, content })
    });
    table::objects(&candidates[chosen], rows, options)
}

/// Turns a panic into an error: calamine can panic on a damaged file, and other files must go on.
fn without_panic(read: impl FnOnce() -> anyhow::Result<Sheet>) -> anyhow::Result<Sheet> {
    // The usual hook would print the panic as if the program had crashed.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| bail!(DAMAGED))
}

fn read_xlsx(bytes: &[u8], options: &Options) -> anyhow::Result<Sheet> {
    validate_archive(bytes)?;
    let mut workbook = Xlsx::new(Cursor::new(bytes)).context(DAMAGED)?;
    let name = choose_sheet(workbook.sheets_metadata(), options)?;
    // Cell by cell, since a range would span all that lies between two far cells.
    let mut cells = workbook.worksheet_cells_reader(&name).context(DAMAGED)?;
    let mut sheet = Sheet::default();
    while let Some(cell) = cells.next_cell_with_formula_metadata().context(DAMAGED)? {
        sheet.add(cell.pos, &cell.value.into(), cell.formula.is_some())?;
    }
    Ok(sheet)
}

/// Guards against zip bombs by inflating every entry, since an archive's stated sizes may be false.
fn validate_archive(bytes: &[u8]) -> anyhow::Result<()> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).context(DAMAGED)?;
    let has = |name| archive.index_for_name(name).is_some();
    ensure!(
        !has("xl/workbook.bin") && !has("content.xml"),
        "this is an .xlsb or OpenDocument file; save the sheet as .xlsx or CSV"
    );
    ensure!(
        has("[Content_Types].xml") || has("xl/workbook.xml"),
        "this is a zip archive and no workbook; unpack it first"
    );
    let mut left = MAX_UNPACKED_MIB << 20;
    for index in 0..archive.len() {
        let part = archive.by_index(index).context(DAMAGED)?;
        let size = match part.size() {
            stated if stated > left => stated,
            _ => io::copy(&mut part.take(left + 1), &mut io::sink()).context(DAMAGED)?,
        };
        left = left.checked_sub(size).with_context(|| {
            format!("the workbook unpacks to over {MAX_UNPACKED_MIB} MiB; save the sheet as CSV")
        })?;
    }
    Ok(())
}

fn read_xls(bytes: &[u8], options: &Options) -> anyhow::Result<Sheet> {
    let mut limits = XlsOptions::default();
    limits.max_cells = MAX_XLS_CELLS;
    // An .xlsx with a password comes in the container of an .xls.
    let is_locked_xlsx = || matches!(Xlsx::new(Cursor::new(bytes)), Err(XlsxError::Password));
    let explain = |error| match error {
        XlsError::CellLimitExceeded { .. } => anyhow!(
            "the workbook's sheets span over {MAX_XLS_CELLS} cells; save the sheet as .xlsx or CSV"
        ),
        _ if matches!(error, XlsError::Password) || is_locked_xlsx() => anyhow!(LOCKED),
        _ => anyhow!(error).context(DAMAGED),
    };
    let mut workbook = Xls::new_with_options(Cursor::new(bytes), limits).map_err(explain)?;
    let name = choose_sheet(workbook.sheets_metadata(), options)?;
    let range = workbook.worksheet_range(&name).context(DAMAGED)?;
    let (top, left) = range.start().unwrap_or_default();
    let mut sheet = Sheet::default();
    for (row, column, value) in range.used_cells() {
        sheet.add((top + row as u32, left + column as u32), value, false)?;
    }
    Ok(sheet)
}

/// The sheet that `--sheet` names, or else the first visible one.
fn choose_sheet(sheets: &[calamine::Sheet], options: &Options) -> anyhow::Result<String> {
    let sheets = sheets.iter().filter(|s| s.typ == SheetType::WorkSheet);
    let mut visible = (sheets.clone()).filter(|sheet| sheet.visible == SheetVisible::Visible);
    let listing = sheets.clone().map(|s| format!("{:?}", s.name)).join(", ");
    let listing = text::excerpt(&listing, 2000);
    let Some(wanted) = options.sheet else {
        let first = &visible.next().context("the workbook has no sheet")?.name;
        if visible.next().is_some() {
            (options.remark)(format!(
                "only the sheet {first:?} is read, of {listing}; see --sheet"
            ));
        }
        return Ok(first.clone());
    };
    let is_like = |s: &&calamine::Sheet| header::plain(&s.name) == header::plain(wanted);
    let exact = sheets.clone().find(|sheet| sheet.name == wanted);
    let found = exact.or_else(|| sheets.filter(is_like).exactly_one().ok());
    let found = found.map(|sheet| sheet.name.clone());
    found.with_context(|| format!("no sheet is called {wanted:?}; the sheets are {listing}"))
}
