//! One pass over the dead queue that lists, replays or drops some of its letters.

use std::sync::Arc;

use super::browser::Browser;
use crate::amqp::{Broker, Connection, DeadLetter, Publisher, Queue, Spool};

/// What happens to the selected dead letters.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposal {
    Keep,
    Replay,
    Drop,
}

/// Calls `choose` with each dead letter that was queued at the start, oldest first, and with their
/// total count, until it has chosen `limit` of them.
///
/// A replayed letter is acked only after its copy is confirmed, so a crash can duplicate it but not
/// lose it. This takes no lock against other sweeps.
pub async fn sweep(
    broker: &Broker,
    spool: Arc<Spool>,
    disposal: Disposal,
    limit: u64,
    choose: impl AsyncFnMut(&DeadLetter, u32) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut browser = Browser::open(Connection::open(broker, "dead letters").await?, spool).await?;
    let outcome = visit_pages(&mut browser, broker, disposal, limit, choose).await;
    let closed = browser.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn visit_pages(
    browser: &mut Browser,
    broker: &Broker,
    disposal: Disposal,
    mut limit: u64,
    mut choose: impl AsyncFnMut(&DeadLetter, u32) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut page = browser.page().await?;
    // Republishing resets a letter's delivery count. It applies to all that stay or to none, to
    // keep their order. The first page decides, since the oldest have been requeued the most.
    let (mut renewer, mut replayer) = (None, None);
    if browser.would_age_out(&page) {
        renewer = Some(Publisher::open(broker, Queue::Dead).await?);
    }
    if disposal == Disposal::Replay {
        replayer = Some(Publisher::open(broker, Queue::Work).await?);
    }
    while !page.is_empty() {
        let (mut leaving, mut staying) = (Vec::new(), Vec::new());
        for letter in page {
            let is_chosen = limit > 0 && choose(&letter, browser.total).await?;
            limit -= u64::from(is_chosen);
            match is_chosen && disposal != Disposal::Keep {
                true => leaving.push(letter),
                false => staying.push(letter),
            }
        }
        match &mut replayer {
            Some(publisher) => browser.move_to(Queue::Work, publisher, leaving).await?,
            None => browser.remove(leaving).await?,
        }
        if let Some(publisher) = &mut renewer {
            browser.move_to(Queue::Dead, publisher, staying).await?;
        }
        if limit == 0 && renewer.is_none() && browser.can_stop() {
            break;
        }
        page = browser.page().await?;
    }
    for publisher in replayer.into_iter().chain(renewer) {
        publisher.close().await;
    }
    Ok(())
}
