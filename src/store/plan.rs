//! Picks the cheapest statement that is safe for each change, from what a read has shown.

use indexmap::IndexMap;
use mongodb::bson::RawDocumentBuf;

use super::read::Documents;
use super::statements::{self, Remainder, Shape};
use super::{Change, CollectionInfo, Store};
use crate::mongo::Topology;

/// For fewer documents, a statement each costs the server no more.
const MIN_MULTI_UPDATE: usize = 4;
/// A longer statement costs the server no less for each document.
const MAX_MULTI_UPDATE: usize = 128;

/// Statements for one command, and for each the place of its change or changes in the batch.
#[derive(Default)]
pub struct Command<P> {
    pub places: Vec<P>,
    pub statements: Vec<RawDocumentBuf>,
}

impl<P> Command<P> {
    fn push(&mut self, place: P, statement: RawDocumentBuf) {
        self.places.push(place);
        self.statements.push(statement);
    }
}

#[derive(Default)]
pub struct Plan {
    pub inserts: Command<usize>,
    pub updates: Command<usize>,
    /// Only for changes that the read showed to be needed.
    pub multi_updates: Command<Vec<usize>>,
    pub upserts: Vec<usize>,
    pub skips: Vec<usize>,
}

impl Store {
    /// Plans the changes at `places`. Without `may_share`, each gets a statement of its own.
    pub(super) fn plan(
        &self,
        changes: &[Change],
        places: &[usize],
        stored: &Documents,
        info: &CollectionInfo,
        may_share: bool,
    ) -> Plan {
        let rules = &self.rules;
        let read_is_durable = self.mongo.config.writes_to_majority();
        // Across shards, a multi-update can miss a document that is being moved.
        let is_sharded = info.topology == Topology::Sharded;
        let mut plan = Plan::default();
        let mut by_shape = IndexMap::<Option<Shape>, Vec<(usize, Remainder)>>::new();

        for of_key in places.chunk_by(|&a, &b| changes[a].record.key == changes[b].record.key) {
            let (place, change) = (of_key[0], &changes[of_key[0]]);
            // As upserts, none of a key's changes can miss the document that another has inserted.
            if of_key.len() > 1 || change.is_independent {
                plan.upserts.extend(of_key);
                continue;
            }
            match stored.get(&change.record.key) {
                None => {
                    (plan.inserts).push(place, statements::new_document(&change.record, rules));
                }
                Some(document) => {
                    let is_stored = change.record.is_stored_in(document, rules);
                    if is_stored && read_is_durable && !change.may_have_landed {
                        plan.skips.push(place);
                        continue;
                    }
                    let remainder = Remainder::new(&change.record, document, rules);
                    // A retry stays apart, since it may fail again and stop a whole statement.
                    let shares = may_share && !(is_sharded || is_stored || change.may_have_landed);
                    let shape = shares.then(|| remainder.shape(rules)).flatten();
                    by_shape.entry(shape).or_default().push((place, remainder));
                }
            }
        }

        for (shape, mut alike) in by_shape {
            // A statement costs each of its documents something for each field that any of them gets.
            alike.sort_by(|(_, a), (_, b)| a.rows().cmp(b.rows()));
            let (places, remainders): (Vec<_>, Vec<_>) = alike.into_iter().unzip();
            let chunks = (places.chunks(MAX_MULTI_UPDATE)).zip(remainders.chunks(MAX_MULTI_UPDATE));
            for (places, remainders) in chunks {
                if shape.is_some() && places.len() >= MIN_MULTI_UPDATE {
                    let statement = statements::multi_update(remainders, rules);
                    (plan.multi_updates).push(places.into(), info.with_simple_collation(statement));
                    continue;
                }
                for (&place, remainder) in places.iter().zip(remainders) {
                    let statement = remainder.update(rules);
                    (plan.updates).push(place, info.with_simple_collation(statement));
                }
            }
        }
        plan
    }
}
