//! A relay that lets a full queue's deliveries through at a steady rate, and times their acks.
//!
//! It stands in for a publisher, whose messages would cost the broker most of a core to take in.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep_until};

/// In a frame, the type, channel and length come first, and then a method's class and number.
const HEADER_BYTES: usize = 7;
const METHOD_FRAME: u8 = 1;
const DELIVER: [u8; 4] = [0, 60, 0, 60];
const ACK: [u8; 4] = [0, 60, 0, 80];

/// For one consumer.
#[derive(Clone, Default)]
pub struct Pacer(Arc<Mutex<Times>>);

#[derive(Default)]
struct Times {
    /// When each was due, by its tag. So a message that the prefetch holds back counts as late.
    unacked: BTreeMap<u64, Instant>,
    millis_to_ack: Vec<f64>,
}

impl Pacer {
    /// Returns its address too. It lasts as long as the benchmark.
    pub async fn start(broker: String, rate: f64) -> Result<(Self, String)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (pacer, address) = (Self::default(), listener.local_addr()?.to_string());
        let ours = pacer.clone();
        tokio::spawn(async move {
            while let Ok((worker, _)) = listener.accept().await
                && let Ok(broker) = TcpStream::connect(&broker).await
            {
                let _ = (worker.set_nodelay(true), broker.set_nodelay(true));
                let (worker, broker) = (worker.into_split(), broker.into_split());
                tokio::spawn(ours.clone().pace_deliveries(broker.0, worker.1, rate));
                tokio::spawn(ours.clone().time_acks(worker.0, broker.1));
            }
        });
        Ok((pacer, address))
    }

    fn times(&self) -> MutexGuard<'_, Times> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn acked(&self) -> usize {
        self.times().millis_to_ack.len()
    }

    pub fn millis_to_ack(&self) -> Vec<f64> {
        self.times().millis_to_ack.clone()
    }

    async fn pace_deliveries(
        self,
        from: OwnedReadHalf,
        to: OwnedWriteHalf,
        rate: f64,
    ) -> Result<()> {
        let (mut from, mut to) = (BufReader::new(from), BufWriter::new(to));
        let (mut frame, mut tag, mut first) = (Vec::new(), 0, None);
        loop {
            read_frame(&mut from, &mut frame).await?;
            if arguments(&frame, DELIVER).is_some() {
                let first = *first.get_or_insert_with(Instant::now);
                let due = first + Duration::from_secs_f64(tag as f64 / rate);
                tag += 1;
                self.times().unacked.insert(tag, due);
                if due > Instant::now() {
                    to.flush().await?;
                    sleep_until(due).await;
                }
            }
            to.write_all(&frame).await?;
            if from.buffer().is_empty() {
                to.flush().await?;
            }
        }
    }

    async fn time_acks(self, from: OwnedReadHalf, mut to: OwnedWriteHalf) -> Result<()> {
        // A client's first eight bytes name the protocol, and are no frame.
        let (mut from, mut frame) = (BufReader::new(from), vec![0; 8]);
        from.read_exact(&mut frame).await?;
        loop {
            to.write_all(&frame).await?;
            read_frame(&mut from, &mut frame).await?;
            if let Some((tag, [is_multiple, ..])) =
                arguments(&frame, ACK).and_then(<[u8]>::split_first_chunk)
            {
                let last = u64::from_be_bytes(*tag);
                let first = if *is_multiple == 1 { 0 } else { last };
                let times = &mut *self.times();
                let acked = times.unacked.extract_if(first..=last, |_, _| true);
                (times.millis_to_ack)
                    .extend(acked.map(|(_, due)| due.elapsed().as_secs_f64() * 1e3));
            }
        }
    }
}

async fn read_frame(from: &mut BufReader<OwnedReadHalf>, frame: &mut Vec<u8>) -> Result<()> {
    frame.resize(HEADER_BYTES, 0);
    from.read_exact(frame).await?;
    let length = u32::from_be_bytes(frame[3..].try_into()?) as usize;
    frame.resize(HEADER_BYTES + length + 1, 0);
    from.read_exact(&mut frame[HEADER_BYTES..]).await?;
    Ok(())
}

/// `None` unless the frame is that method.
fn arguments(frame: &[u8], method: [u8; 4]) -> Option<&[u8]> {
    (frame[HEADER_BYTES..].strip_prefix(&method)).filter(|_| frame[0] == METHOD_FRAME)
}
