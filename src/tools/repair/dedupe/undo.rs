//! Takes back one company's last merge or rename, from the backups.
//!
//! The backups are only copies of documents. The state to go back to is the latest copy of the
//! company that is from before a change of its name or its `merged_ids`.

use std::collections::BTreeSet;
use std::pin::pin;

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{Bson, Document, RawArrayBuf, RawDocument, RawDocumentBuf, doc, rawdoc};

use super::lineage::listed;
use super::merge::merge;
use super::unique::DEFERRED;
use crate::merge::document::{Value, get};
use crate::merge::order::Ordered;
use crate::merge::{Edit, Edits, FORMER_NAMES, ID, Key, MERGED_IDS, NAME, Rules};
use crate::mongo::{DUPLICATE_KEY, Verb, WRITE_DEADLINE};
use crate::store::Store;
use crate::tools::repair::{self, Backup, Change, Step, scan};

/// `{name, ids}`: marks a restored company until its twins are back too.
const RESTORING: &CStr = cstr!("_restoring");
/// In the name of an undo's own backup, before the end of the name of the one that it went back to.
const UNDO: &str = "_undo_";
const MAX_TWIN_BYTES: usize = 64 << 20;

pub struct Undo {
    current: RawDocumentBuf,
    /// How the name of the backup ends from which the company is restored.
    copied_in: String,
    /// The company as it was, and then the documents that were merged into it.
    pub restored: Vec<RawDocumentBuf>,
    /// What the company has got since, as the change that takes it away.
    pub lost: Vec<Change>,
    /// The merge is from a release that did not record which documents it merged.
    pub may_be_incomplete: bool,
}

/// Fails with the reason if there is nothing to take back, or it could not last.
pub async fn plan(store: &Store, key: &Key) -> anyhow::Result<Undo> {
    let rules = &store.rules;
    let current = first(store, store.name(), store.key_filter(key))
        .await?
        .context("the company is gone")?;
    let backups = backups(store).await?;
    let may_be_incomplete = [FORMER_NAMES, MERGED_IDS]
        .iter()
        .all(|name| get(&current, name).is_none());
    let earlier = earlier_copy(store, &backups, &current, may_be_incomplete).await?;
    let Some((earlier, backup)) = earlier else {
        ensure!(
            may_be_incomplete,
            "the backups hold too little: none has this company from before its last merge or rename"
        );
        bail!(
            "the backups hold too little: this company has no recorded merge or rename. Earlier releases \
             did not record what they merged into a company that kept its name"
        );
    };
    let twins = if may_be_incomplete {
        twin_with_key(store, backup, &backups, key).await?
    } else {
        let before = set(&earlier, MERGED_IDS);
        let ids = listed(&current, MERGED_IDS).filter(|id| !before.contains(&Ordered(*id)));
        twins(store, &backups, ids.map(Bson::try_from).try_collect()?).await?
    };
    let restored = [earlier].into_iter().chain(twins).collect_vec();
    ensure_it_lasts(store, &restored, key).await?;
    let lost = lost(&current, &restored, key, rules);
    let (_, copied_in) = backup.rsplit_once("_backup_").unwrap_or_default();
    Ok(Undo {
        copied_in: copied_in.into(),
        current,
        restored,
        lost,
        may_be_incomplete,
    })
}

/// The company before its last merge or rename, and the backup that has it. With `is_unrecorded`,
/// nothing marks a copy from the middle of a merge, so it is the first of its run.
async fn earlier_copy<'b>(
    store: &Store,
    backups: &'b [String],
    current: &RawDocument,
    is_unrecorded: bool,
) -> anyhow::Result<Option<(RawDocumentBuf, &'b String)>> {
    let (mut earlier, mut undone_from, mut later_run) =
        (None::<(_, &String)>, None::<String>, None);
    for backup in backups {
        if earlier
            .as_ref()
            .is_some_and(|(_, found)| !is_unrecorded || run_of(found) != run_of(backup))
        {
            break;
        } else if undone_from.as_ref().is_some_and(|from| backup >= from) {
            continue;
        }
        let Some(copy) = first(store, backup, doc! {"_id": scan::id_of(current)?}).await? else {
            continue;
        };
        if let Some((_, from)) = run_of(backup).rsplit_once(UNDO) {
            undone_from = Some(format!("{}_backup_{from}", store.name()));
        } else if is_before(&copy, current, &store.rules) {
            earlier = Some((copy, backup));
        } else if earlier.is_none() {
            later_run.get_or_insert(backup);
        }
    }
    if let (true, Some(later), Some((_, backup))) = (is_unrecorded, later_run, &earlier) {
        ensure!(
            run_of(later) == run_of(backup),
            "the backups hold too little: the run of {later} changed this company after its rename, and \
             did not record whether it merged another into it"
        );
    }
    Ok(earlier)
}

