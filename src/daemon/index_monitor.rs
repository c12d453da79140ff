//! Keeps the indexes in place, and readiness true while the queue is idle.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use tokio::sync::watch;
use tracing::{info, warn};

use super::writer::GuardedStore;
use super::{Ingest, MissingSettings, Tasks};
use crate::backoff::Backoff;
use crate::daemon::telemetry::Condition;
use crate::finding::{Finding, Status};
use crate::lock::Locks;
use crate::mongo::Error;
use crate::store::{CollectionInfo, INSPECT_DEADLINE, Obstacle, Store};

const INSPECT_INTERVAL: Duration = Duration::from_secs(2);
/// A build that takes longer is reported as the reason for not being ready.
const SLOW_BUILD: Duration = Duration::from_secs(5);

type Inspected = Result<Option<CollectionInfo>, Obstacle>;

pub fn start(
    ingest: &Arc<Ingest>,
    condition: Condition,
    lookups: Condition,
    services: &mut Tasks,
) -> GuardedStore {
    let (info, receiver) = watch::channel(None);
    let store = GuardedStore {
        ingest: ingest.clone(),
        info: receiver,
        lookups,
    };
    let ingest = ingest.clone();
    services.spawn(async move {
        start_up(&ingest, &info, &condition).await?;
        let mut backoff = Backoff::new();
        tokio::time::sleep(INSPECT_INTERVAL).await;
        loop {
            let found = ingest.store.inspect().await;
            match repair(&ingest.store, found, &info, &condition, false).await {
                Ok(()) => {
                    condition.holds();
                    backoff = Backoff::new();
                    tokio::time::sleep(INSPECT_INTERVAL).await;
                }
                Err(obstacle) => {
                    condition.fails(obstacle);
                    backoff.wait().await;
                }
            }
        }
    });
    store
}

/// Waits out an outage, but fails for what can never work.
async fn start_up(
    ingest: &Ingest,
    info: &watch::Sender<Option<CollectionInfo>>,
    condition: &Condition,
) -> anyhow::Result<()> {
    let store = &ingest.store;
    let (mut backoff, mut logged) = (Backoff::new(), HashSet::new());
    report(store.diagnose_url(), &mut logged)?;
    loop {
        // Asked together, since each answer takes several round trips.
        let (findings, found) = tokio::join!(store.diagnose(), store.inspect());
        let inspected = match findings {
            Ok(findings) => {
                report(findings, &mut logged)?;
                match obstacle_to_an_index(ingest, &found).await? {
                    Some(why) => Err(Error::Other(why).into()),
                    None => repair(store, found, info, condition, true).await,
                }
            }
            Err(error) => Err(error.into()),
        };
        match inspected {
            Ok(()) => break,
            Err(obstacle) if stops_a_start(&obstacle) => return Err(obstacle.into()),
            Err(obstacle) => condition.fails(obstacle),
        }
        backoff.wait().await;
    }
    condition.holds();
    // Ingest needs no lock, so the locks collection is diagnosed after readiness.
    let locks = Locks::new(&store.mongo.config);
    report(locks.diagnose().await, &mut logged)
}

/// An index for the wrong key would outlast this replica, and get the others' records refused.
async fn obstacle_to_an_index(
    ingest: &Ingest,
    found: &Inspected,
) -> anyhow::Result<Option<String>> {
    if matches!(found, Ok(Some(_)) | Err(Obstacle::Collation(_))) {
        return Ok(None);
    }
    match ingest.roster.rules_in_the_way().await {
        Ok(other) => Ok(other.map(|other| format!("{other}, so the unique index must wait"))),
        Err(error) if error.is::<MissingSettings>() => Err(error),
        Err(error) => Ok(Some(error.to_string())),
    }
}

/// Logs each warning once, and turns a failure into an error.
fn report(
    findings: impl IntoIterator<Item = Finding>,
    logged: &mut HashSet<&'static str>,
) -> anyhow::Result<()> {
    for finding in findings {
        let (check, detail) = (finding.check, finding.detail);
        let remedy = finding.remedy.unwrap_or_default();
        match finding.status {
            Status::Fail => bail!("{detail}; {remedy}"),
            Status::Warn if logged.insert(check) => warn!(check, remedy, "{detail}"),
            Status::Warn | Status::Ok => {}
        }
    }
    Ok(())
}

fn stops_a_start(obstacle: &Obstacle) -> bool {
    match obstacle {
        Obstacle::Mongo(error) => matches!(error, Error::Credentials(_) | Error::Setup { .. }),
        Obstacle::Duplicates(_) | Obstacle::Collation(_) | Obstacle::IndexRefused(_) => true,
    }
}

async fn build_and_report(store: &Store, condition: &Condition) -> Result<(), Obstacle> {
    let mut build = std::pin::pin!(store.build_index());
    loop {
        match tokio::time::timeout(SLOW_BUILD, &mut build).await {
            Ok(built) => return built,
            Err(_) => condition.fails(
                "waiting for the unique index to be built, which on a replica set takes a \
                 majority of its members; db.currentOp() shows the progress",
            ),
        }
    }
}

/// Builds the indexes that were not found, and then tries a write.
async fn repair(
    store: &Store,
    mut found: Inspected,
    info: &watch::Sender<Option<CollectionInfo>>,
    condition: &Condition,
    starting: bool,
) -> Result<(), Obstacle> {
    if let Ok(None) = found {
        if info.send_replace(None).is_some() {
            condition.fails("the unique index is gone; building it again");
            build_and_report(store, condition).await?;
        } else if starting {
            info!("building the unique index");
            build_and_report(store, condition).await?;
        } else {
            // Quietly, so as not to hide why the last build failed.
            store.build_index().await?;
        }
        found = store.inspect().await;
    }
    if let Ok(Some(CollectionInfo { unindexed, .. })) = &found
        && !unindexed.is_empty()
    {
        info.send_replace(found.as_ref().ok().cloned().flatten());
        for path in unindexed {
            condition.fails(format_args!("building the index on the identifier {path}"));
            store.build_identifier_index(path).await?;
        }
        found = store.inspect().await;
    }
    if !matches!(found, Err(Obstacle::Mongo(_))) {
        info.send_replace(found.as_ref().ok().cloned().flatten());
    }
    found?.ok_or(Error::Other(
        "the unique index is not there after its build".into(),
    ))?;
    if starting {
        // The prefetch depends on the distance, and the first answers had to wait for a connection.
        let (probed, _) = tokio::join!(store.probe(), store.mongo.topology(INSPECT_DEADLINE));
        return Ok(probed?);
    }
    Ok(store.probe().await?)
}
