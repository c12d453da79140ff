//! What the scheduler writes to in the daemon.

use std::sync::Arc;

use tokio::sync::watch;

use super::Ingest;
use super::scheduler::{Control, Writer};
use super::telemetry::Condition;
use crate::merge::Key;
use crate::store::{Batch, Class, CollectionInfo, Failure, Report};

/// The store, for as long as it has its unique index.
#[derive(Clone)]
pub struct GuardedStore {
    pub ingest: Arc<Ingest>,
    pub info: watch::Receiver<Option<CollectionInfo>>,
    /// Holds unless companies cannot be looked up.
    pub lookups: Condition,
}

impl Writer for GuardedStore {
    fn may_refuse(&self) -> bool {
        (self.info.borrow().as_ref()).is_none_or(|info| info.may_refuse)
    }

    fn is_far(&self) -> bool {
        self.ingest.store.mongo.is_far()
    }

    async fn write(&self, batch: Batch) -> Report {
        if !self.ingest.roster.has_claim() {
            let failure = Failure::new(
                Class::Server,
                0,
                "waiting to renew the claim of these rules",
            );
            return Report::of_failure(&batch, failure);
        }
        let info = self.info.borrow().clone();
        if let Some(info) = info {
            return self.ingest.store.upsert(&batch, &info).await;
        }
        let failure = Failure::new(Class::Server, 0, "waiting for the unique index");
        Report::of_failure(&batch, failure)
    }

    async fn control(&self, keys: &[Key]) -> Control {
        let (roster, store) = (&self.ingest.roster, &self.ingest.store);
        let (beat, probe) = tokio::join!(roster.beat(), store.probe_keys(keys));
        beat.and(probe).map_err(|error| error.to_string())
    }
}
