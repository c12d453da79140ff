//! Turns a file's bytes into UTF-8. What does not fit the charset comes out as invalid UTF-8, so
//! that its row is reported and the rest are read.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{Options, SAMPLE_BYTES, peek};
use crate::decode::detect;
use crate::text;

type Text<'a> = Box<dyn Read + 'a>;

pub fn to_utf8<'a>(input: impl Read + 'a, options: &'a Options) -> io::Result<Text<'a>> {
    let (head, input) = peek(input, 4096)?;
    let marked = Encoding::for_bom(&head).map(|(encoding, _)| encoding);
    let known = marked
        .or(options.encoding)
        .or_else(|| bare_utf16(&head).inspect(|encoding| announce(encoding, &head, options)));
    Ok(match known {
        Some(encoding) => decoding(input, encoding),
        None => Box::new(Undecided {
            input: BufReader::new(Box::new(input)),
            options: Some(options),
        }),
    })
}

fn decoding<'a>(input: impl Read + 'a, encoding: &'static Encoding) -> Text<'a> {
    if encoding == UTF_8 {
        return Box::new(input);
    }
    let mut builder = DecodeReaderBytesBuilder::new();
    let text = builder.encoding(Some(encoding)).build(input);
    Box::new(BufReader::new(MarkDamage(text)))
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

/// Passes ASCII through, and chooses the charset at the first buffer that has other bytes.
struct Undecided<'a> {
    input: BufReader<Text<'a>>,
    /// Taken once the charset is chosen.
    options: Option<&'a Options<'a>>,
}

impl Read for Undecided<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if let Some(options) = self.options
            && !self.input.fill_buf()?.is_ascii()
        {
            let rest = std::mem::replace(&mut self.input, BufReader::new(Box::new(io::empty())));
            let (sample, rest) = peek(rest, 2 * SAMPLE_BYTES)?;
            let encoding = if is_mostly_utf8(&sample) {
                UTF_8
            } else {
                options.fallback_encoding.unwrap_or_else(|| detect(&sample))
            };
            announce(encoding, &sample, options);
            (self.input, self.options) = (BufReader::new(decoding(rest, encoding)), None);
        }
        self.input.read(out)
    }
}

/// Quotes some text, so that the user can see whether the charset is right.
fn announce(encoding: &'static Encoding, sample: &[u8], options: &Options) {
    if encoding == UTF_8 {
        return;
    }
    let (text, _) = encoding.decode_without_bom_handling(sample);
    let first = text.find(|c: char| !c.is_ascii()).unwrap_or(0);
    let word = text[..first].trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let line = text[word.len().max(first.saturating_sub(20))..]
        .split(['\n', '\r'])
        .next();
    (options.remark)(format!(
        "read as {}, as in {:?}; if that is wrong, use --encoding",
        encoding.name().to_uppercase(),
        text::excerpt(line.unwrap_or_default(), 60)
    ));
}

/// Needed because the charset detector would rule out UTF-8 for a single damaged row.
fn is_mostly_utf8(sample: &[u8]) -> bool {
    let (mut good, mut bad) = (0, 0);
    for chunk in sample.utf8_chunks() {
        good += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        bad += usize::from(!chunk.invalid().is_empty());
    }
    good > 2 * bad
}

/// Recognizes UTF-16 with no byte order mark by its NUL bytes, since the charset detector cannot.
fn bare_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let nuls = |offset| {
        head.iter()
            .skip(offset)
            .step_by(2)
            .filter(|byte| **byte == 0)
    };
    let (even, odd) = (nuls(0).count(), nuls(1).count());
    let encoding = if odd > even { UTF_16LE } else { UTF_16BE };
    (even.abs_diff(odd) > head.len() / 20).then_some(encoding)
}
