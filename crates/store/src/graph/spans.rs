//! Where each node's list is: linear probing, so that a lookup is one miss that can be prefetched,
//! and of any size, so that it wastes little.

use std::ops::Range;
use std::sync::LazyLock;

use shardwell_memory::prefetch_all;
use shardwell_model::mix;

use super::lists::heap_bytes;
use crate::work;

/// Keeps chosen ids from piling up in one place.
static SEED: LazyLock<u64> = LazyLock::new(shardwell_model::random_u64);

#[derive(Clone, Copy)]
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

/// At most three quarters of the cells are in use.
#[derive(Default)]
pub(super) struct Spans {
    cells: Vec<Span>,
    len: usize,
}

impl Spans {
    pub(super) fn bytes(&self) -> usize {
        heap_bytes::<Span>(self.cells.len())
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether removals have emptied most of the cells.
    pub(super) fn is_sparse(&self) -> bool {
        4 * self.len < self.cells.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Span> {
        self.cells.iter().filter(|span| span.is_used())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Span> {
        self.cells.iter_mut().filter(|span| span.is_used())
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, id: i64) {
        prefetch_all(&self.cells, self.home(id), 4);
    }

    #[inline(always)]
    pub(super) fn find(&self, id: i64) -> Option<&Span> {
        self.probe(id).map(|at| &self.cells[at]).filter(|span| span.is_used())
    }

    /// The id's span, which is empty if it is new.
    pub(super) fn entry(&mut self, id: i64) -> &mut Span {
        if self.find(id).is_none() {
            if 4 * (self.len + 1) > 3 * self.cells.len() {
                self.fit(self.len / 4 + 4);
            }
            let at = self.probe(id).expect("there is room");
            self.cells[at] = Span { id, start: 0, len: 0, room: 0 };
            self.len += 1;
        }
        let at = self.probe(id).expect("there is room");
        &mut self.cells[at]
    }

    pub(super) fn remove(&mut self, id: i64) -> Option<Span> {
        let mut hole = self.probe(id).filter(|&at| self.cells[at].is_used())?;
        let removed = self.cells[hole];
        let count = self.cells.len();
        let distance = |from: usize, to: usize| (to + count - from) % count;
        let mut at = (hole + 1) % count;
        // Those that probed past the hole move into it.
        while self.cells[at].is_used() {
            if distance(self.home(self.cells[at].id), at) >= distance(hole, at) {
                self.cells[hole] = self.cells[at];
                hole = at;
            }
            at = (at + 1) % count;
        }
        self.cells[hole] = VACANT;
        self.len -= 1;
        Some(removed)
    }

    /// Takes the least size that holds its spans and `more` others.
    pub(super) fn fit(&mut self, more: usize) {
        let count = (4 * (self.len + more)).div_ceil(3);
        if count == self.cells.len() {
            return;
        }
        work::count(self.len);
        let cells = vec![VACANT; count];
        for span in std::mem::replace(&mut self.cells, cells).into_iter().filter(Span::is_used) {
            let at = self.probe(span.id).expect("there is room");
            self.cells[at] = span;
        }
    }

    #[inline(always)]
    fn home(&self, id: i64) -> usize {
        ((u128::from(mix(id as u64 ^ *SEED)) * self.cells.len() as u128) >> 64) as usize
    }

    /// The cell that has the id, or that would.
    #[inline(always)]
    fn probe(&self, id: i64) -> Option<usize> {
        let mut at = self.home(id);
        while self.cells.get(at)?.is_used() && self.cells[at].id != id {
            at = if at + 1 == self.cells.len() { 0 } else { at + 1 };
        }
        Some(at)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map() {
        let (mut spans, mut model) = (Spans::default(), HashMap::new());
        for turn in 0..50_000 {
            let id = (mix(turn) % (turn / 100 + 3)) as i64;
            assert_eq!(spans.find(id).map(|span| span.len), model.get(&id).copied());
            match mix(!turn) % 64 {
                0 => spans.fit(0),
                1..32 => assert_eq!(spans.remove(id).map(|span| span.len), model.remove(&id)),
                _ => (spans.entry(id).len, _) = (turn as u32, model.insert(id, turn as u32)),
            }
        }
        assert_eq!(spans.iter().count(), model.len());
    }
}
