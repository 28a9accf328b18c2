//! A table in stretches of positions. An id has the same position on every server and at every
//! size, so that two copies can be compared, and a copy can go on after a restart.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice};
use shardwell_model::{SLOTS, SlotSet, mix, slot_of};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Rows;
use crate::table::Table;
use crate::table::block::{BLOCK_IDS, Block};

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
        let mut found = Vec::new();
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

    /// Each id with a hash of all that its image would hold.
    pub fn digests(&self, table: &Table, ids: &[i64]) -> Vec<[u64; 2]> {
        let mut digests = Vec::with_capacity(ids.len());
        let mut block = Block::new();
        for ids in ids.chunks(BLOCK_IDS) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, self.arena.width());
                let mut seed = mix(ids[at] as u64);
                if let Some(recency) = &self.recency {
                    seed = mix(seed ^ recency.links[row as usize].micros);
                }
                if let (true, Some(scores)) = (table.settings.track_scores, &self.scores) {
                    seed = xxh3_64_with_seed(bytes_of(&scores[row as usize]), seed);
                }
                let digest = xxh3_64_with_seed(cast_slice(self.arena.row(row)), seed);
                digests.push([ids[at] as u64, digest]);
            }
            for id in (0..block.absentees()).map(|turn| ids[block.absent(turn)]) {
                digests.push([id as u64, mix(mix(id as u64) ^ u64::from(self.waiting.count(id)))]);
            }
        }
        digests
    }
}
