//! The servers: sets them up for a run, measures them, and checks what they hold afterwards.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use itertools::Itertools;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, PublisherConfirm};
use mongodb::bson::{Document, RawDocumentBuf, doc};
use mongodb::{Client, Collection, Database};

use crate::record::Record;
use crate::workload::Workload;

pub const QUEUE: &str = "companies";

pub struct Rig {
    /// The build of the worker that is measured.
    pub binary: PathBuf,
    pub amqp_url: String,
    pub amqp_host: String,
    pub mongo_url: String,
    pub mongo_host: String,
    pub database: Database,
    pub channel: Channel,
    /// Of mongod and of the broker.
    pids: [String; 2],
}

/// CPU is in microseconds a message.
#[derive(Default)]
pub struct Run {
    pub rate: f64,
    pub mongod_cpu: f64,
    pub broker_cpu: f64,
    pub worker_cpu: f64,
    pub peak_mib: f64,
}

pub fn cpu_micros(pid: &str) -> Result<f64> {
    const TICK_MICROS: f64 = 10_000.0;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let user_and_system = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split(' ')
        .skip(12)
        .take(2);
    Ok(user_and_system
        .map(str::parse::<f64>)
        .sum::<Result<f64, _>>()?
        * TICK_MICROS)
}

/// The machine's time so far on all cores, in ticks: the part that was not idle, and all of it.
pub fn machine_ticks() -> Result<[f64; 2]> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let columns = stat.split_whitespace().skip(1).take(8).map(str::parse);
    let columns: Vec<f64> = columns.try_collect()?;
    let (all, idle) = (columns.iter().sum(), columns[3] + columns[4]);
    Ok([all - idle, all])
}

impl Rig {
    pub async fn connect(binary: PathBuf) -> Result<Self> {
        let variable = |name| std::env::var(name).context("run this with scripts/bench");
        let host = format!("127.0.0.1:{}", variable("TEST_MONGO_PORT")?);
        let mongo_url = format!("mongodb://{host}/?directConnection=true&retryWrites=false");
        let client = Client::with_uri_str(format!("{mongo_url}&w=majority&journal=true")).await?;
        let admin = client.database("admin");
        let set = doc! {"_id": "test", "members": [{"_id": 0, "host": &host}]};
        // It fails harmlessly if the set exists; any other failure shows at the first write.
        let mut starting = admin
            .run_command(doc! {"replSetInitiate": set})
            .await
            .is_ok();
        while starting {
            tokio::time::sleep(Duration::from_millis(100)).await;
            starting = !admin
                .run_command(doc! {"hello": 1})
                .await?
                .get_bool("isWritablePrimary")?;
        }

        let amqp_host = format!("127.0.0.1:{}", variable("TEST_AMQP_PORT")?);
        let amqp_url = format!("amqp://{amqp_host}/%2f");
        let channel = open_channel(&amqp_url).await?;
        channel.confirm_select(Default::default()).await?;
        let dir = variable("TEST_DIR")?;
        let pid = |server| {
            std::fs::read_to_string(format!("{dir}/{server}/pid")).map(|pid| pid.trim().into())
        };
        Ok(Self {
            binary,
            amqp_url,
            amqp_host,
            mongo_url,
            mongo_host: host,
            database: client.database("companies"),
            channel,
            pids: [pid("mongod")?, pid("rabbitmq")?],
        })
    }

    pub fn companies(&self) -> Collection<Document> {
        self.database.collection("companies")
    }

    pub async fn fill_collection(&self, records: &[Record]) -> Result<()> {
        self.companies().drop().await?;
        // Or a worker would wait for the last run's, if that had other rules or was an earlier release.
        self.database.collection::<Document>("locks").drop().await?;
        let index = doc! {"key": {"name": 1}, "name": "name_unique", "unique": true};
        self.database
            .run_command(doc! {"createIndexes": "companies", "indexes": [index]})
            .await?;
        for chunk in records.chunks(5000) {
            self.companies()
                .insert_many(chunk.iter().map(Record::document))
                .await?;
        }
        Ok(())
    }

    pub async fn documents(&self) -> Result<Vec<RawDocumentBuf>> {
        let companies = self.companies().clone_with_type();
        Ok(companies.find(doc! {}).await?.try_collect().await?)
    }

    pub async fn restore_documents(&self, documents: &[RawDocumentBuf]) -> Result<()> {
        self.fill_collection(&[]).await?;
        let companies = self.companies().clone_with_type::<RawDocumentBuf>();
        companies.insert_many(documents).await?;
        Ok(())
    }

