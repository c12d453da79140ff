//! Upserts by key, whose result is final: for changes that share a key, and for those whose insert
//! or update has failed.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use mongodb::bson::RawDocument;

use super::growth::Growth;
use super::read::{Documents, View};
use super::write::BatchWrite;
use super::{Class, Failure, Outcome, classify, statements};
use crate::mongo::{Error, Topology, Verb, Written};

impl BatchWrite<'_> {
    /// A race or a stale read can cause an error that is otherwise permanent. So such an error
    /// counts only if it repeats after a fresh read.
    pub(super) async fn upsert(&mut self, places: &[usize]) -> Result<(), Error> {
        self.try_upserts(places).await?;
        let (mut again, mut too_large) = (Vec::new(), Vec::new());
        let mut refused_once = HashSet::<usize>::new();
        for of_key in self.by_key(places) {
            let Some(first) = of_key.iter().position(|&p| self.refusal(p).is_some()) else {
                continue;
            };
            let rest = &of_key[first..];
            refused_once.extend(rest.iter().filter(|&&p| self.refusal(p).is_some()));
            match self.refusal(rest[0]).is_some_and(|f| f.is_too_large()) {
                true => too_large.push(rest),
                false => again.extend(rest),
            }
            self.defer(rest);
        }

        self.try_upserts(&again).await?;
        for of_key in self.by_key(&again) {
            let is_first_refusal =
                |place: &usize| self.refusal(*place).is_some() && !refused_once.contains(place);
            if let Some(first) = of_key.iter().position(is_first_refusal) {
                self.defer(&of_key[first..]);
            }
        }
        for of_key in too_large {
            // Alone, because the same code also means that a command or its reply is too large.
            self.try_upserts(&of_key[..1]).await?;
            self.refuse_what_cannot_fit(of_key).await?;
        }
        Ok(())
    }

    fn by_key<'p>(&self, places: &'p [usize]) -> Vec<&'p [usize]> {
        let is_one_key = |&a: &usize, &b: &usize| self.record(a).key == self.record(b).key;
        places.chunk_by(is_one_key).collect()
    }

    fn refusal(&self, place: usize) -> Option<&Arc<Failure>> {
        (self.outcomes[place].failure()).filter(|failure| failure.class == Class::Permanent)
    }

    fn defer(&mut self, places: &[usize]) {
        (places.iter()).for_each(|&place| self.outcomes[place] = Outcome::Deferred);
    }

    /// Each try at a full document costs the server 16 MB of work. So once it has refused the first
    /// change at `places`, those that would add as much are refused without a try.
    async fn refuse_what_cannot_fit(&mut self, places: &[usize]) -> Result<(), Error> {
        let refusal = self.refusal(places[0]).filter(|f| f.is_too_large());
        let Some(refusal) = refusal.filter(|_| places.len() > 1).cloned() else {
            return Ok(());
        };
        let (rules, records) = (&self.store.rules, places.iter().map(|&p| self.record(p)));
        let records = records.collect_vec();
        let reply = self.read(&places[..1], View::Latest).await?;
        let Some(document) = Documents::new(&reply, rules).get(&records[0].key) else {
            return Ok(());
        };
        let Some(growth) = Growth::new(document, &records, rules) else {
            return Ok(());
        };
        let Some(too_much) = growth.of(records[0]).filter(|bytes| *bytes > 0) else {
            return Ok(());
        };
        for (&place, record) in places.iter().zip(records).skip(1) {
            match growth.of(record) {
                Some(bytes) if bytes >= too_much => {
                    self.outcomes[place] = Outcome::Failed(refusal.clone());
                }
                Some(0..) => {}
                // It may make room for those that follow, or what it adds is not known.
                _ => break,
            }
        }
        Ok(())
    }

    /// Sends each change once. Those that must follow others of their key go in an ordered command,
    /// which ends at its first error.
    async fn try_upserts(&mut self, places: &[usize]) -> Result<(), Error> {
        let (store, rules) = (self.store, &self.store.rules);
        let mut upserts = vec![None; self.outcomes.len()];
        // Changes whose conflict with the stored document shows in the read.
        let mut conflicts = HashSet::new();
        let needs_read = rules.table.iter().any(|f| f.rule.compares_by_type());
        if needs_read {
            let build = |place, document: &RawDocument| {
                let record = self.record(place);
                upserts[place] = Some(statements::upsert(record, Some(document), rules));
                conflicts.extend(record.conflicts_with(document, rules).then_some(place));
            };
            self.for_each_document(places, build).await?;
        }

        let (mut unordered, mut ordered) = (Vec::new(), Vec::new());
        for of_key in self.by_key(places) {
            match of_key.len() == 1 || self.batch.changes[of_key[0]].is_independent {
                true => unordered.extend(of_key),
                false => ordered.extend(of_key),
            }
        }
        let mut send = |verb, places: &[usize]| {
            let statement = |&place: &usize| {
                let unread = || statements::upsert(self.record(place), None, rules);
                (self.info).with_simple_collation(upserts[place].take().unwrap_or_else(unread))
            };
            let statements = places.iter().map(statement).collect_vec();
            store.mongo.bulk(verb, store.name(), statements)
        };
        let (of_unordered, of_ordered) = tokio::join!(
            send(Verb::Update, &unordered),
            send(Verb::OrderedUpdate, &ordered)
        );
        let (of_unordered, of_ordered) = (of_unordered?, of_ordered?);
        let tried = of_ordered.errors.first().map(|error| error.index + 1);
        let is_stale = |place| needs_read && !conflicts.contains(&place);
        self.take_upserts(&unordered, of_unordered, is_stale)?;
        self.take_upserts(
            &ordered[..tried.unwrap_or(ordered.len())],
            of_ordered,
            is_stale,
        )
    }

    /// A reply ends at 16 MB, so this reads again until no further document turns up.
    async fn for_each_document(
        &self,
        places: &[usize],
        mut visit: impl FnMut(usize, &RawDocument),
    ) -> Result<(), Error> {
        let (mut missing, mut before) = (places.to_vec(), usize::MAX);
        while (1..before).contains(&missing.len()) {
            before = missing.len();
            let reply = self.read(&missing, View::Latest).await?;
            let stored = Documents::new(&reply, &self.store.rules);
            missing.retain(|&place| {
                let document = stored.get(&self.record(place).key);
                document.map(|document| visit(place, document)).is_none()
            });
        }
        Ok(())
    }

    /// `is_stale` says whether a conflict would be with a value that the read did not show.
    fn take_upserts(
        &mut self,
        places: &[usize],
        written: Written,
        is_stale: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let (mut done, _) = written.partition(places);
        if written.n < done.len() {
            return Err(Error::Unconfirmed("some upserts have no result".into()));
        }
        for &index in &written.upserted {
            self.outcomes[places[index]] = Outcome::Inserted;
        }
        done.retain(|&place| !matches!(self.outcomes[place], Outcome::Inserted));
        self.note_updates(&done, written.modified);

        let is_alone = self.batch.is_single_record;
        for error in written.errors {
            let place = places[error.index];
            let mut failure = classify::statement_failure(error, &self.store.rules.key, is_alone);
            if self.info.topology == Topology::Sharded {
                failure.note_mongos(is_alone);
            }
            if failure.is_conflict() && is_stale(place) {
                failure.class = Class::Unknown;
            }
            self.outcomes[place] = Outcome::Failed(failure.into());
        }
        Ok(())
    }
}