/// A backup's name without its number.
fn run_of(backup: &str) -> &str {
    backup.rsplit_once('_').map_or(backup, |(run, _)| run)
}

/// The latest first.
async fn backups(store: &Store) -> anyhow::Result<Vec<String>> {
    let pattern = format!("^{}_backup_[0-9]", regex::escape(store.name()));
    let command = doc! {
        "listCollections": 1,
        "filter": {"name": {"$regex": pattern}},
        "nameOnly": true,
        "cursor": {"batchSize": i32::MAX},
    };
    let entries = store.mongo.list(command, WRITE_DEADLINE).await?;
    let names = entries
        .iter()
        .filter_map(|entry| entry.get_str("name").ok());
    Ok(names.map(String::from).sorted().rev().collect())
}

async fn first(
    store: &Store,
    collection: &str,
    filter: Document,
) -> anyhow::Result<Option<RawDocumentBuf>> {
    Ok(pin!(scan::whole_in(store, collection, filter).await?)
        .try_next()
        .await?)
}

fn set<'a>(document: &'a RawDocument, name: &CStr) -> BTreeSet<Ordered<'a>> {
    listed(document, name).map(Ordered).collect()
}

/// A copy from the middle of a merge is not.
fn is_before(copy: &RawDocument, current: &RawDocument, rules: &Rules) -> bool {
    let (Some(old_name), Some(name)) = (get(copy, NAME), get(current, NAME)) else {
        return false;
    };
    let clean = |document: &RawDocument| {
        document
            .get_str(NAME)
            .ok()
            .map(|name| rules.clean_key_part(name))
    };
    let (old_ids, ids) = (set(copy, MERGED_IDS), set(current, MERGED_IDS));
    let (old_names, mut names) = (set(copy, FORMER_NAMES), set(current, FORMER_NAMES));
    let is_half_merged = get(copy, DEFERRED).is_some() || old_names.contains(&Ordered(old_name));
    let is_renamed = clean(copy) != clean(current);
    let is_unrecorded = names.is_empty() && old_names.is_empty();
    let is_ancestor = !is_renamed || is_unrecorded || names.contains(&Ordered(old_name));
    names.insert(Ordered(name));
    !is_half_merged
        && is_ancestor
        && old_names.is_subset(&names)
        && old_ids.is_subset(&ids)
        && (is_renamed || old_ids != ids)
}

/// The last copy of each of these documents, but for those that had been merged into another of them.
async fn twins(
    store: &Store,
    backups: &[String],
    mut ids: Vec<Bson>,
) -> anyhow::Result<Vec<RawDocumentBuf>> {
    let (mut twins, mut bytes) = (Vec::<RawDocumentBuf>::new(), 0);
    for backup in backups {
        let mut copies = pin!(scan::whole_in(store, backup, scan::with_ids(&ids)).await?);
        while let Some(copy) = copies.try_next().await? {
            bytes += copy.as_bytes().len();
            ensure!(
                bytes <= MAX_TWIN_BYTES,
                "the merged documents take over 64 MiB; restore them from {backup} by hand"
            );
            let done = listed(&copy, MERGED_IDS).chain(get(&copy, ID));
            let done: Vec<_> = done.map(Bson::try_from).try_collect()?;
            ids.retain(|id| !done.contains(id));
            twins.push(copy);
        }
    }
    if let Some(id) = ids.first() {
        bail!("the backups hold too little: the merged document {id} is in none of them");
    }
    Ok(twins)
}

/// For an earlier release's merge: the document of the same run whose name the company took.
async fn twin_with_key(
    store: &Store,
    backup: &str,
    backups: &[String],
    key: &Key,
) -> anyhow::Result<Vec<RawDocumentBuf>> {
    for backup in backups
        .iter()
        .filter(|other| run_of(other) == run_of(backup))
    {
        let mut copies = pin!(scan::whole_in(store, backup, store.key_filter(key)).await?);
        while let Some(copy) = copies.try_next().await? {
            if first(store, store.name(), doc! {"_id": scan::id_of(&copy)?})
                .await?
                .is_none()
            {
                return Ok(vec![copy]);
            }
        }
    }
    Ok(Vec::new())
}

async fn ensure_it_lasts(
    store: &Store,
    restored: &[RawDocumentBuf],
    key: &Key,
) -> anyhow::Result<()> {
    let (rules, mut keys) = (&store.rules, BTreeSet::new());
    for document in restored {
        let own = store
            .key_in(document)
            .context("a merged document had no usable key")?;
        let name = rules.clean_key_part(&own[rules.name_index()]);
        let corrected = rules.corrections.name(name.clone());
        ensure!(
            corrected.as_ref() == Some(&name),
            "a correction of the name {name:?} would redo it; remove that row and restart the replicas first"
        );
        let is_taken = own != *key
            && first(store, store.name(), store.key_filter(&own))
                .await?
                .is_some();
        ensure!(
            !is_taken,
            "another company is now called {name:?}; rename or remove it first"
        );
        ensure!(
            keys.insert(own),
            "the merged documents were all called {name:?}, and a name can have only one"
        );
    }
    Ok(())
}

