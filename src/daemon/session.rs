//! The life of one subscription. Every ack of the daemon is decided here.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::arrival::Times;
use super::hold_off::{Held, Precautions, Wait};
use super::scheduler::Reply;
use super::{Intake, message_log, renewal};
use crate::amqp::{self, Message, Receipt, Subscription};
use crate::daemon::telemetry::InFlight;
use crate::merge::Rejection;

/// Messages are acked in order, so that one frame covers many, unless one takes longer than this.
const IN_ORDER_FOR: Duration = Duration::from_secs(1);

/// A delivery that is not acked yet.
struct Ticket {
    message: Message,
    receipt: Receipt,
    delivered: Instant,
    _in_flight: InFlight,
}

/// A ticket that waits for an answer from the scheduler or the dead-letter task. It yields `None` if
/// a drain has given up its work, and the message then goes back to the queue.
struct Pending<T> {
    ticket: Option<Ticket>,
    answer: oneshot::Receiver<T>,
}

type Writing = Pending<Result<(), Rejection>>;

/// Receipts end with their session, so none can ack a later channel's message. Dropping the
/// session withdraws its work.
pub struct Session<'a> {
    intake: &'a Intake,
    subscription: &'a Subscription,
    in_order: VecDeque<Writing>,
    overdue: FuturesUnordered<Writing>,
    dead_lettering: FuturesUnordered<Pending<bool>>,
    precautions: Precautions,
}

impl<'a> Session<'a> {
    pub fn new(
        intake: &'a Intake,
        subscription: &'a Subscription,
        precautions: Precautions,
    ) -> Self {
        Self {
            intake,
            subscription,
            in_order: VecDeque::new(),
            overdue: FuturesUnordered::new(),
            dead_lettering: FuturesUnordered::new(),
            precautions,
        }
    }

    /// `Ok` after a drain, once all work that was begun is acked. A session that takes one message
    /// at a time drains by itself at the first that has not been delivered before.
    pub async fn run(&mut self, stop: &CancellationToken, times: &Times) -> anyhow::Result<()> {
        let (intake, subscription) = (self.intake, self.subscription);
        // Unbounded, because the prefetch limits the messages, and the spool their bytes.
        let (for_admission, to_admit) = mpsc::unbounded_channel::<(Message, Reply)>();
        let (for_settling, to_settle) = mpsc::unbounded_channel();
        let (for_renewal, to_renew) = mpsc::unbounded_channel();
        let already_rejected = self.precautions.already_rejected;
        let renewing = renewal::run(intake, to_renew, for_admission.clone(), already_rejected);
        let is_one_at_a_time = self.precautions.is_one_at_a_time;
        let own_stop = stop.clone();
        let pass_on = move |ticket: Ticket| {
            let (reply, verdict) = oneshot::channel();
            let is_near_limit = subscription
                .renew_after
                .is_some_and(|most| ticket.message.returns >= most);
            let next = if is_near_limit {
                &for_renewal
            } else {
                &for_admission
            };
            let _ = next.send((ticket.message.clone(), reply));
            if is_one_at_a_time && !ticket.message.redelivered {
                own_stop.cancel();
            }
            let _ = for_settling.send(Pending::new(ticket, verdict));
        };
        let finish = async {
            let admitting =
                (intake.shared.admission).run(intake.index, &intake.decoder, times, to_admit);
            let admitting = async { tokio::try_join!(admitting, renewing).map(drop) };
            let admitting = intake.shared.wind_down.run_until_cancelled(admitting);
            let admitting = admitting.map(|ended| ended.unwrap_or(Ok(())));
            tokio::try_join!(admitting, self.settle(to_settle))?;
            if !intake.shared.wind_down.is_cancelled() {
                return Ok(subscription.close().await?);
            }
            // The answer may be behind gigabytes of deliveries, and a lost ack only costs a repeat.
            let _ = timeout(intake.settings().drain_timeout / 8, subscription.close()).await;
            Ok(())
        };
        tokio::select! {
            biased;
            Err(error) = receive(intake, subscription, stop, pass_on) => Err(error.into()),
            finished = finish => finished,
        }
    }

    /// Acks each message once its records are stored, or its dead letter is confirmed.
    async fn settle(
        &mut self,
        mut received: mpsc::UnboundedReceiver<Writing>,
    ) -> anyhow::Result<()> {
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut is_receiving = true;
        while is_receiving || self.holding() > 0 {
            let due = self
                .in_order
                .front()
                .and_then(|first| first.ticket.as_ref());
            let due = due.map(|ticket| ticket.delivered + IN_ORDER_FOR);
            if let Some(due) = due.filter(|due| *due != timer.deadline()) {
                timer.as_mut().reset(due);
            }
            let (mut written, mut done) = (Vec::new(), Vec::new());
            tokio::select! {
                biased;
                Some(first) = async { Some(self.in_order.front_mut()?.await) } => {
                    self.in_order.pop_front();
                    written.extend(first);
                    while let Some(next) = self.in_order.front_mut().and_then(Pending::take_if_ready) {
                        self.in_order.pop_front();
                        written.push(next);
                    }
                }
                Some(first) = self.overdue.next() => {
                    written = with_all_ready(first, &mut self.overdue);
                    written.sort_by_key(|(ticket, _)| ticket.receipt.tag);
                }
                Some(first) = self.dead_lettering.next() => {
                    let answered = with_all_ready(first, &mut self.dead_lettering).into_iter();
                    done.extend(answered.filter_map(|(ticket, confirmed)| confirmed.then_some(ticket)));
                }
                () = &mut timer, if due.is_some() => {
                    let now = Instant::now();
                    let is_due = |first: &mut Writing| {
                        first.ticket.as_ref().is_some_and(|t| t.delivered + IN_ORDER_FOR <= now)
                    };
                    self.overdue.extend(std::iter::from_fn(|| self.in_order.pop_front_if(is_due)));
                }
                next = received.recv(), if is_receiving => {
                    is_receiving = next.is_some();
                    self.in_order.extend(next);
                    self.in_order.extend(std::iter::from_fn(|| received.try_recv().ok()));
                }
            }
            for (ticket, verdict) in written {
                match verdict {
                    Err(why) if !self.is_already_rejected(&ticket.message).await? => {
                        let answer = (self.intake.dead_letters).submit(ticket.message.clone(), why);
                        self.dead_lettering.push(Pending::new(ticket, answer));
                    }
                    Ok(()) if tracing::enabled!(tracing::Level::DEBUG) => {
                        let trace = ticket.message.load().await?.trace();
                        message_log::stored(&self.intake.input().name, &trace);
                        done.push(ticket);
                    }
                    _ => done.push(ticket),
                }
            }
            self.ack(done).await?;
        }
        Ok(())
    }

