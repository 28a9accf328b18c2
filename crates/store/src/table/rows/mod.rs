//! The rows of one table in one stripe.

pub(super) mod blocks;
mod images;
mod mean;
mod pack;
mod read;
mod removal;
mod serving;
mod state;
mod stretch;
#[cfg(test)]
mod tests;
mod transfer;
mod write;

use bytemuck::Pod;
use shardwell_memory::{Budget, Column, OutOfMemory};
use shardwell_model::{SlotSet, slot_of};

pub use self::images::{RowImages, stretch_of};
use self::pack::Packing;
pub use self::read::Absent;
pub use self::removal::evict;
pub use self::state::refit;
pub use self::stretch::{POSITIONS, slots_at};
pub use self::write::{Batch, Change};
use crate::table::arena::Arena;
use crate::table::by_slot::BySlot;
use crate::table::changes::Changes;
use crate::table::index::Index;
use crate::table::recency::{Link, Recency};
use crate::table::recent::Recent;
use crate::table::stamps::Stamps;
use crate::table::waiting::Waiting;
use crate::table::{Table, Tally};

/// The rows that a table refused for lack of memory, or removed by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    pub dropped: u64,
    pub evicted: u64,
    pub expired: u64,
}

/// What only some tables need is in columns beside the arena, so the others pay nothing for it.
pub struct Rows {
    index: Index,
    arena: Arena,
    recency: Option<Recency>,
    scores: Option<Column<Tally>>,
    waiting: Waiting,
    changes: Changes,
    stamps: Stamps,
    recent: Recent,
    /// The number of rows in each slot.
    counts: BySlot<u32>,
    packing: Packing,
    pub losses: Losses,
}

impl Rows {
    /// No rows, and next to no memory. `seed` should be secret, and orders scans.
    pub fn new(table: &Table, seed: u64, budget: &Budget) -> Self {
        // These rows change their overdraft under their own lock, so no others may share it.
        let budget = &budget.with_overdraft(budget.overdraft());
        Self {
            index: Index::new(seed, budget),
            arena: Arena::new(table.width(), budget),
            recency: table.is_timed().then(|| Recency::new(budget)),
            scores: table.settings.track_scores.then(|| Column::new(budget)),
            waiting: Waiting::new(seed, budget),
            changes: Changes::new(budget),
            stamps: Stamps::new(budget),
            recent: Recent::new(budget),
            counts: BySlot::new(budget),
            packing: Packing::Idle,
            losses: Losses::default(),
        }
    }

    /// The memory that turning on `ttl` or `max_rows` would add.
    pub fn bytes_for_times(&self) -> usize {
        if self.recency.is_some() { 0 } else { self.bytes_for_column::<Link>() }
    }

    /// The memory that turning on `track_scores` would add.
    pub fn bytes_for_scores(&self) -> usize {
        if self.scores.is_some() { 0 } else { self.bytes_for_column::<Tally>() }
    }

    fn bytes_for_column<T: Pod>(&self) -> usize {
        Column::<T>::new(self.index.budget()).cost_of(self.arena.end())
    }

    /// Follows a change of settings. Rows that had no time count as written at `micros`.
    ///
    /// The budget does not refuse new columns: whoever accepts the settings must have checked that
    /// they fit. It fails only if the system has no memory.
    pub fn configure(&mut self, table: &Table, micros: u64) -> Result<(), OutOfMemory> {
        let budget = self.index.budget();
        let end = self.arena.end();
        if table.is_timed() != self.recency.is_some() {
            self.changes.forget();
            if self.recency.take().is_none() {
                let mut recency = Recency::new(budget);
                recency.links.insist(end)?;
                self.index.entries().for_each(|(id, row)| recency.append(row, id, micros));
                self.recency = Some(recency);
            }
        }
        if table.settings.track_scores && self.scores.is_none() {
            let mut scores = Column::new(budget);
            scores.insist(end)?;
            self.scores = Some(scores);
        }
        if table.settings.admit_after == 1 && self.waiting.bytes() > 0 {
            self.waiting.clear();
            self.changes.forget();
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.index.len()
    }

    pub fn count_in(&self, slots: &SlotSet) -> usize {
        let counts = self.counts.iter().filter(|&(slot, _)| slots.contains(slot));
        counts.map(|(_, &count)| count as usize).sum()
    }

    /// The slots that have rows.
    pub fn slots(&self) -> SlotSet {
        self.counts.iter().filter(|&(_, &count)| count > 0).map(|(slot, _)| slot).collect()
    }

    /// The ids in these slots that have been seen but not admitted.
    pub fn waiting_count(&self, slots: &SlotSet) -> usize {
        self.waiting.len_in(slots)
    }

    /// The ids that have been seen but not admitted.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// The memory that all of this occupies.
    pub fn bytes(&self) -> usize {
        self.index.bytes()
            + self.arena.bytes()
            + self.counts.bytes()
            + self.waiting.bytes()
            + self.changes.bytes()
            + self.stamps.bytes()
            + self.recent.bytes()
            + self.recency.as_ref().map_or(0, Recency::bytes)
            + self.scores.as_ref().map_or(0, Column::bytes)
    }

    /// At most `limit` ids from a position on (the first is 0), and the next position if there
    /// are more. A row that exists throughout a scan appears in it exactly once.
    pub fn scan(&self, from: u64, limit: usize) -> (Vec<i64>, Option<u64>) {
        self.index.scan(from, limit)
    }

    /// A row, with arbitrary words, for an id that has none.
    #[inline(always)]
    fn insert(&mut self, id: i64, micros: u64) -> Result<u32, OutOfMemory> {
        if self.arena.holes() == 0 {
            let end = self.arena.end() + 1;
            self.recency.as_mut().map_or(Ok(()), |recency| recency.links.grow(end))?;
            self.scores.as_mut().map_or(Ok(()), |scores| scores.grow(end))?;
            self.changes.written.as_mut().map_or(Ok(()), |written| written.grow(end))?;
        }
        let row = self.arena.allocate()?;
        self.index.insert(id, row).inspect_err(|_| self.arena.release(row))?;
        *self.counts.entry(slot_of(id)) += 1;
        if let Some(recency) = &mut self.recency {
            recency.append(row, id, micros);
        }
        if let Some(scores) = &mut self.scores {
            scores[row as usize] = Tally::default();
        }
        if self.waiting.remove(id) {
            self.changes.note_removal(id);
        }
        Ok(row)
    }
}
