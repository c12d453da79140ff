//! Keeps a malformed message from closing every connection that it is delivered on.
//!
//! The broker passes on any bytes in a routing key, a text property or a header's name, and lapin
//! cannot read them unless they are UTF-8. Such bytes become `?`.

use super::frames::Delivery;
use crate::amqp::message::Route;

/// The bytes before a frame's payload: type, channel and length. One end byte follows the payload.
const FRAME_HEAD: usize = 7;
const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const HEARTBEAT_FRAME: u8 = 8;
/// The bytes of a content header before its properties: a class, a weight and the body's length.
const CONTENT_HEAD: usize = 12;
const CONNECTION_START: [u8; 4] = [0, 10, 0, 10];
const CONNECTION_TUNE: [u8; 4] = [0, 10, 0, 30];
const CONNECTION_CLOSE: [u8; 4] = [0, 10, 0, 50];
const CHANNEL_OPEN_OK: [u8; 4] = [0, 20, 0, 11];
const CHANNEL_CLOSE: [u8; 4] = [0, 20, 0, 40];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const HEADERS_BIT: usize = 13;
const MAX_DEPTH: usize = lapin::types::MAX_FIELD_NESTING / 2;

/// The data in a frame that lapin does not expose, or exposes too late.
pub enum Frame {
    Greeting {
        version: String,
    },
    Tuning {
        frame_max: usize,
    },
    ChannelOpened,
    ChannelClosed,
    /// It has no content yet.
    Deliver(Delivery),
    ContentHeader {
        body_length: usize,
    },
    Body,
    Other,
}

/// Sanitizes the frame that `bytes` start with, once all of it is there. Also gives its channel and
/// its length.
pub fn sanitize(bytes: &mut [u8]) -> Option<(Frame, u16, usize)> {
    let kind = *bytes.first()?;
    if ![METHOD_FRAME, HEADER_FRAME, BODY_FRAME, HEARTBEAT_FRAME].contains(&kind) {
        // This is another protocol, which lapin reports.
        return Some((Frame::Other, 0, bytes.len()));
    }
    let mut frame = Cursor(&mut bytes[1..]);
    let channel = frame.length(2)? as u16;
    let payload = frame.sized(4)?;
    frame.skip(1)?;
    let length = FRAME_HEAD + payload.len() + 1;
    let read = match kind {
        METHOD_FRAME => Cursor(payload).method(),
        HEADER_FRAME => Cursor(payload).content_header(),
        BODY_FRAME => Some(Frame::Body),
        _ => None,
    };
    Some((read.unwrap_or(Frame::Other), channel, length))
}

pub fn payload(frame: &[u8]) -> &[u8] {
    let end = frame.len().saturating_sub(1);
    frame.get(FRAME_HEAD..end).unwrap_or_default()
}

pub fn content_properties(header_frame: &[u8]) -> &[u8] {
    payload(header_frame)
        .get(CONTENT_HEAD..)
        .unwrap_or_default()
}

/// Empties the headers table of a content header frame, because headers that the broker adds can
/// push the frame over `frame_max`. Returns the number of bytes removed.
pub fn drop_headers(bytes: &mut [u8]) -> Option<usize> {
    let total = bytes.len();
    let mut frame = Cursor(bytes);
    if frame.take(3)?[0] != HEADER_FRAME {
        return None;
    }
    let length = frame.length(4)?;
    frame.skip(CONTENT_HEAD)?;
    let present = frame.length(2)?;
    for _ in (14..16).filter(|bit| present >> bit & 1 == 1) {
        frame.text()?;
    }
    if present >> HEADERS_BIT & 1 == 0 {
        return None;
    }
    let cut = frame.sized(4)?.len();
    let shorter = u32::try_from(length.checked_sub(cut)?).ok()?;
    let end = total - frame.0.len();
    bytes[3..FRAME_HEAD].copy_from_slice(&shorter.to_be_bytes());
    bytes[end - cut - 4..end - cut].fill(0);
    bytes.copy_within(end.., end - cut);
    Some(cut)
}

