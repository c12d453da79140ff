//! Connects to a node of the broker.

mod frames;
mod inflow;
mod sanitize;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lapin::Channel;

pub(super) use self::frames::Delivery;
pub(super) use self::inflow::Inflow;

use crate::amqp::error::{ACCESS_REFUSED, NOT_ALLOWED, in_time};
use crate::amqp::{Broker, Error};

/// The delay between attempts on successive nodes, so that an unresponsive node costs little time.
const STAGGER: Duration = Duration::from_millis(300);

/// A connection to one node. It does not reconnect: after any error, its owner opens a new one.
pub struct Connection {
    pub(super) broker: Broker,
    pub(super) inner: lapin::Connection,
    pub(super) inflow: Arc<Inflow>,
    pub(super) spare_channel: tokio::sync::Mutex<Option<Channel>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.inflow.abandon();
    }
}

impl Connection {
    /// Connects to the first node that answers. `role` shows in the broker's list of connections.
    pub async fn open(broker: &Broker, role: &str) -> Result<Self, Error> {
        let access = broker.current_access();
        let mut attempts = FuturesUnordered::new();
        for (node, index) in access.nodes.iter().zip(0..) {
            let connecting = stream::connect(node.clone(), access.tls.clone(), role);
            attempts.push(async move {
                tokio::time::sleep(STAGGER * index).await;
                let address = format!("{}:{}", node.authority.host, node.authority.port);
                (address, in_time(connecting).await)
            });
        }
        let (mut failures, mut refusal) = (Vec::new(), None);
        while let Some((address, outcome)) = attempts.next().await {
            match outcome {
                Ok((inner, inflow)) => {
                    let broker = broker.clone();
                    return Ok(Self {
                        broker,
                        inner,
                        inflow,
                        spare_channel: None.into(),
                    });
                }
                Err(Error::Broker {
                    code: ACCESS_REFUSED | NOT_ALLOWED,
                    message,
                }) if !message.contains("limit") => refusal = Some(Error::Credentials(message)),
                Err(error) if let Some(fault) = certificate_fault(&error.to_string()) => {
                    refusal = Some(Error::Unusable(format!(
                        "no TLS with RabbitMQ at {address}: {fault}"
                    )));
                }
                Err(error) => failures.push(format!("{address} ({error})")),
            }
        }
        Err(refusal.unwrap_or_else(|| Error::Unreachable(failures.join(", "))))
    }

    pub(super) async fn channel(&self) -> Result<Channel, Error> {
        in_time(self.inner.create_channel()).await
    }

    pub(super) async fn confirming_channel(&self) -> Result<Channel, Error> {
        let channel = self.channel().await?;
        in_time(channel.confirm_select(Default::default())).await?;
        Ok(channel)
    }

    pub async fn close(&self) {
        let _ = in_time(self.inner.close(200, "done".into())).await;
    }
}

pub(super) async fn close_channel(channel: &Channel) -> Result<(), Error> {
    in_time(channel.close(200, "done".into())).await
}

/// Explains a certificate that OpenSSL accepts and rustls rejects, from rustls's error text.
fn certificate_fault(error: &str) -> Option<&'static str> {
    if error.contains("CaUsedAsEndEntity") {
        Some(
            "the broker's certificate is marked as a CA, as a self-signed one is by default; reissue it \
             with `-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:HOST`",
        )
    } else if error.contains("UnsupportedCertVersion") {
        Some(
            "the certificate in amqp.cert_file, or the broker's, is of X.509 version 1; reissue it with \
             an extension, as in `openssl x509 -req -extfile <(echo basicConstraints=CA:FALSE)`",
        )
    } else {
        None
    }
}
