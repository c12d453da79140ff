//! Brings an existing collection in line with the rules and the corrections, so that its unique
//! index can be built.
//!
//! A group is the documents that share a clean key, but for the width of brackets. Its oldest document by `_id` is the survivor.
//! The others are its twins, which are merged into it and then deleted.

mod dropped;
mod examine;
mod extra;
mod fix;
mod key;
mod lineage;
mod merge;
mod parts;
mod preview;
mod report;
mod sorter;
mod sources;
pub mod suggest;
mod survey;
pub mod undo;
mod unique;

use anyhow::{bail, ensure};

pub use report::{Summary, Tally};

use crate::store::{Obstacle, Store};
use crate::text::counted;
use crate::tools::repair::{Backup, Progress};

/// Several passes may be needed, because other writers can change documents during one.
const MAX_PASSES: usize = 5;

/// Reports what `apply` would do, without writing to the database.
pub async fn report(store: &Store, progress: &mut impl Progress) -> anyhow::Result<Summary> {
    let (mut report, mut entries) = survey::survey(store, progress).await?;
    progress.begin("comparing", Some(report.documents));
    report.dropped = preview::dropped(store, &mut entries, progress).await?;
    Ok(report)
}

/// Ends with the unique index in place. Returns the values that could not be converted.
pub async fn apply(
    store: &Store,
    backup: &mut Backup,
    move_keyless: bool,
    progress: &mut impl Progress,
) -> anyhow::Result<Tally> {
    // Fail before any change if the collection has an index that would stop the worker.
    store.inspect().await?;
    for _ in 0..MAX_PASSES {
        let (report, mut entries) = survey::survey(store, progress).await?;
        let keyless = report.keyless.count;
        ensure!(
            move_keyless || keyless == 0,
            "found {} with no usable key; see them with `company-worker dedupe`, then fix them or \
             add --move-keyless",
            counted(keyless, "document")
        );
        if !report.is_clean() {
            progress.begin("fixing", Some(report.documents));
            fix::fix(store, &mut entries, backup, progress).await?;
            continue;
        }
        if store.inspect().await?.is_none() {
            progress.begin("building the unique index", None);
            match store.build_index().await {
                Err(Obstacle::Duplicates(_)) => continue,
                built => built?,
            }
        }
        return Ok(report.unconvertible);
    }
    bail!("other writers keep changing what was fixed; pause them and run this again")
}