/// Reads through a payload. Methods return `None` for malformed data, which is left to lapin.
struct Cursor<'a>(&'a mut [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: usize) -> Option<&'a mut [u8]> {
        self.0.split_off_mut(..count)
    }

    fn skip(&mut self, count: usize) -> Option<()> {
        self.take(count).map(drop)
    }

    fn length(&mut self, width: usize) -> Option<usize> {
        let bytes = self.take(width)?.iter();
        Some(bytes.fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    fn sized(&mut self, width: usize) -> Option<&'a mut [u8]> {
        let length = self.length(width)?;
        self.take(length)
    }

    fn text(&mut self) -> Option<&'a str> {
        let text = self.sized(1)?;
        while !text.is_ascii()
            && let Err(error) = str::from_utf8(text)
        {
            text[error.valid_up_to()] = b'?';
        }
        str::from_utf8(text).ok()
    }

    fn method(&mut self) -> Option<Frame> {
        Some(match self.take(4)?.try_into().ok()? {
            CONNECTION_START => {
                const FIELD: &[u8] = b"\x07versionS";
                let start = self.0.windows(FIELD.len()).position(|b| b == FIELD)?;
                self.skip(start + FIELD.len())?;
                let version = String::from_utf8_lossy(self.sized(4)?).into();
                Frame::Greeting { version }
            }
            CONNECTION_TUNE => {
                self.skip(2)?;
                let frame_max = self.length(4)?;
                Frame::Tuning { frame_max }
            }
            CHANNEL_OPEN_OK => Frame::ChannelOpened,
            CHANNEL_CLOSE => {
                self.reason();
                Frame::ChannelClosed
            }
            CONNECTION_CLOSE => {
                self.reason();
                Frame::Other
            }
            BASIC_DELIVER => {
                let _consumer_tag = self.sized(1)?;
                Frame::Deliver(Delivery {
                    tag: u64::from_be_bytes(self.take(8)?.try_into().ok()?),
                    redelivered: self.length(1)? & 1 == 1,
                    route: Route {
                        exchange: self.text()?.into(),
                        routing_key: self.text()?.into(),
                    },
                    ..Delivery::default()
                })
            }
            _ => Frame::Other,
        })
    }

    /// RabbitMQ 3.12 and 3.13 quote a queue's name in Latin-1 when they say why they close.
    fn reason(&mut self) -> Option<()> {
        let _code = self.take(2)?;
        self.text().map(drop)
    }

    fn content_header(&mut self) -> Option<Frame> {
        self.skip(4)?;
        let body_length = self.length(8)?;
        self.properties();
        Some(Frame::ContentHeader { body_length })
    }

    fn properties(&mut self) -> Option<()> {
        let present = self.length(2)?;
        for bit in (2..16).rev().filter(|bit| present >> bit & 1 == 1) {
            match bit {
                HEADERS_BIT => Cursor(self.sized(4)?).table(0)?,
                11 | 12 => self.skip(1)?,
                6 => self.skip(8)?,
                _ => self.text().map(drop)?,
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
            // lapin also rejects deep nesting, so the value is retyped as a byte array.
            b'F' | b'A' => {
                *kind = b'x';
                self.length(4)?
            }
            b'S' | b'x' => self.length(4)?,
            _ => return None,
        };
        self.skip(width)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a body of 5 bytes, with one header and the message id `m\xff`.
    fn header_frame(table: &[u8]) -> Vec<u8> {
        let start = [0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 5, 0x20, 0x80];
        let table = [&(table.len() as u32).to_be_bytes(), table].concat();
        let payload = [&start[..], &table, b"\x02m\xff"].concat();
        let length = (payload.len() as u32).to_be_bytes();
        [&[HEADER_FRAME, 0, 1][..], &length, &payload, &[0xce]].concat()
    }

    #[test]
    fn names_become_utf8_and_values_keep_their_bytes() {
        let mut frame = header_frame(b"\x02\xffaS\0\0\0\x01\xff");
        let length = frame.len();
        assert!(sanitize(&mut frame[..length - 1]).is_none());
        let (header, channel, read) = sanitize(&mut frame).unwrap();
        assert!(matches!(header, Frame::ContentHeader { body_length: 5 }));
        assert_eq!((channel, read), (1, length));
        assert!(frame.ends_with(b"\x02?aS\0\0\0\x01\xff\x02m?\xce"));
    }

    #[test]
    fn the_reason_for_closing_a_channel_or_a_connection_becomes_utf8() {
        for method in [CHANNEL_CLOSE, CONNECTION_CLOSE] {
            let head = [METHOD_FRAME, 0, 1, 0, 0, 0, 13];
            let mut frame = [&head[..], &method, b"\x01\x94\x02q\xe9\0\x32\0\x0a\xce"].concat();
            sanitize(&mut frame).unwrap();
            assert!(frame.ends_with(b"\x01\x94\x02q?\0\x32\0\x0a\xce"));
        }
    }

    #[test]
    fn dropping_headers_leaves_the_other_properties_and_the_next_frame() {
        let mut bytes = [header_frame(b"\x01aV"), b"next".into()].concat();
        let cut = drop_headers(&mut bytes).unwrap();
        bytes.truncate(bytes.len() - cut);
        assert_eq!(bytes, [header_frame(b""), b"next".into()].concat());
    }
}
