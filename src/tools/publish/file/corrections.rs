//! Reads `record.corrections_file`.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{anyhow, ensure};

use super::{Column, Options, Row, objects};
use crate::decode::Json;
use crate::merge::{Correction, Corrections, Rules};

const MAX_ROW_BYTES: usize = 64 << 10;

/// Any row that cannot be read is an error, since leaving it out would let a wrong name back in.
pub fn read(path: &Path, rules: &Rules) -> anyhow::Result<Corrections> {
    let options = Options {
        columns: &["field", "from", "to"].map(Column::required),
        root: None,
        sheet: None,
        encoding: None,
        is_absent: &|_| false,
        max_row_bytes: MAX_ROW_BYTES,
        remark: &|remark| tracing::info!(file = %path.display(), "{remark}"),
    };
    let input = File::open(path)?;
    let metadata = input.metadata()?;
    ensure!(
        metadata.len() > 0 || !metadata.is_file(),
        "the file is empty; it needs at least the header field,from,to"
    );
    Corrections::new(objects(input, &options)?.map(correction), rules)
}

fn correction(row: io::Result<Row<Json>>) -> anyhow::Result<Correction> {
    let Row { line, content } = row?;
    let object = content.map_err(|bad| anyhow!("line {line}: {}", bad.detail))?;
    let cell = |name: &str| match object.field(name) {
        None => Ok(None),
        Some(Json::Null) => Ok(Some(String::new())),
        Some(value) => match value.as_str() {
            Some(text) => Ok(Some(text.to_owned())),
            None => Err(anyhow!("line {line}: `{name}` must be text")),
        },
    };
    Ok(Correction {
        line,
        field: cell("field")?.unwrap_or_default(),
        from: cell("from")?.unwrap_or_default(),
        to: cell("to")?,
    })
}
