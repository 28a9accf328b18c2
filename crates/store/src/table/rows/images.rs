//! What some ids are now, on its way from a primary to a follower.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::OutOfMemory;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::{Table, Tally};

/// In place of a count towards admission.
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
    /// `out` must be aligned, and of the images's size.
    pub fn pack_images(&self, images: RowImages, ids: &[i64], mut out: &mut [u8]) {
        let [own_ids, micros, scores, words, counts] =
            images.sizes().map(|size| out.split_off_mut(..size).expect("of the images's size"));
        out.fill(0);
        own_ids.copy_from_slice(cast_slice(ids));
        let (micros, scores): (&mut [u64], &mut [Tally]) =
            (cast_slice_mut(micros), cast_slice_mut(scores));
        let (words, counts): (&mut [f32], &mut [u32]) =
            (cast_slice_mut(words), cast_slice_mut(counts));
        if images.width == 0 {
            return counts.fill(0);
        }
        micros.fill(u64::MAX);
        scores.fill(Tally::default());
        let (width, mut block) = (images.width, Block::new());
        for (start, ids) in (0..).step_by(BLOCK_IDS).zip(ids.chunks(BLOCK_IDS)) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, width);
                let at = start + at;
                words[at * width..][..width].copy_from_slice(self.arena.row(row));
                counts[at] = HAS_ROW;
                if let (Some(micros), Some(recency)) = (micros.get_mut(at), &self.recency) {
                    *micros = recency.links[row as usize].micros;
                }
                if let (Some(out), Some(scores)) = (scores.get_mut(at), &self.scores) {
                    *out = scores[row as usize];
                }
            }
            for at in (0..block.absentees()).map(|turn| block.absent(turn)) {
                counts[start + at] = self.waiting.count(ids[at]);
                words[(start + at) * width..][..width].fill(0.0);
            }
        }
    }

    /// Takes over the part of a images that is in `slots`, whatever the budget. `now` is the
    /// table's clock. Gives the ids that are gone.
    pub fn unpack_images(
        &mut self,
        table: &Table,
        images: RowImages,
        mut bytes: &[u8],
        slots: &SlotSet,
        now: u64,
    ) -> Result<Vec<i64>, OutOfMemory> {
        let [ids, micros, scores, words, counts] =
            images.sizes().map(|size| bytes.split_off(..size).expect("of the images's size"));
        let (ids, micros, scores): (&[i64], &[u64], &[Tally]) =
            (cast_slice(ids), cast_slice(micros), cast_slice(scores));
        let (words, counts): (&[f32], &[u32]) = (cast_slice(words), cast_slice(counts));
        let (width, Range { start: first, end }) = (self.arena.width(), stretch_of(ids, slots));
        let overdraft = self.index.budget().set_overdraft(usize::MAX);
        let (mut block, mut gone) = (Block::new(), Vec::new());
        let unpacked = (first..)
            .step_by(BLOCK_IDS)
            .zip(ids[first..end].chunks(BLOCK_IDS))
            .try_for_each(|(start, ids)| {
                block.find(&self.index, ids);
                for turn in 0..ids.len() {
                    let (at, row) = match turn.checked_sub(block.present) {
                        None => block.present(turn, &self.arena, width),
                        Some(turn) => (block.absent(turn), NO_ROW),
                    };
                    let (id, at) = (ids[at], start + at);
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
                    let row = match if row == NO_ROW { self.index.find(id) } else { row } {
                        NO_ROW => self.insert(id, now)?,
                        row => row,
                    };
                    self.arena.row_mut(row).copy_from_slice(&words[at * width..][..width]);
                    if let Some(recency) = &mut self.recency {
                        recency.remove(row);
                        recency.append(row, id, micros.get(at).map_or(now, |&then| then.min(now)));
                    }
                    if let (Some(own), Some(&tally)) = (&mut self.scores, scores.get(at)) {
                        own[row as usize] = tally;
                    }
                }
                Ok(())
            });
        self.index.budget().set_overdraft(overdraft);
        self.remove(&gone);
        unpacked.map(|()| gone)
    }

    /// Names some ids, from position 0 or one that this returned. A row that exists throughout is
    /// named once.
    pub fn visit(&self, from: u64, mut name: impl FnMut(i64)) -> Option<u64> {
        self.index.visit(from, |id, _| name(id))
    }

    /// The ids that wait for admission in a slot.
    pub fn waiting_in(&self, slot: usize) -> impl Iterator<Item = i64> + use<> {
        self.waiting.changed(slot, 0).0.into_iter().map(|(id, _)| id)
    }

    /// For when copies have come, whose rows are in no order of age.
    pub fn sort_by_age(&mut self) {
        self.recency.iter_mut().for_each(|recency| recency.sort());
    }

    /// For when this server has come to lead slots whose changes it has not followed.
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
