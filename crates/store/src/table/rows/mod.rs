//! The rows of one table in one stripe.

pub(super) mod blocks;
mod images;
mod mean;
mod pack;
mod places;
mod read;
mod removal;
mod serving;
mod single;
mod spill;
mod state;
mod stretch;
#[cfg(test)]
mod tests;
mod transfer;
mod visit;
mod warm;
mod write;

use std::sync::Arc;

use bytemuck::Pod;
use shardwell_cold::Layout;
use shardwell_memory::{Budget, Column, OutOfMemory};
use shardwell_model::{SlotSet, slot_of};

pub use self::images::{RowImages, stretch_of};
use self::pack::Packing;
pub use self::places::{Misplaced, Places};
pub use self::read::Absent;
pub use self::removal::evict;
pub use self::spill::Pass;
pub use self::state::refit;
pub use self::stretch::{POSITIONS, fill_digests, slots_at};
pub use self::warm::{Lack, fill_state, fill_weights};
pub use self::write::{Batch, Change};
use crate::table::arena::Arena;
use crate::table::by_row::{ByRow, Ends};
use crate::table::by_slot::BySlot;
use crate::table::changes::Changes;
use crate::table::cold::{ColdRows, Heat};
use crate::table::columns::Columns;
use crate::table::index::Index;
use crate::table::recency::{Link, Recency};
use crate::table::recent::Recent;
use crate::table::stamps::Stamps;
use crate::table::waiting::Waiting;
use crate::table::{Table, Tally, Tier};

/// The rows that a table refused for lack of memory, or removed by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    pub dropped: u64,
    pub evicted: u64,
    pub expired: u64,
}

/// A row is hot, and then in `index` and `arena`, or else it is `cold`.
pub struct Rows {
    index: Index,
    arena: Arena,
    cold: ColdRows,
    columns: Columns,
    tier: Option<Arc<Tier>>,
    may_spill: bool,
    /// By hot row, once memory has been short.
    heat: Option<Column<Heat>>,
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
            cold: ColdRows::new(Layout { width: table.width(), seed }, budget),
            columns: Columns {
                recency: table.is_timed().then(|| Recency::new(budget)),
                scores: table.settings.track_scores.then(|| ByRow::new(budget)),
                written: None,
            },
            tier: None,
            may_spill: false,
            heat: None,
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
        if self.columns.recency.is_some() { 0 } else { self.bytes_for_column::<Link>() }
    }

    /// The memory that turning on `track_scores` would add.
    pub fn bytes_for_scores(&self) -> usize {
        if self.columns.scores.is_some() { 0 } else { self.bytes_for_column::<Tally>() }
    }

    fn bytes_for_column<T: Pod>(&self) -> usize {
        ByRow::<T>::new(self.index.budget()).cost_of(self.ends())
    }

    fn ends(&self) -> Ends {
        Ends { hot: self.arena.end(), cold: self.cold.end() }
    }

    /// Follows a change of settings. Rows that had no time count as written at `micros`.
    ///
    /// The budget does not refuse new columns: whoever accepts the settings must have checked that
    /// they fit. It fails only if the system has no memory.
    pub fn configure(&mut self, table: &Table, micros: u64) -> Result<(), OutOfMemory> {
        let budget = self.index.budget();
        let ends = self.ends();
        if table.is_timed() != self.columns.recency.is_some() {
            self.changes.forget();
            if self.columns.recency.take().is_none() {
                let mut recency = Recency::new(budget);
                recency.links.insist(ends)?;
                let all = self.index.entries().chain(self.cold.index.entries());
                all.for_each(|(id, row)| recency.append(row, id, micros));
                self.columns.recency = Some(recency);
            }
        }
        if table.settings.track_scores && self.columns.scores.is_none() {
            let mut scores = ByRow::new(budget);
            scores.insist(ends)?;
            self.columns.scores = Some(scores);
        }
        if table.settings.admit_after == 1 && self.waiting.bytes() > 0 {
            self.waiting.clear();
            self.changes.forget();
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.index.len() + self.cold_count()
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
            + self.columns.bytes()
            + self.cold.index.bytes()
            + self.heat.as_ref().map_or(0, Column::bytes)
            + self.recent.bytes()
    }

    /// A row, with arbitrary words, for an id that has none.
    #[inline(always)]
    fn insert(&mut self, id: i64, micros: u64) -> Result<u32, OutOfMemory> {
        let row = self.allocate(id, 1)?;
        self.note_new(id, row, micros);
        Ok(row)
    }

    /// A place in the arena and the index, for an id that has none there.
    #[inline(always)]
    fn allocate(&mut self, id: i64, uses: u8) -> Result<u32, OutOfMemory> {
        if self.arena.holes() == 0 {
            let end = self.arena.end() + 1;
            self.columns.grow(end)?;
            self.heat.as_mut().map_or(Ok(()), |heat| heat.grow(end))?;
        }
        let row = self.arena.allocate()?;
        self.index.insert(id, row).inspect_err(|_| self.arena.release(row))?;
        if let Some(heat) = &mut self.heat {
            heat[row as usize] = Heat::default();
            self.touch(row, uses);
        }
        Ok(row)
    }

    #[inline(always)]
    fn note_new(&mut self, id: i64, row: u32, micros: u64) {
        *self.counts.entry(slot_of(id)) += 1;
        if let Some(recency) = &mut self.columns.recency {
            recency.append(row, id, micros);
        }
        if let Some(scores) = &mut self.columns.scores {
            scores[row] = Tally::default();
        }
        if self.waiting.remove(id) {
            self.changes.note_removal(id);
        }
    }

    /// For a call that needs the words of an id's row, and has not found it in memory.
    #[inline(always)]
    fn assert_not_cold(&self, id: i64) {
        assert!(self.cold.is_empty() || self.cold.index.find(id).is_none(), "{NOT_PINNED}");
    }
}

const NOT_PINNED: &str = "a cold row was used without being pinned and installed";
