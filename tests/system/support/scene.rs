//! A queue and a database of one test's own, and the settings that lead the binary to them.

use std::collections::BTreeMap;
use std::process::Stdio;

use futures_util::TryStreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use mongodb::bson::{Bson, DateTime, Document, doc};
use mongodb::{Client, Collection, Database};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::servers::{amqp_url, direct_url, from_script, initiate, scratch_dir};
use super::{Output, Process, Proxy, until};

pub struct Scene {
    /// Of the queue and of the database.
    pub name: String,
    pub database: Database,
    pub dir: TempDir,
    began: DateTime,
    amqp_url: String,
    mongo_url: String,
    settings: BTreeMap<String, String>,
}

impl Scene {
    /// On the servers that all tests share.
    pub async fn new() -> Self {
        Self::on(None, None).await
    }

    pub async fn on_mongo(url: String) -> Self {
        Self::on(None, Some(url)).await
    }

    pub async fn on_rabbit(url: String) -> Self {
        Self::on(Some(url), None).await
    }

    pub async fn on(amqp: Option<String>, mongo: Option<String>) -> Self {
        let [amqp_port, mongo_port] = shared_ports();
        initiate("test", &[mongo_port]).await;
        let amqp_url = amqp.unwrap_or(amqp_url(amqp_port));
        let mongo_url = mongo.unwrap_or(direct_url(mongo_port));
        let name = format!("t{}", uuid::Uuid::new_v4().simple());
        let scene = Self {
            database: Client::with_uri_str(&mongo_url)
                .await
                .unwrap()
                .database(&name),
            dir: scratch_dir(),
            began: DateTime::now(),
            amqp_url: amqp_url.clone(),
            mongo_url: mongo_url.clone(),
            settings: BTreeMap::new(),
            name: name.clone(),
        };
        (scene.with("amqp.url", &amqp_url).with("amqp.queue", &name))
            .with("mongo.url", &mongo_url)
            .with("mongo.database", &name)
            .with("http.listen", "127.0.0.1:0")
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.set(key, value);
        self
    }

    pub fn set(&mut self, key: &str, value: &str) {
        let variable = format!("COMPANY_WORKER__{}", key.replace('.', "__").to_uppercase());
        self.settings.insert(variable, value.into());
    }

    /// Gives the binary a settings file too.
    pub fn set_config(&mut self, toml: &str) {
        let file = self.file("settings.toml", toml);
        self.settings.insert("COMPANY_WORKER_CONFIG".into(), file);
    }

    /// Leads the binary, but not the test, to the shared RabbitMQ through a proxy.
    pub async fn proxy_rabbit(&mut self) -> Proxy {
        let proxy = Proxy::to(shared_ports()[0]).await;
        self.set("amqp.url", &amqp_url(proxy.port));
        proxy
    }

    /// Likewise to the scene's MongoDB, which must be a single server or router.
    pub async fn proxy_mongo(&mut self) -> Proxy {
        let (_, after_host) = self.mongo_url.rsplit_once(':').unwrap();
        let (port, _) = after_host.split_once('/').unwrap();
        let proxy = Proxy::to(port.parse().unwrap()).await;
        self.set("mongo.url", &direct_url(proxy.port));
        proxy
    }

    pub fn command_of(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var("PATH").unwrap();
        command
            .args(arguments)
            .env_clear()
            .env("PATH", path)
            .envs(&self.settings);
        command.current_dir(self.dir.path()).stdin(Stdio::null());
        command
    }

