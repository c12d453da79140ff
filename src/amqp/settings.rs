//! The `amqp.*` settings.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::ShortString;
use lapin::uri::{AMQPScheme, AMQPUri};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::config;

/// A silent connection is given up after two missed beats, which keeps readiness within 15 s.
const HEARTBEAT_SECONDS: u16 = 5;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AmqpSettings {
    #[serde(deserialize_with = "config::joined")]
    url: Option<SecretString>,
    #[serde(deserialize_with = "config::optional")]
    url_file: Option<PathBuf>,
    #[serde(deserialize_with = "config::optional")]
    queue: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    dead_queue: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    queue_type: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    exchange: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    routing_key: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "config::optional")]
    cert_file: Option<PathBuf>,
    #[serde(deserialize_with = "config::optional")]
    key_file: Option<PathBuf>,
}

/// The settings, checked.
#[derive(Clone)]
pub struct Broker {
    pub(super) nodes: Vec<AMQPUri>,
    pub(super) tls: OwnedTLSConfig,
    pub(super) queue: ShortString,
    pub(super) dead_queue: ShortString,
    pub(super) quorum: bool,
    /// An exchange and a routing key.
    pub(super) binding: Option<(ShortString, ShortString)>,
}

impl AmqpSettings {
    pub fn check(self) -> anyhow::Result<Broker> {
        let urls = config::secret("amqp.url", self.url.as_ref(), self.url_file.as_ref())?;
        let urls = urls.unwrap_or_else(|| "amqp://guest:guest@127.0.0.1:5672/%2f".into());
        let nodes: Vec<_> = split_urls(urls.expose_secret())
            .map(parse_url)
            .collect::<Result<_, _>>()?;
        let tls = self.tls()?;
        ensure!(
            tls.cert_chain.is_none() && tls.identity.is_none()
                || nodes.iter().all(|node| node.scheme == AMQPScheme::AMQPS),
            "amqp.ca_file and amqp.cert_file need an amqps:// URL"
        );

        let queue = self.queue.unwrap_or("companies".into());
        let dead_queue = self.dead_queue.unwrap_or(format!("{queue}.dead"));
        ensure!(
            queue != dead_queue,
            "amqp.queue and amqp.dead_queue must differ"
        );
        let quorum = match self.queue_type.as_deref() {
            None | Some("classic") => false,
            Some("quorum") => true,
            Some(other) => bail!("amqp.queue_type must be classic or quorum, not {other:?}"),
        };
        let binding = match (self.exchange, self.routing_key) {
            (None, None) => None,
            (None, Some(_)) => bail!("amqp.routing_key needs amqp.exchange"),
            (Some(exchange), key) => Some((
                name("amqp.exchange", exchange)?,
                name("amqp.routing_key", key.unwrap_or(queue.clone()))?,
            )),
        };
        Ok(Broker {
            nodes,
            tls,
            queue: name("amqp.queue", queue)?,
            dead_queue: name("amqp.dead_queue", dead_queue)?,
            quorum,
            binding,
        })
    }

    fn tls(&self) -> anyhow::Result<OwnedTLSConfig> {
        let pem = |key: &'static str, path: &PathBuf| {
            let text = config::read_text(path).context(key)?;
            ensure!(text.contains("-----BEGIN "), "{key} is not a PEM file");
            Ok(text)
        };
        let identity = match (&self.cert_file, &self.key_file) {
            (None, None) => None,
            (Some(cert), Some(key)) => Some(OwnedIdentity::PKCS8 {
                pem: pem("amqp.cert_file", cert)?.into(),
                key: pem("amqp.key_file", key)?.into(),
            }),
            _ => bail!("set amqp.cert_file and amqp.key_file together"),
        };
        let cert_chain = self.ca_file.as_ref().map(|path| pem("amqp.ca_file", path));
        Ok(OwnedTLSConfig {
            identity,
            cert_chain: cert_chain.transpose()?,
        })
    }
}

fn name(key: &str, name: String) -> anyhow::Result<ShortString> {
    ShortString::try_new(name).map_err(|_| anyhow!("{key} must be at most 255 bytes"))
}

/// Splits only before a scheme, because a password may hold a comma.
fn split_urls(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    let starts_url = |at: &usize| {
        ["amqp://", "amqps://"]
            .iter()
            .any(|s| text[*at..].starts_with(s))
    };
    let starts = text
        .match_indices(is_separator)
        .map(|(at, found)| at + found.len());
    let mut rest = 0;
    starts
        .filter(starts_url)
        .chain([text.len()])
        .map(move |end| text[std::mem::replace(&mut rest, end)..end].trim_matches(is_separator))
}

fn parse_url(url: &str) -> anyhow::Result<AMQPUri> {
    let hint = "write amqp://user:password@host:port/vhost, with each part percent-encoded";
    let mut uri: AMQPUri = (url.parse()).map_err(|_| anyhow!("amqp.url does not parse; {hint}"))?;
    // A bare / or ? in a password would turn its start into the host, and so into the logs.
    let after_host = url
        .split_once("://")
        .and_then(|(_, rest)| rest.split_once(['/', '?']));
    ensure!(
        !after_host.is_some_and(|(_, path)| path.contains('@')),
        "amqp.url has an @ after the host; {hint}"
    );
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    // A smaller frame could not hold every message's headers.
    uri.query.frame_max = None;
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    Ok(uri)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_split_at_schemes_and_default_to_the_root_vhost() {
        let urls = "amqp://u:a,b@one/, amqps://two\namqp://[::1]:1/v";
        let nodes: Vec<_> = split_urls(urls)
            .map(|url| parse_url(url).unwrap())
            .collect();
        let vhosts: Vec<_> = nodes.iter().map(|node| node.vhost.as_str()).collect();
        assert_eq!(vhosts, ["/", "/", "v"]);
        assert_eq!(nodes[0].authority.userinfo.password, "a,b");
    }
}
