//! One slot's edges of one type. A node's are sorted by their other end and then by weight, so
//! that what is sampled does not depend on the order in which they came.

use std::collections::HashMap;
use std::ops::Range;

use super::Doomed;
use super::lists::Part;
use super::slab::Slab;
use crate::work;

/// A node with more edges keeps running sums of their weights.
pub(super) const HUB_EDGES: usize = 64;
/// The edges between two such sums.
pub(super) const SUM_EDGES: usize = 16;

/// A hub's place in the map of sums, and the header of its allocation.
const HUB_BYTES: usize = 80;

/// Its near end, its far end, and the bits of its weight, which sort as the weight does.
pub(super) type Edge = (i64, i64, u32);

pub(super) const ONE: u32 = 1f32.to_bits();

#[derive(Default)]
pub(super) struct Adjacency {
    pub(super) slab: Slab<i64>,
    /// The running sums of each hub, while there are weights.
    pub(super) sums: HashMap<i64, Vec<f64>>,
    sum_bytes: usize,
}

impl Adjacency {
    /// `edges` must be sorted.
    pub(super) fn add(&mut self, edges: &[Edge]) {
        let runs = || edges.chunk_by(|left, right| left.0 == right.0);
        let had_weights = !self.slab.weights.is_empty();
        let weighted = edges.iter().any(|&(_, _, bits)| bits != ONE);
        self.slab.expect(runs().count(), edges.len());
        for run in runs() {
            let id = run[0].0;
            let mut new = run.len();
            let mut old = self.slab.find(id).map_or(0, |range| range.len());
            let range = self.slab.resize(id, old + new, weighted);
            let items = &mut self.slab.items[range.clone()];
            let weights = self.slab.weights.get_mut(range.clone()).unwrap_or_default();
            // A merge from the back, which moves each stretch of old edges once.
            while let Some(&(_, far, bits)) = run[..new].last() {
                let tied = positions_of(far, &items[..old]);
                let at = weights.get(tied.clone()).map_or(tied.end, |ties| {
                    tied.start + ties.partition_point(|weight| weight.to_bits() <= bits)
                });
                work::count(old - at);
                items.copy_within(at..old, at + new);
                items[at + new - 1] = far;
                if !weights.is_empty() {
                    weights.copy_within(at..old, at + new);
                    weights[at + new - 1] = f32::from_bits(bits);
                }
                old = at;
                new -= 1;
            }
            if had_weights {
                self.sum(id, range, old);
            }
        }
        if weighted && !had_weights {
            let hubs: Vec<_> =
                self.slab.lists().filter(|(_, range)| range.len() > HUB_EDGES).collect();
            hubs.into_iter().for_each(|(id, range)| self.sum(id, range, 0));
        }
        self.slab.tidy();
    }

    /// Removes every edge between each pair of ends. `edges` must be sorted.
    pub(super) fn remove(&mut self, edges: &[Edge]) {
        let mut cuts = Vec::new();
        for run in edges.chunk_by(|left, right| left.0 == right.0) {
            let id = run[0].0;
            let items = &self.slab.items[self.slab.find(id).unwrap_or_default()];
            cuts.clear();
            cuts.extend(run.iter().map(|&(_, far, _)| positions_of(far, items)));
            cuts.retain(|cut| !cut.is_empty());
            cuts.dedup();
            self.cut(id, &cuts);
        }
        self.slab.tidy();
    }

    /// Removes all edges from these nodes.
    pub(super) fn remove_from(&mut self, ids: &[i64]) {
        for &id in ids {
            self.slab.remove(id);
            self.sum(id, 0..0, 0);
        }
        self.slab.tidy();
    }

    /// Removes all edges to these nodes, and returns whether there were any.
    pub(super) fn remove_to(&mut self, doomed: &Doomed) -> bool {
        let is_hit = |items: &[i64]| items.iter().any(|&far| doomed.contains(far));
        // Most slots have none, and one pass in the array's order is the quickest way to know.
        if !is_hit(&self.slab.items) {
            return false;
        }
        let hit: Vec<_> = self
            .slab
            .lists()
            .filter(|(_, range)| is_hit(&self.slab.items[range.clone()]))
            .collect();
        for (id, range) in &hit {
            let edges = self.slab.items[range.clone()].iter().enumerate();
            let cuts: Vec<_> =
                edges.filter(|&(_, &far)| doomed.contains(far)).map(|(at, _)| at..at + 1).collect();
            self.cut(*id, &cuts);
        }
        self.slab.tidy();
        !hit.is_empty()
    }

    /// Removes a node's edges at some ranges of positions, which must ascend without overlapping.
    fn cut(&mut self, id: i64, cuts: &[Range<usize>]) {
        let Some(first) = cuts.first() else { return };
        let list = self.slab.find(id).expect("the node has edges");
        let mut len = first.start;
        for (turn, cut) in cuts.iter().enumerate() {
            let end = cuts.get(turn + 1).map_or(list.len(), |next| next.start);
            let kept = list.start + cut.end..list.start + end;
            work::count(kept.len());
            self.slab.items.copy_within(kept.clone(), list.start + len);
            if !self.slab.weights.is_empty() {
                self.slab.weights.copy_within(kept.clone(), list.start + len);
            }
            len += kept.len();
        }
        if len == 0 {
            self.slab.remove(id);
        } else {
            self.slab.resize(id, len, false);
        }
        self.sum(id, list.start..list.start + len, first.start);
    }

    /// Updates the running sums of a node whose edges are now at `range`. The first `unchanged` of
    /// them are as they were.
    fn sum(&mut self, id: i64, range: Range<usize>, unchanged: usize) {
        let bytes = |sums: &Vec<f64>| sums.capacity() * size_of::<f64>() + HUB_BYTES;
        let old = if self.sums.is_empty() { None } else { self.sums.remove(&id) };
        self.sum_bytes -= old.as_ref().map_or(0, bytes);
        let weights = self.slab.weights.get(range).unwrap_or_default();
        if weights.len() <= HUB_EDGES {
            return;
        }
        let mut sums = old.unwrap_or_default();
        sums.truncate(unchanged / SUM_EDGES);
        let rest = &weights[sums.len() * SUM_EDGES..];
        work::count(rest.len());
        sums.reserve_exact(rest.len().div_ceil(SUM_EDGES));
        let mut total = sums.last().copied().unwrap_or(0.0);
        for chunk in rest.chunks(SUM_EDGES) {
            total = chunk.iter().fold(total, |sum, &weight| sum + f64::from(weight));
            sums.push(total);
        }
        sums.shrink_to_fit();
        self.sum_bytes += bytes(&sums);
        self.sums.insert(id, sums);
    }
}

/// Where a sorted list has the edges that end at `far`, or would have them.
#[inline]
fn positions_of(far: i64, items: &[i64]) -> Range<usize> {
    let start = items.partition_point(|&item| item < far);
    start..start + items[start..].partition_point(|&item| item == far)
}

impl Part for Adjacency {
    fn bytes(&self) -> usize {
        self.slab.bytes() + self.sum_bytes
    }

    fn shrink_to_fit(&mut self) {
        self.slab.shrink_to_fit();
        self.sums.shrink_to_fit();
    }
}
