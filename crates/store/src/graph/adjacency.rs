//! One slot's edges of one type. A node's are sorted, so that what is sampled does not depend on
//! the order in which they came: by time if they have one, and otherwise by their other end.

use std::ops::Range;

use shardwell_wire::graph::{Edge, Form, ONE};

use super::arena::Arena;
use super::lists::Part;
use super::slab::{Columns, EDGE_COLUMNS, IDS, ITEMS, Slab, TIMES, WEIGHTS};
use super::sums::{HUB_EDGES, Sums};

/// An edge with no id or time, which sorts quicker: its near end, its far end and its weight's bits.
pub(super) type Plain = (i64, i64, u32);

/// An edge in either shape.
pub(super) trait AsEdge: Copy {
    fn edge(self) -> Edge;
}

impl AsEdge for Plain {
    #[inline(always)]
    fn edge(self) -> Edge {
        Edge { near: self.0, far: self.1, weight: self.2, id: 0, time: 0 }
    }
}

impl AsEdge for Edge {
    #[inline(always)]
    fn edge(self) -> Edge {
        self
    }
}

/// What a node's edges are sorted by.
#[inline(always)]
pub(super) fn order(edge: Edge, has_times: bool) -> (i64, i64, i64, u32) {
    (if has_times { edge.time } else { edge.far }, edge.id, edge.far, edge.weight)
}

/// Some edges, column by column. A column that they lack is empty.
#[derive(Clone, Copy, Default)]
pub(super) struct Edges<'a> {
    pub(super) items: &'a [i64],
    pub(super) weights: &'a [f32],
    pub(super) ids: &'a [i64],
    pub(super) times: &'a [i64],
}

impl Edges<'_> {
    #[inline(always)]
    pub(super) fn slice(self, range: Range<usize>) -> Self {
        Self {
            items: &self.items[range.clone()],
            weights: self.weights.get(range.clone()).unwrap_or_default(),
            ids: self.ids.get(range.clone()).unwrap_or_default(),
            times: self.times.get(range).unwrap_or_default(),
        }
    }

    #[inline(always)]
    pub(super) fn get(self, near: i64, at: usize) -> Edge {
        Edge {
            near,
            far: self.items[at],
            weight: self.weights.get(at).map_or(ONE, |weight| weight.to_bits()),
            id: self.ids.get(at).copied().unwrap_or(0),
            time: self.times.get(at).copied().unwrap_or(0),
        }
    }

    pub(super) fn form(self) -> Form {
        Form {
            weighted: !self.weights.is_empty(),
            has_ids: !self.ids.is_empty(),
            has_times: !self.times.is_empty(),
        }
    }
}

#[derive(Default)]
pub(super) struct Adjacency {
    pub(super) slab: Slab<i64, EDGE_COLUMNS>,
    pub(super) sums: Sums,
}

impl Adjacency {
    /// All positions, gaps included.
    #[inline(always)]
    pub(super) fn all<'a>(&'a self, arena: &'a Arena) -> Edges<'a> {
        Edges {
            items: self.slab.view(arena).items,
            weights: self.slab.column(arena, WEIGHTS),
            ids: self.slab.column(arena, IDS),
            times: self.slab.column(arena, TIMES),
        }
    }

    #[inline(always)]
    pub(super) fn of<'a>(&'a self, arena: &'a Arena, id: i64) -> Edges<'a> {
        self.all(arena).slice(self.slab.view(arena).find(id).unwrap_or_default())
    }

