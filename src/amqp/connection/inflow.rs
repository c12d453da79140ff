//! What has come from the broker and waits to be taken. Reading stops while that is too much.

use std::collections::VecDeque;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use super::frames::Delivery;

const MAX_WAITING_BYTES: usize = 512 * 1024;

/// Shared by the thread that reads the socket and the task that consumes.
#[derive(Default)]
pub struct Inflow(Mutex<State>);

#[derive(Default)]
struct State {
    broker_version: String,
    waiting: VecDeque<Delivery>,
    waiting_bytes: usize,
    /// The last delivery that was taken counts until the next is asked for, since it may take a
    /// while to find room for it.
    taken_bytes: usize,
    /// A further delivery has begun to arrive.
    is_arriving: bool,
    reader: Option<Waker>,
    consumer: Option<Waker>,
    is_abandoned: bool,
    last_read: Option<SystemTime>,
    max_silence: Option<Duration>,
}

impl Inflow {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn broker_version(&self) -> String {
        self.state().broker_version.clone()
    }

    pub(super) fn set_broker_version(&self, version: String) {
        self.state().broker_version = version;
    }

    /// When bytes last came from the broker. Unlike the present, that is a time at which the
    /// connection still had its messages, even if this process has been frozen since.
    pub fn last_read(&self) -> SystemTime {
        self.state().last_read.unwrap_or_else(SystemTime::now)
    }

    /// The broker drops a connection after two heartbeat intervals of silence, and gives its messages
    /// to another. So what arrives after nearly that long may be old, and is not taken.
    pub fn end_after_silence(&self, heartbeat_seconds: u16) {
        let limit = Duration::from_secs(heartbeat_seconds.into()).mul_f32(1.8);
        self.state().max_silence = Some(limit).filter(|limit| !limit.is_zero());
    }

    pub(super) fn note_read(&self) -> io::Result<()> {
        let (mut state, now) = (self.state(), SystemTime::now());
        let silence = state
            .last_read
            .and_then(|last| now.duration_since(last).ok());
        if state.max_silence.is_some() && silence > state.max_silence {
            let why = "it was silent for too long, or this process was paused";
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, why));
        }
        state.last_read = Some(now);
        Ok(())
    }

    /// Takes all deliveries of one read, so that the consumer is woken once for them.
    pub(super) fn add(&self, deliveries: impl Iterator<Item = Delivery>, is_arriving: bool) {
        let mut state = self.state();
        state.is_arriving = is_arriving;
        for delivery in deliveries {
            state.waiting_bytes += delivery.size();
            state.waiting.push_back(delivery);
        }
        if !state.waiting.is_empty() {
            wake(&mut state.consumer);
        }
    }

    /// A connection has one consumer at a time, so the deliveries of another channel are left over
    /// from an earlier one. They are dropped, and go back to their queue when that channel closes.
    pub fn poll_take(&self, channel: u16, cx: &Context) -> Poll<Delivery> {
        let mut state = self.state();
        let mut taken = None;
        while taken.is_none()
            && let Some(delivery) = state.waiting.pop_front()
        {
            state.waiting_bytes -= delivery.size();
            taken = Some(delivery).filter(|delivery| delivery.channel == channel);
        }
        state.taken_bytes = taken.as_ref().map_or(0, Delivery::size);
        if state.has_room() {
            wake(&mut state.reader);
        }
        let Some(delivery) = taken else {
            state.consumer = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(delivery)
    }

    /// Makes a paused read fail instead of waiting, since no more deliveries will be taken.
    pub fn abandon(&self) {
        let mut state = self.state();
        state.is_abandoned = true;
        wake(&mut state.reader);
    }

    pub(super) fn poll_room(&self, cx: &Context) -> Poll<io::Result<()>> {
        let mut state = self.state();
        if state.has_room() {
            return Poll::Ready(Ok(()));
        } else if state.is_abandoned {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        state.reader = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl State {
    /// The newest delivery does not count until another begins, so that an answer behind it is read.
    fn has_room(&self) -> bool {
        let newest = if self.is_arriving {
            0
        } else {
            self.waiting.back().map_or(self.taken_bytes, Delivery::size)
        };
        self.waiting_bytes + self.taken_bytes - newest <= MAX_WAITING_BYTES
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delivery(channel: u16, tag: u64, bytes: usize) -> Delivery {
        Delivery {
            channel,
            tag,
            body: vec![0; bytes],
            ..Delivery::default()
        }
    }

    #[test]
    fn reading_stops_behind_a_large_delivery_only_when_another_begins() {
        let (inflow, cx) = (Inflow::default(), Context::from_waker(Waker::noop()));
        inflow.add([delivery(1, 1, 2 * MAX_WAITING_BYTES)].into_iter(), false);
        assert!(inflow.poll_room(&cx).is_ready());
        inflow.add(std::iter::empty(), true);
        assert!(inflow.poll_room(&cx).is_pending());
        assert!(inflow.poll_take(1, &cx).is_ready());
        assert!(inflow.poll_room(&cx).is_pending());
        assert!(inflow.poll_take(1, &cx).is_pending());
        assert!(inflow.poll_room(&cx).is_ready());
    }

    #[test]
    fn a_consumer_never_gets_an_earlier_channels_delivery() {
        let (inflow, cx) = (Inflow::default(), Context::from_waker(Waker::noop()));
        inflow.add([delivery(1, 7, 0), delivery(2, 1, 0)].into_iter(), false);
        assert_eq!(
            inflow.poll_take(2, &cx).map(|taken| taken.tag),
            Poll::Ready(1)
        );
        assert!(inflow.poll_take(2, &cx).is_pending());
    }
}
