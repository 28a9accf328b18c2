//! The part of a batch that is looked up together.

use std::cell::Cell;

use super::arena::{Arena, NO_ROW};
use super::index::Index;

/// Ids looked up together: their buckets are still in cache when a new row needs one.
pub(crate) const BLOCK_IDS: usize = 1024;
/// How many rows ahead to prefetch.
pub(crate) const LOOKAHEAD: usize = 48;

thread_local! {
    static KEPT: Cell<Option<Box<Block>>> = const { Cell::new(None) };
}

/// One block's rows, sorted into those that exist and those that do not. Which an id is cannot
/// be predicted, so each kind gets a loop of its own, without that branch.
pub(crate) struct Block {
    pub(crate) rows: [u32; BLOCK_IDS],
    /// Positions in the block: the present from the front, the absent from the back.
    order: [u16; BLOCK_IDS],
    onward: [(u32, u32); BLOCK_IDS],
    pub(crate) present: usize,
    len: usize,
}

impl Block {
    /// The last one that this thread kept: clearing a new one would cost as much as a few lookups.
    pub(crate) fn new() -> Box<Self> {
        KEPT.take().unwrap_or_else(|| {
            let onward = [(0, 0); BLOCK_IDS];
            Box::new(Self {
                rows: [NO_ROW; BLOCK_IDS],
                order: [0; BLOCK_IDS],
                onward,
                present: 0,
                len: 0,
            })
        })
    }

    pub(crate) fn keep(self: Box<Self>) {
        KEPT.set(Some(self));
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, index: &Index, ids: &[i64]) {
        let len = ids.len();
        let mut present = 0;
        index.find_all(ids, &mut self.rows[..len], &mut self.onward);
        for (at, &row) in self.rows[..len].iter().enumerate() {
            self.order[present] = at as u16;
            self.order[len - 1 - (at - present)] = at as u16;
            present += usize::from(row != NO_ROW);
        }
        self.present = present;
        self.len = len;
    }

    /// The position and row of the `turn`-th id that has a row. It also prefetches the first
    /// `count` numbers of the next few rows.
    #[inline(always)]
    pub(crate) fn present(&self, turn: usize, arena: &Arena, count: usize) -> (usize, u32) {
        let present = &self.order[..self.present];
        let coming =
            if turn == 0 { 0..LOOKAHEAD + 1 } else { turn + LOOKAHEAD..turn + LOOKAHEAD + 1 };
        for &at in present.iter().take(coming.end).skip(coming.start) {
            arena.prefetch(self.rows[usize::from(at)], count);
        }
        let at = usize::from(present[turn]);
        (at, self.rows[at])
    }

    /// How many ids have no row.
    pub(crate) fn absentees(&self) -> usize {
        self.len - self.present
    }

    /// The position of the `turn`-th id that has no row.
    #[inline(always)]
    pub(crate) fn absent(&self, turn: usize) -> usize {
        self.order[self.len - 1 - turn].into()
    }
}
