//! Turns the cells of a sheet into rows, with the text that a CSV file would hold.

use anyhow::ensure;
use calamine::{Data, ExcelDateTime};

use super::child::{Item, Sink};
use crate::tools::publish::file::table::{Cell, Fault, Kind};

/// A workbook keeps 15 digits of a number.
const FIRST_ROUNDED: f64 = 1e15;
const MAX_COLUMNS: usize = 16_384;

/// Collects cells, and sends each row as soon as it is complete.
pub struct RowSender<'a> {
    sink: Sink<'a>,
    max_bytes: usize,
    index: u32,
    cells: Vec<Cell>,
    bytes: usize,
}

impl<'a> RowSender<'a> {
    pub fn new(sink: Sink<'a>, max_bytes: usize) -> Self {
        Self {
            sink,
            max_bytes,
            index: 0,
            cells: Vec::new(),
            bytes: 0,
        }
    }

    pub fn add(
        &mut self,
        (row, column): (u32, u32),
        value: &Data,
        is_formula: bool,
    ) -> anyhow::Result<()> {
        ensure!(
            row >= self.index,
            "the sheet's rows are out of order; open the workbook and save it again"
        );
        if row > self.index {
            self.end_row()?;
            self.index = row;
        }
        let (text, kind) = read(value, is_formula);
        if let Some(cell) = Cell::new(column, &text, kind).filter(|_| self.fits()) {
            self.bytes += cell.text.len() + 1;
            self.cells.push(cell);
        }
        Ok(())
    }

    pub fn end_row(&mut self) -> anyhow::Result<()> {
        if self.cells.is_empty() {
            return Ok(());
        }
        let fits = self.fits();
        let mut cells = std::mem::take(&mut self.cells);
        self.bytes = 0;
        cells.sort_by_key(|cell| cell.column);
        (self.sink)(Item::Row(u64::from(self.index) + 1, fits.then_some(cells)))
    }

    fn fits(&self) -> bool {
        self.bytes <= self.max_bytes && self.cells.len() <= MAX_COLUMNS
    }
}

fn read(value: &Data, is_formula: bool) -> (String, Kind) {
    match value {
        Data::Empty if is_formula => ("=…".into(), Kind::Bad(Fault::NotCalculated)),
        Data::Error(error) => (error.to_string(), Kind::Bad(Fault::Formula)),
        Data::Float(number) if number.abs() >= FIRST_ROUNDED => {
            (format!("{number:e}"), Kind::Bad(Fault::Rounded))
        }
        Data::Float(number) if number.fract() != 0.0 => (number.to_string(), Kind::Fraction),
        Data::Float(0.0) | Data::Int(0) if is_formula => ("0".into(), Kind::FormulaOfZero),
        Data::Bool(flag) => (flag.to_string().to_uppercase(), Kind::Text),
        Data::DateTime(time) => date(time),
        Data::DateTimeIso(time) => (time.trim_end_matches("T00:00:00").into(), Kind::Date),
        plain => (plain.to_string(), Kind::Text),
    }
}

/// ISO 8601 with no offset, since a workbook has no time zone. Midnight gives the date alone.
fn date(time: &ExcelDateTime) -> (String, Kind) {
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let clock = format!("{hour:02}:{minute:02}:{second:02}");
    match (hour, minute, second, milli) {
        _ if time.is_duration() => (time.as_f64().to_string(), Kind::Fraction),
        _ if time.as_f64() < 1.0 => (clock, Kind::Text),
        (0, 0, 0, 0) => (date, Kind::Date),
        (.., 0) => (format!("{date}T{clock}"), Kind::Date),
        _ => (format!("{date}T{clock}.{milli:03}"), Kind::Date),
    }
}
