//! One slot's edges of one type. A node's are sorted by their other end and then by weight, so
//! that what is sampled does not depend on the order in which they came.

use std::collections::HashMap;
use std::ops::Range;

use super::slab::Slab;

/// A node with more edges keeps running sums of their weights.
pub(super) const HUB_EDGES: usize = 64;
/// The edges between two such sums.
pub(super) const SUM_EDGES: usize = 16;

/// Its near end, its far end, and the bits of its weight, which sort as the weight does.
pub(super) type Edge = (i64, i64, u32);

pub(super) const ONE: u32 = 1f32.to_bits();

#[derive(Default)]
pub(super) struct Adjacency {
    pub(super) slab: Slab<i64>,
    /// For each hub, while there are weights.
    pub(super) sums: HashMap<i64, Box<[f64]>>,
    sum_bytes: usize,
}

impl Adjacency {
    pub(super) fn bytes(&self) -> usize {
        self.slab.bytes() + self.sum_bytes
    }

    /// `edges` must be sorted.
    pub(super) fn add(&mut self, edges: &[Edge]) {
        let runs = || edges.chunk_by(|left, right| left.0 == right.0);
        let (had_weights, weighted) =
            (!self.slab.weights.is_empty(), edges.iter().any(|it| it.2 != ONE));
        self.slab.expect(runs().count(), edges.len());
        for run in runs() {
            let (id, mut new) = (run[0].0, run.len());
            let mut old = self.slab.find(id).map_or(0, |range| range.len());
            let range = self.slab.resize(id, old + new, weighted);
            let items = &mut self.slab.items[range.clone()];
            let weights = self.slab.weights.get_mut(range.clone()).unwrap_or_default();
            // A merge from the back, which moves each stretch of old edges once.
            while let Some(&(_, far, bits)) = run[..new].last() {
                let tied = items[..old].partition_point(|&it| it < far);
                let after = tied + items[tied..old].partition_point(|&it| it == far);
                let at = weights
                    .get(tied..after)
                    .map_or(after, |ties| tied + ties.partition_point(|it| it.to_bits() <= bits));
                items.copy_within(at..old, at + new);
                items[at + new - 1] = far;
                if !weights.is_empty() {
                    weights.copy_within(at..old, at + new);
                    weights[at + new - 1] = f32::from_bits(bits);
                }
                (old, new) = (at, new - 1);
            }
            if had_weights {
                self.sum(id, range);
            }
        }
        if weighted && !had_weights {
            let hubs: Vec<_> =
                self.slab.lists().filter(|(_, range)| range.len() > HUB_EDGES).collect();
            hubs.into_iter().for_each(|(id, range)| self.sum(id, range));
        }
        self.slab.tidy();
    }

    /// Removes those of a node's edges whose far ends are `doomed`, and says whether there were any.
    pub(super) fn cut(&mut self, id: i64, doomed: impl Fn(i64) -> bool) -> bool {
        let Some(range) = self.slab.find(id) else { return false };
        let mut end = range.start;
        for at in range.clone() {
            if !doomed(self.slab.items[at]) {
                self.slab.items[end] = self.slab.items[at];
                if !self.slab.weights.is_empty() {
                    self.slab.weights[end] = self.slab.weights[at];
                }
                end += 1;
            }
        }
        if end == range.start {
            self.slab.remove(id);
        } else {
            self.slab.resize(id, end - range.start, false);
        }
        if end < range.end {
            self.sum(id, range.start..end);
        }
        end < range.end
    }

    fn sum(&mut self, id: i64, range: Range<usize>) {
        const ENTRY_BYTES: usize = 64;
        let old = match self.slab.weights.get(range).filter(|it| it.len() > HUB_EDGES) {
            None if self.sums.is_empty() => None,
            None => self.sums.remove(&id),
            Some(weights) => {
                let mut total = 0.0;
                let sums = weights.chunks(SUM_EDGES).map(|chunk| {
                    total = chunk.iter().fold(total, |sum, &weight| sum + f64::from(weight));
                    total
                });
                let sums: Box<[f64]> = sums.collect();
                self.sum_bytes += size_of_val(&*sums) + ENTRY_BYTES;
                self.sums.insert(id, sums)
            }
        };
        self.sum_bytes -= old.map_or(0, |old| size_of_val(&*old) + ENTRY_BYTES);
    }
}
