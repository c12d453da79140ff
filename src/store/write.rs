//! Sends a batch's statements, and finds each change's outcome.

use std::sync::Arc;

use itertools::Itertools;
use mongodb::bson::{RawDocument, RawDocumentBuf};

use super::read::{Documents, View};
use super::{Batch, Class, CollectionInfo, Outcome, Report, Store, classify};
use crate::merge::Record;
use crate::mongo::{
    DUPLICATE_KEY, Error, Topology, Verb, WRITE_DEADLINE, Written, has_cluster_time,
};

/// The smallest batch that skips its read. For a smaller one, checking the index costs as much.
const MIN_UNREAD_BATCH: usize = 32;

/// One try at a batch. A place is the position of a change in the batch.
pub(super) struct BatchWrite<'a> {
    pub store: &'a Store,
    pub info: &'a CollectionInfo,
    pub batch: &'a Batch,
    /// One for each change, and `Deferred` until it has a result.
    pub outcomes: Vec<Outcome>,
    races: u64,
}

impl Store {
    /// Keeps nothing for the next call.
    pub async fn write(&self, batch: &Batch, info: &CollectionInfo) -> Report {
        let mut write = BatchWrite {
            store: self,
            info,
            batch,
            outcomes: vec![Outcome::Deferred; batch.changes.len()],
            races: 0,
        };
        if let Err(error) = write.run().await {
            write.fail_the_rest(&error).await;
        }
        Report {
            outcomes: write.outcomes,
            races: write.races,
        }
    }
}

impl<'a> BatchWrite<'a> {
    pub fn record(&self, place: usize) -> &'a Record {
        &self.batch.changes[place].record
    }

    async fn run(&mut self) -> Result<(), Error> {
        let all = Vec::from_iter(0..self.outcomes.len());
        // While all keys are new the read finds nothing, and only the index need be looked for.
        let needs_no_read = self.batch.expects_new_keys
            && all.len() >= MIN_UNREAD_BATCH
            && self.store.index_has_entries(self.info).await;
        let reply = match needs_no_read {
            true => RawDocumentBuf::new(),
            false => self.read(&all, View::Durable).await?,
        };
        let mut unsure = self.write(&all, reply, true).await?;
        if unsure.is_empty() {
            return Ok(());
        }
        // A second read shows how far the multi-updates got. The rest go as a statement each.
        let reply = self.read(&unsure, View::Durable).await?;
        self.write(&unsure, reply, false).await?;
        // The first read showed that these were needed, so the multi-updates did write them.
        unsure.retain(|&place| matches!(self.outcomes[place], Outcome::Unchanged));
        self.note_updates(&unsure, unsure.len());
        Ok(())
    }

    pub async fn read(&self, places: &[usize], view: View) -> Result<RawDocumentBuf, Error> {
        let keys = places.iter().map(|&place| &self.record(place).key);
        let reply = self.store.read(keys.dedup().collect(), view, self.info);
        reply.await.map_err(|error| match error {
            // A read does not send the record, so the record is not why it fails.
            Error::Server { .. } | Error::Unreadable(_) if self.batch.is_single_record => {
                Error::Passing(error.to_string())
            }
            _ => error,
        })
    }

    /// Writes the changes at `places`, given the reply to their read. Returns those that have no
    /// outcome yet, because some multi-update failed or missed a document.
    async fn write(
        &mut self,
        places: &[usize],
        reply: RawDocumentBuf,
        may_share: bool,
    ) -> Result<Vec<usize>, Error> {
        let (store, changes) = (self.store, &self.batch.changes);
        let stored = Documents::new(&reply, &store.rules);
        let mut plan = store.plan(changes, places, &stored, self.info, may_share);
        // A standalone server reads what is not yet journaled. Any journaled write flushes it all.
        if plan.skips.len() == places.len() && self.may_be_standalone(&reply).await? {
            plan.upserts.extend(plan.skips.pop());
        }
        drop(reply);

        let send = |verb, statements| store.mongo.bulk(verb, store.name(), statements);
        // All are awaited even if one fails, so that none is still under way at the retry.
        let (inserted, updated, multi_updated) = tokio::join!(
            send(Verb::Insert, plan.inserts.statements),
            send(Verb::Update, plan.updates.statements),
            send(Verb::Update, plan.multi_updates.statements),
        );
        let not_inserted = inserted.map(|reply| self.take_inserts(&plan.inserts.places, reply));
        let not_updated = updated.map(|reply| self.take_updates(&plan.updates.places, reply));
        let shared = plan.multi_updates.places.concat();
        let unsure = self.take_multi_updates(shared, multi_updated?);

        // An insert can fail where a merge would not, so only an upsert's failure counts.
        let mut upserts = [plan.upserts, not_inserted?, not_updated?].concat();
        upserts.sort_unstable();
        self.upsert(&upserts).await?;
        for place in plan.skips {
            self.outcomes[place] = Outcome::Unchanged;
        }
        Ok(unsure)
    }

    /// May ask the server again, since it can have restarted as a standalone after the inspection.
    async fn may_be_standalone(&self, reply: &RawDocument) -> Result<bool, Error> {
        Ok(self.info.topology == Topology::Standalone
            || !has_cluster_time(reply)
                && self.store.mongo.topology(WRITE_DEADLINE).await? == Topology::Standalone)
    }

    /// Returns the changes that were not inserted.
    fn take_inserts(&mut self, places: &[usize], written: Written) -> Vec<usize> {
        let races = written.errors.iter().filter(|e| e.code == DUPLICATE_KEY);
        self.races += races.count() as u64;
        let (done, failed) = written.partition(places);
        if written.n < done.len() {
            return places.to_vec();
        }
        for place in done {
            self.outcomes[place] = Outcome::Inserted;
        }
        failed
    }

    /// Returns the changes that failed. The reply has only totals, so if one statement missed its
    /// document, that is all of them.
    fn take_updates(&mut self, places: &[usize], written: Written) -> Vec<usize> {
        let (done, failed) = written.partition(places);
        if written.n < done.len() {
            return places.to_vec();
        }
        self.note_updates(&done, written.modified);
        failed
    }

    /// Returns all of the changes if any is in doubt, because the reply has only totals.
    fn take_multi_updates(&mut self, places: Vec<usize>, written: Written) -> Vec<usize> {
        if !written.errors.is_empty() || written.n < places.len() {
            return places;
        }
        self.note_updates(&places, written.modified);
        Vec::new()
    }

    /// The updates at `places` succeeded, and `modified` of them changed their document.
    pub fn note_updates(&mut self, places: &[usize], modified: usize) {
        for (rank, &place) in places.iter().enumerate() {
            self.outcomes[place] = match rank < modified {
                true => Outcome::Updated,
                false => Outcome::Unchanged,
            };
        }
    }

    async fn fail_the_rest(&mut self, error: &Error) {
        let is_alone = self.batch.is_single_record;
        let mut failure = classify::command_failure(error, is_alone);
        // A server that takes a small write is not down, so this one was too large for its time.
        if classify::is_timeout(error) && !is_alone && self.store.probe().await.is_ok() {
            failure.class = Class::Batch;
        }
        let failed = Outcome::Failed(Arc::new(failure));
        let rest = (self.outcomes.iter_mut()).filter(|o| matches!(o, Outcome::Deferred));
        rest.for_each(|outcome| *outcome = failed.clone());
    }
}
