//! Wraps lapin's socket, to take the deliveries out of what it reads.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::tcp::{AMQPUriTcpExt, AsyncTcpStream, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};

use super::frames::Splitter;
use super::inflow::Inflow;
use crate::amqp::error::DEADLINE;

const READ_BYTES: usize = 64 * 1024;
const HEARTBEAT_FRAME: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xce];

struct FrameStream<S> {
    stream: S,
    inflow: Arc<Inflow>,
    splitter: Splitter,
    /// `buffer[..filled]` is an unfinished frame.
    buffer: Vec<u8>,
    filled: usize,
    /// lapin writes only once a read has to wait, so each read is followed by one that does.
    must_yield: bool,
}

impl<S> FrameStream<S> {
    pub fn new(stream: S, inflow: Arc<Inflow>) -> Self {
        Self {
            stream,
            inflow,
            splitter: Splitter::default(),
            buffer: Vec::new(),
            filled: 0,
            must_yield: false,
        }
    }

    fn split_new_frames(&mut self) -> io::Result<()> {
        let splitter = &mut self.splitter;
        let length = splitter.split(&mut self.buffer[..self.filled])?;
        self.buffer.copy_within(length..self.filled, 0);
        self.filled -= length;
        if let Some(version) = splitter.broker_version.take() {
            self.inflow.set_broker_version(version);
        }
        let is_arriving = splitter.is_in_delivery();
        // A broker that is delivering sends no heartbeats, and lapin would take it for silent.
        if is_arriving || !splitter.deliveries.is_empty() {
            splitter.for_lapin.extend(HEARTBEAT_FRAME);
        }
        self.inflow.add(splitter.deliveries.drain(..), is_arriving);
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while this.splitter.for_lapin.is_empty() {
            if std::mem::take(&mut this.must_yield) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            ready!(this.inflow.poll_room(cx))?;
            if this.buffer.len() < this.filled + READ_BYTES {
                this.buffer.resize(this.filled + READ_BYTES, 0);
            }
            let room = &mut this.buffer[this.filled..][..READ_BYTES];
            match ready!(Pin::new(&mut this.stream).poll_read(cx, room))? {
                0 => return Poll::Ready(Ok(0)),
                count => this.filled += count,
            }
            this.must_yield = true;
            this.inflow.note_read()?;
            this.split_new_frames()?;
        }
        let frames = &mut this.splitter.for_lapin;
        let count = out.len().min(frames.len());
        out[..count].copy_from_slice(&frames[..count]);
        frames.drain(..count);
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
