//! Removes edges from one slot. Each call adds those that went to `gone`.

use std::ops::Range;

use shardwell_wire::graph::Edge;

use super::Doomed;
use super::adjacency::{Adjacency, AsEdge, Edges, positions_of};
use super::arena::Arena;

type Cuts = Vec<Range<usize>>;

fn cuts_where(count: usize, is_cut: impl Fn(usize) -> bool) -> Cuts {
    (0..count).filter(|&at| is_cut(at)).map(|at| at..at + 1).collect()
}

impl Adjacency {
    /// The edges between each pair of ends: all, or if `exact` those with that id and time. `edges`
    /// must be sorted as for adding them.
    pub(super) fn remove<E: AsEdge>(
        &mut self,
        arena: &mut Arena,
        edges: &[E],
        exact: bool,
        gone: &mut Vec<Edge>,
    ) {
        let key =
            |edge: Edge| if exact { (edge.far, edge.id, edge.time) } else { (edge.far, 0, 0) };
        for run in edges.chunk_by(|left, right| left.edge().near == right.edge().near) {
            let id = run[0].edge().near;
            let list = self.of(arena, id);
            let mut cuts: Cuts;
            if exact || !list.times.is_empty() {
                let mut keys = Vec::from_iter(run.iter().map(|it| key(it.edge())));
                keys.sort_unstable();
                let is_named = |at| keys.binary_search(&key(list.get(id, at))).is_ok();
                cuts = cuts_where(list.items.len(), is_named);
            } else {
                cuts = run.iter().map(|it| positions_of(it.edge().far, list.items)).collect();
                cuts.retain(|cut| !cut.is_empty());
                cuts.dedup();
            }
            self.cut(arena, id, &cuts, gone);
        }
        self.slab.tidy(arena);
    }

    /// All edges from these nodes.
    pub(super) fn remove_from(&mut self, arena: &mut Arena, ids: &[i64], gone: &mut Vec<Edge>) {
        for &id in ids {
            let all = 0..self.of(arena, id).items.len();
            if !all.is_empty() {
                self.cut(arena, id, &[all], gone);
            }
        }
        self.slab.tidy(arena);
    }

    /// All edges whose entry in a column is doomed.
    pub(super) fn remove_doomed(
        &mut self,
        arena: &mut Arena,
        column: impl Fn(Edges<'_>) -> &[i64],
        doomed: &Doomed,
        gone: &mut Vec<Edge>,
    ) {
        // Most slots have none, and one pass in the array's order is the quickest way to know.
        if column(self.all(arena)).iter().any(|&entry| doomed.contains(entry)) {
            self.remove_where(arena, gone, |edges| {
                let entries = column(edges);
                cuts_where(entries.len(), |at| doomed.contains(entries[at]))
            });
        }
    }

    /// All edges of an earlier time.
    pub(super) fn expire(&mut self, arena: &mut Arena, before: i64, gone: &mut Vec<Edge>) {
        self.remove_where(arena, gone, |Edges { times, .. }| {
            let is_hit = times.first().is_some_and(|&first| first < before);
            Vec::from_iter(is_hit.then(|| 0..times.partition_point(|&time| time < before)))
        });
    }

    fn remove_where(
        &mut self,
        arena: &mut Arena,
        gone: &mut Vec<Edge>,
        choose: impl Fn(Edges<'_>) -> Cuts,
    ) {
        let chosen = self.lists(arena).map(|(id, edges)| (id, choose(edges)));
        for (id, cuts) in Vec::from_iter(chosen.filter(|(_, cuts)| !cuts.is_empty())) {
            self.cut(arena, id, &cuts, gone);
        }
        self.slab.tidy(arena);
    }
}
