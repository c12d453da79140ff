//! Sends a batch's statements, and finds each change's outcome.

use std::sync::Arc;

use itertools::Itertools;
use mongodb::bson::{RawDocument, RawDocumentBuf};
use tokio::time::Instant;

use super::StatementKind::{Insert, Update};
use super::evidence::{Sent, Success};
use super::read::Documents;
use super::{Batch, Class, CollectionInfo, Outcome, Report, Store, classify, statements};
use crate::mongo::{
    DUPLICATE_KEY, Error, Topology, Verb, WRITE_DEADLINE, Written, has_cluster_time,
};
use crate::record::Record;

/// The smallest batch that skips its read. For a smaller one, checking the index costs as much.
const MIN_UNREAD_BATCH: usize = 32;

/// One try at a batch.
struct BatchWrite<'a> {
    store: &'a Store,
    info: &'a CollectionInfo,
    batch: &'a Batch,
    outcomes: Vec<Option<Outcome>>,
    sent: Vec<Sent>,
    /// For each change, whether its insert or update failed, other than in a race.
    has_failed: Vec<bool>,
    successes: Vec<Success<'a>>,
    races: u64,
}

impl Store {
    /// Tries each change once, and keeps nothing for the next try.
    pub async fn write(&self, batch: &Batch, info: &CollectionInfo) -> Report {
        let unsent = Sent {
            kind: Update,
            at: Instant::now(),
        };
        let mut write = BatchWrite {
            store: self,
            info,
            batch,
            outcomes: vec![None; batch.changes.len()],
            sent: vec![unsent; batch.changes.len()],
            has_failed: vec![false; batch.changes.len()],
            successes: Vec::new(),
            races: 0,
        };
        if let Err(error) = write.run().await {
            let open = write.outcomes.iter().positions(Option::is_none);
            write.fail(&open.collect_vec(), &error).await;
        }
        let mut report = Report {
            outcomes: write.outcomes.into_iter().flatten().collect(),
            evidence: Vec::new(),
            races: write.races,
        };
        self.add_evidence(&mut report, batch, &write.sent, &write.successes, info)
            .await;
        report
    }
}

