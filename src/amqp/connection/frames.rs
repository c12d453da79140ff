//! Takes the deliveries out of the broker's frames, and leaves the other frames to lapin.
//!
//! lapin would buffer deliveries without limit, and spends more on each than it takes to decode it.

use std::collections::BTreeSet;
use std::io;

use super::sanitize::{Frame, content_properties, drop_headers, payload, sanitize};
use crate::amqp::message::Route;

#[derive(Default)]
pub struct Delivery {
    pub channel: u16,
    /// It increases with each delivery on a channel.
    pub tag: u64,
    pub redelivered: bool,
    pub route: Route,
    /// In wire format.
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl Delivery {
    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + self.properties.len() + self.body.len()
    }
}

/// The owner empties the public fields.
#[derive(Default)]
pub struct Splitter {
    pub for_lapin: Vec<u8>,
    pub deliveries: Vec<Delivery>,
    pub broker_version: Option<String>,
    /// Zero is no limit.
    frame_max: usize,
    /// The broker still sends what was under way on these, but has already taken it back.
    closed_channels: BTreeSet<u16>,
    /// A delivery that is not whole yet, and the length of its body once that is known.
    arriving: Option<(Delivery, Option<usize>)>,
}

impl Splitter {
    /// Sorts the whole frames that `bytes` start with, and returns their length.
    pub fn split(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut start = 0;
        while let Some((frame, channel, length)) = sanitize(&mut bytes[start..]) {
            self.sort(frame, channel, &mut bytes[start..start + length])?;
            start += length;
        }
        Ok(start)
    }

    pub fn is_in_delivery(&self) -> bool {
        self.arriving.is_some()
    }

    fn sort(&mut self, frame: Frame, channel: u16, mut bytes: &mut [u8]) -> io::Result<()> {
        if (1..bytes.len()).contains(&self.frame_max) {
            let length = bytes.len() - drop_headers(bytes).unwrap_or(0);
            bytes = &mut bytes[..length];
        }
        let arriving = self.arriving.as_mut();
        match (frame, arriving.filter(|(of, _)| of.channel == channel)) {
            (Frame::Deliver(delivery), _) => {
                self.arriving = Some((
                    Delivery {
                        channel,
                        ..delivery
                    },
                    None,
                ));
            }
            (Frame::ContentHeader { body_length }, Some((delivery, length @ None))) => {
                *length = Some(body_length);
                delivery.properties = content_properties(bytes).into();
                // The spool appends the properties, which must not move a large body.
                let room = body_length.saturating_add(delivery.properties.len());
                delivery.body.try_reserve_exact(room)?;
            }
            (Frame::Body, Some((delivery, Some(_)))) => delivery.body.extend(payload(bytes)),
            (frame, _) => {
                match frame {
                    Frame::Greeting { version } => self.broker_version = Some(version),
                    Frame::Tuning { frame_max } => self.frame_max = frame_max,
                    Frame::ChannelOpened => _ = self.closed_channels.remove(&channel),
                    Frame::ChannelClosed => _ = self.closed_channels.insert(channel),
                    _ => {}
                }
                self.for_lapin.extend_from_slice(bytes);
            }
        }
        let whole = self.arriving.take_if(|(delivery, length)| {
            length.is_some_and(|length| delivery.body.len() >= length)
        });
        if let Some((delivery, _)) = whole
            && !self.closed_channels.contains(&channel)
        {
            self.deliveries.push(delivery);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, channel: u8, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&[kind, 0, channel][..], &length, payload, &[0xce]].concat()
    }

    fn deliver(tag: u8) -> Vec<u8> {
        let start = [0, 60, 0, 60, 1, b'c', 0, 0, 0, 0, 0, 0, 0, tag, tag % 2];
        frame(1, 1, &[&start[..], b"\x01e\x02k\xff"].concat())
    }

    fn header(channel: u8, length: u8) -> Vec<u8> {
        frame(
            2,
            channel,
            &[0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, length, 0, 0],
        )
    }

    #[test]
    fn deliveries_and_other_frames_part_wherever_the_reads_end() {
        let heartbeat = frame(8, 0, b"");
        let returned = [
            frame(1, 2, &[0, 60, 0, 50]),
            header(2, 1),
            frame(3, 2, b"r"),
        ]
        .concat();
        let bytes = [
            deliver(1),
            header(1, 5),
            frame(3, 1, b"ab"),
            heartbeat.clone(),
            returned.clone(),
            frame(3, 1, b"cde"),
            deliver(2),
            header(1, 0),
        ]
        .concat();
        for read_length in 1..=bytes.len() {
            let (mut splitter, mut buffer) = (Splitter::default(), Vec::new());
            for read in bytes.chunks(read_length) {
                buffer.extend(read);
                let length = splitter.split(&mut buffer).unwrap();
                buffer.drain(..length);
            }
            assert_eq!(splitter.for_lapin, [&heartbeat[..], &returned].concat());
            let [first, second] = &splitter.deliveries[..] else {
                panic!("two deliveries were sent");
            };
            assert_eq!((first.channel, first.tag, first.redelivered), (1, 1, true));
            assert_eq!(
                (&*first.body, &*first.properties),
                (&b"abcde"[..], &[0, 0][..])
            );
            assert_eq!(first.route.exchange.as_str(), "e");
            assert_eq!(first.route.routing_key.as_str(), "k?");
            assert_eq!(
                (second.tag, second.redelivered, second.body.len()),
                (2, false, 0)
            );
        }
    }

    #[test]
    fn a_closed_channel_has_no_deliveries_until_it_is_opened_again() {
        let (close, open) = (frame(1, 1, &[0, 20, 0, 40]), frame(1, 1, &[0, 20, 0, 11]));
        let empty = |tag| [deliver(tag), header(1, 0)].concat();
        let mut splitter = Splitter::default();
        splitter
            .split(&mut [empty(1), close, empty(2), open, empty(3)].concat())
            .unwrap();
        assert!(
            splitter
                .deliveries
                .iter()
                .map(|delivery| delivery.tag)
                .eq([1, 3])
        );
    }

    #[test]
    fn another_protocol_reaches_lapin_at_once() {
        let (mut splitter, mut answer) = (Splitter::default(), *b"HTTP/1.1 400 Bad Request");
        assert_eq!(splitter.split(&mut answer).unwrap(), answer.len());
        assert_eq!(splitter.for_lapin, answer);
    }
}
