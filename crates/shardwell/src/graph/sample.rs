//! Samples of nodes, of neighbours, and of several hops.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use hashbrown::HashTable;
use shardwell_memory::OutOfMemory;
use shardwell_model::{Random, mix, random_u64};
use shardwell_wire::graph::gather::Ragged;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain, Sample};

use super::Graph;
use super::read::Query;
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
}

impl Neighbors {
    fn new(found: Ragged<i64>) -> Result<Self> {
        let mut offsets = memory::with_capacity(found.counts.len() + 1)?;
        let mut end = 0;
        offsets.push(end);
        offsets.extend(found.counts.iter().map(|&count| {
            end += i64::from(count);
            end
        }));
        Ok(Self { offsets, ids: found.items, weights: found.weights })
    }

    /// The positions of one input's ids.
    pub fn range(&self, input: usize) -> Range<usize> {
        self.offsets[input] as usize..self.offsets[input + 1] as usize
    }
}

/// What several hops have reached.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Subgraph {
    /// By type: the seeds, and then each other node once.
    pub nodes: BTreeMap<String, Vec<i64>>,
    /// For each edge type of the call: the positions of its edges' sources and of their targets.
    pub edge_index: Vec<[Vec<i64>; 2]>,
    /// Beside `edge_index`.
    pub weights: Vec<Vec<f32>>,
}

/// One type's nodes in a subgraph.
struct Reached {
    ids: Vec<i64>,
    /// Each id, and its first position in `ids`.
    positions: HashTable<(i64, i64)>,
    /// Random, so that no set of ids is always slow.
    hash_key: u64,
    /// The nodes before this position have had their neighbours sampled.
    expanded: usize,
}

impl Reached {
    fn new() -> Self {
        Self { ids: Vec::new(), positions: HashTable::new(), hash_key: random_u64(), expanded: 0 }
    }

    /// Makes room for this many more nodes in `positions`.
    fn reserve(&mut self, more: usize) -> Result<()> {
        let key = self.hash_key;
        let reserved = self.positions.try_reserve(more, |&(id, _)| mix(id as u64 ^ key));
        reserved.map_err(|_| OutOfMemory.into())
    }

    /// Where a node is. It adds one that is new, for which there must be room.
    fn position(&mut self, id: i64) -> i64 {
        let hash = |id: i64| mix(id as u64 ^ self.hash_key);
        let entry = self.positions.entry(hash(id), |known| known.0 == id, |known| hash(known.0));
        let entry = entry.or_insert_with(|| {
            self.ids.push(id);
            (id, self.ids.len() as i64 - 1)
        });
        entry.get().1
    }

    /// The positions of the nodes that are new since the last call.
    fn take_frontier(&mut self) -> Range<usize> {
        std::mem::replace(&mut self.expanded, self.ids.len())..self.ids.len()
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
    pub fn sample_neighbors(
        &self,
        ids: &[i64],
        k: Option<u32>,
        edge_type: &EdgeType,
        sampling: Sampling,
    ) -> Result<Neighbors> {
        let Sampling { incoming, weighted, replace, seed, via } = sampling;
        let op = Op::Sample(Sample { k, weighted, replace, seed: seed.unwrap_or_else(random_u64) });
        let inputs = ids.iter().enumerate().map(|(position, &id)| [id, position as i64]);
        let inputs = memory::collect(inputs)?;
        let count_neighbors = |_: &[_]| {
            let drawn = |degree: u32| match k {
                Some(k) if replace && degree > 0 => k,
                Some(k) => k.min(degree),
                None => degree,
            };
            Ok(self.degree(ids, edge_type, incoming)?.into_iter().map(drawn).map(u64::from).sum())
        };
        let lists = vec![ListKey::edges(edge_type, incoming)];
        let query = Query { lists, op, via, count_items: Some(&count_neighbors) };
        Neighbors::new(self.gather(query, inputs)?.0)
    }

    /// Samples hop after hop from the nodes that are new. `fanouts` has each edge type's `k` for
    /// each hop.
    pub fn sample_subgraph(
        &self,
        seeds: &[(&str, &[i64])],
        fanouts: &[(EdgeType, Vec<Option<u32>>)],
        sampling: Sampling,
    ) -> Result<Subgraph> {
        let mut random = Random::new(sampling.seed.unwrap_or_else(random_u64), 0);
        let ends =
            fanouts.iter().flat_map(|(edge_type, _)| [&*edge_type.source, &edge_type.target]);
        let mut reached: BTreeMap<_, _> = ends.map(|name| (name, Reached::new())).collect();
        for &(node_type, ids) in seeds {
            let nodes = reached.get_mut(node_type).ok_or_else(|| {
                Error::invalid(format!(
                    "no edge type of the call has the seeds' type, {node_type:?}"
                ))
            })?;
            nodes.reserve(ids.len())?;
            nodes.ids.try_reserve(ids.len())?;
            for &id in ids {
                // A repeated seed has a position of its own.
                let before = nodes.ids.len();
                nodes.position(id);
                nodes.ids.resize(before + 1, id);
            }
        }
        let mut edge_index = vec![[Vec::new(), Vec::new()]; fanouts.len()];
        let mut weights = vec![Vec::new(); fanouts.len()];
        // Which end of an edge is sampled from, and which is found.
        let near = usize::from(sampling.incoming);
        let far = 1 - near;
        for hop in 0..fanouts.iter().map(|(_, ks)| ks.len()).max().unwrap_or(0) {
            let frontiers: BTreeMap<_, _> =
                reached.iter_mut().map(|(&name, nodes)| (name, nodes.take_frontier())).collect();
            for (((edge_type, ks), edges), weights) in
                fanouts.iter().zip(&mut edge_index).zip(&mut weights)
            {
                let types = [&*edge_type.source, &edge_type.target];
                let frontier = frontiers[types[near]].clone();
                let sampling = Sampling { seed: Some(random.bits()), ..sampling };
                let Some(&k) = ks.get(hop) else { continue };
                // The first hop is made even without seeds, so that a bad edge type is an error.
                if hop > 0 && frontier.is_empty() {
                    continue;
                }
                let sources = &reached[types[near]].ids[frontier.clone()];
                let found = self.sample_neighbors(sources, k, edge_type, sampling)?;
                edges[near].try_reserve(found.ids.len())?;
                edges[far].try_reserve(found.ids.len())?;
                weights.try_reserve(found.ids.len())?;
                for (input, position) in frontier.enumerate() {
                    edges[near].extend(found.range(input).map(|_| position as i64));
                }
                let nodes = reached.get_mut(types[far]).expect("both ends are there");
                for ids in found.ids.chunks(LOOKUPS_AT_A_TIME) {
                    nodes.reserve(ids.len())?;
                    // Most are usually known already, so `ids` grows a little at a time.
                    for ids in ids.chunks(1024) {
                        nodes.ids.try_reserve(ids.len())?;
                        edges[far].extend(ids.iter().map(|&id| nodes.position(id)));
                    }
                }
                weights.extend(found.weights);
                weights.resize(edges[far].len(), 1.0);
            }
        }
        let nodes = reached.into_iter().map(|(name, nodes)| (name.into(), nodes.ids)).collect();
        Ok(Subgraph { nodes, edge_index, weights })
    }
}