impl<'a> BatchWrite<'a> {
    fn record(&self, place: usize) -> &'a Record {
        &self.batch.changes[place].record
    }

    /// After `Ok`, every change has its outcome.
    async fn run(&mut self) -> Result<(), Error> {
        let all = Vec::from_iter(0..self.outcomes.len());
        // While all keys are new the read finds nothing, and only the index need be looked for.
        let needs_no_read = self.batch.expects_new_keys
            && all.len() >= MIN_UNREAD_BATCH
            && self.store.index_has_entries(self.info).await;
        let reply = match needs_no_read {
            true => RawDocumentBuf::new(),
            false => self.read(&all).await?,
        };
        let mut unsure = self.write(&all, reply, true).await?;
        let Some(sent) = unsure.first().map(|&place| self.sent[place]) else {
            return Ok(());
        };
        // A second read shows how far the multi-updates got. The rest go as a statement each.
        let reply = self.read(&unsure).await?;
        self.write(&unsure, reply, false).await?;
        // The first read showed that these were needed, so the multi-updates did write them.
        unsure.retain(|&place| matches!(self.outcomes[place], Some(Outcome::Unchanged)));
        self.succeed(sent, &unsure, unsure.len());
        Ok(())
    }

    async fn read(&self, places: &[usize]) -> Result<RawDocumentBuf, Error> {
        let keys = places.iter().map(|&place| &self.record(place).key);
        self.store.read(keys.collect_vec(), self.info).await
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
        (plan.absent.iter()).for_each(|&place| self.sent[place].kind = Insert);

        let at = Instant::now();
        let send = |verb, statements| store.mongo.bulk(verb, store.name(), statements);
        // All are awaited even if one fails, so that none is still under way at the retry.
        let (inserted, updated, multi_updated) = tokio::join!(
            send(Verb::Insert, plan.inserts.statements),
            send(Verb::Update, plan.updates.statements),
            send(Verb::Update, plan.multi_updates.statements),
        );
        let (mut upserts, mut first_error) = (plan.upserts, None);
        for (kind, places, result) in [
            (Insert, plan.inserts.places, inserted),
            (Update, plan.updates.places, updated),
        ] {
            let sent = Sent { kind, at };
            self.note_sent(&places, sent);
            match result {
                Ok(written) => upserts.extend(self.take_first_reply(sent, &places, written)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        let sent = Sent { kind: Update, at };
        self.note_sent(&plan.multi_updates.places.concat(), sent);
        let unsure = self.take_multi_reply(sent, &plan.multi_updates.places, multi_updated?);
        first_error.map_or(Ok(()), Err)?;

        upserts.sort_unstable();
        self.upsert(&upserts).await?;
        for place in plan.skips {
            self.outcomes[place] = Some(Outcome::Unchanged);
        }
        Ok(unsure)
    }

    /// May ask the server again, since it can have restarted as a standalone after the inspection.
    async fn may_be_standalone(&self, reply: &RawDocument) -> Result<bool, Error> {
        Ok(self.info.topology == Topology::Standalone
            || !has_cluster_time(reply)
                && self.store.mongo.topology(WRITE_DEADLINE).await? == Topology::Standalone)
    }

    /// A change that has already failed keeps the command in which it first did.
    fn note_sent(&mut self, places: &[usize], sent: Sent) {
        for &place in places.iter().filter(|&&place| !self.has_failed[place]) {
            self.sent[place] = sent;
        }
    }

    /// Returns all of the changes if any is in doubt, because the reply has only totals.
    fn take_multi_reply(
        &mut self,
        sent: Sent,
        places: &[Vec<usize>],
        written: Written,
    ) -> Vec<usize> {
        for &place in written.errors.iter().flat_map(|error| &places[error.index]) {
            self.has_failed[place] = true;
        }
        let places = places.concat();
        if !written.errors.is_empty() || written.n < places.len() {
            return places;
        }
        self.succeed(sent, &places, written.modified);
        Vec::new()
    }

    /// Returns the changes that need an upsert. That either succeeds or has the verdict: an insert
    /// can fail where a merge into the existing document would not.
    fn take_first_reply(&mut self, sent: Sent, places: &[usize], written: Written) -> Vec<usize> {
        let mut failed = vec![false; places.len()];
        for error in &written.errors {
            failed[error.index] = true;
            if sent.kind == Insert && error.code == DUPLICATE_KEY {
                self.races += 1;
                self.sent[places[error.index]].kind = Update;
            } else {
                self.has_failed[places[error.index]] = true;
            }
        }
        let (again, done): (Vec<_>, Vec<_>) =
            (places.iter().zip(failed)).partition_map(|(&place, failed)| match failed {
                true => itertools::Either::Left(place),
                false => itertools::Either::Right(place),
            });
        if written.n < done.len() {
            // The reply has only a total, so any of them may be the one whose document is gone.
            return places.to_vec();
        }
        let changed = if sent.kind == Insert {
            written.n
        } else {
            written.modified
        };
        self.succeed(sent, &done, changed);
        again
    }

    async fn upsert(&mut self, places: &[usize]) -> Result<(), Error> {
        let store = self.store;
        let needs_read = store.rules.table.iter().any(|f| f.rule.compares_by_type());
        let reply = match needs_read && !places.is_empty() {
            true => self.read(places).await?,
            false => RawDocumentBuf::new(),
        };
        let stored = Documents::new(&reply, &store.rules);
        let upsert = |place: &usize| {
            let record = self.record(*place);
            statements::upsert(record, stored.get(&record.key), &store.rules)
        };
        let statements = places.iter().map(upsert);
        let statements = statements
            .map(|s| self.info.with_simple_collation(s))
            .collect_vec();
        let at = Instant::now();
        for &place in places.iter().filter(|&&place| !self.has_failed[place]) {
            self.sent[place].at = at;
        }
        let written = store
            .mongo
            .bulk(Verb::Update, store.name(), statements)
            .await?;

        for error in written.errors {
            let (place, is_alone) = (places[error.index], self.batch.is_single_record);
            let failure = classify::statement_failure(error, &store.rules.key, is_alone);
            self.outcomes[place] = Some(Outcome::Failed(failure.into()));
        }
        let sent = |kind| Sent { kind, at };
        let inserted = written.upserted.iter().map(|&i| places[i]).collect_vec();
        self.succeed(sent(Insert), &inserted, inserted.len());
        let updated = places
            .iter()
            .copied()
            .filter(|&p| self.outcomes[p].is_none());
        self.succeed(sent(Update), &updated.collect_vec(), written.modified);
        Ok(())
    }

    /// `changed` of the statements at `places` changed their document.
    fn succeed(&mut self, sent: Sent, places: &[usize], changed: usize) {
        for (rank, &place) in places.iter().enumerate() {
            self.outcomes[place] = Some(match sent.kind {
                Insert => Outcome::Inserted,
                Update if rank < changed => Outcome::Updated,
                Update => Outcome::Unchanged,
            });
        }
        if changed > 0 {
            self.successes.push(Success {
                sent,
                keys: places.iter().map(|&p| &self.record(p).key).collect(),
                is_each: changed == places.len(),
            });
        }
    }

    async fn fail(&mut self, places: &[usize], error: &Error) {
        let is_alone = self.batch.is_single_record;
        let mut failure = classify::command_failure(error, is_alone);
        // A server that takes a small write is not down, so this one was too large for its time.
        if classify::is_timeout(error) && !is_alone && self.store.probe().await.is_ok() {
            failure.class = Class::Batch;
        }
        let outcome = Outcome::Failed(Arc::new(failure));
        for &place in places {
            self.outcomes[place] = Some(outcome.clone());
        }
    }
}
