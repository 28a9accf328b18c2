//! Rows one at a time, as a graph keeps its features' values in them.

use shardwell_cold::{Layout, Miss};
use shardwell_memory::OutOfMemory;

use super::Rows;
use crate::table::arena::NO_ROW;

impl Rows {
    pub(crate) fn layout(&self) -> Layout {
        self.cold.layout
    }

    #[inline]
    pub(crate) fn hot_words(&self, id: i64) -> Option<&[f32]> {
        Some(self.index.find(id)).filter(|&row| row != NO_ROW).map(|row| self.arena.row(row))
    }

    /// `at` is the caller's position for it.
    pub(crate) fn miss(&self, id: i64, at: usize) -> Option<Miss> {
        self.cold.index.find(id).map(|row| self.cold.miss(id, at, row))
    }

    pub(crate) fn has(&self, id: i64) -> bool {
        self.hot_words(id).is_some() || self.cold.index.find(id).is_some()
    }

    /// The words of the id's row, which the caller must set. The budget does not refuse it.
    pub(crate) fn words_to_overwrite(&mut self, id: i64) -> Result<&mut [f32], OutOfMemory> {
        let row = self.unlimited(|rows| rows.row_to_overwrite(id, 0))?;
        self.touch(row, 0);
        Ok(self.arena.row_mut(row))
    }
}
