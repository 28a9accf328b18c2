//! A walk over the weights of all rows, a block at a time, between which the rows may change.
//!
//! Only the index knows whose a row is, but rows are far quicker to read in the arena's order. So a
//! walk lists a stretch of the index, sorts it by row, and looks each id up again when its turn comes.

use multiversion::multiversion;
use shardwell_cold::Misses;
use shardwell_memory::with_constant_dim;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::Table;
use crate::table::arena::COLD;
use crate::table::block::{BLOCK_IDS, Block};

/// The most that one block holds, unless one row is more.
const BLOCK_NUMBERS: usize = 64 << 10;
/// A stretch is sorted into so many runs of neighbouring rows.
const RUNS: usize = 4096;

/// How far a walk has come, and the block that it read last.
pub struct Walk {
    slots: SlotSet,
    /// Where the index goes on.
    next: Option<u64>,
    stretch_ids: usize,
    /// The ids of the stretch that is being listed, with the rows that they had then.
    listed: Vec<(i64, u32)>,
    /// Those of the stretch before it, of which the first `done` have been read.
    sorted: Vec<i64>,
    done: usize,
    ids: Vec<i64>,
    rows: Vec<u32>,
    /// It may be longer than the block's rows.
    weights: Vec<f32>,
    misses: Misses,
}

impl Walk {
    /// Over the rows of `slots`, from position 0 or one that another walk has reached.
    pub fn new(slots: SlotSet, position: u64) -> Self {
        let next = Some(position).filter(|&position| position < super::POSITIONS);
        let (listed, sorted, ids, rows, weights, misses) = Default::default();
        Self { slots, next, stretch_ids: 1, listed, sorted, done: 0, ids, rows, weights, misses }
    }

    /// Has it come to a position only after about so many ids, which take 24 bytes each. That is quicker.
    pub fn in_stretches_of(self, stretch_ids: usize) -> Self {
        Self { stretch_ids, ..self }
    }

    /// The cold rows of the last block, numbered from 0.
    pub fn take_misses(&mut self) -> Misses {
        std::mem::take(&mut self.misses)
    }

    pub fn is_done(&self) -> bool {
        self.next.is_none() && self.is_between_stretches()
    }

    /// Where a walk on any server could take over, unless this one is done or within a stretch.
    pub fn position(&self) -> Option<u64> {
        self.next.filter(|_| self.is_between_stretches())
    }

    fn is_between_stretches(&self) -> bool {
        self.listed.is_empty() && self.done == self.sorted.len()
    }

    fn sort(&mut self) {
        let last = self.listed.iter().map(|&(_, row)| row).max().unwrap_or(0);
        self.done = 0;
        if last >= COLD {
            // Cold rows are read together only where they are close on the disk.
            self.listed.sort_unstable_by_key(|&(_, row)| row);
            return self.sorted = self.listed.drain(..).map(|(id, _)| id).collect();
        }
        let shift = (u32::BITS - last.leading_zeros()).saturating_sub(RUNS.ilog2());
        let mut starts = [0u32; RUNS + 1];
        self.listed.iter().for_each(|&(_, row)| starts[(row >> shift) as usize + 1] += 1);
        (0..RUNS).for_each(|run| starts[run + 1] += starts[run]);
        self.sorted.resize(self.listed.len(), 0);
        for (id, row) in self.listed.drain(..) {
            let place = &mut starts[(row >> shift) as usize];
            self.sorted[*place as usize] = id;
            *place += 1;
        }
    }
}

impl Rows {
    /// Copies out the walk's next ids, perhaps none, and their weights as a pull gives them. A row
    /// that exists throughout a walk comes exactly once, here or among the walk's misses.
    pub fn next_block<'a>(&self, table: &Table, walk: &'a mut Walk) -> (&'a [i64], &'a [f32]) {
        assert!(walk.misses.is_empty(), "the last block's cold rows were left out");
        if walk.done == walk.sorted.len() {
            self.list_more(walk);
            return (&[], &[]);
        }
        let Walk { sorted, done, ids, weights, misses, .. } = walk;
        let count = (BLOCK_NUMBERS / table.dim).clamp(1, BLOCK_IDS).min(sorted.len() - *done);
        weights.resize((count * table.dim).max(weights.len()), 0.0);
        copy_rows(self, table, &sorted[*done..][..count], ids, weights);
        if ids.len() < count && !self.cold.is_empty() {
            *misses = self.misses(&sorted[*done..][..count]).0;
            misses.list.iter_mut().enumerate().for_each(|(at, miss)| miss.at = at);
        }
        *done += count;
        (ids, &weights[..ids.len() * table.dim])
    }

    fn list_more(&self, walk: &mut Walk) {
        let Some(position) = walk.next else { return };
        let Walk { slots, next, stretch_ids, listed, ids, rows, .. } = walk;
        if listed.capacity() == 0 {
            listed.reserve(self.count().min(*stretch_ids) + 2 * BLOCK_IDS);
        }
        ids.clear();
        rows.clear();
        *next = if self.cold.is_empty() {
            self.index.copy_segment(position, ids, rows)
        } else {
            self.visit_rows(position, |id, row| {
                ids.push(id);
                rows.push(row);
            })
        };
        let entries = ids.iter().copied().zip(rows.iter().copied());
        listed.extend(entries.filter(|&(id, _)| slots.contains(slot_of(id))));
        if next.is_none() || listed.len() >= *stretch_ids {
            walk.sort();
        }
    }
}

/// Sets `ids` to those of `wanted` that still have a row, and the start of `out` to their weights.
#[multiversion(targets = "simd")]
fn copy_rows(rows: &Rows, table: &Table, wanted: &[i64], ids: &mut Vec<i64>, out: &mut [f32]) {
    let dim = table.dim;
    let words = table.weight_words();
    let mut block = Block::new();
    block.find(&rows.index, wanted);
    ids.resize(block.present, 0);
    with_constant_dim!(dim, {
        for (turn, (id, out)) in ids.iter_mut().zip(out.chunks_exact_mut(dim)).enumerate() {
            let (at, row) = block.present(turn, &rows.arena, words);
            *id = wanted[at];
            if table.is_narrow() {
                table.weights(rows.arena.row(row), out);
            } else {
                out.copy_from_slice(&rows.arena.row(row)[..dim]);
            }
        }
    });
    block.keep();
}
