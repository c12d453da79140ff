//! Storage for unacked messages: a memory budget, and beyond that a temporary file.
//!
//! RabbitMQ has no prefetch in bytes. Leaving large messages in the socket would delay the messages
//! and heartbeats behind them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Fits one message of RabbitMQ's default maximum size, in case no file can be written.
const MEMORY_BYTES: usize = 20 << 20;
const BLOCK_BYTES: usize = 16 << 10;

/// Bounds the memory and disk that held messages use. It is not durable, and need not be: the
/// broker redelivers whatever was not acked.
pub struct Spool {
    memory: Arc<Semaphore>,
    max_blocks: u64,
    disk: Mutex<Disk>,
}

/// One file of fixed-size blocks. It is unlinked, so even a killed process leaves nothing behind.
#[derive(Default)]
struct Disk {
    file: Option<Arc<File>>,
    blocks: u64,
    free: Vec<u64>,
}

/// The blocks that hold one message. Dropping it frees them.
pub struct Extent {
    spool: Arc<Spool>,
    file: Arc<File>,
    blocks: Vec<u64>,
    length: usize,
}

impl Spool {
    pub fn new(max_disk_bytes: u64) -> Self {
        Self {
            memory: Arc::new(Semaphore::new(MEMORY_BYTES)),
            max_blocks: max_disk_bytes / BLOCK_BYTES as u64,
            disk: Mutex::default(),
        }
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A message that is larger than the whole memory budget takes all of it.
    pub(in crate::amqp) fn reserve_memory(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permits = bytes.min(MEMORY_BYTES) as u32;
        self.memory.clone().try_acquire_many_owned(permits).ok()
    }

    /// Does blocking I/O, so call it off the async threads.
    pub(in crate::amqp) fn write(self: &Arc<Self>, bytes: &[u8]) -> io::Result<Extent> {
        let extent = self.allocate(bytes.len())?;
        for (chunk, block) in bytes.chunks(BLOCK_BYTES).zip(&extent.blocks) {
            extent
                .file
                .write_all_at(chunk, block * BLOCK_BYTES as u64)?;
        }
        Ok(extent)
    }

    fn allocate(self: &Arc<Self>, length: usize) -> io::Result<Extent> {
        let (mut disk, count) = (self.disk(), length.div_ceil(BLOCK_BYTES));
        let kept = disk.free.len().saturating_sub(count);
        let end = disk.blocks + count.saturating_sub(disk.free.len()) as u64;
        if end > self.max_blocks {
            return Err(io::Error::other("worker.max_spool_bytes is used up"));
        }
        let file = match &disk.file {
            Some(file) => file.clone(),
            None => disk.file.insert(tempfile::tempfile()?.into()).clone(),
        };
        let mut blocks = disk.free.split_off(kept);
        blocks.extend(std::mem::replace(&mut disk.blocks, end)..end);
        Ok(Extent {
            spool: self.clone(),
            file,
            blocks,
            length,
        })
    }
}

impl Extent {
    /// Does blocking I/O, so call it off the async threads.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        for (chunk, block) in bytes.chunks_mut(BLOCK_BYTES).zip(&self.blocks) {
            self.file.read_exact_at(chunk, block * BLOCK_BYTES as u64)?;
        }
        Ok(bytes)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let mut disk = self.spool.disk();
        disk.free.append(&mut self.blocks);
        if disk.free.len() as u64 == disk.blocks {
            *disk = Disk::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_keep_their_bytes_while_blocks_are_reused_within_the_limit() {
        let spool = Arc::new(Spool::new(20 * BLOCK_BYTES as u64));
        let mut random = fastrand::Rng::with_seed(1);
        let (mut held, mut refusals) = (Vec::new(), 0);
        for number in 0..=255 {
            let bytes = vec![number; random.usize(..4 * BLOCK_BYTES)];
            match spool.write(&bytes) {
                Ok(extent) => held.push((extent, bytes)),
                Err(_) => {
                    refusals += 1;
                    let (extent, bytes) = held.swap_remove(random.usize(..held.len()));
                    assert!(extent.read().unwrap() == bytes);
                }
            }
            assert!(spool.disk().blocks <= 20);
        }
        assert!((50..200).contains(&refusals));
        held.clear();
        assert!(spool.disk().file.is_none());
    }
}
