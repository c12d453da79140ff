//! Turns the cells of a sheet into rows, with the text that a CSV file would hold.

use std::cmp::Reverse;

use anyhow::ensure;
use calamine::{Data, Dimensions, ExcelDateTime, ExcelDateTimeType};
use jiff::SignedDuration;
use jiff::civil::{self, DateTime, Time};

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
    /// The merged areas that start below this row, the nearest last.
    merged_below: Vec<Dimensions>,
    merged_here: Vec<Dimensions>,
}

impl<'a> RowSender<'a> {
    pub fn new(sink: Sink<'a>, max_bytes: usize, mut merged: Vec<Dimensions>) -> Self {
        merged.sort_by_key(|area| Reverse(area.start));
        Self {
            sink,
            max_bytes,
            index: 0,
            cells: Vec::new(),
            bytes: 0,
            merged_below: merged,
            merged_here: Vec::new(),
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
            self.merged_here.retain(|area| area.end.0 >= row);
        }
        while let Some(area) = self.merged_below.pop_if(|area| area.start.0 <= row) {
            self.merged_here.push(area);
        }
        // A merged cell hides what the others in its area held before.
        let hides = |area: &Dimensions| area.contains(row, column) && area.start != (row, column);
        if self.merged_here.iter().any(hides) {
            return Ok(());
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
    let days = time.as_f64();
    if time.is_duration() {
        return (days.to_string(), Kind::Fraction);
    }
    match moment(time) {
        None => (days.to_string(), Kind::Bad(Fault::NoDate)),
        Some(moment) if (0.0..1.0).contains(&days) => (format!("{:.0}", moment.time()), Kind::Text),
        Some(moment) if moment.time() == Time::midnight() => {
            (moment.date().to_string(), Kind::Date)
        }
        Some(moment) if moment.millisecond() == 0 => (moment.to_string(), Kind::Date),
        Some(moment) => (format!("{moment:.3}"), Kind::Date),
    }
}

/// calamine's own conversion turns a day outside 1900 to 9999 into the nearest one inside.
fn moment(time: &ExcelDateTime) -> Option<DateTime> {
    const DAY_MILLIS: f64 = 86_400_000.0;
    let days = time.as_f64();
    let epoch = if *time == ExcelDateTime::new(days, ExcelDateTimeType::DateTime, true) {
        civil::date(1904, 1, 1)
    } else if (1.0..60.0).contains(&days) {
        // Excel counts a 29 February 1900.
        civil::date(1899, 12, 31)
    } else {
        civil::date(1899, 12, 30)
    };
    let since = SignedDuration::from_millis((days * DAY_MILLIS).round() as i64);
    let moment = epoch.at(0, 0, 0, 0).checked_add(since).ok()?;
    (moment.year() >= 1).then_some(moment)
}
