//! The one write path: read, merge, and then skip, insert or patch.
//!
//! It tries once. What missed or failed is reported, and the scheduler sends it again.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use mongodb::bson::rawdoc;

use super::plan::{Command, Plan};
use super::read::Read;
use super::{Batch, Class, CollectionInfo, Failure, Outcome, Report, RunReport, Store, classify};
use crate::merge::Key;
use crate::mongo::{DUPLICATE_KEY, Error, Topology, Verb, WRITE_DEADLINE, Written};

/// The smallest batch that skips its read. For a smaller one, checking the index costs as much.
const MIN_UNREAD_BATCH: usize = 32;
const COMMANDS_AT_ONCE: usize = 8;

impl Store {
    /// Keeps nothing for the next call.
    pub async fn upsert(&self, batch: &Batch, info: &CollectionInfo) -> Report {
        let mut plan = Plan::new(batch, &self.rules, info);
        let read = self.read_into(&mut plan, batch, info).await;
        let (mut report, commands) = plan.finish();
        let confirmed = match read {
            Ok(true) => Ok(()),
            Ok(false) => self.confirm_read(batch, &report.runs, info).await,
            Err(error) => Err(error),
        };
        if let Err(error) = confirmed {
            let error = match error {
                // Neither step sends the record, so the record is not why it fails.
                Error::Server { .. } | Error::Unreadable(_) if batch.is_single_record() => {
                    Error::Passing(error.to_string())
                }
                _ => error,
            };
            return Report::of_failure(batch, self.command_failure(&error, batch).await);
        }
        // All are awaited even if one fails, so that none is still under way at the retry.
        let sending = stream::iter(commands).map(|command| self.send(command));
        let replies: Vec<_> = sending.buffer_unordered(COMMANDS_AT_ONCE).collect().await;
        for (command, reply) in replies {
            match reply {
                Ok(written) if command.has_own_errors => {
                    self.take_own_reply(&command, written, batch, info, &mut report);
                }
                Ok(written) => take_shared_reply(&command, &written, &mut report),
                Err(error) => {
                    let failure = Arc::new(self.command_failure(&error, batch).await);
                    for target in &command.targets {
                        let records = batch.runs[target.run].records.len();
                        report.runs[target.run].fail_whole(records, &failure);
                    }
                }
            }
        }
        report
    }

    /// Returns whether what was read is known to be durable.
    async fn read_into(
        &self,
        plan: &mut Plan<'_>,
        batch: &Batch,
        info: &CollectionInfo,
    ) -> Result<bool, Error> {
        let is_exact = batch.needs_exact_read();
        // While all keys are new the read finds nothing, and only the index need be looked for.
        if batch.expects_new_keys
            && !is_exact
            && batch.runs.len() >= MIN_UNREAD_BATCH
            && self.index_has_entries(info).await
        {
            for index in 0..batch.runs.len() {
                if !plan.add(index, None) {
                    break;
                }
            }
            return Ok(true);
        }
        let is_majority = self.mongo.config.writes_to_majority();
        let concern = if is_majority {
            self.await_earlier_tries(batch, info).await?;
            self.mongo.current_majority(WRITE_DEADLINE).await?
        } else {
            rawdoc! {"level": "local"}
        };
        let how = Read {
            concern,
            collation: info.collation,
            is_exact,
        };
        let keys: Vec<&Key> = batch.runs.iter().map(|run| &run.records[0].key).collect();
        let is_replicated = self
            .read(&keys, &how, |index, stored| plan.add(index, stored))
            .await?;
        // The server can have restarted as a standalone, which reads what is not yet journaled.
        Ok(is_majority
            && info.topology != Topology::Standalone
            && (is_replicated
                || self.mongo.topology(WRITE_DEADLINE).await? != Topology::Standalone))
    }

