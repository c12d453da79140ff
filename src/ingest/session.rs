//! The life of one subscription. Every ack of the daemon is decided here.

use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::oneshot::error::RecvError;
use tokio_util::sync::CancellationToken;

use super::Pipeline;
use super::lanes::Verdict;
use crate::amqp::{Message, Receipt, Subscription};
use crate::record::{Record, Rejection};
use crate::telemetry::InFlight;

/// Further messages wait undecoded while this much is in the lanes. Decoding can multiply a
/// message's size, and prefetch alone would not bound that.
const MAX_WEIGHT: usize = 32 << 20;
const BINDING_INTERVAL: Duration = Duration::from_secs(5);

/// Receipts end with their session, so none can ack a later channel's message.
pub struct Session<'a> {
    pipeline: &'a Pipeline,
    subscription: Subscription,
    weight: usize,
}

/// A delivery that is not acked yet.
struct Ticket {
    receipt: Receipt,
    delivered: Instant,
    in_flight: InFlight,
}

/// A message that the lanes are done with.
struct Outcome {
    ticket: Ticket,
    weight: usize,
    rejected: Option<(Box<Message>, Rejection)>,
}

impl<'a> Session<'a> {
    pub fn new(pipeline: &'a Pipeline, subscription: Subscription) -> Self {
        Self {
            pipeline,
            subscription,
            weight: 0,
        }
    }

    /// `Ok` after `stop`, once all that was delivered is acked.
    pub async fn run(mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        // In delivery order, so that one ack covers a run of messages.
        let mut writing = FuturesOrdered::new();
        // Apart, so that a blocked dead letter holds back no other ack.
        let mut burying = FuturesUnordered::new();
        let mut stopped = std::pin::pin!(stop.cancelled().fuse());
        let mut receiving = true;
        let mut binding_checks = tokio::time::interval(BINDING_INTERVAL);

        while receiving || !writing.is_empty() || !burying.is_empty() {
            tokio::select! {
                biased;
                () = &mut stopped => self.subscription.cancel().await?,
                _ = binding_checks.tick() => self.subscription.keep_bound().await?,
                Some(first) = writing.next() => {
                    let mut stored = Vec::new();
                    for outcome in with_all_ready(first, &mut writing) {
                        let outcome: Outcome = Result::context(outcome, "a writer lane ended")?;
                        let Outcome { ticket, weight, rejected } = outcome;
                        self.weight -= weight;
                        match rejected {
                            None => stored.push(ticket),
                            Some((message, why)) => {
                                let confirmed = self.pipeline.dead_letters.submit(&message, why);
                                burying.push(confirmed.map(|confirmed| confirmed.map(|()| ticket)));
                            }
                        }
                    }
                    self.ack(stored).await?;
                }
                Some(first) = burying.next() => {
                    let buried: Result<_, RecvError> = with_all_ready(first, &mut burying).collect();
                    self.ack(buried.context("the dead-letter task ended")?).await?;
                }
                delivery = self.subscription.next(), if receiving && self.weight < MAX_WEIGHT => {
                    match delivery? {
                        Some((message, receipt)) => writing.push_back(self.admit(message, receipt)),
                        None => receiving = false,
                    }
                }
            }
        }
        Ok(self.subscription.close().await?)
    }

    /// Hands the records to the lanes at once, which keeps their order, and awaits them later.
    fn admit(
        &mut self,
        message: Message,
        receipt: Receipt,
    ) -> impl Future<Output = Result<Outcome, RecvError>> + use<> {
        let (ingest, lanes) = (&self.pipeline.ingest, &self.pipeline.lanes);
        let (delivered, mut weight) = (Instant::now(), 0);
        let verdicts = ingest
            .decoder
            .decode(&message.body, message.labels())
            .map(|decoded| {
                ingest.metrics.dropped_fields.inc_by(decoded.dropped_fields);
                weight = decoded.records.iter().map(Record::weight).sum();
                let submit = |record| lanes.submit(record, message.redelivered);
                decoded.records.into_iter().map(submit).collect::<Vec<_>>()
            });
        let ticket = Ticket {
            receipt,
            delivered,
            in_flight: ingest.metrics.take_off(),
        };
        self.weight += weight;
        async move {
            let rejection = match verdicts {
                Ok(verdicts) => first_refusal(verdicts).await?,
                Err(rejection) => Some(rejection),
            };
            Ok(Outcome {
                ticket,
                weight,
                rejected: rejection.map(|rejection| (Box::new(message), rejection)),
            })
        }
    }

    async fn ack(&mut self, tickets: Vec<Ticket>) -> anyhow::Result<()> {
        let metrics = &self.pipeline.ingest.metrics;
        let (mut receipts, mut deliveries) = (Vec::new(), Vec::new());
        for ticket in tickets {
            receipts.push(ticket.receipt);
            deliveries.push((ticket.delivered, ticket.in_flight));
        }
        self.subscription.ack(receipts).await?;
        metrics.acked.inc_by(deliveries.len() as u64);
        let now = Instant::now();
        for (delivered, _in_flight) in deliveries {
            metrics
                .delivery_seconds
                .observe((now - delivered).as_secs_f64());
        }
        Ok(())
    }
}

fn with_all_ready<S: Stream + Unpin>(
    first: S::Item,
    others: &mut S,
) -> impl Iterator<Item = S::Item> {
    std::iter::once(first).chain(std::iter::from_fn(|| {
        others.next().now_or_never().flatten()
    }))
}

/// Waits for every record, refused or not.
async fn first_refusal(verdicts: Vec<Verdict>) -> Result<Option<Rejection>, RecvError> {
    let is_array = verdicts.len() > 1;
    let mut first = None;
    for (index, verdict) in verdicts.into_iter().enumerate() {
        if let Err(refusal) = verdict.await? {
            first.get_or_insert(if is_array {
                refusal.at_index(index)
            } else {
                refusal
            });
        }
    }
    Ok(first)
}
