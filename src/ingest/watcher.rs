//! Keeps the unique index in place, and readiness true while the queue is idle.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tracing::info;

use super::{Ingest, Tasks};
use crate::backoff::Backoff;
use crate::mongo::Error;
use crate::store::{Obstacle, Store, Target};
use crate::telemetry::Condition;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// The receiver holds `None` while nothing may be written, for want of the index.
pub fn start(
    ingest: &Arc<Ingest>,
    condition: Condition,
    services: &mut Tasks,
) -> watch::Receiver<Option<Target>> {
    let (target, receiver) = watch::channel(None);
    let ingest = ingest.clone();
    services.spawn(async move {
        let mut backoff = Backoff::new();
        let mut starting = true;
        loop {
            match look(&ingest.store, &target, &condition, starting).await {
                Ok(()) => {
                    condition.holds();
                    (starting, backoff) = (false, Backoff::new());
                    tokio::time::sleep(LOOK_INTERVAL).await;
                }
                Err(obstacle) if starting && stops_a_start(&obstacle) => {
                    return Err(obstacle.into());
                }
                Err(obstacle) => {
                    condition.fails(obstacle);
                    backoff.wait().await;
                }
            }
        }
    });
    receiver
}

fn stops_a_start(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::Mongo(error) => matches!(error, Error::Credentials(_)),
        Obstacle::Duplicates(_) | Obstacle::Collation(_) => true,
    }
}

async fn look(
    store: &Store,
    target: &watch::Sender<Option<Target>>,
    condition: &Condition,
    starting: bool,
) -> Result<(), Obstacle> {
    let mut found = store.inspect().await;
    if let Ok(None) = found {
        // Said once, so that it does not hide why an earlier build failed.
        if target.send_replace(None).is_some() {
            condition.fails("the unique index is gone; building it again");
        } else if starting {
            info!("building the unique index");
        }
        store.build_index().await?;
        found = store.inspect().await;
    }
    if !matches!(found, Err(Obstacle::Mongo(_))) {
        target.send_replace(found.as_ref().ok().cloned().flatten());
    }
    found?.ok_or(Error::Other(
        "the unique index is not there after its build".into(),
    ))?;
    Ok(store.probe().await?)
}
