//! Turns a file's bytes into UTF-8. What does not fit the charset comes out as invalid UTF-8, so
//! that its row is reported and the rest are read.

use std::io::{self, BufReader, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::peek;

/// Ends an error about text that is not in the charset in which it was read.
pub const ADVICE: &str = "save the file as UTF-8, or give publish its charset, as in --encoding \
    gb18030, windows-1252, shift_jis, macintosh or utf-16le";

/// A byte order mark wins over `named`.
pub fn to_utf8<'a>(
    input: impl Read + 'a,
    named: Option<&'static Encoding>,
) -> io::Result<Box<dyn Read + 'a>> {
    let (head, input) = peek(input, 3)?;
    let marked = Encoding::for_bom(&head).map(|(encoding, _)| encoding);
    let encoding = marked.or(named).unwrap_or(UTF_8);
    if encoding == UTF_8 {
        return Ok(Box::new(input));
    }
    let mut builder = DecodeReaderBytesBuilder::new();
    let text = builder.encoding(Some(encoding)).build(input);
    Ok(Box::new(BufReader::new(MarkDamage(text))))
}

/// Turns each U+FFFD from the decoder into invalid UTF-8, so that its row is reported. It needs a
/// large read buffer, so that the decoder writes whole characters.
struct MarkDamage<R>(R);

impl<R: Read> Read for MarkDamage<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(out)?;
        for at in 0..count {
            if out[at..count].starts_with("\u{fffd}".as_bytes()) {
                out[at] = 0xff;
            }
        }
        Ok(count)
    }
}