    /// `TEST_BINARY` names another build, to show that a new test fails on it.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let other = std::env::var("TEST_BINARY");
        let ours = env!("CARGO_BIN_EXE_company-worker");
        self.command_of(other.as_deref().unwrap_or(ours), arguments)
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(self.command(arguments))
    }

    pub async fn run(&self, arguments: &[&str]) -> Output {
        self.spawn(arguments).output().await
    }

    pub async fn worker(&self) -> Process {
        self.spawn(&["run"]).ready().await
    }

    #[allow(dead_code, reason = "the soak does not need it")]
    pub async fn worker_on(&self, queue: &str) -> Process {
        let mut command = self.command(&["run"]);
        command.env("COMPANY_WORKER__AMQP__QUEUE", queue);
        Process::spawn(command).ready().await
    }

    /// Writes a file where the binary runs.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.dir.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn companies(&self) -> Collection<Document> {
        self.database.collection("companies")
    }

    /// Like `documents_with_all_stamps`, but without the stamps that a clock gave during the scene.
    pub async fn documents(&self) -> Vec<Document> {
        let mut documents = self.documents_with_all_stamps().await;
        for document in &mut documents {
            self.remove_clock_stamps(document);
        }
        documents
    }

    pub fn remove_clock_stamps(&self, fields: &mut Document) {
        for (name, mut value) in std::mem::take(fields) {
            match &mut value {
                Bson::DateTime(time)
                    if name.ends_with("_observed_at")
                        && (self.began..=DateTime::now()).contains(time) =>
                {
                    continue;
                }
                Bson::Document(_) if name == "_history" => continue,
                Bson::Document(inner) => self.remove_clock_stamps(inner),
                _ => {}
            }
            fields.insert(name, value);
        }
    }

    /// By name, and without `_id`.
    pub async fn documents_with_all_stamps(&self) -> Vec<Document> {
        let found = self
            .companies()
            .find(doc! {})
            .projection(doc! {"_id": 0})
            .await;
        let mut documents: Vec<Document> = found.unwrap().try_collect().await.unwrap();
        documents.sort_by_cached_key(|document| document.get_str("name").ok().map(str::to_owned));
        documents
    }

    pub async fn channel(&self) -> Channel {
        let url = format!("{}%2f", self.amqp_url);
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        connection.create_channel().await.unwrap()
    }

    pub fn dead_queue(&self) -> String {
        format!("{}.dead", self.name)
    }

    pub async fn declare(&self, queue: &str, arguments: &[(&str, AMQPValue)]) {
        let mut table = FieldTable::default();
        for (name, value) in arguments {
            table.insert((*name).into(), value.clone());
        }
        let channel = self.channel().await;
        channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), table)
            .await
            .unwrap();
    }

    pub async fn declare_quorum(&self, queue: &str, delivery_limit: i32) {
        let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
        self.declare(
            queue,
            &[quorum, ("x-delivery-limit", delivery_limit.into())],
        )
        .await;
    }

    pub async fn delete(&self, queue: &str) {
        self.channel()
            .await
            .queue_delete(queue.into(), Default::default())
            .await
            .unwrap();
    }

    /// Ready messages; `None` for a missing queue.
    pub async fn depth(&self, queue: &str) -> Option<usize> {
        let (channel, passive) = (
            self.channel().await,
            QueueDeclareOptions::default().passive(),
        );
        let declared = channel
            .queue_declare(queue.into(), passive, FieldTable::default())
            .await;
        declared.ok().map(|queue| queue.message_count() as usize)
    }

    pub async fn reaches_depth(&self, queue: &str, depth: usize) {
        until(&format!("the depth is {depth}"), async || {
            self.depth(queue).await == Some(depth)
        })
        .await;
    }

    /// Publishes as a producer would, declaring the queue if it is missing.
    pub async fn publish(&self, messages: impl IntoIterator<Item = Value>) {
        let persistent = BasicProperties::default().with_delivery_mode(2);
        let raw = |message: Value| (message.to_string().into_bytes(), persistent.clone());
        self.publish_raw(&self.name, messages.into_iter().map(raw))
            .await;
    }

    pub async fn publish_raw(
        &self,
        queue: &str,
        messages: impl IntoIterator<Item = (Vec<u8>, BasicProperties)>,
    ) {
        if self.depth(queue).await.is_none() {
            self.declare(queue, &[]).await;
        }
        let channel = self.channel().await;
        channel.confirm_select(Default::default()).await.unwrap();
        let mut confirms = std::collections::VecDeque::new();
        for (body, properties) in messages {
            let sent = channel.basic_publish(
                "".into(),
                queue.into(),
                Default::default(),
                &body,
                properties,
            );
            confirms.push_back(sent.await.unwrap());
            if confirms.len() > 2000 {
                assert!(confirms.pop_front().unwrap().await.unwrap().is_ack());
            }
        }
        for confirm in confirms {
            assert!(confirm.await.unwrap().is_ack());
        }
    }

    /// Queues the messages, then has one worker take them all and drain.
    pub async fn ingest(&self, messages: impl IntoIterator<Item = Value>) {
        self.publish(messages).await;
        self.drain([self.worker().await]).await;
    }

    /// Lets the workers empty the queue and stops them, so that nothing unacked can hide.
    pub async fn drain(&self, workers: impl IntoIterator<Item = Process>) {
        self.reaches_depth(&self.name, 0).await;
        for worker in workers {
            worker.stop().await;
        }
        assert_eq!(self.depth(&self.name).await, Some(0));
    }

    /// Removes and returns all that is in a queue.
    pub async fn take(&self, queue: &str) -> Vec<Delivery> {
        let channel = self.channel().await;
        let mut deliveries = Vec::new();
        while let Some(got) = channel
            .basic_get(queue.into(), BasicGetOptions { no_ack: true })
            .await
            .unwrap()
        {
            deliveries.push(got.delivery);
        }
        deliveries
    }

    /// Takes the dead letters, as their bodies and `reason: detail`.
    pub async fn rejects(&self) -> Vec<(Vec<u8>, String)> {
        let describe = |letter: Delivery| {
            let headers = letter.properties.headers().as_ref().unwrap().inner();
            let header = |name: &str| headers[name].as_long_string().unwrap().to_string();
            let why = format!(
                "{}: {}",
                header("x-reject-reason"),
                header("x-reject-detail")
            );
            (letter.data, why)
        };
        self.take(&self.dead_queue())
            .await
            .into_iter()
            .map(describe)
            .collect()
    }
}

/// Of RabbitMQ and of MongoDB.
pub fn shared_ports() -> [u16; 2] {
    ["TEST_AMQP_PORT", "TEST_MONGO_PORT"].map(|variable| from_script(variable).parse().unwrap())
}
