//! The `amqp.*` settings.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::ShortString;
use lapin::uri::{AMQPScheme, AMQPUri};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use crate::finding::Finding;
use crate::setting_types;

/// A connection is closed after two missed heartbeats, so readiness shows a loss within 15 s.
const HEARTBEAT_SECONDS: u16 = 5;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AmqpSettings {
    /// One URL for each node, separated by commas.
    #[serde(deserialize_with = "setting_types::joined")]
    url: Option<SecretString>,
    /// A file that holds `url`. Set only one of the two.
    #[serde(deserialize_with = "setting_types::optional")]
    url_file: Option<PathBuf>,
    /// The work queue of the default input.
    #[serde(deserialize_with = "setting_types::optional")]
    queue: Option<String>,
    /// The dead queue of the default input. By default, the work queue's name plus `.dead`.
    #[serde(deserialize_with = "setting_types::optional")]
    dead_queue: Option<String>,
    /// How a missing work queue is declared: `classic` or `quorum`.
    #[serde(deserialize_with = "setting_types::optional")]
    queue_type: Option<String>,
    /// An existing exchange to bind the queue to.
    #[serde(deserialize_with = "setting_types::optional")]
    exchange: Option<String>,
    /// The keys that bind the queue to `exchange`. By default, the queue's name.
    #[serde(deserialize_with = "setting_types::list")]
    routing_keys: Vec<String>,
    /// The URL of RabbitMQ's management API, used to read unacked counts and policies.
    management_url: Option<SecretString>,
    /// A file that holds `management_url`. Set only one of the two.
    #[serde(deserialize_with = "setting_types::optional")]
    management_url_file: Option<PathBuf>,
    /// A CA to trust beside the system's, in PEM.
    #[serde(deserialize_with = "setting_types::optional")]
    ca_file: Option<PathBuf>,
    /// A client certificate, in PEM.
    #[serde(deserialize_with = "setting_types::optional")]
    cert_file: Option<PathBuf>,
    /// The private key for `cert_file`, in PEM.
    #[serde(deserialize_with = "setting_types::optional")]
    key_file: Option<PathBuf>,
}

/// The validated connection settings, and the queues of one input. It holds no connection.
#[derive(Clone)]
pub struct Broker {
    settings: Arc<AmqpSettings>,
    /// The values read at start. New connections use `current_access`.
    pub(super) access: Access,
    pub(super) queue: ShortString,
    pub(super) dead_queue: ShortString,
    pub(super) lock_queue: ShortString,
    pub(super) quorum: bool,
    /// An exchange and the routing keys.
    pub(super) binding: Option<(ShortString, Vec<ShortString>)>,
}

/// The URLs and certificates. They can come from files that are replaced while the process runs.
#[derive(Clone)]
pub(super) struct Access {
    pub nodes: Vec<AMQPUri>,
    pub tls: OwnedTLSConfig,
    pub management: Option<Url>,
}

impl Broker {
    /// Rereads the files, to pick up rotated secrets. If any is missing, invalid or a pipe, returns
    /// the values read at start.
    pub(super) fn current_access(&self) -> Access {
        let settings = &self.settings;
        let files = [
            &settings.url_file,
            &settings.management_url_file,
            &settings.ca_file,
            &settings.cert_file,
            &settings.key_file,
        ];
        let can_reread = files.into_iter().flatten().all(|path| path.is_file());
        if can_reread && let Ok(access) = settings.access() {
            return access;
        }
        self.access.clone()
    }

    /// The same broker with another work queue. `section` prefixes setting names in errors.
    pub fn for_queue(
        &self,
        section: &str,
        queue: String,
        exchange: Option<String>,
        keys: Vec<String>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            binding: binding(section, &queue, exchange, keys)?,
            dead_queue: name(
                &format!("{section}.queue, with .dead,"),
                format!("{queue}.dead"),
            )?,
            lock_queue: name(
                &format!("{section}.queue, with .lock,"),
                format!("{queue}.lock"),
            )?,
            queue: name(&format!("{section}.queue"), queue)?,
            ..self.clone()
        })
    }

    /// Warns of a comma in the queue's name: it is legal, but probably meant as a list.
    pub fn diagnose_names(&self) -> Option<Finding> {
        let name = self.queue.as_str();
        let detail = format!("{name:?} is taken for one queue, comma and all");
        let remedy = "give each further queue an input: inputs.NAME.queue";
        name.contains(',')
            .then(|| Finding::warn("names", detail, remedy))
    }
}