/// Compares the company with what the merge made of it at the time.
fn lost(
    current: &RawDocument,
    restored: &[RawDocumentBuf],
    key: &Key,
    rules: &Rules,
) -> Vec<Change> {
    let Some(merged) = merge(restored, key, true, rules) else {
        return Vec::new();
    };
    let (now, then) = (rules.view(current), rules.view(&merged));
    let (mut changes, extra) = (Vec::new(), rules.extra_fields_in(&[&now, &then]));
    for field in rules
        .fields_with(&extra)
        .filter(|field| field.differs(&now, &then))
    {
        changes.push(Change::new(
            current,
            rules,
            &field.path,
            field.value(&now),
            field.value(&then),
        ));
    }
    let own = rules.stored_fields();
    let own = own.iter().filter_map(|(path, _)| path.split('.').next());
    let own: BTreeSet<_> = own
        .chain([FORMER_NAMES.as_str(), MERGED_IDS.as_str()])
        .collect();
    for (name, value) in now
        .fields()
        .filter(|(name, _)| !own.contains(name.as_str()))
    {
        if then.get(name).map(Ordered) != Some(Ordered(value)) {
            changes.push(Change::new(
                current,
                rules,
                name,
                Some(value),
                then.get(name),
            ));
        }
    }
    changes
}

/// The company goes back first, since it has its twins' unique values. `name` is what the user gave.
pub async fn apply(
    store: &Store,
    undo: &Undo,
    name: &str,
    backup: &mut Backup,
) -> anyhow::Result<()> {
    let Some((earlier, twins)) = undo.restored.split_first() else {
        return Ok(());
    };
    let ids: RawArrayBuf = twins.iter().filter_map(|twin| get(twin, ID)).collect();
    let mut edits = Edits::default();
    edits.put(
        RESTORING,
        Edit::Set(Value::owned(rawdoc! {"name": name, "ids": ids})),
    );
    let marked = edits.apply(&store.rules.view(earlier));
    let id = scan::id_of(&undo.current)?;
    backup.prefix += &format!("{UNDO}{}", undo.copied_in);
    // A worker may have written since the plan. Its change is in the backup like the others.
    let plan = async |ids: &[Bson]| {
        let now = first(store, store.name(), scan::with_ids(ids)).await?;
        let now = now.filter(|now| get(now, RESTORING).is_none());
        let step = |now| Step {
            replacement: Some((now, marked.clone())),
            removals: Vec::new(),
            finishes: true,
            is_backed_up: false,
        };
        Ok(Vec::from_iter(now.map(|now| (id.clone(), step(now)))))
    };
    let given_up = repair::batch(store, vec![id.clone()], backup, plan).await?;
    ensure!(
        given_up.is_empty(),
        "other writers keep changing the company; run this again"
    );
    restore_twins(store, &marked).await
}

/// Ends a run for this name that was killed, and says whether there was one.
pub async fn resume(store: &Store, name: &str) -> anyhow::Result<bool> {
    let Some(marked) = first(
        store,
        store.name(),
        doc! {format!("{RESTORING}.name"): name},
    )
    .await?
    else {
        return Ok(false);
    };
    restore_twins(store, &marked).await.map(|()| true)
}

async fn restore_twins(store: &Store, marked: &RawDocument) -> anyhow::Result<()> {
    let ids = listed(marked.get_document(RESTORING)?, cstr!("ids"));
    let twins = twins(
        store,
        &backups(store).await?,
        ids.map(Bson::try_from).try_collect()?,
    )
    .await?;
    let written = store
        .mongo
        .bulk(Verb::Insert, store.name(), twins.clone())
        .await?;
    for error in written.errors {
        let id = scan::id_of(&twins[error.index])?;
        if error.code != DUPLICATE_KEY
            || first(store, store.name(), doc! {"_id": &id})
                .await?
                .is_none()
        {
            let why = format!(
                "cannot restore the document {id}; remove what is in its way, and run this again"
            );
            return Err(crate::mongo::Error::from(error)).context(why);
        }
    }
    let unmark =
        doc! {"q": {"_id": scan::id_of(marked)?}, "u": {"$unset": {RESTORING.as_str(): ""}}};
    store
        .mongo
        .bulk(Verb::Update, store.name(), [unmark])
        .await?
        .without_errors()?;
    Ok(())
}
