//! What can be asked of a graph. Each call fills a `Ragged` up to a limit of items, and says
//! whether the last input that it reached has more.

use std::ops::Range;

use shardwell_model::slot_of;
use shardwell_wire::graph::gather::{Input, Ragged};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::Between;

use super::{Graph, Nodes};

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
        if self.unfinished || out.items.len() >= self.most {
            return None;
        }
        let start = std::mem::take(&mut self.skip).min(count);
        let end = count.min(start.saturating_add(self.most - out.items.len()));
        self.unfinished = end < count;
        out.counts.push((end - start) as u32);
        Some(start..end)
    }
}

impl Graph {
    /// A node's neighbours, ascending.
    pub fn neighbours<'a>(&'a self, key: &ListKey) -> impl Fn(i64) -> &'a [i64] + use<'a> {
        let list = self.edges.get(key);
        move |id| {
            let slab = list.map(|list| list.parts[slot_of(id)].slab.view(&list.arena));
            slab.and_then(|slab| slab.items_of(id)).unwrap_or_default()
        }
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
