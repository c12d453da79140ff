//! Keeps one message from ending every connection that it is delivered on.
//!
//! The broker passes on any bytes in a routing key, a text property or a header's name, and lapin
//! drops the connection if they are not UTF-8. Such bytes become `?` before lapin reads them.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

const READ_BYTES: usize = 64 * 1024;
/// A type, a channel and a length stand before a frame's payload, and an end mark after it.
const FRAME_HEAD: usize = 7;
/// RabbitMQ's default, beyond which lapin drops the connection.
const FRAME_MAX: usize = 128 * 1024;
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const HEADERS_BIT: usize = 13;
const MAX_DEPTH: usize = lapin::types::MAX_FIELD_NESTING / 2;

pub struct Mended<S> {
    stream: S,
    /// Gets the broker's version from its greeting, which lapin does not keep.
    version: Arc<OnceLock<String>>,
    buffer: Vec<u8>,
    /// `buffer[taken..mended]` is ready for lapin; `buffer[mended..filled]` is an unfinished frame.
    taken: usize,
    mended: usize,
    filled: usize,
}

impl<S> Mended<S> {
    pub fn new(stream: S, version: Arc<OnceLock<String>>) -> Self {
        Self {
            stream,
            version,
            buffer: Vec::new(),
            taken: 0,
            mended: 0,
            filled: 0,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Mended<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while this.taken >= this.filled.min(this.mended) {
            this.buffer.copy_within(this.taken..this.filled, 0);
            (this.filled, this.mended) = (this.filled - this.taken, this.mended - this.taken);
            this.taken = 0;
            if this.buffer.len() < this.filled + READ_BYTES {
                this.buffer.resize(this.filled + READ_BYTES, 0);
            }
            match ready!(Pin::new(&mut this.stream).poll_read(cx, &mut this.buffer[this.filled..]))?
            {
                0 => return Poll::Ready(Ok(0)),
                count => this.filled += count,
            }
            while let Some(rest) = this.buffer.get_mut(this.mended..this.filled)
                && let Some(length) = mend_frame(rest)
            {
                this.version
                    .get_or_init(|| version_in(rest).unwrap_or_default());
                let cut = if length > FRAME_MAX {
                    drop_headers(rest).unwrap_or(0)
                } else {
                    0
                };
                this.filled -= cut;
                this.mended += length - cut;
            }
        }
        let count = out.len().min(this.filled.min(this.mended) - this.taken);
        out[..count].copy_from_slice(&this.buffer[this.taken..][..count]);
        this.taken += count;
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Mended<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}

fn version_in(greeting: &mut [u8]) -> Option<String> {
    const FIELD: &[u8] = b"\x07versionS";
    let start = greeting
        .windows(FIELD.len())
        .position(|bytes| bytes == FIELD)?
        + FIELD.len();
    Some(String::from_utf8_lossy(Cursor(&mut greeting[start..]).sized(4)?).into())
}

/// The length of the frame that `bytes` start with, once enough of it is there to mend it.
fn mend_frame(bytes: &mut [u8]) -> Option<usize> {
    let mut frame = Cursor(bytes);
    let kind = frame.take(3)?[0];
    let length = frame.length(4)?;
    // Other frames pass as they arrive, however long they are.
    match kind {
        METHOD_FRAME => Cursor(frame.take(length)?).method().unwrap_or_default(),
        HEADER_FRAME => Cursor(frame.take(length)?).properties().unwrap_or_default(),
        _ => {}
    }
    Some(FRAME_HEAD + length + 1)
}

/// Empties the headers of a header frame, which the broker's own can push over the limit.
/// Returns by how much `bytes` have shrunk.
fn drop_headers(bytes: &mut [u8]) -> Option<usize> {
    let total = bytes.len();
    let mut frame = Cursor(bytes);
    (frame.take(3)?[0] == HEADER_FRAME).then_some(())?;
    let length = frame.length(4)?;
    frame.take(12)?;
    let present = frame.length(2)?;
    for _ in (14..16).filter(|bit| present >> bit & 1 == 1) {
        frame.text()?;
    }
    (present >> HEADERS_BIT & 1 == 1).then_some(())?;
    let cut = frame.sized(4)?.len();
    let shorter = u32::try_from(length.checked_sub(cut)?).ok()?;
    let end = total - frame.0.len();
    bytes[3..FRAME_HEAD].copy_from_slice(&shorter.to_be_bytes());
    bytes[end - cut - 4..end - cut].fill(0);
    bytes.copy_within(end.., end - cut);
    Some(cut)
}

/// Walks a payload. `None` means that it is not as expected, which is left to lapin.
struct Cursor<'a>(&'a mut [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: usize) -> Option<&'a mut [u8]> {
        self.0.split_off_mut(..count)
    }

    fn length(&mut self, width: usize) -> Option<usize> {
        Some(
            self.take(width)?
                .iter()
                .fold(0, |sum, &byte| sum << 8 | usize::from(byte)),
        )
    }

    fn sized(&mut self, width: usize) -> Option<&'a mut [u8]> {
        let length = self.length(width)?;
        self.take(length)
    }

    fn text(&mut self) -> Option<()> {
        let text = self.sized(1)?;
        while let Err(error) = str::from_utf8(text) {
            text[error.valid_up_to()] = b'?';
        }
        Some(())
    }

    fn method(&mut self) -> Option<()> {
        const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
        if *self.take(4)? == BASIC_DELIVER {
            // A consumer tag, a delivery tag and a flag, an exchange, a routing key.
            self.text()?;
            self.take(9)?;
            self.text()?;
            self.text()?;
        }
        Some(())
    }

    fn properties(&mut self) -> Option<()> {
        self.take(12)?;
        let present = self.length(2)?;
        for bit in (2..16).rev().filter(|bit| present >> bit & 1 == 1) {
            match bit {
                HEADERS_BIT => Cursor(self.sized(4)?).table(0)?,
                11 | 12 => _ = self.take(1)?,
                6 => _ = self.take(8)?,
                _ => self.text()?,
            }
        }
        Some(())
    }

    fn table(&mut self, depth: usize) -> Option<()> {
        while !self.0.is_empty() {
            self.text()?;
            self.value(depth)?;
        }
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let kind = &mut self.take(1)?[0];
        let width = match *kind {
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'L' | b'd' | b'T' => 8,
            b'F' | b'A' if depth < MAX_DEPTH => {
                let mut inner = Cursor(self.sized(4)?);
                while *kind == b'A' && !inner.0.is_empty() {
                    inner.value(depth + 1)?;
                }
                return inner.table(depth + 1);
            }
            // lapin refuses deep nesting too, so that becomes a plain byte array.
            b'F' | b'A' => {
                *kind = b'x';
                self.length(4)?
            }
            b'S' | b'x' => self.length(4)?,
            _ => return None,
        };
        self.take(width).map(drop)
    }
}
