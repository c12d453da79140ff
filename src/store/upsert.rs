//! Writes a batch with the cheapest statements that are safe.

use std::collections::HashMap;

use mongodb::bson::{Bson, Document, RawDocumentBuf, doc};

use super::{Batch, Store, Target, refusal, statements};
use crate::mongo::{DUPLICATE_KEY, Error, Topology, Verb, WRITE_DEADLINE, Written};
use crate::record::{ABBS, Change, Rejection, SOURCE, STAMP};
use crate::telemetry::Metrics;

/// For fewer changes, a read costs no more than the look for the index.
const MIN_BLIND_ROUND: usize = 32;

/// The changes of one round, sorted by the statement that each needs.
#[derive(Default)]
struct Plan<'a> {
    inserts: Vec<&'a Change<'a>>,
    /// Changes with their documents' ids, and whether each is newer than the stamp that was read.
    by_id: Vec<(&'a Change<'a>, Bson, bool)>,
    by_key: Vec<&'a Change<'a>>,
    skipped: Vec<&'a Change<'a>>,
}

#[derive(Default)]
struct Tally {
    inserted: usize,
    unchanged: usize,
    races: usize,
    refused: Vec<(Vec<usize>, Rejection)>,
}

impl Tally {
    fn add_updates(&mut self, written: &Written) {
        self.inserted += written.upserted.len();
        self.unchanged += written
            .n
            .saturating_sub(written.modified + written.upserted.len());
    }
}

impl Store {
    /// After `Ok`, each record is durably stored or refused. After an error, call it again with
    /// the same batch: it goes on where it stopped.
    pub async fn write(
        &self,
        batch: &mut Batch<'_>,
        target: &Target,
        metrics: &Metrics,
    ) -> Result<(), Error> {
        while let Some(round) = batch.next_round() {
            let tally = match self.write_round(round, batch, target).await {
                Ok(tally) => tally,
                Err(error) => {
                    batch.doubt_all();
                    return Err(error);
                }
            };
            let records: usize = round.iter().map(|change| change.positions.len()).sum();
            let refused: usize = tally.refused.iter().map(|(records, _)| records.len()).sum();
            let updated = records.saturating_sub(refused + tally.inserted + tally.unchanged);
            metrics.inserted.inc_by(tally.inserted as u64);
            metrics.updated.inc_by(updated as u64);
            metrics.unchanged.inc_by(tally.unchanged as u64);
            metrics.races.inc_by(tally.races as u64);
            let all_were_new = tally.inserted == round.len();
            batch.finish_round(tally.refused, all_were_new);
        }
        Ok(())
    }

