//! Rows one at a time, as a graph keeps its features' values in them.

use shardwell_cold::{Layout, Miss};
use shardwell_memory::OutOfMemory;

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::BLOCK_IDS;

impl Rows {
    pub(crate) fn layout(&self) -> Layout {
        self.cold.layout
    }

    #[inline]
    pub(crate) fn hot_words(&self, id: i64) -> Option<&[f32]> {
        Some(self.index.find(id)).filter(|&row| row != NO_ROW).map(|row| self.arena.row(row))
    }

    /// Gives `take` the position and the words of each id that has a hot row.
    pub(crate) fn visit_hot(
        &self,
        ids: impl Iterator<Item = i64>,
        mut take: impl FnMut(usize, &[f32]),
    ) {
        const AHEAD: usize = 6;
        let ids = Vec::from_iter(ids);
        let mut rows = vec![NO_ROW; ids.len()];
        let mut onward = [(0, 0); BLOCK_IDS];
        for (ids, rows) in ids.chunks(BLOCK_IDS).zip(rows.chunks_mut(BLOCK_IDS)) {
            self.index.find_all(ids, rows, &mut onward);
        }
        for (at, &row) in rows.iter().enumerate().filter(|&(_, &row)| row != NO_ROW) {
            if let Some(&ahead) = rows.get(at + AHEAD) {
                self.arena.prefetch(ahead, self.arena.width());
            }
            take(at, self.arena.row(row));
        }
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
