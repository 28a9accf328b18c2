//! Samples of nodes, and of their neighbours.

use std::collections::HashSet;
use std::ops::Range;

use shardwell_model::{Random, random_u64};
use shardwell_wire::graph::gather::Ragged;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain};

use super::{Attribute, Graph, Relation};
use crate::{EdgeType, Error, Result, memory};

/// Nodes are looked up this many at a time, so that a sample needs little beyond its own memory.
const LOOKUPS_AT_A_TIME: usize = 1 << 20;

/// How to sample neighbours. Start from the default.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sampling {
    /// Follow edges backwards.
    pub incoming: bool,
    /// Draw in proportion to weight. Without replacement, to the weight that remains.
    pub weighted: bool,
    /// Let an edge be drawn more than once.
    pub replace: bool,
    /// The same graph, call and seed give the same answer.
    pub seed: Option<u64>,
    /// Send one request to this server, which asks the others.
    pub via: Option<usize>,
    /// Of the edges that are early enough, take the latest.
    pub latest: bool,
    /// The most by which an edge may be earlier than the time that it is sampled for.
    pub window: Option<u64>,
    /// A node that gives all of its edges gives those of weight 0 too, as in PyG.
    pub keeps_zeros: bool,
    /// Take edges that are late enough instead, as a walk does.
    pub(super) forward: bool,
}

/// The ids of input `i` are those from `offsets[i]` to `offsets[i + 1]`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Neighbors {
    /// One more than there were inputs.
    pub offsets: Vec<i64>,
    /// All inputs' ids, one after another.
    pub ids: Vec<i64>,
    /// For each id, or empty if all are 1.
    pub weights: Vec<f32>,
    /// For each id its edge's, or empty if the type keeps none.
    pub edge_ids: Vec<i64>,
    /// The same for the edges' times.
    pub times: Vec<i64>,
}

impl Neighbors {
    pub(super) fn new(found: Ragged<i64>) -> Result<Self> {
        let mut offsets = memory::with_capacity(found.counts.len() + 1)?;
        let mut end = 0;
        offsets.push(end);
        offsets.extend(found.counts.iter().map(|&count| {
            end += i64::from(count);
            end
        }));
        let [edge_ids, times, _] = found.columns;
        Ok(Self { offsets, ids: found.items, weights: found.weights, edge_ids, times })
    }

    /// The positions of one input's ids.
    pub fn range(&self, input: usize) -> Range<usize> {
        self.offsets[input] as usize..self.offsets[input + 1] as usize
    }
}

/// `k` numbers below `total`: distinct, and so at most all, unless `replace`.
fn draw_ranks(random: &mut Random, k: usize, total: u64, replace: bool) -> Result<Vec<i64>> {
    if replace && total > 0 {
        return memory::collect((0..k).map(|_| random.below(total) as i64));
    }
    // Floyd's algorithm, and a shuffle as it goes.
    let count = total.min(k as u64);
    let mut ranks = memory::with_capacity(count as usize)?;
    let mut taken = HashSet::new();
    taken.try_reserve(count as usize)?;
    for last in total - count..total {
        let drawn = random.below(last + 1);
        let rank = if taken.contains(&drawn) { last } else { drawn };
        taken.insert(rank);
        ranks.push(rank as i64);
        let end = ranks.len() - 1;
        ranks.swap(random.below(end as u64 + 1) as usize, end);
    }
    Ok(ranks)
}

impl Graph {
    /// `k` nodes, uniformly from all servers: distinct, and so at most all, unless `replace`.
    pub fn sample_nodes(
        &self,
        k: usize,
        node_type: &str,
        replace: bool,
        seed: Option<u64>,
    ) -> Result<Vec<i64>> {
        let seed = seed.unwrap_or_else(random_u64);
        // Nodes may be removed between the count and the choice.
        'attempts: for _ in 0..10 {
            // A node's rank is its position when all are ordered by slot.
            let mut total = 0;
            let mut slot_starts = Vec::new();
            for count in self.count_nodes(node_type, i64::MAX)? {
                slot_starts.push(total);
                total += i64::from(count);
            }
            let locate = |&rank: &i64| {
                let slot = slot_starts.partition_point(|&start| start <= rank) - 1;
                [rank - slot_starts[slot], slot as i64]
            };
            let mut sample = draw_ranks(&mut Random::new(seed, 0), k, total as u64, replace)?;
            for ranks in sample.chunks_mut(LOOKUPS_AT_A_TIME) {
                let op = Op::Plain(Plain::Nth.into());
                let ids = self.ask(ListKey::nodes(node_type), op, ranks.iter().map(locate))?.items;
                if ids.len() != ranks.len() {
                    continue 'attempts;
                }
                ranks.copy_from_slice(&ids);
            }
            return Ok(sample);
        }
        Err(Error::unavailable(format!("graph {:?} loses nodes too fast to be sampled", self.name)))
    }

    /// Up to `k` neighbours of each node, or with `None` all. Repeats are sampled independently.
    /// With a time for each node, only along edges whose time is at most that.
    pub fn sample_neighbors(
        &self,
        ids: &[i64],
        times: Option<&[i64]>,
        k: Option<u32>,
        edge_type: &EdgeType,
        sampling: Sampling,
    ) -> Result<Neighbors> {
        let mut relation = Relation::new(edge_type.clone());
        relation.time = times.map(|_| Attribute::Own);
        relation.weight = sampling.weighted.then_some(Attribute::Own);
        self.sample_relation(ids, times.unwrap_or_default(), k, &relation, sampling)
    }
}