    async fn write_round(
        &self,
        round: &[Change<'_>],
        batch: &Batch<'_>,
        target: &Target,
    ) -> Result<Tally, Error> {
        // While all names are new the read finds nothing, and only the index need be looked for.
        let is_blind = batch.expects_new_names()
            && round.len() >= MIN_BLIND_ROUND
            && self.index_has_entries(target).await;
        let stored = if is_blind {
            Vec::new()
        } else {
            self.read(round, target).await?
        };
        let mut plan = self.plan(round, &stored, batch, target);
        // A standalone server reads what is not yet journaled. Any journaled write flushes it all.
        if plan.skipped.len() == round.len() && self.may_be_standalone(target).await? {
            plan.by_key.extend(plan.skipped.pop());
        }
        let mut tally = Tally {
            unchanged: plan.skipped.iter().map(|c| c.positions.len()).sum(),
            ..Tally::default()
        };

        // Both are awaited even if one fails, so that neither is still under way at the retry.
        let (inserted, updated) =
            tokio::join!(self.insert(&plan), self.update_by_id(&plan, target));
        let (inserted, updated) = (inserted?, updated?);

        // Whatever went wrong for one document, the upsert by key either mends it or has the verdict.
        tally.inserted = inserted.n;
        for error in inserted.errors {
            tally.races += usize::from(error.code == DUPLICATE_KEY);
            plan.by_key.push(plan.inserts[error.index]);
        }
        if updated.errors.is_empty() && updated.n == plan.by_id.len() {
            tally.add_updates(&updated);
        } else {
            // The reply has only a total, so any of these may be the one that missed.
            plan.by_key
                .extend(plan.by_id.iter().map(|(change, ..)| *change));
        }

        let upserted = self.upsert_by_key(&plan.by_key, target).await?;
        tally.add_updates(&upserted);
        for error in upserted.errors {
            let positions = plan.by_key[error.index].positions.clone();
            tally
                .refused
                .push((positions, refusal::judge(error, &self.rules.key)?));
        }
        Ok(tally)
    }

    /// Asks again, because the server may have restarted as one since the last look.
    async fn may_be_standalone(&self, target: &Target) -> Result<bool, Error> {
        Ok(target.topology == Topology::Standalone
            || self.mongo.topology(WRITE_DEADLINE).await? == Topology::Standalone)
    }

    /// A document that does not fit the one reply is taken for absent, and merged by key later.
    async fn read(
        &self,
        round: &[Change<'_>],
        target: &Target,
    ) -> Result<Vec<RawDocumentBuf>, Error> {
        let stored = self
            .rules
            .key
            .iter()
            .chain(&self.rules.keep)
            .map(String::as_str);
        let fields = stored.chain([ABBS, SOURCE, STAMP]);
        let majority = self.mongo.config.writes_to_majority();
        let command = doc! {
            "find": self.name(),
            "filter": self.keys_filter(round.iter().map(|change| change.key)),
            "projection": fields.map(|f| (f.to_owned(), 1.into())).collect::<Document>(),
            "batchSize": i32::MAX,
            "singleBatch": true,
            "readConcern": {"level": if majority { "majority" } else { "local" }},
        };
        self.mongo
            .list_raw(target.exactly(command), WRITE_DEADLINE)
            .await
    }

    fn plan<'a>(
        &self,
        round: &'a [Change<'a>],
        stored: &'a [RawDocumentBuf],
        batch: &Batch,
        target: &Target,
    ) -> Plan<'a> {
        let keyed = |document: &'a RawDocumentBuf| {
            let parts = self
                .rules
                .key
                .iter()
                .map(|field| document.get_str(field).ok());
            let id = Bson::try_from(document.get("_id").ok()??).ok()?;
            Some((parts.collect::<Option<Vec<_>>>()?, (id, document)))
        };
        let mut stored: HashMap<_, _> = stored.iter().filter_map(keyed).collect();
        let read_is_durable = self.mongo.config.writes_to_majority();

        let mut plan = Plan::default();
        for change in round {
            let key: Vec<_> = change.key.iter().map(String::as_str).collect();
            let Some((id, document)) = stored.remove(&key) else {
                plan.inserts.push(change);
                continue;
            };
            if read_is_durable
                && !batch.is_doubtful(change)
                && statements::is_stored(change, document)
            {
                plan.skipped.push(change);
            } else if target.topology == Topology::Sharded {
                // Only a filter with the shard key goes to one shard.
                plan.by_key.push(change);
            } else {
                plan.by_id
                    .push((change, id, statements::is_newer(change, document)));
            }
        }
        plan
    }

    async fn insert(&self, plan: &Plan<'_>) -> Result<Written, Error> {
        let document =
            |change: &&Change| statements::new_document(self.key_filter(change.key), change);
        let documents = plan.inserts.iter().map(document);
        self.mongo.bulk(Verb::Insert, self.name(), documents).await
    }

    async fn update_by_id(&self, plan: &Plan<'_>, target: &Target) -> Result<Written, Error> {
        let updates = plan
            .by_id
            .iter()
            .map(|(change, id, is_newer)| statements::update_by_id(change, id, *is_newer));
        let statements = updates.map(|s| target.exactly(s));
        self.mongo.bulk(Verb::Update, self.name(), statements).await
    }

    async fn upsert_by_key(
        &self,
        changes: &[&Change<'_>],
        target: &Target,
    ) -> Result<Written, Error> {
        let upsert = |change: &&Change| {
            let filter = self.key_filter(change.key);
            target.exactly(doc! {"q": filter, "u": statements::update(change), "upsert": true})
        };
        let statements = changes.iter().map(upsert);
        self.mongo.bulk(Verb::Update, self.name(), statements).await
    }
}
