//! The memory that a replica spends on what it holds, however many inputs and tasks it has.

use std::sync::Arc;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

/// In bytes. Messages and records have a share each, because messages can go to disk instead, and
/// would otherwise leave no room for the records that they wait for.
#[derive(Clone, Copy)]
pub struct Budget {
    /// For unacked messages.
    pub messages: usize,
    /// For the records in the scheduler.
    pub records: usize,
    /// For the dead letters that are being published. A larger letter takes all of it.
    pub letters: usize,
    /// What a consumer task takes of `records` in one turn.
    pub slice: usize,
    /// A task decodes a body up to this size by itself. Of larger ones, one at a time is decoded.
    pub small_body: usize,
}

impl Budget {
    pub const DEFAULT: Self = Self {
        messages: 32 << 20,
        records: 32 << 20,
        letters: 8 << 20,
        slice: 256 << 10,
        small_body: 64 << 10,
    };
}

/// What one task has taken of the records' share and not yet spent.
///
/// Tasks wait in line for a whole slice each, so one with many small messages gets as many bytes
/// as one with arrays.
pub struct Credit<'a> {
    budget: &'a Budget,
    room: &'a Arc<Semaphore>,
    held: Option<OwnedSemaphorePermit>,
}

impl<'a> Credit<'a> {
    pub fn new(budget: &'a Budget, room: &'a Arc<Semaphore>) -> Self {
        Self {
            budget,
            room,
            held: None,
        }
    }

    /// A huge record counts as half of the share, so that one held record cannot keep it waiting.
    pub async fn spend(
        &mut self,
        weight: usize,
    ) -> Result<Option<OwnedSemaphorePermit>, AcquireError> {
        let weight = weight.min(self.budget.records / 2);
        if let Some(spent) = self.held.as_mut().and_then(|held| held.split(weight)) {
            return Ok(Some(spent));
        }
        self.give_back();
        let permits = weight.max(self.budget.slice) as u32;
        let turn = self.room.clone().acquire_many_owned(permits);
        Ok(self.held.insert(turn.await?).split(weight))
    }

    /// Call it before waiting for anything else, or idle tasks could hold all of the share.
    pub fn give_back(&mut self) {
        self.held = None;
    }
}
