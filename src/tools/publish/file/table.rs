//! Makes an object of each row below a header, whether the rows come from text or a workbook.

use std::io;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::columns::{Column, Role};
use super::header::{Header, normalize};
use super::{Objects, Options, Row, lists};
use crate::decode::Json;
use crate::merge::{Reason, Rejection, ValueType};
use crate::text;

/// A wanted title that the header has.
struct Found<'a> {
    title: &'a str,
    column: &'a Column,
    /// The column with this title.
    named: Option<u32>,
    /// The columns `title[0]`, `title[1]` and so on.
    numbered: Vec<u32>,
    is_warned_of: bool,
}

/// A row's cells, with its width or the reason why that does not fit the header. The reason is kept
/// apart because a blank row or a repeated header is skipped whatever its width.
pub type ValidatedRow = Row<(Vec<Cell>, Result<usize, Rejection>)>;

pub fn objects<'a>(
    header: &Header,
    rows: impl Iterator<Item = io::Result<ValidatedRow>> + 'a,
    options: &'a Options,
) -> anyhow::Result<Objects<'a>> {
    let mut found = Vec::new();
    for column in options.columns {
        found.extend(locate(column, header, options)?);
    }
    let (header_line, titles) = (header.line, normalized_cells(&header.titles).collect_vec());
    let rows = rows.filter_ok(move |row| row.line > header_line);
    let rows = rows.map(move |row| {
        let Row { line, content } = row?;
        // Concatenated files repeat their header.
        if let Ok((cells, _)) = &content
            && normalized_cells(cells)
                .next()
                .is_none_or(|first| titles.contains(&first))
        {
            let cells = normalized_cells(cells).collect_vec();
            if cells.is_empty() || cells == titles {
                return Ok(None);
            }
            if cells.iter().sorted().eq(titles.iter().sorted()) {
                let why = format!("line {line}: a second header has the columns in another order");
                return Err(io::Error::other(why));
            }
        }
        let content = content.and_then(|(cells, width)| {
            for warning in found.iter_mut().filter_map(|field| field.warning(&cells)) {
                (options.remark)(format!("line {line}: {warning}"));
            }
            object(&cells, width?, &found)
        });
        Ok(Some(Row { line, content }))
    });
    Ok(Box::new(without_total(rows.flatten_ok(), options.columns)))
}

/// Rejects a last row that looks like a report's totals. In any other row, `Total` is a company.
fn without_total(
    rows: impl Iterator<Item = io::Result<Row<Json>>>,
    columns: &[Column],
) -> impl Iterator<Item = io::Result<Row<Json>>> {
    const LABELS: [&str; 7] = [
        "total",
        "totals",
        "grandtotal",
        "合计",
        "总计",
        "合計",
        "합계",
    ];
    let is_total = |object: &Json| {
        let names = columns.iter().filter(|column| column.role == Role::Name);
        let mut names = names
            .flat_map(|c| &c.titles)
            .filter_map(|t| object.field(t)?.as_str());
        names.any(|name| LABELS.contains(&normalize(name).trim_end_matches(':')))
    };
    rows.with_position().map(move |(position, row)| {
        let row = row?;
        if position.is_last && !position.is_first && row.content.as_ref().is_ok_and(is_total) {
            let why = "the last row looks like a total; if it is a company, move it up";
            return Ok(Row::rejected(row.line, Reason::Invalid.because(why)));
        }
        Ok(row)
    })
}

fn locate<'a>(
    column: &'a Column,
    header: &Header,
    options: &Options,
) -> anyhow::Result<Vec<Found<'a>>> {
    let mut found = Vec::new();
    for title in column.titles.iter().filter(|title| header.has(title)) {
        let (named, line) = (header.named(title), header.line);
        ensure!(
            named.len() < 2,
            "line {line}: more than one column is called {title:?}"
        );
        found.push(Found {
            title,
            column,
            named: named.first().copied(),
            numbered: header.numbered(title),
            is_warned_of: false,
        });
    }
    if found.is_empty() {
        let missing = format!("no column is called {}", column.quoted());
        let mut parts = column
            .titles
            .iter()
            .flat_map(|title| header.parts_of(title));
        if column.is_required {
            // These flags do not apply to a corrections file, the only kind with no name column.
            let remedy = if options.columns.iter().any(|c| c.role == Role::Name) {
                "; choose one with --field FIELD=COLUMN"
            } else {
                ""
            };
            bail!("{missing}; the columns are {}{remedy}", header.listing());
        } else if let Some((part, _)) = parts.next() {
            let part = text::excerpt(&part.text, 100);
            (options.remark)(format!("{missing}, and {part:?} is not read; see --field"));
        } else if column.role == Role::ShortNames {
            (options.remark)(format!(
                "{missing}, so no short names are read; choose one with --field abbs=COLUMN"
            ));
        }
    }
    Ok(found)
}

