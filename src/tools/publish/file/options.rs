//! How a file is to be read.

use encoding_rs::Encoding;

use super::columns::Column;

pub struct Options<'a> {
    pub columns: &'a [Column],
    /// The path to the records of a JSON file.
    pub root: Option<&'a str>,
    pub sheet: Option<&'a str>,
    pub encoding: Option<&'static Encoding>,
    pub fallback_encoding: Option<&'static Encoding>,
    pub max_row_bytes: usize,
    /// Called with each guess or warning that the user should see.
    pub remark: &'a dyn Fn(String),
}
