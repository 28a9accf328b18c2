//! What can be asked of a graph. Each call fills a `Ragged` up to a limit of items, and says
//! whether the last input that it reached has more.

use std::ops::Range;

use shardwell_memory::prefetch_all;
use shardwell_model::{Random, slot_of};
use shardwell_wire::graph::gather::{ABSENT, Input, Ragged};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Between, Sample};

use super::adjacency::{Adjacency, HUB_EDGES};
use super::draw::{Draw, Line};
use super::{Graph, Nodes};

/// A node's edges are asked for this many nodes before it is sampled, and its span as many before
/// that, so that the misses overlap with the draws.
const AHEAD: usize = 8;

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
    /// The stretch of an input's items that goes in, unless the page is full.
    #[inline(always)]
    fn take<T>(&mut self, count: usize, out: &mut Ragged<T>) -> Option<Range<usize>> {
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
    pub fn sample(
        &self,
        key: &ListKey,
        sample: Sample,
        inputs: &[Input],
        page: &mut Page,
        out: &mut Ragged<i64>,
    ) {
        let Some(slots) = self.edges.get(key) else { return out.counts.resize(inputs.len(), 0) };
        let mut draw = Draw::default();
        let mut ends = [0.0; HUB_EDGES];
        let expected = (inputs.len() * sample.k.unwrap_or(16).min(64) as usize).min(page.most);
        out.counts.reserve(inputs.len());
        out.items.reserve(expected);
        let prefetch = |&[id, _]: &Input| slots[slot_of(id)].slab.spans.prefetch(id);
        let look_up = |at: usize| {
            inputs.get(at + AHEAD).map(prefetch);
            inputs.get(at).map(|&[id, _]| edges_of(&slots[slot_of(id)], id))
        };
        inputs.iter().take(AHEAD).for_each(prefetch);
        let mut found: [_; AHEAD] = std::array::from_fn(look_up);
        for (at, &[id, position]) in inputs.iter().enumerate() {
            let (adjacency, items, weights) =
                std::mem::replace(&mut found[at % AHEAD], look_up(at + AHEAD)).expect("looked up");
            let mut random = Random::new(sample.seed, position as u64);
            draw.picks.clear();
            let degree = items.len();
            match sample
                .k
                .map(|k| k as usize)
                .filter(|&k| degree > 0 && (sample.replace || k < degree))
            {
                None if sample.weighted && weights.contains(&0.0) => {
                    draw.picks.extend((0..degree as u32).filter(|&at| weights[at as usize] > 0.0));
                }
                None => {
                    let Some(taken) = page.take(degree, out) else { return };
                    out.extend(&items[taken.clone()], weights.get(taken).unwrap_or_default());
                    continue;
                }
                Some(k) => match (sample.weighted, sample.replace) {
                    (false, true) => draw.uniform_with_replacement(&mut random, degree, k),
                    (false, false) => draw.uniform(&mut random, degree, k),
                    (true, true) => draw.weighted_with_replacement(
                        &mut random,
                        line(adjacency, id, degree, weights, &mut ends),
                        k,
                    ),
                    (true, false) => draw.weighted(
                        &mut random,
                        line(adjacency, id, degree, weights, &mut ends),
                        weights,
                        k,
                    ),
                },
            }
            let Some(taken) = page.take(draw.picks.len(), out) else { return };
            let picks = draw.picks[taken].iter().map(|&pick| pick as usize);
            if !weights.is_empty() {
                out.weights.resize(out.items.len(), 1.0);
                out.weights.extend(picks.clone().map(|at| weights[at]));
            }
            out.items.extend(picks.map(|at| items[at]));
        }
    }

    /// A node's neighbours, ascending.
    pub fn neighbours<'a>(&'a self, key: &ListKey) -> impl Fn(i64) -> &'a [i64] + use<'a> {
        let slots = self.edges.get(key);
        move |id| {
            let slab = slots.map(|slots| &slots[slot_of(id)].slab);
            slab.and_then(|slab| Some(&slab.items[slab.find(id)?])).unwrap_or_default()
        }
    }

    pub fn edges_in_slot(&self, key: &ListKey, slot: usize) -> usize {
        self.edges.get(key).map_or(0, |slots| slots[slot].slab.count)
    }

    pub fn nodes_in_slot(&self, key: &ListKey, slot: usize) -> &Nodes {
        self.nodes.get(key).map_or(Nodes::EMPTY, |slots| &slots[slot])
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

    /// A value is never cut, since it could change between two replies.
    pub fn values(&self, keys: &[ListKey], inputs: &[Input], page: &Page, out: &mut Ragged<u8>) {
        let lists: Vec<_> = keys.iter().map(|key| self.values.get(key)).collect();
        for &[id, list] in inputs {
            if out.items.len() >= page.most {
                return;
            }
            let slab = lists.get(list as usize).copied().flatten().map(|slots| &slots[slot_of(id)]);
            let value = slab.and_then(|slab| Some(&slab.items[slab.find(id)?]));
            out.counts.push(value.map_or(ABSENT, |value| value.len() as u32));
            out.items.extend_from_slice(value.unwrap_or_default());
        }
    }
}

/// A node's neighbours and their weights, whose beginnings are then on their way to the cache.
#[inline(always)]
fn edges_of(adjacency: &Adjacency, id: i64) -> (&Adjacency, &[i64], &[f32]) {
    let range = adjacency.slab.find(id).unwrap_or_default();
    let items = &adjacency.slab.items[range.clone()];
    let weights = adjacency.slab.weights.get(range).unwrap_or_default();
    if !items.is_empty() {
        prefetch_all(items, 0, items.len().min(40));
    }
    if !weights.is_empty() {
        prefetch_all(weights, 0, weights.len().min(HUB_EDGES));
    }
    (adjacency, items, weights)
}

#[inline(always)]
fn line<'a>(
    adjacency: &'a Adjacency,
    id: i64,
    degree: usize,
    weights: &'a [f32],
    ends: &'a mut [f64],
) -> Line<'a> {
    match ends.get_mut(..degree) {
        _ if weights.is_empty() => Line::Ones(degree),
        None => Line::Sums(weights, &adjacency.sums[&id]),
        Some(ends) => {
            let mut total = 0.0;
            for (end, &weight) in ends.iter_mut().zip(weights) {
                total += f64::from(weight);
                *end = total;
            }
            Line::Ends(ends)
        }
    }
}
