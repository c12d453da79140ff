//! Sorts entries through temporary files, so that memory does not grow with the collection.
//!
//! The server cannot group by the clean key, and a report must not need to write to it.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::Context;
use itertools::Itertools;
use mongodb::bson::{self, Bson};
use serde::{Deserialize, Serialize};

use crate::record::Key;

/// The entries in memory go to a file when they reach either of these.
const RUN_LENGTH: usize = 50_000;
const RUN_BYTES: usize = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Empty for a document that is to be removed.
    pub key: Key,
    /// The document's position in `_id` order, so the lowest is the oldest.
    pub age: i64,
    pub id: Bson,
    /// Of the whole document.
    pub bytes: usize,
    pub is_clean: bool,
}

impl Entry {
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        (&self.key, self.age).cmp(&(&other.key, other.age))
    }
}

#[derive(Default)]
pub struct Sorter {
    runs: Vec<File>,
    newest: Vec<Entry>,
    newest_bytes: usize,
}

impl Sorter {
    pub fn push(&mut self, entry: Entry) -> anyhow::Result<()> {
        if self.newest.len() == RUN_LENGTH || self.newest_bytes >= RUN_BYTES {
            self.spill()
                .context("cannot write a temporary file; point TMPDIR at a folder with room")?;
        }
        self.newest_bytes += bson::serialize_to_vec(&entry)?.len();
        self.newest.push(entry);
        Ok(())
    }

    fn spill(&mut self) -> anyhow::Result<()> {
        let mut run = BufWriter::new(tempfile::tempfile()?);
        self.newest.sort_unstable_by(Entry::order);
        for entry in self.newest.drain(..) {
            run.write_all(&bson::serialize_to_vec(&entry)?)?;
        }
        self.newest_bytes = 0;
        self.runs.push(run.into_inner()?);
        Ok(())
    }

    /// All entries by key, and oldest first within a key. May be called more than once.
    pub fn sorted(&mut self) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Entry>>> {
        type Run<'a> = Box<dyn Iterator<Item = anyhow::Result<Entry>> + 'a>;
        self.newest.sort_unstable_by(Entry::order);
        let mut runs: Vec<Run> = vec![Box::new(self.newest.iter().cloned().map(Ok))];
        for mut file in &self.runs {
            file.rewind()?;
            let mut reader = BufReader::new(file);
            runs.push(Box::new(std::iter::from_fn(move || {
                read(&mut reader).transpose()
            })));
        }
        Ok(runs.into_iter().kmerge_by(|a, b| match (a, b) {
            (Ok(a), Ok(b)) => a.order(b).is_lt(),
            _ => a.is_err(),
        }))
    }
}

fn read(run: &mut impl BufRead) -> anyhow::Result<Option<Entry>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    Ok(Some(bson::deserialize_from_reader(run)?))
}
