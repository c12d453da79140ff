//! Storage for unacked messages: a share of memory, and beyond that a temporary file.
//!
//! RabbitMQ has no prefetch in bytes. Leaving large messages in the socket would delay the messages
//! and heartbeats behind them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// What a file system can give back.
const BLOCK_BYTES: u64 = 4 << 10;

/// Bounds the memory and disk that held messages use. It is not durable, and need not be: the
/// broker redelivers whatever was not acked.
pub struct Spool {
    memory: Arc<Semaphore>,
    max_disk_bytes: u64,
    disk: Mutex<Disk>,
}

/// One file. It is unlinked, so even a killed process leaves nothing behind.
#[derive(Default)]
struct Disk {
    file: Option<Arc<File>>,
    length: u64,
    used: u64,
    /// The parts of `length` that are not used. Like all ranges here, they are whole blocks.
    free: Vec<Range<u64>>,
}

/// The parts of the file that hold one message. Dropping it frees them.
pub struct Extent {
    spool: Arc<Spool>,
    file: Arc<File>,
    ranges: Vec<Range<u64>>,
    length: usize,
}

impl Spool {
    pub fn new(max_memory_bytes: usize, max_disk_bytes: u64) -> Self {
        Self {
            memory: Arc::new(Semaphore::new(max_memory_bytes)),
            max_disk_bytes,
            disk: Mutex::default(),
        }
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn reserve_memory(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permits = bytes.try_into().ok()?;
        self.memory.clone().try_acquire_many_owned(permits).ok()
    }

    /// Does blocking I/O, so call it off the async threads.
    pub(super) fn write(self: &Arc<Self>, bytes: &[u8]) -> io::Result<Extent> {
        let extent = self.allocate(bytes.len())?;
        for (offset, part) in extent.parts() {
            extent.file.write_all_at(&bytes[part], offset)?;
        }
        Ok(extent)
    }

    fn allocate(self: &Arc<Self>, length: usize) -> io::Result<Extent> {
        let (mut disk, mut needed) = (self.disk(), (length as u64).next_multiple_of(BLOCK_BYTES));
        if disk.used + needed > self.max_disk_bytes {
            return Err(io::Error::other("worker.max_spool_bytes is used up"));
        }
        let file = match &disk.file {
            Some(file) => file.clone(),
            None => disk.file.insert(tempfile::tempfile()?.into()).clone(),
        };
        disk.used += needed;
        let mut ranges = Vec::with_capacity(1);
        while needed > 0 {
            let free = disk.free.pop().unwrap_or_else(|| {
                disk.length += needed;
                disk.length - needed..disk.length
            });
            let end = free.end.min(free.start + needed);
            if end < free.end {
                disk.free.push(end..free.end);
            }
            needed -= end - free.start;
            ranges.push(free.start..end);
        }
        Ok(Extent {
            spool: self.clone(),
            file,
            ranges,
            length,
        })
    }
}

impl Extent {
    /// Each offset in the file, with the part of the message that is there.
    fn parts(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        self.ranges.iter().scan(0, |done, range| {
            let start = *done;
            *done = self.length.min(start + (range.end - range.start) as usize);
            Some((range.start, start..*done))
        })
    }

    /// Does blocking I/O, so call it off the async threads.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        for (offset, part) in self.parts() {
            self.file.read_exact_at(&mut bytes[part], offset)?;
        }
        Ok(bytes)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        // Where this cannot be done, the space is given back when the spool is next empty.
        #[cfg(target_os = "linux")]
        for range in &self.ranges {
            use nix::fcntl::{FallocateFlags as Flags, fallocate};
            let hole = Flags::FALLOC_FL_PUNCH_HOLE | Flags::FALLOC_FL_KEEP_SIZE;
            let length = range.end - range.start;
            let _ = fallocate(&*self.file, hole, range.start as _, length as _);
        }
        let mut disk = self.spool.disk();
        for range in self.ranges.drain(..) {
            disk.used -= range.end - range.start;
            disk.free.push(range);
        }
        if disk.used == 0 {
            *disk = Disk::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_keep_their_bytes_while_blocks_are_reused_within_the_limit() {
        let spool = Arc::new(Spool::new(0, 20 * BLOCK_BYTES));
        let mut random = fastrand::Rng::with_seed(1);
        let (mut held, mut refusals) = (Vec::new(), 0);
        for _ in 0..=255 {
            let mut bytes = vec![0; random.usize(..4 * BLOCK_BYTES as usize)];
            random.fill(&mut bytes);
            match spool.write(&bytes) {
                Ok(extent) => held.push((extent, bytes)),
                Err(_) => {
                    refusals += 1;
                    let (extent, bytes) = held.swap_remove(random.usize(..held.len()));
                    assert!(extent.read().unwrap() == bytes);
                }
            }
            assert!(spool.disk().length <= 20 * BLOCK_BYTES);
        }
        assert!((50..200).contains(&refusals));
        held.clear();
        assert!(spool.disk().file.is_none());
    }
}
