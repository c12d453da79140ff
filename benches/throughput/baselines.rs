//! What the worker is compared with. All their writes are majority and journaled too.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use lapin::options::BasicAckOptions;
use lapin::{Channel, Consumer};
use mongodb::bson::{Bson, RawDocumentBuf, bson, doc};
use mongodb::options::UpdateModifications;
use tokio_util::sync::CancellationToken;

use crate::rig::{QUEUE, Rig, Run, document, open_channel, stamp};
use crate::workload::{Record, Workload};

const CONNECTIONS: usize = 4;
const RECIPE_MESSAGES: usize = 4000;

fn update(record: &Record) -> Bson {
    let mut plain = doc! {"$addToSet": {"source": {"$each": &record.source}}};
    let Some(abbs) = &record.abbs else {
        return plain.into();
    };
    let Some(time) = stamp(record) else {
        plain.insert("$set", doc! {"abbs": abbs});
        return plain.into();
    };
    bson!([{"$set": {
        "abbs": {"$cond": [{"$gt": [time, "$abbs_observed_at"]}, {"$literal": abbs}, "$abbs"]},
        "abbs_observed_at": {"$max": [time, "$abbs_observed_at"]},
        "source": {"$setUnion": [{"$ifNull": ["$source", []]}, {"$literal": &record.source}]},
    }}])
}

/// Prebuilt unordered upserts, 500 a command, with no broker.
pub async fn bulk_upsert(rig: &Rig, workload: &Workload) -> Result<Run> {
    rig.fill_collection(&workload.before).await?;
    let command = |records: &[Record]| {
        let upsert = |record: &Record| doc! {"q": {"name": &record.name}, "u": update(record), "upsert": true};
        RawDocumentBuf::try_from(&doc! {
            "update": "companies",
            "updates": records.iter().map(upsert).collect::<Vec<_>>(),
            "ordered": false,
            "writeConcern": {"w": "majority", "j": true},
        })
    };
    let commands = workload
        .records
        .chunks(500)
        .map(command)
        .collect::<Result<Vec<_>, _>>()?;
    let commands = RefCell::new(commands.into_iter());
    let next = || commands.borrow_mut().next();
    let connection = async |_| {
        while let Some(command) = next() {
            let reply = rig.database.run_raw_command(command).await?;
            ensure!(
                !reply.contains_key("writeErrors") && !reply.contains_key("writeConcernError"),
                "{reply}"
            );
        }
        Ok(())
    };
    let work = async {
        try_join_all((0..CONNECTIONS).map(connection))
            .await
            .map(drop)
    };
    let run = rig.measure(workload.records.len(), work).await?;
    rig.check_collection(workload, false).await?;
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

/// A message at a time: insert, and on a duplicate key, update.
pub async fn recipe(rig: &Rig, workload: &Workload) -> Result<Run> {
    let workload = workload.first(RECIPE_MESSAGES);
    rig.fill_collection(&workload.before).await?;
    rig.fill_queue(&workload.bodies).await?;
    let (left, done) = (Cell::new(workload.bodies.len()), CancellationToken::new());
    let consumer = async |_| {
        let (_channel, mut deliveries) = subscribe(rig, 20).await?;
        while let Some(delivery) = done.run_until_cancelled(deliveries.try_next()).await {
            let delivery = delivery?.context("the consumer was cancelled")?;
            let record: Record = serde_json::from_slice(&delivery.data)?;
            if rig.companies().insert_one(document(&record)).await.is_err() {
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
    rig.check_collection(&workload, false).await?;
    Ok(run)
}

/// Consumes and acks with no database: the limit.
pub async fn ack_only(rig: &Rig, workload: &Workload) -> Result<Run> {
    rig.fill_queue(&workload.bodies).await?;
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
    rig.check_queue_is_empty().await?;
    Ok(run)
}
