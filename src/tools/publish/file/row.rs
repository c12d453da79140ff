//! A row of any format, and the faults that all formats share.

use std::io;

use crate::decode::Json;
use crate::merge::{Reason, Rejection};

pub struct Row<T> {
    /// The line on which the row starts, or in a workbook the row's number.
    pub line: u64,
    pub content: Result<T, Rejection>,
}

/// An I/O error is a fault of the whole file, and not of one row.
pub type Objects<'a> = Box<dyn Iterator<Item = io::Result<Row<Json>>> + 'a>;

pub fn too_large(max_bytes: usize) -> Rejection {
    Reason::TooLarge.because(format!(
        "the row is over worker.max_message_bytes ({max_bytes})"
    ))
}

pub fn row_text(bytes: &[u8]) -> Result<&str, Rejection> {
    str::from_utf8(bytes).map_err(|_| {
        Reason::Malformed
            .because("the row has bytes that do not fit the file's charset; see --encoding")
    })
}
