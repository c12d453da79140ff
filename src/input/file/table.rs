//! Makes an object of each row below a header, whether the rows come from text or a workbook.

use std::io;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

use super::header::{Header, plain};
use super::{Column, Options, Role, Row, Values, list_cell};
use crate::record::{Reason, Rejection, text};

/// A cell that is not blank. A row holds only these, in the order of their columns.
#[derive(Clone)]
pub struct Cell {
    pub column: u32,
    pub text: Box<str>,
    /// Rejects the row only if this column is read.
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Fault {
    #[error("is a formula's error and no value")]
    Formula,
    #[error("is a formula with no saved result; open the workbook and save it again")]
    NotCalculated,
    #[error("is a number of over 15 digits, which a workbook rounds; enter it as text")]
    Rounded,
}

impl Cell {
    pub fn new(column: u32, text: &str) -> Option<Self> {
        let text = text.trim_matches(text::is_padding);
        (!text.is_empty()).then(|| Self {
            column,
            text: text.into(),
            fault: None,
        })
    }
}

/// A wanted title that the header has.
struct Found<'a> {
    title: &'a str,
    role: Role,
    named: Option<u32>,
    numbered: Vec<u32>,
}

/// A row's cells, and whether they line up with the header, which matters only in a row of data.
pub type ValidatedRow = Row<(Vec<Cell>, Result<(), Rejection>)>;

pub fn objects<'a>(
    header: &Header,
    rows: impl Iterator<Item = io::Result<ValidatedRow>> + 'a,
    options: &'a Options,
) -> anyhow::Result<Values<'a>> {
    let mut found = Vec::new();
    for column in options.columns {
        found.extend(locate(column, header, options)?);
    }
    let (header_line, titles) = (header.line, plain_cells(&header.titles).collect_vec());
    let rows = rows.filter_ok(move |row| row.line > header_line);
    let rows = rows.map(move |row| {
        let Row { line, content } = row?;
        // Concatenated files repeat their header.
        let starts_like_one = |cells: &&Vec<Cell>| {
            let first = plain_cells(cells).next();
            first.is_none_or(|first| titles.contains(&first))
        };
        let cells = content.as_ref().ok().map(|(cells, _)| cells);
        match cells
            .filter(starts_like_one)
            .map(|cells| plain_cells(cells).collect_vec())
        {
            Some(cells) if cells.is_empty() || cells == titles => return Ok(None),
            Some(cells) if cells.iter().sorted().eq(titles.iter().sorted()) => {
                let why = format!("line {line}: a second header has the columns in another order");
                return Err(io::Error::other(why));
            }
            _ => {}
        }
        let content = content.and_then(|(cells, fit)| fit.and_then(|()| object(&cells, &found)));
        Ok(Some(Row { line, content }))
    });
    Ok(Box::new(without_total(rows.flatten_ok(), options.columns)))
}

/// Rejects a last row that looks like a report's totals. In any other row, `Total` is a company.
fn without_total(
    rows: impl Iterator<Item = io::Result<Row<Value>>>,
    columns: &[Column],
) -> impl Iterator<Item = io::Result<Row<Value>>> {
    const LABELS: [&str; 7] = [
        "total",
        "totals",
        "grandtotal",
        "合计",
        "总计",
        "合計",
        "합계",
    ];
    let is_total = |object: &Value| {
        let names = columns.iter().filter(|column| column.role == Role::Name);
        let mut names = names
            .flat_map(|c| &c.titles)
            .filter_map(|t| object[t].as_str());
        names.any(|name| LABELS.contains(&plain(name).trim_end_matches(':')))
    };
    rows.with_position().map(move |(position, row)| match row {
        Ok(Row {
            line,
            content: Ok(object),
        }) if position.is_last && !position.is_first && is_total(&object) => {
            let why = "the last row looks like a total; if it is a company, move it up";
            Ok(Row {
                line,
                content: Err(Reason::Invalid.because(why)),
            })
        }
        row => row,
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
            role: column.role,
            named: named.first().copied(),
            numbered: header.numbered(title),
        });
    }
    if found.is_empty() {
        let missing = format!("no column is called {}", column.quoted());
        let mut parts = (column.titles.iter()).flat_map(|title| header.parts_of(title));
        if column.is_required {
            // These flags do not apply to a corrections file, the only kind with no name column.
            let remedy = match options.columns.iter().any(|c| c.role == Role::Name) {
                true => "; choose with --name-field, --abbs-field, --source-field or --field",
                false => "",
            };
            bail!("{missing}; the columns are {}{remedy}", header.listing());
        } else if let Some((part, _)) = parts.next() {
            let part = text::excerpt(&part.text, 100);
            (options.remark)(format!("{missing}, and {part:?} is not read; see --field"));
        } else if column.role == Role::ShortNames {
            (options.remark)(format!(
                "{missing}, so no short names are read; see --abbs-field"
            ));
        }
    }
    Ok(found)
}

fn plain_cells(cells: &[Cell]) -> impl Iterator<Item = String> {
    let cells = cells.iter().map(|cell| plain(&cell.text));
    cells.filter(|cell| !cell.is_empty())
}

fn object(cells: &[Cell], found: &[Found]) -> Result<Value, Rejection> {
    let mut object = Map::new();
    for field in found {
        if !object.contains_key(field.title) {
            object.insert(field.title.into(), field.read(cells)?);
        }
    }
    Ok(object.into())
}

impl Found<'_> {
    fn read(&self, cells: &[Cell]) -> Result<Value, Rejection> {
        let title = self.title;
        let text_at = |column: u32| {
            let place = cells.binary_search_by_key(&column, |cell| cell.column);
            let Cell { text, fault, .. } = &cells[place.ok()?];
            Some(match fault {
                Some(fault) => Err(Reason::Invalid.because(format!("`{title}` ({text}) {fault}"))),
                None => Ok(&**text),
            })
        };
        let text = self.named.and_then(text_at).unwrap_or(Ok(""))?;
        let whole = list_cell::parse(title, text, self.role)?.unwrap_or_else(|| text.into());
        let entries = self.numbered.iter().copied().filter_map(text_at);
        let entries: Vec<Value> = entries.map_ok(Value::from).try_collect()?;
        Ok(match whole {
            whole if entries.is_empty() => whole,
            Value::Array(first) => [first, entries].concat().into(),
            _ if text.is_empty() => entries.into(),
            whole => [vec![whole], entries].concat().into(),
        })
    }
}
