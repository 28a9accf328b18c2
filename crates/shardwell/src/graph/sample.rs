//! Samples of nodes, of neighbours, and of several hops.

use std::collections::{BTreeMap, HashSet};

use hashbrown::HashTable;
use shardwell_model::{Random, mix, random_u64};
use shardwell_wire::graph::gather::Ragged;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain, Sample};

use super::Graph;
use crate::{EdgeType, Error, Result};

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
    pub(super) fn new(found: Ragged<i64>) -> Self {
        let mut end = 0;
        let ends = found.counts.iter().map(|&count| {
            end += i64::from(count);
            end
        });
        Self {
            offsets: std::iter::once(0).chain(ends).collect(),
            ids: found.items,
            weights: found.weights,
        }
    }

    /// The positions of one input's ids.
    pub fn range(&self, input: usize) -> std::ops::Range<usize> {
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

/// One type's nodes, and where each is first.
#[derive(Default)]
struct Reached {
    ids: Vec<i64>,
    positions: HashTable<(i64, i64)>,
    /// Those before this have had their neighbours sampled.
    expanded: usize,
}

impl Reached {
    fn position(&mut self, id: i64, key: u64) -> i64 {
        let hash = |id: i64| mix(id as u64 ^ key);
        let entry =
            self.positions.entry(hash(id), |it| it.0 == id, |it| hash(it.0)).or_insert_with(|| {
                self.ids.push(id);
                (id, self.ids.len() as i64 - 1)
            });
        entry.get().1
    }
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
        for _ in 0..10 {
            let (mut total, mut random) = (0, Random::new(seed, 0));
            let starts: Vec<_> = self
                .count_nodes(node_type, i64::MAX)?
                .into_iter()
                .map(|count| {
                    total += u64::from(count);
                    total - u64::from(count)
                })
                .collect();
            let mut ranks = Vec::new();
            if replace && total > 0 {
                ranks.extend((0..k).map(|_| random.below(total)));
            } else {
                let mut taken = HashSet::new();
                for last in total - total.min(k as u64)..total {
                    let rank = Some(random.below(last + 1))
                        .filter(|it| !taken.contains(it))
                        .unwrap_or(last);
                    taken.insert(rank);
                    ranks.push(rank);
                    let other = random.below(ranks.len() as u64) as usize;
                    let end = ranks.len() - 1;
                    ranks.swap(other, end);
                }
            }
            let place = |&rank: &u64| {
                let slot = starts.partition_point(|&start| start <= rank) - 1;
                [(rank - starts[slot]) as i64, slot as i64]
            };
            let ids = self
                .ask(
                    ListKey::nodes(node_type),
                    Op::Plain(Plain::Nth.into()),
                    ranks.iter().map(place).collect(),
                )?
                .items;
            if ids.len() == ranks.len() {
                return Ok(ids);
            }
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
        let inputs = ids.iter().zip(0..).map(|(&id, position)| [id, position]).collect();
        Ok(Neighbors::new(
            self.gather(vec![ListKey::edges(edge_type, incoming)], op, inputs, via)?.0,
        ))
    }

    /// Samples hop after hop from the nodes that are new. `fanouts` has each edge type's `k` for
    /// each hop.
    pub fn sample_subgraph(
        &self,
        seeds: &[(&str, &[i64])],
        fanouts: &[(EdgeType, Vec<Option<u32>>)],
        sampling: Sampling,
    ) -> Result<Subgraph> {
        let (mut random, key) =
            (Random::new(sampling.seed.unwrap_or_else(random_u64), 0), random_u64());
        let ends = fanouts.iter().flat_map(|(it, _)| [&*it.source, &it.target]);
        let mut reached: BTreeMap<_, _> = ends.map(|name| (name, Reached::default())).collect();
        for &(node_type, ids) in seeds {
            let nodes = reached.get_mut(node_type).ok_or_else(|| {
                Error::invalid(format!(
                    "no edge type of the call has the seeds' type, {node_type:?}"
                ))
            })?;
            for &id in ids {
                // A repeated seed has a position of its own.
                let before = nodes.ids.len();
                nodes.position(id, key);
                nodes.ids.resize(before + 1, id);
            }
        }
        let (mut edges, mut weights) =
            (vec![[Vec::new(), Vec::new()]; fanouts.len()], vec![Vec::new(); fanouts.len()]);
        for hop in 0..fanouts.iter().map(|(_, ks)| ks.len()).max().unwrap_or(0) {
            let frontiers: BTreeMap<_, _> = reached
                .iter_mut()
                .map(|(&name, it)| {
                    (name, std::mem::replace(&mut it.expanded, it.ids.len())..it.ids.len())
                })
                .collect();
            for (((edge_type, ks), edges), weights) in
                fanouts.iter().zip(&mut edges).zip(&mut weights)
            {
                let (types, near) =
                    ([&*edge_type.source, &edge_type.target], usize::from(sampling.incoming));
                let (frontier, sampling) = (
                    frontiers[types[near]].clone(),
                    Sampling { seed: Some(random.bits()), ..sampling },
                );
                let Some(&k) = ks.get(hop).filter(|_| hop == 0 || !frontier.is_empty()) else {
                    continue;
                };
                let found = self.sample_neighbors(
                    &reached[types[near]].ids[frontier.clone()],
                    k,
                    edge_type,
                    sampling,
                )?;
                for (input, position) in frontier.enumerate() {
                    edges[near].extend(found.range(input).map(|_| position as i64));
                }
                let far = reached.get_mut(types[1 - near]).expect("both ends are there");
                far.positions.reserve(found.ids.len(), |it| mix(it.0 as u64 ^ key));
                edges[1 - near].extend(found.ids.iter().map(|&id| far.position(id, key)));
                weights.extend(found.weights);
                weights.resize(edges[0].len(), 1.0);
            }
        }
        Ok(Subgraph {
            nodes: reached.into_iter().map(|(name, it)| (name.into(), it.ids)).collect(),
            edge_index: edges,
            weights,
        })
    }
}