    pub async fn fill_queue(&self, bodies: &[Vec<u8>], has_brokers_time: bool) -> Result<()> {
        self.channel
            .queue_delete(QUEUE.into(), Default::default())
            .await?;
        let mut quorum = FieldTable::default();
        quorum.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        self.channel
            .queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), quorum)
            .await?;
        for chunk in bodies.chunks(5000) {
            let mut confirms = Vec::new();
            for body in chunk {
                let properties = if has_brokers_time {
                    timed_now()
                } else {
                    BasicProperties::default()
                };
                confirms.push(publish_with(&self.channel, body, properties).await?);
            }
            for confirm in confirms {
                ensure!(confirm.await?.is_ack(), "the broker refused a message");
            }
        }
        Ok(())
    }

    pub async fn measure(
        &self,
        messages: usize,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Run> {
        let cpu =
            || Ok::<_, anyhow::Error>([cpu_micros(&self.pids[0])?, cpu_micros(&self.pids[1])?]);
        let (before, began) = (cpu()?, Instant::now());
        work.await?;
        let (seconds, after, messages) = (began.elapsed().as_secs_f64(), cpu()?, messages as f64);
        Ok(Run {
            rate: messages / seconds,
            mongod_cpu: (after[0] - before[0]) / messages,
            broker_cpu: (after[1] - before[1]) / messages,
            ..Run::default()
        })
    }

    /// Writers that share a queue may apply records of equal times in any order, which can change `abbs`.
    pub async fn verify_collection(&self, workload: &Workload, in_order: bool) -> Result<()> {
        let mut expected = workload.expected();
        let repeats = workload
            .records
            .iter()
            .map(|record| record.name.as_str())
            .counts();
        let mut stored = self
            .companies()
            .clone_with_type::<Record>()
            .find(doc! {})
            .projection(doc! {"_id": 0, "name": 1, "abbs": 1, "source": 1})
            .await?;
        while let Some(Record {
            name, abbs, source, ..
        }) = stored.try_next().await?
        {
            let (right_abbs, sources) = expected
                .remove(name.as_str())
                .context("a surplus document")?;
            let is_ambiguous = !in_order && repeats.get(name.as_str()) > Some(&1);
            ensure!(
                is_ambiguous || abbs.unwrap_or_default() == right_abbs,
                "wrong abbs for {name}"
            );
            ensure!(
                source.iter().sorted().eq(&sources),
                "wrong sources for {name}"
            );
        }
        ensure!(
            expected.is_empty(),
            "{} documents are missing",
            expected.len()
        );
        for (filter, count) in &workload.counts {
            let found = self.companies().count_documents(filter.clone()).await?;
            ensure!(
                found == *count as u64,
                "{found} documents match {filter}, not {count}"
            );
        }
        Ok(())
    }

    pub async fn verify_queue_is_empty(&self) -> Result<()> {
        let passive = QueueDeclareOptions::default().passive();
        let queue = self
            .channel
            .queue_declare(QUEUE.into(), passive, FieldTable::default())
            .await?;
        ensure!(
            queue.message_count() == 0,
            "{} messages are left",
            queue.message_count()
        );
        Ok(())
    }
}

pub async fn open_channel(url: &str) -> Result<Channel> {
    Ok(Connection::connect(url, Default::default())
        .await?
        .create_channel()
        .await?)
}

/// What the shipped broker adds to a message. The benchmark's broker adds nothing, so that it can
/// measure messages with no time too.
fn timed_now() -> BasicProperties {
    let (now, mut headers) = (jiff::Timestamp::now(), FieldTable::default());
    let millis = AMQPValue::LongLongInt(now.as_millisecond());
    headers.insert("timestamp_in_ms".into(), millis);
    BasicProperties::default()
        .with_headers(headers)
        .with_timestamp(now.as_second().unsigned_abs())
}

pub async fn publish(channel: &Channel, body: &[u8]) -> Result<PublisherConfirm> {
    publish_with(channel, body, BasicProperties::default()).await
}

async fn publish_with(
    channel: &Channel,
    body: &[u8],
    properties: BasicProperties,
) -> Result<PublisherConfirm> {
    let persistent = properties.with_delivery_mode(2);
    Ok(channel
        .basic_publish(
            "".into(),
            QUEUE.into(),
            Default::default(),
            body,
            persistent,
        )
        .await?)
}
