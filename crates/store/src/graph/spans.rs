//! Where each node's list is: linear probing, so that a lookup is one miss that can be prefetched,
//! and of any size, so that it wastes little.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use shardwell_memory::prefetch_all;
use shardwell_model::mix;

use super::arena::{Arena, Block};
use crate::work;

/// Keeps chosen ids from piling up in one place.
static SEED: LazyLock<u64> = LazyLock::new(shardwell_model::random_u64);

/// Where the search for an id starts, in a table of so many cells.
#[inline(always)]
pub(super) fn home(id: i64, cells: usize) -> usize {
    ((u128::from(mix(id as u64 ^ *SEED)) * cells as u128) >> 64) as usize
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub(super) id: i64,
    pub(super) start: usize,
    pub(super) len: u32,
    pub(super) room: u32,
}

const VACANT: Span = Span { id: 0, start: usize::MAX, len: 0, room: 0 };

impl Span {
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.start + self.len as usize
    }

    fn is_used(&self) -> bool {
        self.start != VACANT.start
    }
}

/// The cells of some [`Spans`], to be read.
#[derive(Clone, Copy, Default)]
pub(super) struct Cells<'a>(&'a [Span]);

impl<'a> Cells<'a> {
    pub(super) fn iter(self) -> impl Iterator<Item = &'a Span> {
        self.0.iter().filter(|span| span.is_used())
    }

    /// Starts to load the id's home cell and those after it, and returns its position.
    #[inline(always)]
    pub(super) fn prefetch(self, id: i64) -> usize {
        let home = self.home(id);
        prefetch_all(self.0, home, 4);
        home
    }

    #[inline(always)]
    pub(super) fn find(self, id: i64) -> Option<&'a Span> {
        self.find_from(self.home(id), id)
    }

    #[inline(always)]
    pub(super) fn find_from(self, home: usize, id: i64) -> Option<&'a Span> {
        self.probe_from(home, id).map(|at| &self.0[at]).filter(|span| span.is_used())
    }

    #[inline(always)]
    fn home(self, id: i64) -> usize {
        home(id, self.0.len())
    }

    /// The cell that has the id, or that would.
    #[inline(always)]
    fn probe(self, id: i64) -> Option<usize> {
        self.probe_from(self.home(id), id)
    }

    #[inline(always)]
    fn probe_from(self, mut at: usize, id: i64) -> Option<usize> {
        while self.0.get(at)?.is_used() && self.0[at].id != id {
            at = if at + 1 == self.0.len() { 0 } else { at + 1 };
        }
        Some(at)
    }
}

/// At most three quarters of the cells are in use.
#[derive(Default)]
pub(super) struct Spans {
    cells: Block,
    len: usize,
}

impl Spans {
    pub(super) fn heap_bytes(&self) -> usize {
        self.cells.heap_bytes()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn cells<'a>(&'a self, arena: &'a Arena) -> Cells<'a> {
        Cells(arena.get(&self.cells))
    }

    /// Whether removals have emptied most of the cells.
    pub(super) fn is_sparse(&self, arena: &Arena) -> bool {
        4 * self.len < self.cells(arena).0.len()
    }

    pub(super) fn iter_mut<'a>(
        &'a mut self,
        arena: &'a mut Arena,
    ) -> impl Iterator<Item = &'a mut Span> {
        arena.get_mut::<Span>(&mut self.cells).iter_mut().filter(|span| span.is_used())
    }

    /// The id's span, which is empty if it is new.
    pub(super) fn entry<'a>(&'a mut self, arena: &'a mut Arena, id: i64) -> &'a mut Span {
        let cells = self.cells(arena);
        if 4 * (self.len + 1) > 3 * cells.0.len() && cells.find(id).is_none() {
            self.fit(arena, self.len / 4 + 4);
        }
        let cells = arena.get_mut(&mut self.cells);
        let at = Cells(cells).probe(id).expect("there is room");
        if !cells[at].is_used() {
            cells[at] = Span { id, start: 0, len: 0, room: 0 };
            self.len += 1;
        }
        &mut cells[at]
    }

    pub(super) fn remove(&mut self, arena: &mut Arena, id: i64) -> Option<Span> {
        let cells = arena.get_mut(&mut self.cells);
        let mut hole = Cells(cells).probe(id).filter(|&at| cells[at].is_used())?;
        let removed = cells[hole];
        let count = cells.len();
        let distance = |from: usize, to: usize| (to + count - from) % count;
        let mut at = (hole + 1) % count;
        // Those that probed past the hole move into it.
        while cells[at].is_used() {
            if distance(Cells(cells).home(cells[at].id), at) >= distance(hole, at) {
                cells[hole] = cells[at];
                hole = at;
            }
            at = (at + 1) % count;
        }
        cells[hole] = VACANT;
        self.len -= 1;
        Some(removed)
    }

    /// Takes the least size that holds its spans and `more` others.
    pub(super) fn fit(&mut self, arena: &mut Arena, more: usize) {
        let count = (4 * (self.len + more)).div_ceil(3);
        if count == self.cells(arena).0.len() {
            return;
        }
        work::count(self.len);
        let mut spans = Vec::with_capacity(self.len);
        spans.extend(self.cells(arena).iter().copied());
        arena.resize(&mut self.cells, count * size_of::<Span>());
        let cells = arena.get_mut(&mut self.cells);
        cells.fill(VACANT);
        for span in spans {
            let at = Cells(cells).probe(span.id).expect("there is room");
            cells[at] = span;
        }
    }

    pub(super) fn clear(&mut self, arena: &mut Arena) {
        arena.free(&mut self.cells);
        self.len = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use shardwell_memory::Budget;

    use super::*;

    #[test]
    fn it_agrees_with_a_map() {
        let arena = &mut Arena::new(&Budget::new(usize::MAX));
        let mut spans = Spans::default();
        let mut model = HashMap::new();
        for turn in 0..50_000 {
            let id = (mix(turn) % (turn / 50 + 3)) as i64;
            assert_eq!(spans.cells(arena).find(id).map(|span| span.len), model.get(&id).copied());
            match mix(!turn) % 64 {
                0 => spans.fit(arena, 0),
                1..32 => {
                    assert_eq!(spans.remove(arena, id).map(|span| span.len), model.remove(&id));
                }
                _ => {
                    spans.entry(arena, id).len = turn as u32;
                    model.insert(id, turn as u32);
                }
            }
        }
        assert_eq!(spans.cells(arena).iter().count(), model.len());
        assert!(arena.used_bytes() > 0);
    }
}
