//! Changes stored documents while others go on writing, for `dedupe` and `retract`.
//!
//! The caller computes each new document in memory. The old one is backed up, and then replaced or
//! removed only while it is still as it was read. So a run needs no transaction, and can be killed at
//! any point and run again. Two runs are not kept apart: the caller takes a lock for that.

mod backup;
pub mod dedupe;
pub mod retract;
mod sample;
pub mod scan;
mod step;

pub use backup::Backup;
pub use sample::{Change, SAMPLES, brief, key_of, shown};
pub use scan::{BATCH_BYTES, BATCH_DOCUMENTS};
pub use step::Step;

use crate::store::Store;

const MAX_TRIES: usize = 500;
/// The limit on tries that back a document up again, since each needs another backup collection.
const MAX_COPIES: usize = 50;
/// A batch that another writer has changed under us is retried in this many pieces. A smaller one
/// takes less time from its read to its write, and so collides less often.
const SPLIT: usize = 4;

/// Receives progress reports: the start of each stage, and the documents done in it.
pub trait Progress {
    fn begin(&mut self, stage: &'static str, documents: Option<u64>);
    fn advance(&mut self, documents: u64);
}

/// Rewrites one batch of companies. `plan` reads the documents of some of them afresh, and returns
/// the next step of each that needs one.
///
/// Returns those that were given up, because other writers changed them during every try.
pub async fn batch<C: Clone>(
    store: &Store,
    companies: Vec<C>,
    backup: &mut Backup,
    mut plan: impl AsyncFnMut(&[C]) -> anyhow::Result<Vec<(C, Step)>>,
) -> anyhow::Result<Vec<C>> {
    let collation = store.default_collation().await?;
    let mut copies = backup::Copies::default();
    // Each entry is some companies, their tries so far, and how many of those made a backup copy.
    let (mut waiting, mut given_up) = (vec![(companies, 0, 0)], Vec::new());
    while let Some((companies, tries, copied)) = waiting.pop() {
        let (mut open, steps): (Vec<_>, Vec<_>) = plan(&companies).await?.into_iter().unzip();
        let to_copy = steps.iter().filter(|step| !step.is_backed_up);
        let copied = copied + usize::from(to_copy.clone().next().is_some());
        if tries == MAX_TRIES || copied > MAX_COPIES {
            given_up.append(&mut open);
            continue;
        }
        let originals = to_copy.flat_map(Step::originals);
        backup.copy(store, originals, &mut copies).await?;
        let mut size = open.len().div_ceil(SPLIT);
        if step::take(&steps, store, collation, backup).await? {
            let mut steps = steps.iter();
            open.retain(|_| steps.next().is_some_and(|step| !step.finishes));
            size = open.len();
        }
        let smaller = open.chunks(size.max(1));
        waiting.extend(smaller.map(|some| (some.to_vec(), tries + 1, copied)));
    }
    Ok(given_up)
}
