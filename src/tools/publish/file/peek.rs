//! Looks at the start of a stream without consuming it.

use std::io::{self, Cursor, Read};

/// How much of a file is enough to tell its layout.
pub const SAMPLE_BYTES: u64 = 64 * 1024;

/// The first bytes of `input`, and a reader that still starts with them.
pub fn peek(mut input: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    input.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}
