//! The ways in which rows go, and what becomes of their memory.

use shardwell_memory::Column;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::arena::Arena;
use crate::table::recency::Recency;

/// Less free room than this is not worth a pass over the index.
const LEAST_PACKED_BYTES: usize = 64 << 10;

impl Rows {
    /// Removes the ids' rows, or their counts towards admission.
    pub fn remove(&mut self, ids: &[i64]) {
        ids.iter().for_each(|&id| self.remove_one(id));
        self.pack();
    }

    /// Removes everything, and returns the memory to the system.
    pub fn clear(&mut self) {
        self.index.clear();
        self.counts = Vec::new();
        let budget = self.index.budget();
        self.arena = Arena::new(self.arena.width(), budget);
        self.recency = self.recency.take().map(|_| Recency::new(budget));
        self.scores = self.scores.take().map(|_| Column::new(budget));
        self.waiting.clear();
        self.changes.forget();
        self.changes.written = None;
    }

    /// Removes everything in these slots.
    pub fn clear_slots(&mut self, slots: &SlotSet) {
        if (self.count_in(slots), self.waiting_count(slots)) == (self.count(), self.waiting()) {
            return self.clear();
        }
        let rows = self.index.entries().map(|(id, _)| id).filter(|&id| slots.contains(slot_of(id)));
        let waiting = slots.iter().flat_map(|slot| self.waiting.changed(slot, 0).0);
        let ids: Vec<i64> = rows.chain(waiting.map(|(id, _)| id)).collect();
        self.remove(&ids);
    }

    /// Multiplies the counts of the rows in `slots` by `decay`, and then removes those that score
    /// below `min_score`. Gives their number.
    pub fn shrink(&mut self, slots: &SlotSet, decay: f32, min_score: f32) -> usize {
        let Some(scores) = &mut self.scores else { return 0 };
        let mut low = Vec::new();
        for (id, row) in self.index.entries().filter(|&(id, _)| slots.contains(slot_of(id))) {
            let before = scores[row as usize];
            let [occurrences, clicks] = before.map(|count| count * decay);
            // Dividing rounds once, so ten occurrences score exactly 1.
            if (occurrences - clicks) / 10.0 + clicks < min_score {
                low.push(id);
            } else if before != [occurrences, clicks] {
                scores[row as usize] = [occurrences, clicks];
                if let Some(epochs) = &mut self.changes.written {
                    epochs[row as usize] = self.changes.epoch;
                }
            }
        }
        self.remove(&low);
        low.len()
    }

    /// When the least recently written row was written, if rows have times.
    pub fn oldest_micros(&self) -> Option<u64> {
        Some(self.recency.as_ref()?.oldest()?.micros)
    }

    /// Removes at most `limit` rows that were last written before `micros`, and counts those in `own`.
    pub fn expire(&mut self, micros: u64, limit: usize, own: &SlotSet) {
        for _ in 0..limit {
            let oldest = self.recency.as_ref().and_then(Recency::oldest);
            let Some(id) = oldest.filter(|it| it.micros < micros).map(|it| it.id) else { break };
            self.remove_one(id);
            self.losses.expired += u64::from(own.contains(slot_of(id)));
        }
        if self.oldest_micros().is_none_or(|oldest| oldest >= micros) {
            self.pack();
        }
    }

    pub(super) fn remove_one(&mut self, id: i64) {
        let row = self.index.remove(id);
        if let Some(row) = row {
            self.arena.release(row);
            self.counts[slot_of(id)] -= 1;
            self.recency.iter_mut().for_each(|recency| recency.remove(row));
        }
        if self.waiting.remove(id) || row.is_some() {
            self.changes.note_removal(id);
        }
    }

    /// Freed rows serve this table's next new ones. Once they are a quarter of the arena, the last
    /// rows move into the gaps, so that other tables and stripes can have the memory too.
    fn pack(&mut self) {
        let (end, free) = (self.count(), self.arena.end() - self.count());
        if 3 * free < end || free * self.arena.width() * size_of::<f32>() < LEAST_PACKED_BYTES {
            return;
        }
        let Self { index, arena, recency, scores, changes, .. } = self;
        index.renumber(|row| {
            if *row as usize >= end {
                let (from, to) = (*row, arena.move_below(*row, end));
                recency.iter_mut().for_each(|recency| recency.renumber(from, to));
                scores.iter_mut().for_each(|scores| scores[to as usize] = scores[from as usize]);
                changes
                    .written
                    .iter_mut()
                    .for_each(|epochs| epochs[to as usize] = epochs[from as usize]);
                *row = to;
            }
        });
        self.truncate(end);
    }

    /// Gives up the row numbers from `end` on. All below it must be in use.
    pub(super) fn truncate(&mut self, end: usize) {
        let Self { arena, recency, scores, changes, .. } = self;
        arena.truncate(end);
        recency.iter_mut().for_each(|recency| recency.links.shrink(end));
        scores.iter_mut().for_each(|scores| scores.shrink(end));
        changes.written.iter_mut().for_each(|epochs| epochs.shrink(end));
    }
}

/// Removes the least recently written rows in `slots` of a table's stripes, until they hold `most`
/// of those together. Gives each stripe's ids that went.
pub fn evict(stripes: &mut [&mut Rows], slots: &SlotSet, most: usize) -> Vec<Vec<i64>> {
    let excess =
        stripes.iter().map(|rows| rows.count_in(slots)).sum::<usize>().saturating_sub(most);
    let mut evicted = vec![Vec::new(); stripes.len()];
    let aged = stripes.iter().map(|rows| {
        let links = rows.recency.iter().flat_map(Recency::iter);
        links.filter(|link| slots.contains(slot_of(link.id))).peekable()
    });
    let mut aged: Vec<_> = aged.collect();
    for _ in 0..excess {
        let heads =
            aged.iter_mut().enumerate().filter_map(|(at, it)| Some((it.peek()?.micros, at)));
        let Some((_, at)) = heads.min() else { break };
        evicted[at].extend(aged[at].next().map(|link| link.id));
    }
    drop(aged);
    for (rows, ids) in stripes.iter_mut().zip(&evicted) {
        rows.remove(ids);
        rows.losses.evicted += ids.len() as u64;
    }
    evicted
}
