//! Publishes a window of messages and awaits its confirms, while the next window is read.

use std::num::NonZeroU32;
use std::sync::Once;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::reader::EncodedRecord;
use crate::amqp::{self, Broker, Outgoing, Publisher, Queue, WINDOW_BYTES};

/// The most messages that are sent before their confirms are awaited.
const WINDOW: u32 = 1000;
/// With a rate limit, windows shrink so that about this many are sent each second.
const WINDOWS_A_SECOND: u32 = 20;

/// Collects the reading thread's messages into windows, and hands each to the publisher.
pub struct Windows {
    full: mpsc::Sender<Vec<Outgoing>>,
    size: usize,
    current: Vec<Outgoing>,
    bytes: usize,
}

impl Windows {
    /// Blocks while the broker is behind.
    pub fn push(&mut self, message: EncodedRecord) -> anyhow::Result<()> {
        self.bytes += message.body.len();
        self.current
            .push(Outgoing::json(message.body, message.is_canonical));
        if self.current.len() == self.size || self.bytes >= WINDOW_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        self.bytes = 0;
        Ok(self.full.blocking_send(std::mem::take(&mut self.current))?)
    }
}

/// Runs `read` on its own thread, and returns the number of confirmed messages with its result.
/// Calls `on_blocked` once if the broker blocks publishing. Stops at the first window that fails,
/// without retrying.
pub async fn publish<T: Send + 'static>(
    broker: &Broker,
    rate: Option<NonZeroU32>,
    read: impl FnOnce(&mut Windows) -> anyhow::Result<T> + Send + 'static,
    on_blocked: impl Fn(amqp::Error),
) -> anyhow::Result<(usize, T)> {
    let mut publisher = Publisher::open(broker, Queue::Work).await?;
    let mut pace = Pace::new(rate);
    let (full, mut waiting) = mpsc::channel(1);
    let mut windows = Windows {
        full,
        size: pace.window as usize,
        current: Vec::new(),
        bytes: 0,
    };
    let reading = tokio::task::spawn_blocking(move || {
        let outcome = read(&mut windows)?;
        windows.flush().map(|()| outcome)
    });

    let (mut published, told) = (0, Once::new());
    while let Some(window) = waiting.recv().await {
        pace.wait().await;
        let results = publisher.publish(&window, |why| told.call_once(|| on_blocked(why)));
        let results = results.await;
        published += results.iter().flatten().count();
        (results.into_iter().collect::<Result<(), _>>()).with_context(|| {
            format!("stopped after {published} confirmed records; publishing again is safe")
        })?;
    }
    publisher.close().await;
    Ok((published, reading.await??))
}

/// Spaces windows to keep to the rate. It does not catch up after a stall, to avoid a burst.
struct Pace {
    window: u32,
    gap: Duration,
    next: Option<Instant>,
}

impl Pace {
    fn new(rate: Option<NonZeroU32>) -> Self {
        let rate = rate.map(NonZeroU32::get);
        let window = rate.map_or(WINDOW, |rate| (rate / WINDOWS_A_SECOND).clamp(1, WINDOW));
        Self {
            window,
            gap: rate.map_or(Duration::ZERO, |rate| {
                Duration::from_secs(1) / (rate / window)
            }),
            next: None,
        }
    }

    async fn wait(&mut self) {
        if let Some(next) = self.next.filter(|next| *next > Instant::now()) {
            sleep_until(next).await;
        }
        self.next = Some(Instant::now() + self.gap);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_second_holds_more_than_the_rate_even_after_a_stall() {
        for rate in [1, 7, 59, 1000, 12_345, 100_000] {
            let mut pace = Pace::new(NonZeroU32::new(rate));
            pace.wait().await;
            tokio::time::advance(Duration::from_secs(60)).await;
            let (end, mut sent) = (Instant::now() + Duration::from_secs(1), 0);
            pace.wait().await;
            while Instant::now() < end {
                sent += pace.window;
                pace.wait().await;
            }
            assert!((rate * 9 / 10..=rate).contains(&sent), "{sent} of {rate}");
        }
    }
}
