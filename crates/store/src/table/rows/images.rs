//! Row images: the current contents of some ids, as a primary sends them to its secondaries.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::OutOfMemory;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::{Table, Tally};

/// Stands in place of a count towards admission, for an id that has a row.
const HAS_ROW: u32 = u32::MAX;

/// The layout of arrays with an item for each id: the ids in ascending order of slot, their times,
/// scores and words, and their counts towards admission. Any other id than those with a row or a
/// count is gone.
#[derive(Clone, Copy, Debug)]
pub struct RowImages {
    pub count: usize,
    /// 0 if no id has a row.
    pub width: usize,
    pub timed: bool,
    pub scored: bool,
}

impl RowImages {
    pub fn new(table: &Table, count: usize) -> Self {
        Self {
            count,
            width: table.width(),
            timed: table.is_timed(),
            scored: table.settings.track_scores,
        }
    }

    pub fn of_removed(count: usize) -> Self {
        Self { count, width: 0, timed: false, scored: false }
    }

    /// A multiple of 8.
    pub fn bytes(&self) -> usize {
        self.sizes().into_iter().fold(0, usize::saturating_add).saturating_add(7) / 8 * 8
    }

    fn sizes(&self) -> [usize; 5] {
        [8, 8 * usize::from(self.timed), 8 * usize::from(self.scored), 4 * self.width, 4]
            .map(|it| it.saturating_mul(self.count))
    }
}

impl Rows {
    /// Writes the images of `ids` to `out`, which must be aligned and have `images.bytes()` bytes.
    /// None may be cold.
    pub fn pack_images(&self, images: RowImages, ids: &[i64], mut out: &mut [u8]) {
        assert_eq!((ids.len(), out.len()), (images.count, images.bytes()));
        let [own_ids, micros, scores, words, counts] =
            images.sizes().map(|size| out.split_off_mut(..size).expect("the size was checked"));
        out.fill(0);
        own_ids.copy_from_slice(cast_slice(ids));
        let micros: &mut [u64] = cast_slice_mut(micros);
        let scores: &mut [Tally] = cast_slice_mut(scores);
        let words: &mut [f32] = cast_slice_mut(words);
        let counts: &mut [u32] = cast_slice_mut(counts);
        if images.width == 0 {
            return counts.fill(0);
        }
        micros.fill(u64::MAX);
        scores.fill(Tally::default());
        let width = images.width;
        let mut block = Block::new();
        for (start, ids) in (0..).step_by(BLOCK_IDS).zip(ids.chunks(BLOCK_IDS)) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, width);
                let at = start + at;
                words[at * width..][..width].copy_from_slice(self.arena.row(row));
                counts[at] = HAS_ROW;
                if let (Some(out), Some(own)) = (micros.get_mut(at), self.columns.micros(row)) {
                    *out = own;
                }
                if let (Some(out), Some(own)) = (scores.get_mut(at), self.columns.score(row)) {
                    *out = own;
                }
            }
            for at in (0..block.absentees()).map(|turn| block.absent(turn)) {
                self.assert_not_cold(ids[at]);
                counts[start + at] = self.waiting.count(ids[at]);
                words[(start + at) * width..][..width].fill(0.0);
            }
        }
    }

    /// Applies the images that are in `slots`, whatever the budget: the primary has accepted these
    /// rows already. `now` is the table's clock. Returns the ids that are gone.
    pub fn unpack_images(
        &mut self,
        table: &Table,
        images: RowImages,
        bytes: &[u8],
        slots: &SlotSet,
        now: u64,
    ) -> Result<Vec<i64>, OutOfMemory> {
        self.stamps.stamp_all();
        let gone = self.unlimited(|rows| rows.store_images(table, images, bytes, slots, now));
        gone.inspect(|gone| self.remove(gone))
    }

    /// Returns the ids that have neither a row nor a count, for the caller to remove.
    fn store_images(
        &mut self,
        table: &Table,
        images: RowImages,
        mut bytes: &[u8],
        slots: &SlotSet,
        now: u64,
    ) -> Result<Vec<i64>, OutOfMemory> {
        let [ids, micros, scores, words, counts] =
            images.sizes().map(|size| bytes.split_off(..size).expect("the size was checked"));
        let ids: &[i64] = cast_slice(ids);
        let micros: &[u64] = cast_slice(micros);
        let scores: &[Tally] = cast_slice(scores);
        let words: &[f32] = cast_slice(words);
        let counts: &[u32] = cast_slice(counts);
        let width = self.arena.width();
        let stretch = stretch_of(ids, slots);
        let mut block = Block::new();
        let mut gone = Vec::new();
        for (start, ids) in (stretch.start..).step_by(BLOCK_IDS).zip(ids[stretch].chunks(BLOCK_IDS))
        {
            block.find(&self.index, ids);
            for turn in 0..ids.len() {
                let (at, row) = match turn.checked_sub(block.present) {
                    None => block.present(turn, &self.arena, width),
                    Some(turn) => (block.absent(turn), NO_ROW),
                };
                let id = ids[at];
                let at = start + at;
                match counts[at] {
                    _ if !slots.contains(slot_of(id)) => continue,
                    HAS_ROW if images.width == width => {}
                    0 | HAS_ROW => {
                        gone.push(id);
                        continue;
                    }
                    count => {
                        self.remove_one(id);
                        self.waiting.set(&table.settings, id, count, self.changes.epoch)?;
                        continue;
                    }
                }
                // The block may have named this id before.
                let row = if row == NO_ROW { self.row_to_overwrite(id, now)? } else { row };
                self.touch(row, 1);
                self.arena.row_mut(row).copy_from_slice(&words[at * width..][..width]);
                let then = micros.get(at).map_or(now, |&then| then.min(now));
                self.columns.restore(row, Some(then), scores.get(at).copied());
            }
        }
        Ok(gone)
    }

    /// The ids that wait for admission in a slot.
    pub fn waiting_in(&self, slot: usize) -> impl Iterator<Item = i64> + use<> {
        self.waiting.changed(slot, 0).0.into_iter().map(|(id, _)| id)
    }

    /// Copied rows arrive in no order of age, which expiry and eviction need. This sorts one of
    /// `slots`, so that a caller can release its lock in between. Returns false if all were sorted.
    pub fn sort_next_slot(&mut self, slots: &SlotSet) -> bool {
        let Some(recency) = &mut self.columns.recency else { return false };
        let Some(slot) = recency.unsorted().find(|&slot| slots.contains(slot)) else {
            return false;
        };
        recency.sort(slot);
        true
    }

    /// Makes the next save a full one. A new primary needs that, since secondaries track no changes.
    pub fn forget_checkpoints(&mut self) {
        self.changes.forget();
    }
}

/// The positions from the first of `slots` to the last, among ids in ascending order of slot.
pub fn stretch_of(ids: &[i64], slots: &SlotSet) -> Range<usize> {
    let Range { start, end } = slots.span();
    let start = ids.partition_point(|&id| slot_of(id) < start);
    start..start + ids[start..].partition_point(|&id| slot_of(id) < end)
}
