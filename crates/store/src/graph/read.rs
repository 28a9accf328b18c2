//! What can be asked of a graph. Each call fills a `Ragged` up to a limit of items, and says
//! whether the last input that it reached has more.

use std::collections::HashMap;
use std::ops::Range;

use shardwell_model::slot_of;
use shardwell_wire::graph::ONE;
use shardwell_wire::graph::gather::{IDS, Input, NEAR_ENDS, Ragged, TIMES};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::list_edges::Among;
use shardwell_wire::messages::graph_read::{Between, ListEdges};
use shardwell_wire::messages::list_key::Kind;

use super::adjacency::Edges;
use super::{Doomed, Graph, Nodes};

/// Passing over so many edges is quicker than sorting them first.
const SCANNED_EDGES: usize = 1024;

/// Which of an answer's items a reply holds.
pub struct Page {
    /// How many of the first input's items to leave out.
    pub skip: usize,
    /// The most items in the reply.
    pub most: usize,
    /// Set when the last input that was reached has more items.
    pub unfinished: bool,
}

impl Page {
    /// Whether this many more items go in, from the first.
    pub(super) fn holds<T>(&self, count: usize, out: &Ragged<T>) -> bool {
        self.skip == 0 && !self.unfinished && out.items.len().saturating_add(count) <= self.most
    }

    /// The stretch of an input's items that goes in, unless the page is full.
    #[inline(always)]
    pub(super) fn take<T>(&mut self, count: usize, out: &mut Ragged<T>) -> Option<Range<usize>> {
        self.take_after(out.items.len(), count, &mut out.counts)
    }

    /// The same, when `held` items have gone in.
    #[inline(always)]
    pub(super) fn take_after(
        &mut self,
        held: usize,
        count: usize,
        counts: &mut Vec<u32>,
    ) -> Option<Range<usize>> {
        if self.unfinished || held >= self.most {
            return None;
        }
        let start = std::mem::take(&mut self.skip).min(count);
        let end = count.min(start.saturating_add(self.most - held));
        self.unfinished = end < count;
        counts.push((end - start) as u32);
        Some(start..end)
    }
}

impl Graph {
    fn edges_of<'a>(&'a self, key: &ListKey) -> impl Fn(i64) -> Edges<'a> + use<'a> {
        let list = self.edges.get(key);
        move |id| list.map(|it| it.parts[slot_of(id)].of(&it.arena, id)).unwrap_or_default()
    }

    pub fn degrees(&self, key: &ListKey, inputs: &[Input]) -> Vec<u32> {
        let edges_of = self.edges_of(key);
        inputs.iter().map(|&[id, _]| edges_of(id).items.len() as u32).collect()
    }

    /// 1 for each pair of ends that an edge joins, and otherwise 0.
    pub fn linked(&self, key: &ListKey, pairs: &[Input]) -> Vec<u32> {
        let edges_of = self.edges_of(key);
        // Edges with times are not sorted by their ends, so a hub's are sorted once for all pairs.
        let mut hubs = HashMap::new();
        let is_linked = |&[near, far]: &Input| {
            let Edges { items, times, .. } = edges_of(near);
            let sorted = match times.len() {
                0 => items,
                1..=SCANNED_EDGES => return items.contains(&far).into(),
                _ => hubs.entry(near).or_insert_with(|| {
                    let mut sorted = items.to_vec();
                    sorted.sort_unstable();
                    sorted
                }),
            };
            u32::from(sorted.binary_search(&far).is_ok())
        };
        pairs.iter().map(is_linked).collect()
    }

    /// 1 for each id that is in a list of nodes, or has a value of a feature, and otherwise 0.
    pub fn present(&self, key: &ListKey, inputs: &[Input]) -> Vec<u32> {
        let feature = self.feature(key);
        let is_present = |id| match key.kind() {
            Kind::Feature => feature.has(id),
            _ => self.nodes_in_slot(key, slot_of(id)).contains(id),
        };
        inputs.iter().map(|&[id, _]| is_present(id).into()).collect()
    }

    /// The next id that a counter gives.
    pub fn counter(&self, key: &ListKey) -> i64 {
        self.counters.get(key).copied().unwrap_or(0)
    }

    /// Adds some of one slot's edges to `out`, by their near ends, with every column. Returns false
    /// if the page was full. `set` has the ids that `which` is about.
    pub fn list_edges(
        &self,
        key: &ListKey,
        slot: usize,
        (which, set): (ListEdges, &Doomed),
        page: &mut Page,
        out: &mut Ragged<i64>,
    ) -> bool {
        let list = self.edges.get(key).into_iter();
        let mut lists = Vec::from_iter(list.flat_map(|it| it.parts[slot].lists(&it.arena)));
        lists.sort_unstable_by_key(|&(id, _)| id);
        let among = which.among();
        let mut found = Vec::new();
        for (id, edges) in lists {
            let early = |before| edges.times.partition_point(|&time| time < before);
            let end = which.before.map_or(edges.items.len(), early);
            let is_among = |&at: &usize| match among {
                Among::All => true,
                Among::Ids => edges.ids.get(at).is_some_and(|&id| set.contains(id)),
                Among::FarEnds => set.contains(edges.items[at]),
            };
            found.extend((0..end).filter(is_among).map(|at| edges.get(id, at)));
        }
        let Some(taken) = page.take(found.len(), out) else { return false };
        let found = &found[taken];
        if found.iter().any(|edge| edge.weight != ONE) {
            out.weights.resize(out.items.len(), 1.0);
            out.weights.extend(found.iter().map(|edge| f32::from_bits(edge.weight)));
        }
        out.items.extend(found.iter().map(|edge| edge.far));
        out.columns[IDS].extend(found.iter().map(|edge| edge.id));
        out.columns[TIMES].extend(found.iter().map(|edge| edge.time));
        out.columns[NEAR_ENDS].extend(found.iter().map(|edge| edge.near));
        true
    }

    pub fn edges_in_slot(&self, key: &ListKey, slot: usize) -> usize {
        self.edges.get(key).map_or(0, |list| list.parts[slot].slab.count)
    }

    pub fn nodes_in_slot(&self, key: &ListKey, slot: usize) -> &Nodes {
        self.nodes.get(key).map_or(Nodes::EMPTY, |list| &list.parts[slot])
    }

    pub fn between(
        &self,
        key: &ListKey,
        between: Between,
        inputs: &[Input],
        page: &mut Page,
        out: &mut Ragged<i64>,
    ) {
        for &[_, slot] in inputs {
            let nodes = self.nodes_in_slot(key, slot as usize);
            let start = nodes.partition_point(|id| id < between.low);
            let count = nodes.partition_point(|id| id <= between.high).saturating_sub(start);
            if between.counted {
                out.counts.push(count as u32);
                continue;
            }
            let Some(taken) = page.take(count, out) else { return };
            out.items.extend(nodes.iter_from(start + taken.start).take(taken.len()));
        }
    }
}
