//! Cold rows on their way into memory. A caller pins its ids, reads the misses with no lock held,
//! and installs them. Until its pin ends, all of its rows that exist are hot.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_cold::Misses;
use shardwell_memory::{Column, OutOfMemory};

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::{Table, Tier};

/// What some ids lack.
pub struct Lack {
    pub misses: Misses,
    /// How many have no row at all.
    pub absent: usize,
    /// The memory that the cold rows will take, and that those and the absent ones would.
    pub bytes_to_read: usize,
    pub bytes_to_write: usize,
}

impl Rows {
    /// Makes them rows of a server with a disk. With `may_spill`, they can go there.
    pub fn set_tier(&mut self, tier: &Arc<Tier>, may_spill: bool) {
        self.tier = Some(tier.clone());
        self.may_spill = may_spill;
    }

    pub fn may_spill(&self) -> bool {
        self.may_spill
    }

    pub fn cold_count(&self) -> usize {
        self.cold.index.len()
    }

    /// Marks the ids' hot rows as used so many times, and as pinned in the tier's generation.
    pub fn pin(&mut self, ids: &[i64], uses: u8) -> Result<Lack, OutOfMemory> {
        self.track_heat()?;
        let now = self.tier.as_ref().map_or(0, |tier| tier.now());
        let heat = self.heat.as_mut().expect("it is tracked");
        let mut misses = Misses::new(self.cold.layout);
        let mut absent = 0;
        let mut block = Block::new();
        for (start, ids) in (0..).step_by(BLOCK_IDS).zip(ids.chunks(BLOCK_IDS)) {
            block.find(&self.index, ids);
            for (at, (&id, &row)) in (start..).zip(ids.iter().zip(&block.rows)) {
                if row != NO_ROW {
                    heat[row as usize].touch(now, uses);
                } else if let Some(row) = self.cold.index.find(id) {
                    misses.list.push(self.cold.miss(id, at, row));
                } else {
                    absent += 1;
                }
            }
        }
        block.keep();
        let cold = misses.list.len();
        let [bytes_to_read, bytes_to_write] = [cold, cold + absent].map(|it| self.cost_of(it));
        Ok(Lack { misses, absent, bytes_to_read, bytes_to_write })
    }

    fn cost_of(&self, rows: usize) -> usize {
        Self::bytes_for_width(self.arena.width(), rows.saturating_sub(self.arena.holes()))
    }

    /// Makes hot those of the pinned misses that are still cold. They must have been read.
    pub fn install(&mut self, misses: &Misses, uses: u8) -> Result<(), OutOfMemory> {
        self.unlimited(|rows| {
            for (miss, words) in misses.rows() {
                if let Some(row) = rows.promote(miss.id, uses)? {
                    rows.arena.row_mut(row).copy_from_slice(words);
                }
            }
            Ok(())
        })
    }

    /// The cold rows among some ids, and the first id that has no row.
    pub(super) fn misses(&self, ids: &[i64]) -> (Misses, Option<i64>) {
        let mut misses = Misses::new(self.cold.layout);
        let mut first_absent = None;
        for (at, &id) in ids.iter().enumerate().filter(|&(_, &id)| self.index.find(id) == NO_ROW) {
            match self.cold.index.find(id) {
                Some(row) => misses.list.push(self.cold.miss(id, at, row)),
                None => _ = first_absent.get_or_insert(id),
            }
        }
        (misses, first_absent)
    }

    /// Whether none of the ids has a cold row.
    pub fn are_hot(&self, ids: &[i64]) -> bool {
        self.cold.is_empty() || self.misses(ids).0.is_empty()
    }

    /// At most so many of the ids whose rows are cold.
    pub fn cold_ids(&self, most: usize) -> Vec<i64> {
        self.cold.index.entries().take(most).map(|(id, _)| id).collect()
    }

    /// The id's hot row, for a caller that sets all of its words.
    #[inline(always)]
    pub(super) fn row_to_overwrite(&mut self, id: i64, micros: u64) -> Result<u32, OutOfMemory> {
        match self.index.find(id) {
            NO_ROW => self.promote(id, 0)?.map_or_else(|| self.insert(id, micros), Ok),
            row => Ok(row),
        }
    }

    /// Gives the id a hot row with arbitrary words, if it has a cold one.
    #[inline]
    fn promote(&mut self, id: i64, uses: u8) -> Result<Option<u32>, OutOfMemory> {
        let Some(from) = self.cold.index.remove(id) else { return Ok(None) };
        let to = self.allocate(id, uses).inspect_err(|_| self.cold.index.set(id, from))?;
        self.columns.renumber(from, to);
        self.cold.release(from);
        Ok(Some(to))
    }

    /// Must go with any change to a hot row that has not been pinned.
    #[inline(always)]
    pub(super) fn touch(&mut self, row: u32, uses: u8) {
        if let (Some(heat), Some(tier)) = (&mut self.heat, &self.tier) {
            heat[row as usize].touch(tier.now(), uses);
        }
    }

    /// Only a server that is short of memory pays for this column.
    pub(super) fn track_heat(&mut self) -> Result<(), OutOfMemory> {
        if self.heat.is_none() {
            let mut heat = Column::new(self.index.budget());
            heat.insist(self.arena.end())?;
            self.heat = Some(heat);
        }
        Ok(())
    }

    /// Whether its server has no room for new rows, in memory or on the disk.
    pub(super) fn is_full(&self) -> bool {
        self.tier.as_ref().is_some_and(|tier| tier.is_full.load(Relaxed))
    }

    /// Does something whatever the budget.
    pub(super) fn unlimited<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let overdraft = self.index.budget().set_overdraft(usize::MAX);
        let done = work(self);
        self.index.budget().set_overdraft(overdraft);
        done
    }
}

/// Finishes [`Rows::begin_read`].
pub fn fill_weights(table: &Table, misses: &Misses, out: &mut [f32]) {
    for (miss, words) in misses.rows() {
        table.weights(words, &mut out[miss.at * table.dim..][..table.dim]);
    }
}

/// Finishes [`Rows::begin_read_state`].
pub fn fill_state(table: &Table, misses: &Misses, out: &mut [f32]) {
    let state = table.state_words();
    for (miss, words) in misses.rows() {
        out[miss.at * state.len()..][..state.len()].copy_from_slice(&words[state.clone()]);
    }
}
