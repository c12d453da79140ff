//! What the process that opens a workbook tells its parent, as one line of JSON for each item.

use serde::{Deserialize, Serialize};

use crate::tools::publish::file::table::cell::Cell;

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
