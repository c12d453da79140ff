//! The cells of a workbook's sheet, as the text that a CSV file would hold.

use std::collections::BTreeMap;

use anyhow::ensure;
use calamine::{Data, ExcelDateTime};

use super::table::{Cell, Fault};
use super::{Row, too_large};

/// Bounds a sheet's memory. The file's size does not, since many cells can share one string.
const MAX_MIB: usize = 256;
/// A workbook keeps 15 digits of a number.
const FIRST_ROUNDED: f64 = 1e15;

#[derive(Default)]
pub struct Sheet {
    rows: BTreeMap<u32, Vec<Cell>>,
    bytes: usize,
}

impl Sheet {
    pub fn add(
        &mut self,
        (row, column): (u32, u32),
        value: &Data,
        is_formula: bool,
    ) -> anyhow::Result<()> {
        let (text, fault) = match value {
            Data::Empty if is_formula => ("=…".into(), Some(Fault::NotCalculated)),
            Data::Empty => return Ok(()),
            Data::Error(error) => (error.to_string(), Some(Fault::Formula)),
            Data::Float(number) if number.abs() >= FIRST_ROUNDED => {
                (format!("{number:e}"), Some(Fault::Rounded))
            }
            Data::Bool(flag) => (flag.to_string().to_uppercase(), None),
            Data::DateTime(time) => (date_text(time), None),
            plain => (plain.to_string(), None),
        };
        self.bytes += size_of::<Cell>() + text.len();
        ensure!(
            self.bytes <= MAX_MIB << 20,
            "the sheet's cells take over {MAX_MIB} MiB; save it as CSV"
        );
        if let Some(cell) = Cell::new(column, &text) {
            let cells = self.rows.entry(row).or_default();
            cells.push(Cell { fault, ..cell });
        }
        Ok(())
    }

    /// The rows that are not blank.
    pub fn into_rows(self, max_row_bytes: usize) -> Vec<Row<Vec<Cell>>> {
        let row = |(index, mut cells): (u32, Vec<Cell>)| {
            cells.sort_by_key(|cell| cell.column);
            let bytes: usize = cells.iter().map(|cell| cell.text.len() + 1).sum();
            Row {
                line: u64::from(index) + 1,
                content: match bytes > max_row_bytes {
                    true => Err(too_large(max_row_bytes)),
                    false => Ok(cells),
                },
            }
        };
        self.rows.into_iter().map(row).collect()
    }
}

/// ISO 8601 with no offset, since a workbook has no time zone. Midnight gives the date alone.
fn date_text(time: &ExcelDateTime) -> String {
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let clock = format!("{hour:02}:{minute:02}:{second:02}");
    match (hour, minute, second, milli) {
        _ if time.is_duration() => time.as_f64().to_string(),
        _ if time.as_f64() < 1.0 => clock,
        (0, 0, 0, 0) => date,
        (.., 0) => format!("{date}T{clock}"),
        _ => format!("{date}T{clock}.{milli:03}"),
    }
}
