//! A walk over the weights of all rows, a block at a time, between which the rows may change.

use multiversion::multiversion;
use shardwell_cold::Misses;
use shardwell_memory::with_constant_dim;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::Table;
use crate::table::arena::NO_ROW;
use crate::table::block::LOOKAHEAD;

/// The most that one block holds, unless one row is more.
const BLOCK_NUMBERS: usize = 128 << 10;

/// How far a walk has come, and the block that it read last.
pub struct Walk {
    slots: SlotSet,
    /// Where the index goes on.
    next: Option<u64>,
    ids: Vec<i64>,
    rows: Vec<u32>,
    /// It may be longer than the block's rows.
    weights: Vec<f32>,
    /// Ids before `next` that did not fit a block.
    later: Vec<i64>,
    misses: Misses,
}

impl Walk {
    /// Over the rows of `slots`, from position 0 or one that another walk has reached.
    pub fn new(slots: SlotSet, position: u64) -> Self {
        let next = Some(position).filter(|&position| position < super::POSITIONS);
        let (ids, rows, weights, later, misses) = Default::default();
        Self { slots, next, ids, rows, weights, later, misses }
    }

    /// The cold rows of the last block, numbered from 0.
    pub fn take_misses(&mut self) -> Misses {
        std::mem::take(&mut self.misses)
    }

    pub fn is_done(&self) -> bool {
        self.next.is_none() && self.later.is_empty()
    }

    /// Where a walk on any server could take over, unless this one is done or between positions.
    pub fn position(&self) -> Option<u64> {
        self.next.filter(|_| self.later.is_empty())
    }
}

impl Rows {
    /// Copies out the walk's next ids, perhaps none, and their weights as a pull gives them. A row
    /// that exists throughout a walk comes exactly once, here or among the walk's misses.
    pub fn next_block<'a>(&self, table: &Table, walk: &'a mut Walk) -> (&'a [i64], &'a [f32]) {
        let Walk { slots, next, ids, rows, weights, later, misses } = walk;
        assert!(misses.is_empty(), "the last block's cold rows were left out");
        let most = (BLOCK_NUMBERS / table.dim).max(1);
        ids.clear();
        rows.clear();
        if let (Some(position), true) = (*next, later.is_empty() && !self.cold.is_empty()) {
            let mut found = Vec::new();
            *next = self.visit_rows(position, |id, row| {
                found.extend(slots.contains(slot_of(id)).then_some((row, id)))
            });
            // Cold rows are read together only where they are close on the disk.
            found.sort_unstable();
            later.extend(found.into_iter().map(|(_, id)| id));
        } else if !later.is_empty() {
            ids.extend(later.drain(later.len().saturating_sub(most)..));
            rows.extend(ids.iter().map(|&id| self.index.find(id)));
            if !self.cold.is_empty() {
                *misses = self.misses(ids).0;
                misses.list.iter_mut().enumerate().for_each(|(at, miss)| miss.at = at);
            }
        } else if let Some(position) = *next {
            *next = self.index.copy_segment(position, ids, rows);
        }
        keep_wanted(slots, ids, rows);
        if ids.len() > most {
            later.extend(ids.drain(most..));
            rows.truncate(most);
        }
        let numbers = rows.len() * table.dim;
        weights.resize(numbers.max(weights.len()), 0.0);
        copy_weights(self, table, rows, &mut weights[..numbers]);
        (ids, &weights[..numbers])
    }
}

fn keep_wanted(slots: &SlotSet, ids: &mut Vec<i64>, rows: &mut Vec<u32>) {
    let mut kept = 0;
    for at in 0..ids.len() {
        (ids[kept], rows[kept]) = (ids[at], rows[at]);
        kept += usize::from((rows[at] != NO_ROW) & slots.contains(slot_of(ids[at])));
    }
    ids.truncate(kept);
    rows.truncate(kept);
}

#[multiversion(targets = "simd")]
fn copy_weights(source: &Rows, table: &Table, rows: &[u32], out: &mut [f32]) {
    let arena = &source.arena;
    let dim = table.dim;
    let words = table.weight_words();
    rows.iter().take(LOOKAHEAD).for_each(|&row| arena.prefetch(row, words));
    with_constant_dim!(dim, {
        for (at, (&row, out)) in rows.iter().zip(out.chunks_exact_mut(dim)).enumerate() {
            if let Some(&coming) = rows.get(at + LOOKAHEAD) {
                arena.prefetch(coming, words);
            }
            if table.is_narrow() {
                table.weights(arena.row(row), out);
            } else {
                out.copy_from_slice(&arena.row(row)[..dim]);
            }
        }
    });
}
