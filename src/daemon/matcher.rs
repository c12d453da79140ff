//! Gives each record the key of its company, on its way from a consumer task to the scheduler.
//!
//! A lookup shows only what is stored. So where an earlier record that is still on its way could
//! change the answer, the matcher waits for that record and looks again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use mongodb::bson::{DateTime, RawBsonRef};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::scheduler::{Job, Scheduler};
use super::writer::GuardedStore;
use crate::backoff::Backoff;
use crate::merge::identity::{Found, Lookup};
use crate::merge::{Key, Rules};
use crate::store::CollectionInfo;

const MAX_MESSAGES: usize = 2000;

/// Passes the jobs on in their order, until there are no more. They hold their own memory.
pub async fn run(
    mut inbox: mpsc::UnboundedReceiver<Vec<Job>>,
    store: Option<&GuardedStore>,
    scheduler: &Scheduler,
) {
    let mut matcher = store.map(|store| Matcher {
        store,
        rules: &store.ingest.store.rules,
        scheduler,
        pending: HashMap::new(),
        rejected_at: None,
    });
    let mut messages = Vec::new();
    while inbox.recv_many(&mut messages, MAX_MESSAGES).await > 0 {
        let jobs = messages.drain(..).flatten().collect();
        match &mut matcher {
            Some(matcher) => matcher.pass_on(jobs).await,
            None => scheduler.submit_jobs(jobs),
        }
    }
}

struct Matcher<'a> {
    store: &'a GuardedStore,
    rules: &'a Rules,
    scheduler: &'a Scheduler,
    /// For each company that a lookup may find once its records are stored, the end of the last of
    /// them. One that ends during a lookup must still count, so it is forgotten only before the next.
    pending: HashMap<Lookup, HashMap<Key, CancellationToken>>,
    /// The time of the last record that was unmatched.
    rejected_at: Option<DateTime>,
}

impl Matcher<'_> {
    async fn pass_on(&mut self, jobs: Vec<Job>) {
        let with_lookups = |job: Job| (job.record.lookups(self.rules), job);
        let mut waiting: VecDeque<_> = jobs.into_iter().map(with_lookups).collect();
        while !waiting.is_empty() {
            self.pending.retain(|_, companies| {
                companies.retain(|_, end| !end.is_cancelled());
                !companies.is_empty()
            });
            let lookups = waiting.iter().flat_map(|(lookups, _)| lookups).cloned();
            let found = self.look_up(&Vec::from_iter(lookups)).await;
            let (mut ready, mut earlier) = (Vec::with_capacity(waiting.len()), Vec::new());
            while let Some((lookups, job)) = waiting.pop_front() {
                let expected = self.expected(&lookups, &found);
                let company =
                    job.record
                        .company(&lookups, expected.as_ref().unwrap_or(&found), self.rules);
                earlier = self.could_change(&job, &lookups, &found, company.as_ref().ok());
                if !earlier.is_empty() {
                    waiting.push_front((lookups, job));
                    break;
                }
                match company {
                    Ok(key) => ready.push(self.with_key(job, key, lookups, &found)),
                    Err(unmatched) => {
                        self.rejected_at = job.record.arrival.map(|arrival| arrival.time);
                        job.settle(Err(unmatched));
                    }
                }
            }
            self.scheduler.submit_jobs(ready);
            for end in earlier {
                end.cancelled().await;
            }
        }
    }

    /// Waits out any fault, as a write does.
    async fn look_up(&self, lookups: &[Lookup]) -> Found {
        if lookups.is_empty() {
            return Found::new();
        }
        let (mut info, mut backoff) = (self.store.info.clone(), Backoff::new());
        let is_indexed = |info: &Option<CollectionInfo>| {
            info.as_ref().is_some_and(|info| info.unindexed.is_empty())
        };
        let mut outage = None;
        loop {
            let indexed = info.wait_for(is_indexed).await.ok();
            let collation = indexed.and_then(|info| Some(info.as_ref()?.collation));
            if let Some(collation) = collation {
                match self.store.ingest.store.look_up(lookups, collation).await {
                    Ok(found) => return found,
                    Err(error) => {
                        let cause = format!("cannot look companies up: {error}");
                        outage.replace(self.store.lookups.fails_until_dropped(cause));
                    }
                }
            }
            backoff.wait().await;
        }
    }

    /// If the lookups have found nothing, what they will find once the pending records are stored. A
    /// record can follow such a one at once, since its key keeps the order and its write checks again.
    fn expected(&self, lookups: &[Lookup], found: &Found) -> Option<Found> {
        if lookups.is_empty() || lookups.iter().any(|lookup| found.contains_key(lookup)) {
            return None;
        }
        let of = |lookup: &Lookup| {
            Some((
                lookup.clone(),
                self.pending.get(lookup)?.keys().cloned().collect(),
            ))
        };
        Some(lookups.iter().filter_map(of).collect())
    }

    /// The ends of the earlier records after which the job might go to another company.
    fn could_change(
        &self,
        job: &Job,
        lookups: &[Lookup],
        found: &Found,
        company: Option<&Key>,
    ) -> Vec<CancellationToken> {
        let stored = || {
            lookups
                .iter()
                .filter_map(|lookup| found.get(lookup))
                .flatten()
        };
        if !job.record.lacks_name && stored().next().is_some() {
            return Vec::new();
        }
        let gaining = lookups
            .iter()
            .filter_map(|lookup| self.pending.get(lookup))
            .flatten();
        let mut earlier = Vec::from_iter(gaining.filter(|(key, _)| Some(*key) != company));
        // Of several companies, all but one may be getting another identifier.
        if company.is_none() && stored().next().is_some() {
            let all = self.pending.values().flatten();
            earlier.extend(all.filter(|(key, _)| stored().any(|holder| holder == *key)));
        }
        earlier.into_iter().map(|(_, end)| end.clone()).collect()
    }

    fn with_key(&mut self, mut job: Job, key: Key, mut lookups: Vec<Lookup>, found: &Found) -> Job {
        if job.record.key != key {
            Arc::make_mut(&mut job.record).key = key.clone();
        }
        if let Some(time) = self.rejected_at
            && let Some(arrival) = &mut Arc::make_mut(&mut job.record).arrival
        {
            arrival.follow(time);
        }
        if !job.record.lacks_name {
            lookups.retain(|lookup| !found.contains_key(lookup));
            lookups.extend(job.record.identifiers(self.rules));
        }
        // No record has this value, but it makes one that removes an identifier count as pending.
        let is_unset = |row: &&usize| job.record.value(**row) == Some(RawBsonRef::Null);
        let unset = self.rules.identifiers.iter().filter(is_unset);
        lookups.extend(unset.map(|row| Lookup::Identifier(*row, String::new())));
        if !lookups.is_empty() {
            let end = CancellationToken::new();
            for lookup in lookups {
                self.pending
                    .entry(lookup)
                    .or_default()
                    .insert(key.clone(), end.clone());
            }
            job.on_end = Some(end.drop_guard());
        }
        job
    }
}
