//! One slot's edges of one type. A node's are sorted by their other end and then by weight, so
//! that what is sampled does not depend on the order in which they came.

use std::collections::HashMap;
use std::ops::Range;

use super::Doomed;
use super::arena::Arena;
use super::lists::Part;
use super::slab::{Columns, Slab};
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
    pub(super) fn add(&mut self, arena: &mut Arena, edges: &[Edge]) {
        let runs = || edges.chunk_by(|left, right| left.0 == right.0);
        self.slab.expect(arena, runs().count(), edges.len());
        if !self.slab.is_weighted(arena) && edges.iter().any(|&(_, _, bits)| bits != ONE) {
            self.slab.add_weights(arena);
            let slab = self.slab.view(arena);
            let hubs = Vec::from_iter(slab.lists().filter(|(_, range)| range.len() > HUB_EDGES));
            hubs.into_iter().for_each(|(id, range)| self.sum(arena, id, range, 0));
        }
        for run in runs() {
            let id = run[0].0;
            let list = self.slab.resize(arena, id, |len| len + run.len());
            let unchanged = merge(self.slab.columns(arena), list.clone(), run);
            if list.len() > HUB_EDGES {
                self.sum(arena, id, list, unchanged);
            }
        }
        self.slab.tidy(arena);
    }

    /// Removes every edge between each pair of ends. `edges` must be sorted.
    pub(super) fn remove(&mut self, arena: &mut Arena, edges: &[Edge]) {
        let mut cuts = Vec::new();
        for run in edges.chunk_by(|left, right| left.0 == right.0) {
            let id = run[0].0;
            let items = self.slab.view(arena).items_of(id).unwrap_or_default();
            cuts.clear();
            cuts.extend(run.iter().map(|&(_, far, _)| positions_of(far, items)));
            cuts.retain(|cut| !cut.is_empty());
            cuts.dedup();
            self.cut(arena, id, &cuts);
        }
        self.slab.tidy(arena);
    }

    /// Removes all edges from these nodes.
    pub(super) fn remove_from(&mut self, arena: &mut Arena, ids: &[i64]) {
        for &id in ids {
            self.slab.remove(arena, id);
            self.sum(arena, id, 0..0, 0);
        }
        self.slab.tidy(arena);
    }

    /// Removes all edges to these nodes, and returns whether there were any.
    pub(super) fn remove_to(&mut self, arena: &mut Arena, doomed: &Doomed) -> bool {
        let is_hit = |items: &[i64]| items.iter().any(|&far| doomed.contains(far));
        let slab = self.slab.view(arena);
        // Most slots have none, and one pass in the array's order is the quickest way to know.
        if !is_hit(slab.items) {
            return false;
        }
        let hit =
            Vec::from_iter(slab.lists().filter(|(_, range)| is_hit(&slab.items[range.clone()])));
        for (id, range) in &hit {
            let edges = self.slab.view(arena).items[range.clone()].iter().enumerate();
            let cuts: Vec<_> =
                edges.filter(|&(_, &far)| doomed.contains(far)).map(|(at, _)| at..at + 1).collect();
            self.cut(arena, *id, &cuts);
        }
        self.slab.tidy(arena);
        !hit.is_empty()
    }

    /// Removes a node's edges at some ranges of positions, which must ascend without overlapping.
    fn cut(&mut self, arena: &mut Arena, id: i64, cuts: &[Range<usize>]) {
        let Some(first) = cuts.first() else { return };
        let list = self.slab.view(arena).find(id).expect("the node has edges");
        let mut columns = self.slab.columns(arena);
        let mut len = first.start;
        for (turn, cut) in cuts.iter().enumerate() {
            let end = cuts.get(turn + 1).map_or(list.len(), |next| next.start);
            columns.copy_within(list.start + cut.end..list.start + end, list.start + len);
            len += end - cut.end;
        }
        if len == 0 {
            self.slab.remove(arena, id);
        } else {
            self.slab.resize(arena, id, |_| len);
        }
        self.sum(arena, id, list.start..list.start + len, first.start);
    }

    /// Updates the running sums of a node whose edges are now at `range`. The first `unchanged` of
    /// them are as they were.
    fn sum(&mut self, arena: &Arena, id: i64, range: Range<usize>, unchanged: usize) {
        let bytes = |sums: &Vec<f64>| sums.capacity() * size_of::<f64>() + HUB_BYTES;
        let old = if self.sums.is_empty() { None } else { self.sums.remove(&id) };
        self.sum_bytes -= old.as_ref().map_or(0, bytes);
        let weights = self.slab.view(arena).weights.get(range).unwrap_or_default();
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

/// Merges sorted edges into a list whose last positions are free for them. It goes from the back,
/// which moves each stretch of old edges once. Returns how many of those stayed where they were.
fn merge(mut columns: Columns<'_, i64>, list: Range<usize>, edges: &[Edge]) -> usize {
    let mut old = list.start..list.end - edges.len();
    for (before, &(_, far, bits)) in edges.iter().enumerate().rev() {
        let tied = positions_of(far, &columns.items()[old.clone()]);
        let tied = old.start + tied.start..old.start + tied.end;
        let at = columns.weights().get(tied.clone()).map_or(tied.end, |ties| {
            tied.start + ties.partition_point(|weight| weight.to_bits() <= bits)
        });
        columns.copy_within(at..old.end, at + before + 1);
        columns.items()[at + before] = far;
        if let Some(weight) = columns.weights().get_mut(at + before) {
            *weight = f32::from_bits(bits);
        }
        old.end = at;
    }
    old.len()
}

/// Where a sorted list has the edges that end at `far`, or would have them.
#[inline]
fn positions_of(far: i64, items: &[i64]) -> Range<usize> {
    let start = items.partition_point(|&item| item < far);
    start..start + items[start..].partition_point(|&item| item == far)
}

impl Part for Adjacency {
    fn heap_bytes(&self) -> usize {
        self.slab.heap_bytes() + self.sum_bytes
    }

    fn shrink_to_fit(&mut self, arena: &mut Arena) {
        self.slab.shrink_to_fit(arena);
        self.sums.shrink_to_fit();
    }

    fn clear(&mut self, arena: &mut Arena) {
        self.slab.clear(arena);
        *self = Self::default();
    }
}
