//! A table in stretches of positions. An id has the same position on every server and at every
//! size, so that two copies can be compared, and a copy can go on after a restart.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice};
use shardwell_cold::Misses;
use shardwell_model::{SLOTS, SlotSet, mix, slot_of};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Rows;
use crate::table::Table;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::index::tops_of;

/// The end of all positions.
pub const POSITIONS: u64 = 1 << 32;

/// The slots that go with a stretch, for what is kept by slot.
pub fn slots_at(positions: &Range<u64>) -> SlotSet {
    let slot = |position: u64| position.div_ceil(POSITIONS / SLOTS as u64) as usize;
    SlotSet::range(slot(positions.start)..slot(positions.end))
}

impl Rows {
    /// The ids in `slots` that have rows or counts in a stretch, in ascending order of slot.
    pub fn ids_at(&self, positions: Range<u64>, slots: &SlotSet) -> Vec<i64> {
        let cold = self.cold.index.between(tops_of(positions.clone())).map(|(id, _)| id);
        self.with_hot_ids(cold.collect(), positions, slots)
    }

    /// The same without the cold rows.
    pub fn hot_ids_at(&self, positions: Range<u64>, slots: &SlotSet) -> Vec<i64> {
        self.with_hot_ids(Vec::new(), positions, slots)
    }

    fn with_hot_ids(
        &self,
        mut found: Vec<i64>,
        positions: Range<u64>,
        slots: &SlotSet,
    ) -> Vec<i64> {
        if self.waiting() > 0 {
            let slots = slots_at(&positions).intersection(slots);
            found.extend(slots.iter().flat_map(|slot| self.waiting_in(slot)));
        }
        self.index.visit_between(positions, |id| found.push(id));
        found.retain(|&id| slots.contains(slot_of(id)));
        let mut starts = [0; SLOTS + 1];
        found.iter().for_each(|&id| starts[slot_of(id) + 1] += 1);
        (0..SLOTS).for_each(|slot| starts[slot + 1] += starts[slot]);
        let mut sorted = vec![0; found.len()];
        for id in found {
            let next = &mut starts[slot_of(id)];
            sorted[*next] = id;
            *next += 1;
        }
        sorted
    }

    /// Each id in `slots` that has a row or a count in a stretch, with a hash of all that its image
    /// would hold. It leaves the cold rows' words to [`fill_digests`].
    pub fn begin_digests(
        &self,
        table: &Table,
        positions: Range<u64>,
        slots: &SlotSet,
    ) -> (Vec<[u64; 2]>, Misses) {
        let seed_of = |id: i64, row: u32| {
            let seed = mix(id as u64);
            let seed = self.columns.micros(row).map_or(seed, |micros| mix(seed ^ micros));
            let score = self.columns.score(row).filter(|_| table.settings.track_scores);
            score.map_or(seed, |score| xxh3_64_with_seed(bytes_of(&score), seed))
        };
        let ids = self.hot_ids_at(positions.clone(), slots);
        let mut digests = Vec::with_capacity(ids.len());
        let mut block = Block::new();
        for ids in ids.chunks(BLOCK_IDS) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, self.arena.width());
                let words = cast_slice(self.arena.row(row));
                digests.push([ids[at] as u64, xxh3_64_with_seed(words, seed_of(ids[at], row))]);
            }
            for id in (0..block.absentees()).map(|turn| ids[block.absent(turn)]) {
                digests.push([id as u64, mix(mix(id as u64) ^ u64::from(self.waiting.count(id)))]);
            }
        }
        let mut misses = Misses::new(self.cold.layout);
        let cold = self.cold.index.between(tops_of(positions));
        for (id, row) in cold.filter(|&(id, _)| slots.contains(slot_of(id))) {
            misses.list.push(self.cold.miss(id, digests.len(), row));
            digests.push([id as u64, seed_of(id, row)]);
        }
        (digests, misses)
    }
}

/// Finishes [`Rows::begin_digests`].
pub fn fill_digests(misses: &Misses, digests: &mut [[u64; 2]]) {
    for (miss, words) in misses.rows() {
        let [_, digest] = &mut digests[miss.at];
        *digest = xxh3_64_with_seed(cast_slice(words), *digest);
    }
}
