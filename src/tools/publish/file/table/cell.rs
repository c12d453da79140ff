//! One cell of a table.

use serde::{Deserialize, Serialize};

use crate::text;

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
