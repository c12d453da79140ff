//! Sorts entries through temporary files, so that memory does not grow with the collection.
//!
//! The server cannot group by the clean key, and a report must not need to write to it.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::Context;
use itertools::Itertools;
use mongodb::bson::{self, Bson};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::merge::Key;

/// The entries in memory go to a file when they reach either of these.
const RUN_LENGTH: usize = 50_000;
const RUN_BYTES: usize = 8 << 20;

pub trait Sortable: Clone + Serialize + DeserializeOwned {
    fn order(&self, other: &Self) -> Ordering;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// With half-width brackets. Empty for a document that is to be removed.
    pub key: Key,
    /// The document's own key, if that differs.
    pub spelling: Option<Key>,
    /// The document's position in `_id` order, so the lowest is the oldest.
    pub age: i64,
    pub id: Bson,
    /// The size of the whole document.
    pub bytes: usize,
    pub is_clean: bool,
}

impl Sortable for Entry {
    /// By key, and oldest first within a key.
    fn order(&self, other: &Self) -> Ordering {
        (&self.key, self.age).cmp(&(&other.key, other.age))
    }
}

pub struct Sorter<T = Entry> {
    runs: Vec<File>,
    newest: Vec<T>,
    newest_bytes: usize,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self {
            runs: Vec::new(),
            newest: Vec::new(),
            newest_bytes: 0,
        }
    }
}

impl<T: Sortable> Sorter<T> {
    pub fn push(&mut self, entry: T) -> anyhow::Result<()> {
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
        self.newest.sort_unstable_by(T::order);
        for entry in self.newest.drain(..) {
            run.write_all(&bson::serialize_to_vec(&entry)?)?;
        }
        self.newest_bytes = 0;
        self.runs.push(run.into_inner()?);
        Ok(())
    }

    /// All entries in order. May be called more than once.
    pub fn sorted(&mut self) -> anyhow::Result<impl Iterator<Item = anyhow::Result<T>>> {
        type Run<'a, T> = Box<dyn Iterator<Item = anyhow::Result<T>> + 'a>;
        self.newest.sort_unstable_by(T::order);
        let mut runs: Vec<Run<T>> = vec![Box::new(self.newest.iter().cloned().map(Ok))];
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

fn read<T: Sortable>(run: &mut impl BufRead) -> anyhow::Result<Option<T>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    Ok(Some(bson::deserialize_from_reader(run)?))
}