fn normalized_cells(cells: &[Cell]) -> impl Iterator<Item = String> {
    let cells = cells.iter().map(|cell| normalize(&cell.text));
    cells.filter(|cell| !cell.is_empty())
}

/// A row that ends before a column has no such field.
fn object(cells: &[Cell], width: usize, found: &[Found]) -> Result<Json, Rejection> {
    let mut object: Vec<(Box<str>, Json)> = Vec::with_capacity(found.len());
    for field in found {
        let is_there = field.columns().any(|column| (column as usize) < width);
        if is_there && object.iter().all(|(title, _)| **title != *field.title) {
            object.push((field.title.into(), field.read(cells)?));
        }
    }
    Ok(Json::Object(object.into()))
}

fn cell_at(cells: &[Cell], column: u32) -> Option<&Cell> {
    let index = cells.binary_search_by_key(&column, |cell| cell.column);
    cells.get(index.ok()?)
}

impl Found<'_> {
    fn columns(&self) -> impl Iterator<Item = u32> {
        self.named.iter().chain(&self.numbered).copied()
    }

    /// Warns, once for each column, of a name or list that is a formula with the result 0.
    fn warning(&mut self, cells: &[Cell]) -> Option<String> {
        if self.is_warned_of || self.column.role == Role::Text {
            return None;
        }
        let is_zero =
            |column| cell_at(cells, column).is_some_and(|c| c.kind == Kind::FormulaOfZero);
        let has_zero = self.columns().any(is_zero);
        self.is_warned_of = has_zero;
        has_zero.then(|| {
            format!(
                "`{}` is a formula whose saved result is 0, which may be a placeholder; open the \
                 workbook, recalculate it and save it again",
                self.title
            )
        })
    }

    fn read(&self, cells: &[Cell]) -> Result<Json, Rejection> {
        let title = self.title;
        let value_at = |column: u32| {
            let Cell { text, kind, .. } = cell_at(cells, column)?;
            Some(match (kind, &self.column.value_type) {
                (Kind::Bad(fault), _) => {
                    Err(Reason::Invalid.because(format!("`{title}` ({text}) {fault}")))
                }
                (Kind::Date, Some(ValueType::Date(_))) => Ok(json!({"$date": text}).into()),
                (Kind::Fraction, Some(ValueType::Number(_))) => {
                    Ok(json!(text.parse::<f64>().ok()).into())
                }
                _ => Ok(Json::from(&**text)),
            })
        };
        let cell = self.named.and_then(value_at).unwrap_or(Ok("".into()))?;
        let is_blank = cell.as_str() == Some("");
        let list = lists::parse(title, cell.as_str().unwrap_or_default(), self.column.role)?;
        let whole = list.unwrap_or(cell);
        let entries = self.numbered.iter().copied().filter_map(value_at);
        let entries: Vec<Json> = entries.try_collect()?;
        Ok(match whole {
            whole if entries.is_empty() => whole,
            Json::Array(first) => Json::Array(first.into_iter().chain(entries).collect()),
            _ if is_blank => Json::Array(entries.into()),
            whole => Json::Array([whole].into_iter().chain(entries).collect()),
        })
    }
}

/// A cell that is not blank. A row holds only these, in the order of their columns.
#[derive(Clone, Deserialize, Serialize)]
pub struct Cell {
    pub column: u32,
    pub text: Box<str>,
    pub kind: Kind,
}

/// What a workbook knows of a cell besides its text.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Kind {
    Text,
    /// A number with a decimal point, whatever `record.thousands_separator` says.
    Fraction,
    /// A date in ISO 8601, whatever `record.date_formats` says.
    Date,
    /// Programs that write formulas without calculating them save 0 as the result.
    FormulaOfZero,
    /// Rejects the row only if this column is read.
    Bad(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, thiserror::Error)]
pub enum Fault {
    #[error("is a formula's error and no value")]
    Formula,
    #[error("is a formula with no saved result; open the workbook and save it again")]
    NotCalculated,
    #[error("is a number of over 15 digits, which a workbook rounds; enter it as text")]
    Rounded,
}

impl Cell {
    pub fn new(column: u32, text: &str, kind: Kind) -> Option<Self> {
        let text = text.trim_matches(text::is_padding);
        (!text.is_empty()).then(|| Self {
            column,
            text: text.into(),
            kind,
        })
    }
}
