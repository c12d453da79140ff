//! Puts a `FrameStream` between the socket and lapin, which takes a stream only from a reactor.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::tcp::{AMQPUriTcpExt, AsyncTcpStream, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};

use super::stream::{FrameStream, Inflow};
use crate::amqp::error::DEADLINE;

pub async fn connect(
    node: AMQPUri,
    tls: OwnedTLSConfig,
    role: &str,
) -> lapin::Result<(Connection, Arc<Inflow>)> {
    let inflow = Arc::new(Inflow::default());
    let shared = inflow.clone();
    let name = format!("{} {role}", env!("CARGO_PKG_NAME"));
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    let runtime = Runtime::new(RuntimeParts::new(
        Tokio::current(),
        FrameReactor(Tokio::current()),
    ));
    let plain = Runtime::tokio_current();
    // Needs its own timeout: it runs on lapin's thread, which the caller's timeout does not stop.
    let open = async move |node: AMQPUri, _| {
        let connecting = node.connect_with_config_async(tls.as_ref(), &plain);
        let stream = tokio::select! {
            stream = connecting => stream?,
            _ = plain.sleep(DEADLINE) => Err(io::Error::from(io::ErrorKind::TimedOut))?,
        };
        Ok(AsyncTcpStream::Plain(FrameStream::new(
            stream,
            shared.clone(),
        )))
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
            Ok(FrameStream::new(
                AsyncTcpStream::Plain(connecting.await?),
                Arc::default(),
            ))
        }
    }
}
