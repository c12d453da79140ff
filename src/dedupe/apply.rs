//! Fixes each group without a transaction: backs up its documents, updates the survivor, and only
//! then deletes the twins. Each write applies only if its document still equals the backup.

use std::collections::{HashMap, HashSet};

use anyhow::Context;
use futures_util::TryStreamExt;
use mongodb::bson::{Bson, DateTime, Document, doc};

use super::merge::merge;
use super::survey::{Part, Survey};
use super::{Backup, Dedupe, Progress};
use crate::mongo::{Error, Verb};
use crate::record::{Key, UPDATED_AT};

/// Groups that other writers keep changing are left to the next survey.
const MAX_ROUNDS: usize = 10;

/// The writes that one group needs in this round.
struct Step<'a> {
    /// The survivor and what replaces it.
    replacement: Option<(&'a Document, Document)>,
    removals: &'a [Document],
}

impl Dedupe {
    pub(super) async fn fix(
        &self,
        survey: &mut Survey,
        backup: &mut Backup,
        progress: &mut impl Progress,
    ) -> anyhow::Result<()> {
        progress.begin("fixing", Some(survey.report.documents));
        for batch in survey.batches(|part| !part.is_clean)? {
            let (parts, passed) = batch?;
            self.fix_batch(&parts, backup).await?;
            progress.advance(passed);
        }
        Ok(())
    }

    async fn fix_batch(&self, parts: &[Part], backup: &mut Backup) -> anyhow::Result<()> {
        let mut ids: Vec<Bson> = parts.iter().flat_map(|part| part.ids.clone()).collect();
        let indexed = self
            .store
            .indexes()
            .await?
            .iter()
            .any(|i| i.unique && i.is_on(&self.rules().key));
        for _ in 0..MAX_ROUNDS {
            let groups = self.regroup(parts, &ids, indexed).await?;
            let steps: Vec<_> = (parts.iter())
                .filter_map(|part| self.step(part, groups.get(&part.key)?, indexed))
                .collect();
            if steps.is_empty() {
                break;
            }
            self.take_steps(steps, backup).await?;
            ids = groups
                .values()
                .flatten()
                .filter_map(|document| document.get("_id").cloned())
                .collect();
        }
        Ok(())
    }

    /// Rereads the parts' documents. With `indexed`, also finds any newly written under their keys.
    pub(super) async fn regroup(
        &self,
        parts: &[Part],
        ids: &[Bson],
        indexed: bool,
    ) -> Result<HashMap<Key, Vec<Document>>, Error> {
        let mut filters = vec![doc! {"_id": {"$in": ids}}];
        if indexed {
            filters.push(self.store.keys_filter(parts.iter().map(|part| &part.key)));
        }
        let keys: HashSet<_> = parts.iter().map(|part| &part.key).collect();
        let mut groups = HashMap::<_, Vec<_>>::new();
        let mut documents = std::pin::pin!(self.scan(doc! {"$or": filters}, None).await?);
        while let Some(document) = documents.try_next().await? {
            let key = self.key_of(&document).ok().flatten().unwrap_or_default();
            if keys.contains(&key) {
                groups.entry(key).or_default().push(document);
            }
        }
        Ok(groups)
    }

    fn step<'a>(&self, part: &Part, group: &'a [Document], indexed: bool) -> Option<Step<'a>> {
        if part.key.is_empty() {
            return Some(Step {
                replacement: None,
                removals: group,
            });
        }
        let (survivor, twins) = group.split_first()?;
        let mut merged = merge(survivor, twins, self.rules(), !part.is_last);
        // Under the unique index, the survivor can take the key only once no twin has it.
        if !(indexed && twins.iter().any(|twin| self.has_key(twin, &part.key))) {
            merged.extend(self.store.key_filter(&part.key));
        }
        // Compared as bytes, because NaN differs from itself.
        let differs = merged.to_vec().ok() != survivor.to_vec().ok();
        if differs && self.rules().timestamps {
            merged.insert(UPDATED_AT.as_str(), DateTime::now());
        }
        (differs || !twins.is_empty()).then(|| Step {
            replacement: differs.then_some((survivor, merged)),
            removals: twins,
        })
    }

    async fn take_steps(
        &self,
        mut steps: Vec<Step<'_>>,
        backup: &mut Backup,
    ) -> anyhow::Result<()> {
        let replacements = || steps.iter().filter_map(|step| step.replacement.as_ref());
        let removals = steps.iter().flat_map(|step| step.removals);
        self.copy_to(
            backup,
            replacements()
                .map(|(old, _)| *old)
                .chain(removals)
                .collect(),
        )
        .await?;

        let collation = self.store.default_collation().await?;
        let while_it_equals = |copy, action| collation.make_simple(while_it_equals(copy, action));
        let updates = replacements().map(|(old, new)| while_it_equals(old, doc! {"u": new}));
        let written = self
            .store
            .mongo
            .bulk(Verb::Update, self.store.name(), updates)
            .await?;
        backup.changed += written.n;
        // A duplicate in the key's index means that a worker took the key; the next round regroups.
        if let Some(error) = written
            .errors
            .into_iter()
            .find(|e| !e.is_duplicate_in(&self.rules().key))
        {
            let id = replacements()
                .nth(error.index)
                .and_then(|(old, _)| old.get("_id"));
            let context = format!(
                "cannot fix the document {}; if a validator or another unique index is in the way, lift it for this run",
                id.cloned().unwrap_or_default()
            );
            return Err(Error::from(error)).context(context);
        }
        if written.n < replacements().count() {
            // The reply does not say which replacement failed, so keep the twins of all of them.
            steps.retain(|step| step.replacement.is_none());
        }

        let removals = steps.iter().flat_map(|step| step.removals);
        let deletes = removals.map(|twin| while_it_equals(twin, doc! {"limit": 1}));
        backup.removed += self
            .store
            .mongo
            .bulk(Verb::Delete, self.store.name(), deletes)
            .await?
            .without_errors()?
            .n;
        Ok(())
    }
}

fn while_it_equals(copy: &Document, mut statement: Document) -> Document {
    let filter = doc! {"_id": copy.get("_id"), "$expr": {"$eq": ["$$ROOT", {"$literal": copy}]}};
    statement.insert("q", filter);
    statement
}