    async fn is_already_rejected(&mut self, message: &Message) -> Result<bool, amqp::Error> {
        if self.precautions.already_rejected.is_none() || !message.redelivered {
            return Ok(false);
        }
        let ours = message.fingerprint().await?;
        Ok((self.precautions.already_rejected)
            .take_if(|known| *known == ours)
            .is_some())
    }

    async fn ack(&self, tickets: Vec<Ticket>) -> anyhow::Result<()> {
        if tickets.is_empty() {
            return Ok(());
        }
        let metrics = self.intake.totals();
        let split = |ticket: Ticket| (ticket.receipt, (ticket.delivered, ticket._in_flight));
        let (receipts, deliveries): (Vec<_>, Vec<_>) = tickets.into_iter().map(split).unzip();
        self.subscription.ack(receipts).await?;
        let (now, count) = (Instant::now(), deliveries.len());
        for (delivered, _in_flight) in deliveries {
            (metrics.delivery_seconds).observe((now - delivered).as_secs_f64());
        }
        self.intake.metrics.count_acks(count as u64);
        Ok(())
    }

    fn holding(&self) -> usize {
        self.in_order.len() + self.overdue.len() + self.dead_lettering.len()
    }

    /// Withdraws all work but that on the oldest message.
    pub fn into_oldest(self) -> Option<Held> {
        let writing = self.in_order.into_iter().chain(self.overdue);
        let writing = writing.filter_map(|p| Some((p.ticket?, Wait::Write(p.answer))));
        let rejects = self.dead_lettering.into_iter();
        let rejects = rejects.filter_map(|p| Some((p.ticket?, Wait::DeadLetter(p.answer))));
        let (ticket, wait) = writing.chain(rejects).min_by_key(|(t, _)| t.receipt.tag)?;
        Some(Held {
            message: ticket.message,
            wait,
            held_for: ticket.delivered.elapsed(),
        })
    }
}

/// Takes each delivery at once, whatever the rest is waiting for. After `Ok` none will follow.
async fn receive(
    intake: &Intake,
    subscription: &Subscription,
    stop: &CancellationToken,
    mut pass_on: impl FnMut(Ticket),
) -> Result<(), amqp::Error> {
    let take_all = async move {
        while let Some((message, receipt)) = subscription.next().await? {
            pass_on(Ticket {
                message,
                receipt,
                delivered: Instant::now(),
                _in_flight: intake.totals().track_in_flight(),
            });
        }
        if stop.is_cancelled() {
            Ok(())
        } else {
            Err(amqp::Error::Cancelled)
        }
    };
    let cancel = async {
        stop.cancelled().await;
        subscription.cancel().await
    };
    let ended = if subscription.cancel_may_reorder {
        // What is delivered from now on returns at the close, to the head of the queue.
        stop.run_until_cancelled(take_all).await
    } else {
        let receiving = async { tokio::try_join!(take_all, cancel).map(drop) };
        intake.shared.wind_down.run_until_cancelled(receiving).await
    };
    if ended.is_none() {
        subscription.discard_rest().await;
    }
    ended.unwrap_or(Ok(()))
}

impl<T> Pending<T> {
    fn new(ticket: Ticket, answer: oneshot::Receiver<T>) -> Self {
        let ticket = Some(ticket);
        Self { ticket, answer }
    }

    fn take_if_ready(&mut self) -> Option<(Ticket, T)> {
        if self.answer.is_empty() {
            return None;
        }
        let answer = self.answer.try_recv().ok()?;
        Some((self.ticket.take()?, answer))
    }
}

impl<T> Future for Pending<T> {
    type Output = Option<(Ticket, T)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        let answer = std::task::ready!(self.answer.poll_unpin(cx));
        Poll::Ready(self.ticket.take().zip(answer.ok()))
    }
}

/// Gathers all that is ready for one ack, past the runtime's limit on work between two yields.
fn with_all_ready<T>(
    first: Option<(Ticket, T)>,
    others: &mut FuturesUnordered<Pending<T>>,
) -> Vec<(Ticket, T)> {
    let next = || tokio::task::unconstrained(others.next()).now_or_never()?;
    std::iter::once(first)
        .chain(std::iter::from_fn(next))
        .flatten()
        .collect()
}