    /// Each node with its edges, in no particular order.
    pub(super) fn lists<'a>(&'a self, arena: &'a Arena) -> impl Iterator<Item = (i64, Edges<'a>)> {
        let all = self.all(arena);
        self.slab.view(arena).lists().map(move |(id, range)| (id, all.slice(range)))
    }

    /// `edges` must be sorted by their near end, and then in [`order`].
    pub(super) fn add<E: AsEdge>(&mut self, arena: &mut Arena, edges: &[E], form: Form) {
        let runs = || edges.chunk_by(|left, right| left.edge().near == right.edge().near);
        self.slab.expect(arena, runs().count(), edges.len());
        for (column, is_given) in [(IDS, form.has_ids), (TIMES, form.has_times)] {
            if is_given && !edges.is_empty() && !self.slab.has_column(arena, column) {
                self.slab.add_column(arena, column, 0i64);
            }
        }
        if form.weighted
            && !self.slab.has_column(arena, WEIGHTS)
            && edges.iter().any(|it| it.edge().weight != ONE)
        {
            self.slab.add_column(arena, WEIGHTS, 1f32);
            for (id, range) in self.slab.view(arena).lists() {
                self.sums.update(id, &self.slab.column(arena, WEIGHTS)[range], 0);
            }
        }
        for run in runs() {
            let id = run[0].edge().near;
            let list = self.slab.resize(arena, id, |len| len + run.len());
            let unchanged = merge(self.slab.columns(arena), list.clone(), run);
            if list.len() > HUB_EDGES {
                self.sum(arena, id, list, unchanged);
            }
        }
        if self.slab.is_bulk(arena, edges.len()) {
            self.slab.shrink_to_fit(arena);
        }
        self.slab.tidy(arena);
    }

    /// Removes a node's edges at some ranges of positions, which must ascend without overlapping,
    /// and adds them to `gone`. The slab must be tidied afterwards.
    pub(super) fn cut(
        &mut self,
        arena: &mut Arena,
        id: i64,
        cuts: &[Range<usize>],
        gone: &mut Vec<Edge>,
    ) {
        let Some(first) = cuts.first() else { return };
        let list = self.slab.view(arena).find(id).expect("the node has edges");
        let edges = self.all(arena).slice(list.clone());
        gone.extend(cuts.iter().cloned().flatten().map(|at| edges.get(id, at)));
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

    fn sum(&mut self, arena: &Arena, id: i64, range: Range<usize>, unchanged: usize) {
        let weights = self.slab.column(arena, WEIGHTS).get(range).unwrap_or_default();
        self.sums.update(id, weights, unchanged);
    }
}

/// Merges sorted edges into a list whose last positions are free for them. It goes from the back,
/// which moves each stretch of old edges once. Returns how many of those stayed where they were.
fn merge<E: AsEdge>(
    mut columns: Columns<'_, i64, EDGE_COLUMNS>,
    list: Range<usize>,
    edges: &[E],
) -> usize {
    let mut old = list.start..list.end - edges.len();
    for (before, edge) in edges.iter().map(|it| it.edge()).enumerate().rev() {
        if !old.is_empty() {
            let all = Edges {
                items: columns.get(ITEMS),
                weights: columns.get(WEIGHTS),
                ids: columns.get(IDS),
                times: columns.get(TIMES),
            };
            let at = old.start + position_for(edge, all.slice(old.clone()));
            columns.copy_within(at..old.end, at + before + 1);
            old.end = at;
        }
        let at = old.end + before;
        columns.items()[at] = edge.far;
        if let Some(weight) = columns.get_mut(WEIGHTS).get_mut(at) {
            *weight = edge.weight;
        }
        for (column, entry) in [(IDS, edge.id), (TIMES, edge.time)] {
            if let Some(place) = columns.get_mut(column).get_mut(at) {
                *place = entry;
            }
        }
    }
    old.len()
}

/// How many of a node's edges go before a new one.
#[inline(always)]
fn position_for(edge: Edge, edges: Edges<'_>) -> usize {
    let has_times = !edges.times.is_empty();
    let key = order(edge, has_times);
    let sorted = if has_times { edges.times } else { edges.items };
    // A stream's edges go last, which spares them the search's misses.
    if sorted.last() < Some(&key.0) {
        return sorted.len();
    }
    let mut tied = positions_of(key.0, sorted);
    while !tied.is_empty() {
        let middle = tied.start.midpoint(tied.end);
        if order(edges.get(edge.near, middle), has_times) <= key {
            tied.start = middle + 1;
        } else {
            tied.end = middle;
        }
    }
    tied.start
}

/// Where a sorted column has an entry, or would have it.
#[inline]
pub(super) fn positions_of(entry: i64, sorted: &[i64]) -> Range<usize> {
    let start = sorted.partition_point(|&item| item < entry);
    start..start + sorted[start..].partition_point(|&item| item == entry)
}

impl Part for Adjacency {
    fn heap_bytes(&self) -> usize {
        self.slab.heap_bytes() + self.sums.heap_bytes()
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