fn binding(
    section: &str,
    queue: &str,
    exchange: Option<String>,
    mut keys: Vec<String>,
) -> anyhow::Result<Option<(ShortString, Vec<ShortString>)>> {
    let Some(exchange) = exchange else {
        ensure!(keys.is_empty(), "a routing key needs {section}.exchange");
        return Ok(None);
    };
    if keys.is_empty() {
        keys.push(queue.into());
    }
    let keys = keys
        .into_iter()
        .map(|key| name(&format!("{section}.routing_keys"), key));
    let exchange = name(&format!("{section}.exchange"), exchange)?;
    Ok(Some((exchange, keys.collect::<Result<_, _>>()?)))
}

impl AmqpSettings {
    pub fn validate(self) -> anyhow::Result<Broker> {
        let queue = self.queue.clone().unwrap_or("companies".into());
        let dead_queue = self.dead_queue.clone().unwrap_or(format!("{queue}.dead"));
        ensure!(
            queue != dead_queue,
            "amqp.queue and amqp.dead_queue must differ"
        );
        let quorum = match self.queue_type.as_deref() {
            None | Some("classic") => false,
            Some("quorum") => true,
            Some(other) => bail!("amqp.queue_type must be classic or quorum, not {other:?}"),
        };
        let keys = self.routing_keys.clone();
        Ok(Broker {
            access: self.access()?,
            queue: name("amqp.queue", queue.clone())?,
            dead_queue: name("amqp.dead_queue", dead_queue)?,
            lock_queue: name("amqp.queue, with .lock,", format!("{queue}.lock"))?,
            quorum,
            binding: binding("amqp", &queue, self.exchange.clone(), keys)?,
            settings: Arc::new(self),
        })
    }

    fn access(&self) -> anyhow::Result<Access> {
        let urls = setting_types::secret("amqp.url", self.url.as_ref(), self.url_file.as_ref())?;
        let urls = urls.unwrap_or_else(|| "amqp://guest:guest@127.0.0.1:5672/%2f".into());
        let nodes: Vec<_> = split_urls(urls.expose_secret())
            .into_iter()
            .map(parse_url)
            .collect::<Result<_, _>>()?;
        let (inline, file) = (&self.management_url, &self.management_url_file);
        let management =
            setting_types::secret("amqp.management_url", inline.as_ref(), file.as_ref())?;
        let management = management.map(|url| parse_management_url(url.expose_secret()));
        let (tls, management) = (self.tls()?, management.transpose()?);
        let is_amqps = nodes.iter().all(|node| node.scheme == AMQPScheme::AMQPS);
        let is_https = management
            .as_ref()
            .is_some_and(|url| url.scheme() == "https");
        ensure!(
            tls.identity.is_none() || is_amqps,
            "amqp.cert_file needs an amqps:// URL"
        );
        ensure!(
            tls.cert_chain.is_none() || is_amqps || is_https,
            "amqp.ca_file needs an amqps:// URL, or an https:// amqp.management_url"
        );
        Ok(Access {
            nodes,
            tls,
            management,
        })
    }

    fn tls(&self) -> anyhow::Result<OwnedTLSConfig> {
        let pem = |key: &'static str, path: &PathBuf| {
            let text = setting_types::read_text(path).context(key)?;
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
fn split_urls(text: &str) -> Vec<&str> {
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    let (mut urls, mut start) = (Vec::new(), 0);
    for (at, separator) in text.match_indices(is_separator) {
        let next = at + separator.len();
        if text[next..].starts_with("amqp://") || text[next..].starts_with("amqps://") {
            urls.push(text[start..next].trim_matches(is_separator));
            start = next;
        }
    }
    urls.push(text[start..].trim_matches(is_separator));
    urls
}

fn parse_url(url: &str) -> anyhow::Result<AMQPUri> {
    let hint = "write amqp://user:password@host:port/vhost, with each part percent-encoded";
    let mut uri: AMQPUri = url
        .parse()
        .map_err(|_| anyhow!("amqp.url does not parse; {hint}"))?;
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

fn parse_management_url(text: &str) -> anyhow::Result<Url> {
    let hint = "amqp.management_url must be like http://host:15672, with any user and password percent-encoded";
    let url = Url::parse(text).ok().context(hint)?;
    // A bare / or ? in a password would turn its start into the host, and so into the logs.
    let is_plain = !url.path().contains('@') && url.query().or(url.fragment()).is_none();
    ensure!(["http", "https"].contains(&url.scheme()) && is_plain, hint);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_split_at_schemes_and_default_to_the_root_vhost() {
        let urls = "amqp://u:a,b@one/, amqps://two\namqp://[::1]:1/v";
        let nodes: Vec<_> = split_urls(urls)
            .into_iter()
            .map(|url| parse_url(url).unwrap())
            .collect();
        let vhosts: Vec<_> = nodes.iter().map(|node| node.vhost.as_str()).collect();
        assert_eq!(vhosts, ["/", "/", "v"]);
        assert_eq!(nodes[0].authority.userinfo.password, "a,b");
    }
}
