//! Makes an object of each row below a header, whether the rows come from text or a workbook.

use std::collections::HashSet;
use std::io;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::columns::{Column, Role};
use super::header::{Header, normalize};
use super::{Objects, Options, Row, lists};
use crate::decode::Json;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{ID, Reason, Rejection, ValueType};
use crate::text;

/// A wanted title that the header has.
struct Found<'a> {
    title: &'a str,
    column: &'a Column,
    /// The column with this title.
    named: Option<u32>,
    /// The columns `title[0]`, `title[1]` and so on.
    numbered: Vec<u32>,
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
    name_unread_columns(header, &found, options);
    let marks = marks_of_an_export(header);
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
        let content =
            content.and_then(|(cells, width)| object(&cells, width?, &found, &marks, options));
        Ok(Some(Row { line, content }))
    });
    Ok(Box::new(without_total(rows.flatten_ok(), options.columns)))
}

/// A table's further columns are often notes or sums, so unlike JSON's they are not forwarded.
fn name_unread_columns(header: &Header, found: &[Found], options: &Options) {
    let read: HashSet<u32> = found.iter().flat_map(Found::columns).collect();
    let unread = header
        .titles
        .iter()
        .filter(|title| !read.contains(&title.column));
    let unread = unread.map(|title| format!("{:?}", title.text)).join(", ");
    if !unread.is_empty() && has_companies(options) {
        (options.remark)(format!(
            "columns that are not read: {}; to read one, give it a rule in record.merge, or name \
             it as in --field abbs=COLUMN",
            text::excerpt(&unread, 2000)
        ));
    }
}

/// A corrections file is the only kind with no name column, and takes no flags.
fn has_companies(options: &Options) -> bool {
    options
        .columns
        .iter()
        .any(|column| column.role == Role::Name)
}

/// The fields by which a stored document is recognized, if the header has them whole or flattened.
fn marks_of_an_export(header: &Header) -> Vec<&'static str> {
    let (id, by_source) = (ID.as_str(), BY_SOURCE.as_str());
    let mut marks = Vec::new();
    // Exactly, since `ID` is any table's title.
    if header.titles.iter().any(|title| *title.text == *id) {
        marks.push(id);
    }
    if header.has(by_source) || header.parts_of(by_source).next().is_some() {
        marks.push(by_source);
    }
    marks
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
        });
    }
    let has_substitute = column.substitutes.iter().any(|title| header.has(title));
    if found.is_empty() && column.is_required && !has_substitute {
        let remedy = if has_companies(options) {
            "; choose one with --field FIELD=COLUMN"
        } else {
            ""
        };
        let (missing, listing) = (column.quoted(), header.listing());
        bail!("no column is called {missing}; the columns are {listing}{remedy}");
    }
    Ok(found)
}

fn normalized_cells(cells: &[Cell]) -> impl Iterator<Item = String> {
    let cells = cells.iter().map(|cell| normalize(&cell.text));
    cells.filter(|cell| !cell.is_empty())
}

/// A row that ends before a column has no such field.
fn object(
    cells: &[Cell],
    width: usize,
    found: &[Found],
    marks: &[&str],
    options: &Options,
) -> Result<Json, Rejection> {
    let mut object: Vec<(Box<str>, Json)> = Vec::with_capacity(found.len());
    for field in found {
        let is_there = field.columns().any(|column| (column as usize) < width);
        if is_there && object.iter().all(|(title, _)| **title != *field.title) {
            object.push((field.title.into(), field.read(cells, options)?));
        }
    }
    for &mark in marks {
        if object.iter().all(|(title, _)| **title != *mark) {
            object.push((mark.into(), Json::Null));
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

    fn read(&self, cells: &[Cell], options: &Options) -> Result<Json, Rejection> {
        let title = self.title;
        let value_at = |column: u32| {
            let Cell { text, kind, .. } = cell_at(cells, column)?;
            let bad =
                |fault: Fault| Err(Reason::Invalid.because(format!("`{title}` ({text}) {fault}")));
            Some(match (kind, &self.column.value_type) {
                (Kind::Bad(Fault::Formula), _) if (options.is_absent)(text) => {
                    Ok(Json::from(&**text))
                }
                (Kind::Bad(fault), _) => bad(*fault),
                (Kind::FormulaOfZero, _) if self.column.role != Role::Text => {
                    bad(Fault::Placeholder)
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
    #[error("is a formula saved with a placeholder; open the workbook, recalculate and save it")]
    Placeholder,
    #[error("is formatted as a date, and is no day of the years 1 to 9999; enter it again")]
    NoDate,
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
