//! What the worker is compared with. All their writes are majority and journaled too.

use std::cell::Cell;
use std::process::Stdio;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::stream::SelectAll;
use futures_util::{StreamExt, TryStreamExt};
use lapin::options::BasicAckOptions;
use lapin::{Channel, Consumer};
use mongodb::bson::{Bson, bson, doc};
use mongodb::options::UpdateModifications;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use crate::record::Record;
use crate::rig::{QUEUE, Rig, Run, cpu_micros, open_channel};
use crate::workload::Workload;

const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/throughput/peer.py");
const PEER_PROCESSES: usize = 2;
const CONNECTIONS: usize = 4;
const ONE_BY_ONE_MESSAGES: usize = 4000;

fn update(record: &Record) -> Bson {
    let mut plain = doc! {"$addToSet": {"source": {"$each": &record.source}}};
    let Some(abbs) = &record.abbs else {
        return plain.into();
    };
    let Some(time) = record.stamp() else {
        plain.insert("$set", doc! {"abbs": abbs});
        return plain.into();
    };
    bson!([{"$set": {
        "abbs": {"$cond": [{"$gt": [time, "$abbs_observed_at"]}, {"$literal": abbs}, "$abbs"]},
        "abbs_observed_at": {"$max": [time, "$abbs_observed_at"]},
        "source": {"$setUnion": [{"$ifNull": ["$source", []]}, {"$literal": &record.source}]},
    }}])
}

/// Two processes of `peer.py`, timed from when Python has started to their last ack.
pub async fn peer(rig: &Rig, workload: &Workload) -> Result<Run> {
    rig.fill_collection(&workload.before).await?;
    rig.fill_queue(&workload.bodies, workload.has_brokers_time)
        .await?;
    let (mut processes, mut reports) = (Vec::new(), SelectAll::new());
    for _ in 0..PEER_PROCESSES {
        let mut command = Command::new("python3");
        command
            .args([PEER, &rig.amqp_url, &rig.mongo_url])
            .stdin(Stdio::piped());
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("no pipe")?).lines();
        lines.next_line().await?.context("the peer did not start")?;
        let next = async |mut lines: Lines<_>| Some((lines.next_line().await.ok()??, lines));
        reports.push(Box::pin(futures_util::stream::unfold(lines, next)));
        processes.push(process);
    }
    let pids: Vec<_> = processes
        .iter()
        .filter_map(|p| Some(p.id()?.to_string()))
        .collect();
    let cpu = || pids.iter().map(|pid| cpu_micros(pid)).sum::<Result<f64>>();
    let (messages, cpu_before) = (workload.bodies.len(), cpu()?);
    let work = async {
        processes
            .iter_mut()
            .for_each(|process| process.stdin = None);
        let mut acked = 0;
        while acked < messages {
            acked += reports
                .next()
                .await
                .context("the peer ended")?
                .parse::<usize>()?;
        }
        Ok(())
    };
    let mut run = rig.measure(messages, work).await?;
    run.worker_cpu = (cpu()? - cpu_before) / messages as f64;
    rig.verify_collection(workload, false).await?;
    Ok(run)
}

async fn subscribe(rig: &Rig, prefetch: u16) -> Result<(Channel, Consumer)> {
    let channel = open_channel(&rig.amqp_url).await?;
    channel.basic_qos(prefetch, Default::default()).await?;
    let consumer = channel
        .basic_consume(
            QUEUE.into(),
            "".into(),
            Default::default(),
            Default::default(),
        )
        .await?;
    Ok((channel, consumer))
}

/// A message at a time: insert, and on a duplicate key, update `abbs` and `source`.
pub async fn one_by_one(rig: &Rig, workload: &Workload) -> Result<Run> {
    let workload = workload.first(ONE_BY_ONE_MESSAGES);
    rig.fill_collection(&workload.before).await?;
    rig.fill_queue(&workload.bodies, workload.has_brokers_time)
        .await?;
    let (left, done) = (Cell::new(workload.bodies.len()), CancellationToken::new());
    let consumer = async |_| {
        let (_channel, mut deliveries) = subscribe(rig, 20).await?;
        while let Some(delivery) = done.run_until_cancelled(deliveries.try_next()).await {
            let delivery = delivery?.context("the consumer was cancelled")?;
            let record: Record = serde_json::from_slice(&delivery.data)?;
            if rig.companies().insert_one(record.document()).await.is_err() {
                let update: UpdateModifications =
                    mongodb::bson::deserialize_from_bson(update(&record))?;
                rig.companies()
                    .update_one(doc! {"name": &record.name}, update)
                    .await?;
            }
            delivery.ack(Default::default()).await?;
            if left.replace(left.get() - 1) == 1 {
                done.cancel();
            }
        }
        Ok::<_, anyhow::Error>(())
    };
    let work = async { try_join_all((0..CONNECTIONS).map(consumer)).await.map(drop) };
    let run = rig.measure(workload.bodies.len(), work).await?;
    rig.verify_collection(&workload, false).await?;
    Ok(run)
}

/// Consumes and acks with no database: the limit.
pub async fn ack_only(rig: &Rig, workload: &Workload) -> Result<Run> {
    rig.fill_queue(&workload.bodies, workload.has_brokers_time)
        .await?;
    let work = async {
        let (channel, mut deliveries) = subscribe(rig, 4000).await?;
        for left in (0..workload.bodies.len()).rev() {
            let delivery = deliveries
                .try_next()
                .await?
                .context("the consumer was cancelled")?;
            if left % 500 == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            }
        }
        Ok(channel.close(200, "done".into()).await?)
    };
    let run = rig.measure(workload.bodies.len(), work).await?;
    rig.verify_queue_is_empty().await?;
    Ok(run)
}
