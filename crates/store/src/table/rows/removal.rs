//! The ways in which rows go.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use super::pack::Packing;
use crate::table::arena::Arena;
use crate::table::by_row::ByRow;
use crate::table::by_slot::BySlot;
use crate::table::cold::ColdRows;
use crate::table::recency::Recency;
use crate::table::stamps::Stamps;

impl Rows {
    /// Removes the ids' rows, or their counts towards admission.
    pub fn remove(&mut self, ids: &[i64]) {
        if !ids.is_empty() {
            self.stamps.stamp(ids);
        }
        ids.iter().for_each(|&id| self.remove_one(id));
        self.pack(ids.len());
    }

    /// Removes everything, and returns the memory to the system.
    pub fn clear(&mut self) {
        self.index.clear();
        self.recent.note_all();
        let budget = self.index.budget();
        self.counts = BySlot::new(budget);
        self.stamps = Stamps::new(budget);
        self.packing = Packing::Idle;
        self.arena = Arena::new(self.arena.width(), budget);
        self.columns.recency = self.columns.recency.take().map(|_| Recency::new(budget));
        self.columns.scores = self.columns.scores.take().map(|_| ByRow::new(budget));
        self.cold = ColdRows::new(self.cold.layout, budget);
        // Requests that have pinned ids rely on the heat of the rows that are made next.
        self.heat = self.heat.take().map(|_| shardwell_memory::Column::new(budget));
        self.waiting.clear();
        self.changes.forget();
        self.columns.written = None;
    }

    /// Removes everything in these slots.
    pub fn clear_slots(&mut self, slots: &SlotSet) {
        if (self.count_in(slots), self.waiting_count(slots)) == (self.count(), self.waiting()) {
            return self.clear();
        }
        for slot in slots.iter() {
            self.remove(&Vec::from_iter(self.waiting_in(slot)));
        }
        if self.count_in(slots) > 0 {
            self.remove_where(slots, |_, _| true);
        }
    }

    /// Multiplies the counts of the rows in `slots` by `decay`, and then removes those that score
    /// below `min_score`. Returns their number.
    pub fn shrink(&mut self, slots: &SlotSet, decay: f32, min_score: f32) -> usize {
        self.remove_where(slots, |rows, row| {
            let Some(scores) = &mut rows.columns.scores else { return false };
            let [occurrences, clicks] = scores[row].map(|count| count * decay);
            if scores[row] != [occurrences, clicks] {
                scores[row] = [occurrences, clicks];
                if let Some(epochs) = &mut rows.columns.written {
                    epochs[row] = rows.changes.epoch;
                }
            }
            // Dividing rounds once, so ten occurrences score exactly 1.
            (occurrences - clicks) / 10.0 + clicks < min_score
        })
    }

    /// Removes the rows in `slots` whose numbers `is_doomed` picks, and returns how many. It takes
    /// a few segments of the index at a time, since a list of all ids would be outside the budget.
    fn remove_where(
        &mut self,
        slots: &SlotSet,
        mut is_doomed: impl FnMut(&mut Self, u32) -> bool,
    ) -> usize {
        self.stamps.stamp_all();
        let before = self.count();
        let mut next = Some(0);
        while let Some(from) = next {
            let mut entries = Vec::new();
            next = self.visit_rows(from, |id, row| entries.push((id, row)));
            entries.retain(|&(id, row)| slots.contains(slot_of(id)) && is_doomed(self, row));
            entries.into_iter().for_each(|(id, _)| self.remove_one(id));
        }
        self.pack(before - self.count());
        before - self.count()
    }

    /// When the least recently written row was written, if rows have times.
    pub fn oldest_micros(&self) -> Option<u64> {
        self.columns.recency.as_ref()?.oldest().map(|(_, micros, _)| micros).min()
    }

    /// Removes at most `limit` rows that were last written before `micros`. Those in the slots
    /// `own` count as losses. Returns their ids.
    pub fn expire(&mut self, micros: u64, limit: usize, own: &SlotSet) -> Vec<i64> {
        let Some(recency) = &self.columns.recency else { return Vec::new() };
        let mut ids = Vec::new();
        for (_, time, row) in recency.oldest() {
            let mut next = Some((time, row));
            while let Some((time, row)) = next
                && time < micros
                && ids.len() < limit
            {
                ids.push(recency.links[row].id);
                next = recency.newer(row);
            }
        }
        self.losses.expired += ids.iter().filter(|&&id| own.contains(slot_of(id))).count() as u64;
        self.remove(&ids);
        ids
    }

    pub(super) fn remove_one(&mut self, id: i64) {
        let hot = self.index.remove(id).inspect(|&row| self.arena.release(row));
        let row = hot.or_else(|| self.cold.index.remove(id).inspect(|&row| self.cold.release(row)));
        if let Some(row) = row {
            self.recent.note(&[id], self.count());
            *self.counts.entry(slot_of(id)) -= 1;
            if let Some(recency) = &mut self.columns.recency {
                recency.remove(row);
            }
        }
        if self.waiting.remove(id) || row.is_some() {
            self.changes.note_removal(id);
        }
    }
}

/// Removes the least recently written rows in `slots` of a table's stripes, until they hold `most`
/// of those together. Returns the ids that each stripe lost.
pub fn evict(stripes: &mut [&mut Rows], slots: &SlotSet, most: usize) -> Vec<Vec<i64>> {
    let count: usize = stripes.iter().map(|rows| rows.count_in(slots)).sum();
    let mut evicted = vec![Vec::new(); stripes.len()];
    if count <= most {
        return evicted;
    }
    // A merge of the slots' lists, each of which has its oldest row first.
    let mut oldest = Vec::new();
    for (stripe, rows) in stripes.iter().enumerate() {
        let lists = rows.columns.recency.iter().flat_map(Recency::oldest);
        for (slot, micros, row) in lists.filter(|&(slot, ..)| slots.contains(slot)) {
            oldest.push(Reverse((micros, slot as u16, stripe as u16, row)));
        }
    }
    let mut oldest = BinaryHeap::from(oldest);
    for _ in most..count {
        let Some(mut top) = oldest.peek_mut() else { break };
        let Reverse((_, slot, stripe, row)) = *top;
        let recency =
            stripes[usize::from(stripe)].columns.recency.as_ref().expect("the row is in a list");
        evicted[usize::from(stripe)].push(recency.links[row].id);
        match recency.newer(row) {
            Some((micros, row)) => *top = Reverse((micros, slot, stripe, row)),
            None => _ = PeekMut::pop(top),
        }
    }
    for (rows, ids) in stripes.iter_mut().zip(&evicted) {
        rows.remove(ids);
        rows.losses.evicted += ids.len() as u64;
    }
    evicted
}
