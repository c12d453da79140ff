//! A consumer task: subscribes again after any loss.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::Pipeline;
use super::session::Session;
use crate::amqp::{self, Link, Queue, Subscription};
use crate::backoff::Backoff;
use crate::telemetry::Condition;

/// A subscription that is lost sooner does not reset the backoff.
const STABLE: Duration = Duration::from_secs(5);

pub async fn run(
    pipeline: Arc<Pipeline>,
    condition: Condition,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let mut backoff = Backoff::new();
    let mut starting = true;
    while let Some(subscribed) = stop.run_until_cancelled(subscribe(&pipeline)).await {
        match subscribed {
            Ok(subscription) => {
                let queue = pipeline.ingest.broker.queue_name(Queue::Work).as_str();
                info!(queue, "consuming");
                condition.holds();
                pipeline
                    .ingest
                    .metrics
                    .reconnects
                    .inc_by(u64::from(!starting));
                starting = false;

                let began = Instant::now();
                match Session::new(&pipeline, subscription).run(&stop).await {
                    Ok(()) => break,
                    Err(error) if stop.is_cancelled() => {
                        return Err(error)
                            .context("the drain failed; the rest will be redelivered");
                    }
                    Err(error) => condition.fails(error),
                }
                if began.elapsed() > STABLE {
                    backoff = Backoff::new();
                }
            }
            Err(refusal @ amqp::Error::Credentials(_)) if starting => return Err(refusal.into()),
            Err(error) => condition.fails(error),
        }
        stop.run_until_cancelled(backoff.wait()).await;
    }
    Ok(())
}

async fn subscribe(pipeline: &Pipeline) -> Result<Subscription, amqp::Error> {
    let link = Link::open(&pipeline.ingest.broker, "consumer").await?;
    link.prepare().await?;
    // Deliveries that cannot be written would time out again and again, each time counting
    // towards the queue's delivery limit.
    for condition in &pipeline.writable {
        condition.until_it_holds().await;
    }
    link.subscribe(pipeline.ingest.settings.prefetch).await
}
