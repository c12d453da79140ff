//! Wraps lapin's socket, to sanitize frames and to stop reading while too many deliveries wait.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant, SystemTime};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::tcp::{AMQPUriTcpExt, AsyncTcpStream, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};

use super::sanitize::{Frame, drop_headers, sanitize};
use crate::amqp::error::DEADLINE;

const READ_BYTES: usize = 64 * 1024;
/// lapin buffers deliveries without limit, so reading stops while it has more than this.
const MAX_UNTAKEN_BYTES: usize = 512 * 1024;

/// The backpressure state and the broker's version, shared by the stream and the `Connection`.
#[derive(Default)]
pub struct Inflow(Mutex<State>);

#[derive(Default)]
struct State {
    broker_version: String,
    /// The size of each delivery that has begun to arrive and has not been taken from lapin.
    untaken: VecDeque<usize>,
    untaken_bytes: usize,
    reader: Option<Waker>,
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

    fn note_read(&self) -> io::Result<()> {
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

    /// Call this for each delivery taken from lapin, or reading stalls. The delivery counts against
    /// `MAX_UNTAKEN_BYTES` until the guard is dropped.
    pub fn take_delivery(&self) -> DeliveryGuard<'_> {
        DeliveryGuard(self)
    }

    /// Makes a paused read fail instead of waiting, since no more deliveries will be taken.
    pub fn abandon(&self) {
        let mut state = self.state();
        state.is_abandoned = true;
        state.wake_reader();
    }

    fn poll_room(&self, cx: &Context) -> Poll<io::Result<()>> {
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

pub struct DeliveryGuard<'a>(&'a Inflow);

impl Drop for DeliveryGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.untaken_bytes -= state.untaken.pop_front().unwrap_or(0);
        if state.has_room() {
            state.wake_reader();
        }
    }
}

impl State {
    fn wake_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    /// The last delivery does not count, since it cannot be taken before all of it is read.
    fn has_room(&self) -> bool {
        self.untaken_bytes - self.untaken.back().unwrap_or(&0) <= MAX_UNTAKEN_BYTES
    }
}

struct FrameStream<S> {
    stream: S,
    inflow: Arc<Inflow>,
    /// lapin drops the connection for a longer frame. Zero is no limit.
    frame_max: usize,
    /// The next content header belongs to a delivery, and not to a returned message.
    is_in_delivery: bool,
    buffer: Vec<u8>,
    /// `buffer[taken..clean]` is ready for lapin; `buffer[clean..filled]` is an unfinished frame.
    taken: usize,
    clean: usize,
    filled: usize,
}

impl<S> FrameStream<S> {
    pub fn new(stream: S, inflow: Arc<Inflow>) -> Self {
        Self {
            stream,
            inflow,
            frame_max: 0,
            is_in_delivery: false,
            buffer: Vec::new(),
            taken: 0,
            clean: 0,
            filled: 0,
        }
    }

    fn sanitize_new_frames(&mut self) {
        let mut state = self.inflow.state();
        while let Some(rest) = self.buffer.get_mut(self.clean..self.filled)
            && let Some((frame, mut length)) = sanitize(rest)
        {
            if (1..length).contains(&self.frame_max) {
                let cut = drop_headers(rest).unwrap_or(0);
                self.filled -= cut;
                length -= cut;
            }
            self.clean += length;
            match frame {
                Frame::Greeting { version } => state.broker_version = version,
                Frame::Tuning { frame_max } => self.frame_max = frame_max,
                Frame::Delivery => self.is_in_delivery = true,
                Frame::ContentHeader { body_length } if self.is_in_delivery => {
                    self.is_in_delivery = false;
                    state.untaken.push_back(length + body_length);
                    state.untaken_bytes += length + body_length;
                }
                _ => {}
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while this.taken >= this.filled.min(this.clean) {
            ready!(this.inflow.poll_room(cx))?;
            this.buffer.copy_within(this.taken..this.filled, 0);
            this.filled -= this.taken;
            this.clean -= this.taken;
            this.taken = 0;
            if this.buffer.len() < this.filled + READ_BYTES {
                this.buffer.resize(this.filled + READ_BYTES, 0);
            }
            match ready!(Pin::new(&mut this.stream).poll_read(cx, &mut this.buffer[this.filled..]))?
            {
                0 => return Poll::Ready(Ok(0)),
                count => this.filled += count,
            }
            this.inflow.note_read()?;
            this.sanitize_new_frames();
        }
        let count = out.len().min(this.filled.min(this.clean) - this.taken);
        out[..count].copy_from_slice(&this.buffer[this.taken..][..count]);
        this.taken += count;
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FrameStream<S> {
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

/// Puts a `FrameStream` between the socket and lapin, which takes a stream only from a reactor.
pub async fn connect(
    node: AMQPUri,
    tls: OwnedTLSConfig,
    role: &str,
) -> lapin::Result<(Connection, Arc<Inflow>)> {
    let inflow = Arc::new(Inflow::default());
    let shared = inflow.clone();
    let name = format!("{} {role}", env!("CARGO_PKG_NAME"));
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    let reactor = FrameReactor(Tokio::current());
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), reactor));
    let plain = Runtime::tokio_current();
    // Needs its own timeout: it runs on lapin's thread, which the caller's timeout does not stop.
    let open = async move |node: AMQPUri, _| {
        let connecting = node.connect_with_config_async(tls.as_ref(), &plain);
        let stream = tokio::select! {
            stream = connecting => stream?,
            _ = plain.sleep(DEADLINE) => Err(io::Error::from(io::ErrorKind::TimedOut))?,
        };
        let stream = FrameStream::new(stream, shared.clone());
        Ok(AsyncTcpStream::Plain(stream))
    };
    let connection = Connection::connector(node, runtime, open, properties).await?;
    Ok((connection, inflow))
}

/// Tokio's reactor with another stream type.
#[derive(Clone, Debug)]
struct FrameReactor(Tokio);

impl Reactor for FrameReactor {
    type TcpStream = FrameStream<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        let connecting = self.0.tcp_connect_addr(address);
        async {
            let stream = AsyncTcpStream::Plain(connecting.await?);
            Ok(FrameStream::new(stream, Arc::default()))
        }
    }
}
