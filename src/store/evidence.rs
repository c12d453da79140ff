//! Learns where writes succeeded and failed, so that a record's fault can be told from a server's.

use std::sync::Arc;

use mongodb::bson::{Bson, Document, doc};
use tokio::time::Instant;

use super::{Batch, Class, CollectionInfo, Outcome, Report, Scope, StatementKind, Store};
use crate::mongo::{Error, Topology, WRITE_DEADLINE};
use crate::record::Key;

/// The statement that a change was first refused in, or else the last one that it was sent in.
#[derive(Clone, Copy)]
pub struct Sent {
    pub kind: StatementKind,
    /// When its command was sent.
    pub at: Instant,
}

/// Statements of one command, of which at least one changed a document.
pub struct Success<'a> {
    pub sent: Sent,
    pub keys: Vec<&'a Key>,
    /// Whether every one of the statements changed its document.
    pub is_each: bool,
}

impl Store {
    /// Fills in the report's evidence, and the scope and evidence of each unknown error.
    pub(super) async fn add_evidence(
        &self,
        report: &mut Report,
        batch: &Batch,
        sent: &[Sent],
        successes: &[Success<'_>],
        info: &CollectionInfo,
    ) {
        let is_unknown = |o: &Outcome| matches!(o, Outcome::Failed(f) if f.class == Class::Unknown);
        // On a sharded collection it costs a command.
        let is_wanted = info.topology != Topology::Sharded || batch.wants_evidence;
        if !is_wanted && !report.outcomes.iter().any(is_unknown) {
            return;
        }
        let mut found = Vec::new();
        for success in successes {
            // If the shards cannot be learnt there is no evidence, and records stay held.
            let shards = self.shards_of(&success.keys, info).await;
            let shards = shards
                .into_iter()
                .filter(|s| success.is_each || s.len() == 1);
            let Sent { kind, at } = success.sent;
            found.extend(shards.flatten().map(|shard| (Scope { kind, shard }, at)));
        }
        for ((outcome, change), sent) in report.outcomes.iter_mut().zip(&batch.changes).zip(sent) {
            if let Outcome::Failed(failure) = outcome
                && failure.class == Class::Unknown
                && let Ok(shards) = self.shards_of(&[&change.record.key], info).await
                && let Ok([shard]) = <[_; 1]>::try_from(shards)
            {
                let scope = Scope {
                    kind: sent.kind,
                    shard,
                };
                let failure = Arc::make_mut(failure);
                failure.has_evidence =
                    (found.iter()).any(|(theirs, at)| *theirs == scope && *at >= sent.at);
                failure.scope = Some((scope, sent.at));
            }
        }
        report.evidence = found;
    }

    /// The shards that hold these keys. Unlike the routing table, `explain` needs no privilege
    /// beyond `find`.
    async fn shards_of(&self, keys: &[&Key], info: &CollectionInfo) -> Result<Vec<String>, Error> {
        if info.topology != Topology::Sharded {
            return Ok(vec![String::new()]);
        }
        let filters: Vec<Document> = keys.iter().map(|key| self.key_filter(key)).collect();
        let find = doc! {"find": self.name(), "filter": {"$or": filters}};
        let command =
            doc! {"explain": info.collation.make_simple(find), "verbosity": "queryPlanner"};
        let reply = self.mongo.run(command, WRITE_DEADLINE).await?;
        let plan = reply
            .get_document("queryPlanner")?
            .get_document("winningPlan")?;
        let shards = plan
            .get_array("shards")?
            .iter()
            .filter_map(Bson::as_document);
        shards
            .map(|shard| Ok(shard.get_str("shardName")?.into()))
            .collect()
    }
}