    /// A write of nothing waits until all that its server has is durable. So the read then shows an
    /// earlier try, even through a `mongos` that has missed the reply.
    async fn await_earlier_tries(&self, batch: &Batch, info: &CollectionInfo) -> Result<(), Error> {
        let unconfirmed = batch.runs.iter().filter(|run| run.is_unconfirmed);
        let most = if info.topology == Topology::Sharded {
            usize::MAX
        } else {
            1
        };
        let keys: Vec<Key> = unconfirmed
            .take(most)
            .map(|run| run.records[0].key.clone())
            .collect();
        let probed = self.probe_keys(&keys).await;
        probed.map_err(|error| Error::Passing(error.to_string()))
    }

    /// Waits until the records that the read showed to be stored are durable. A write that changes
    /// nothing does that for all that its server has.
    async fn confirm_read(
        &self,
        batch: &Batch,
        reports: &[RunReport],
        info: &CollectionInfo,
    ) -> Result<(), Error> {
        let mut statements = Vec::new();
        for (run, report) in batch.runs.iter().zip(reports) {
            let is_needed = statements.is_empty() || info.topology == Topology::Sharded;
            if is_needed && report.outcomes.contains(&Outcome::Unchanged) {
                let filter = self.rules.key_filter(&run.records[0].key);
                let nothing = rawdoc! {"q": filter, "u": {"$setOnInsert": {"source": []}}};
                statements.push(info.collation.make_raw_simple(nothing));
            }
        }
        let written = self
            .mongo
            .bulk(Verb::Update, self.name(), statements)
            .await?;
        written.without_errors().map(drop)
    }

    async fn send(&self, mut command: Command) -> (Command, Result<Written, Error>) {
        let statements = std::mem::take(&mut command.statements);
        let reply = self.mongo.bulk(command.verb, self.name(), statements).await;
        (command, reply)
    }

    fn take_own_reply(
        &self,
        command: &Command,
        written: Written,
        batch: &Batch,
        info: &CollectionInfo,
        report: &mut Report,
    ) {
        let tried = match written.errors.first() {
            Some(error) if command.verb == Verb::OrderedUpdate => error.index + 1,
            _ => command.targets.len(),
        };
        let has_missed = written.modified + written.upserted + written.errors.len() < tried;
        let mut errors = written.errors.into_iter().peekable();
        for (index, target) in command.targets[..tried].iter().enumerate() {
            let run = &mut report.runs[target.run];
            if let Some(error) = errors.next_if(|error| error.index == index) {
                report.races += u64::from(error.is_duplicate_in(&self.rules.key));
                let is_alone = batch.is_single_record();
                let mut failure = classify::statement_failure(error, &self.rules.key, is_alone);
                if info.topology == Topology::Sharded {
                    failure.note_mongos(is_alone);
                }
                run.fail(target.records.clone(), failure.into());
            } else if has_missed {
                run.miss(target.records.start, true);
            }
        }
    }

    async fn command_failure(&self, error: &Error, batch: &Batch) -> Failure {
        let is_alone = batch.is_single_record();
        let mut failure = classify::command_failure(error, is_alone);
        // A server that takes a small write is not down, so this one was too large for its time.
        if classify::is_timeout(error) && !is_alone && self.probe().await.is_ok() {
            failure.class = Class::Batch;
        }
        failure
    }
}

/// An error here says nothing about a record. An insert can fail where a merge would not, and a
/// shared statement fails for any of its documents.
fn take_shared_reply(command: &Command, written: &Written, report: &mut Report) {
    let mut is_in_doubt = written.modified < command.targets.len() || !written.errors.is_empty();
    if command.verb == Verb::Insert {
        is_in_doubt = written.n + written.errors.len() < command.targets.len();
        for error in &written.errors {
            report.races += u64::from(error.code == DUPLICATE_KEY);
            report.runs[command.targets[error.index].run].miss(0, false);
        }
    }
    if is_in_doubt {
        for target in &command.targets {
            report.runs[target.run].miss(0, true);
        }
    }
}
