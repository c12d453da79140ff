//! RabbitMQ's HTTP API, for what AMQP cannot tell: unacked messages and policies.

use std::time::Duration;

use anyhow::Context;
use base64::prelude::*;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};
use url::Url;

use super::settings::Access;
use super::{Broker, Error, Queue, QueueInfo};

/// Short, because every new subscription waits for up to two such requests.
const DEADLINE: Duration = Duration::from_secs(3);

/// A queue as the management API reports it. Its counts are samples, by default up to 5 s old.
#[derive(Deserialize)]
pub struct ManagedQueue {
    #[serde(rename = "type")]
    queue_type: String,
    durable: bool,
    auto_delete: bool,
    arguments: Value,
    /// Missing, like the counts, until the queue's first sample.
    effective_policy_definition: Option<Value>,
    pub messages_unacknowledged: Option<u64>,
    #[serde(default)]
    consumer_details: Vec<Value>,
}

impl ManagedQueue {
    /// Each consumer's tag and connection.
    pub(super) fn consumers(&self) -> Vec<String> {
        let mut names = Vec::new();
        for consumer in self.consumer_details.iter().take(10) {
            let tag = consumer["consumer_tag"].as_str().unwrap_or_default();
            let connection = consumer["channel_details"]["connection_name"].as_str();
            names.push(format!("{tag} on {}", connection.unwrap_or_default()));
        }
        names
    }

    pub(super) fn describe(self, mut info: QueueInfo) -> QueueInfo {
        info.queue_type = Some(self.queue_type);
        info.is_transient = !self.durable;
        info.is_auto_delete = self.auto_delete;
        info.arguments = self.arguments;
        info.policy = self.effective_policy_definition;
        info
    }
}

impl Broker {
    pub fn has_management(&self) -> bool {
        self.access.management.is_some()
    }

    /// `None` without `amqp.management_url`.
    pub async fn ask_management(&self, queue: Queue) -> Option<Result<ManagedQueue, Error>> {
        let (access, name) = (self.current_access(), self.queue_name(queue).to_string());
        let url = access.management.clone()?;
        let asked = tokio::task::spawn_blocking(move || get(url, &access, &name)).await;
        let answer = asked.map_err(Into::into).flatten();
        Some(answer.map_err(|error| Error::Management(format!("{error:#}"))))
    }
}

/// Logs in as the user of `amqp.url`, unless the URL has one of its own.
fn get(mut url: Url, access: &Access, queue: &str) -> anyhow::Result<ManagedQueue> {
    let node = access.nodes.first().context("amqp.url is empty")?;
    let user = &node.authority.userinfo;
    let login = match url.username() {
        "" => format!("{}:{}", user.username, user.password).into_bytes(),
        name => {
            percent_decode_str(&format!("{name}:{}", url.password().unwrap_or_default())).collect()
        }
    };
    let _ = (url.set_username(""), url.set_password(None));
    // `Url` would leave characters such as `|` and `[` as they are, which RabbitMQ refuses.
    let [vhost, queue] =
        [&node.vhost, queue].map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC));
    let prefix = url.path().trim_end_matches('/');
    let prefix = prefix.strip_suffix("/api").unwrap_or(prefix);
    url.set_path(&format!("{prefix}/api/queues/{vhost}/{queue}"));
    let config = ureq::Agent::config_builder()
        .timeout_global(Some(DEADLINE))
        .proxy(None);
    let config = match url.scheme() {
        "https" => config.tls_config(TlsConfig::builder().root_certs(roots(access)).build()),
        _ => config,
    };
    let agent = config.build().new_agent();
    let login = format!("Basic {}", BASE64_STANDARD.encode(login));
    let ask = |url: &Url| {
        let request = agent.get(url.as_str()).header("Authorization", &login);
        let body = request.call()?.body_mut().read_to_vec()?;
        serde_json::from_slice(&body).context("the answer is not that of RabbitMQ's HTTP API")
    };
    let mut queue: ManagedQueue = ask(&url)?;
    // A new queue has no sample yet. Without samples, newer brokers give its current policy.
    // If that request fails, the policy stays unknown and the first answer still holds.
    if queue.effective_policy_definition.is_none() {
        url.set_query(Some("disable_stats=true"));
        let current = ask(&url).ok();
        queue.effective_policy_definition = current.and_then(|q| q.effective_policy_definition);
    }
    Ok(queue)
}

/// The CAs to trust, which are the same as for AMQP: the system's, and `amqp.ca_file`.
fn roots(access: &Access) -> RootCerts {
    let mut roots = Vec::new();
    for der in rustls_native_certs::load_native_certs().certs {
        roots.push(Certificate::from_der(&der).to_owned());
    }
    let pem = access.tls.cert_chain.as_deref().unwrap_or_default();
    for item in parse_pem(pem.as_bytes()) {
        if let Ok(PemItem::Certificate(certificate)) = item {
            roots.push(certificate);
        }
    }
    RootCerts::new_with_certs(&roots)
}
