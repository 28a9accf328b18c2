//! Samples of several hops.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::Pod;
use shardwell_memory::Buffer;
use shardwell_model::{Random, random_u64};

use super::reached::Reached;
use super::{Graph, Neighbors, Relation, Sampling};
use crate::{EdgeType, Error, Result, memory};

/// The nodes of one type that a subgraph starts from.
#[derive(Clone, Copy, Debug)]
pub struct Seeds<'a> {
    /// Their type.
    pub node_type: &'a str,
    /// A repeated one has a position of its own.
    pub ids: &'a [i64],
    /// One for each if any relation has a time, and otherwise empty. It holds at every hop.
    pub times: &'a [i64],
}

/// Which nodes and edges a subgraph has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SubgraphKind {
    /// Each node once, and the edges that were drawn.
    Shared,
    /// The same for each seed apart. Sampling by time needs this.
    Disjoint,
    /// Each node once, and all edges between them.
    Induced,
}

/// One type's nodes in a subgraph.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SampledNodes {
    /// The seeds, and then the others as they were found.
    pub ids: Buffer<i64>,
    /// If the subgraph is disjoint, the number of each node's seed among all seeds.
    pub seeds: Buffer<i64>,
    /// How many are seeds, and how many each hop found.
    pub counts: Vec<usize>,
}

/// One type's edges in a subgraph.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SampledEdges {
    /// The positions of all their sources, and then of all their targets.
    pub index: Buffer<i64>,
    /// Empty if all are 1.
    pub weights: Buffer<f32>,
    /// Empty if the type keeps none.
    pub ids: Buffer<i64>,
    /// Empty if the type has none.
    pub times: Buffer<i64>,
    /// How many each hop drew.
    pub counts: Vec<usize>,
}

/// What several hops have reached.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Subgraph {
    /// By type.
    pub nodes: BTreeMap<String, SampledNodes>,
    /// For each relation of the call.
    pub edges: Vec<SampledEdges>,
}

/// The edges of one hop along one relation, whose far ends have become positions.
struct Hop {
    /// The positions of the nodes that were sampled from.
    frontier: Range<usize>,
    found: Neighbors,
}

impl Hop {
    /// Sets each edge's entry to its near end's position.
    fn fill_near_ends(&self, entries: &mut [i64]) {
        // Most nodes have few edges, and writing a few too many is quicker than counting.
        const STRIDE: usize = 8;
        for (input, position) in self.frontier.clone().enumerate() {
            let range = self.found.range(input);
            match entries[range.start..].first_chunk_mut::<STRIDE>() {
                Some(chunk) if range.len() <= STRIDE => *chunk = [position as i64; STRIDE],
                _ => entries[range].fill(position as i64),
            }
        }
    }
}

impl Graph {
    /// Samples hop after hop from the nodes that are new. Each relation has its `k` for each hop.
    pub fn sample_subgraph(
        &self,
        seeds: &[Seeds<'_>],
        fanouts: &[(Relation, Vec<Option<u32>>)],
        kind: SubgraphKind,
        sampling: Sampling,
    ) -> Result<Subgraph> {
        let is_disjoint = kind == SubgraphKind::Disjoint;
        let is_temporal = fanouts.iter().any(|(relation, _)| relation.time.is_some());
        if is_temporal && (!is_disjoint || seeds.iter().any(|it| it.times.len() != it.ids.len())) {
            return Err(Error::invalid(
                "sampling by time needs a time for each seed, and a disjoint subgraph",
            ));
        }
        let seed_times = Vec::from_iter(seeds.iter().map(|seeds| seeds.times)).concat();
        let edge_types = fanouts.iter().map(|(relation, _)| &relation.edge_type);
        let types = edge_types
            .flat_map(|it| [&*it.source, &it.target])
            .chain(seeds.iter().map(|it| it.node_type));
        let mut reached: BTreeMap<_, _> = types.map(|name| (name, Reached::new())).collect();
        let mut numbered = 0;
        for Seeds { node_type, ids, .. } in seeds {
            let nodes = reached.get_mut(node_type).expect("it was added");
            nodes.reserve(ids.len())?;
            for (&id, number) in ids.iter().zip(numbered..) {
                nodes.add_seed(id, if is_disjoint { number } else { 0 })?;
            }
            numbered += ids.len();
        }

        let mut random = Random::new(sampling.seed.unwrap_or_else(random_u64), 0);
        let mut hops = Vec::from_iter(fanouts.iter().map(|_| Vec::new()));
        let mut counts = BTreeMap::<_, Vec<_>>::new();
        let depth = fanouts.iter().map(|(_, ks)| ks.len()).max().unwrap_or(0);
        for hop in 0..=depth {
            let frontiers: BTreeMap<_, _> =
                reached.iter_mut().map(|(&name, nodes)| (name, nodes.take_frontier())).collect();
            frontiers
                .iter()
                .for_each(|(&name, new)| counts.entry(name).or_default().push(new.len()));
            for ((relation, ks), hops) in fanouts.iter().zip(&mut hops).filter(|_| hop < depth) {
                let [near, far] = ends_of(relation, sampling);
                let frontier = frontiers[near].clone();
                let sampling = Sampling { seed: Some(random.bits()), ..sampling };
                // The first hop is made even without seeds, so that a bad edge type is an error.
                let Some(&k) = ks.get(hop).filter(|_| hop == 0 || !frontier.is_empty()) else {
                    hops.push(Hop { frontier: 0..0, found: Neighbors::default() });
                    continue;
                };
                let runs = Vec::from_iter(reached[near].runs_in(&frontier));
                let mut times =
                    memory::with_capacity(relation.time.as_ref().map_or(0, |_| frontier.len()))?;
                for (seed, run) in runs.iter().filter(|_| relation.time.is_some()) {
                    times.resize(times.len() + run.len(), seed_times[*seed]);
                }
                let sources = &reached[near].ids()[frontier.clone()];
                let mut found = self.sample_relation(sources, &times, k, relation, sampling)?;
                let nodes = reached.get_mut(far).expect("it was added");
                nodes.reserve(found.ids.len())?;
                for (group, run) in runs {
                    let [start, end] =
                        [run.start, run.end].map(|it| found.offsets[it - frontier.start] as usize);
                    nodes.add(&mut found.ids[start..end], group)?;
                }
                hops.push(Hop { frontier, found });
            }
        }

        let mut edges = Vec::new();
        for ((relation, _), mut hops) in fanouts.iter().zip(hops) {
            if kind == SubgraphKind::Induced {
                let [near, far] = ends_of(relation, sampling).map(|name| &reached[name]);
                hops = vec![self.induce(near, far, relation, sampling)?];
            }
            edges.push(join(&hops, sampling.incoming)?);
        }
        let nodes = reached.into_iter().zip(counts.into_values()).map(|((name, nodes), counts)| {
            let [ids, seeds] = nodes.finish(is_disjoint)?;
            Ok((name.into(), SampledNodes { ids, seeds, counts }))
        });
        Ok(Subgraph { nodes: nodes.collect::<Result<_>>()?, edges })
    }

    /// All of a relation's edges between nodes that have been reached.
    fn induce(
        &self,
        near: &Reached,
        far: &Reached,
        relation: &Relation,
        sampling: Sampling,
    ) -> Result<Hop> {
        let relation = Relation { weight: None, ..relation.clone() };
        let mut found = self.sample_relation(near.ids(), &[], None, &relation, sampling)?;
        let mut kept = 0;
        let mut start = 0;
        for input in 0..near.ids().len() {
            let end = found.offsets[input + 1] as usize;
            for at in std::mem::replace(&mut start, end)..end {
                let Some(position) = far.find(found.ids[at]) else { continue };
                found.ids[kept] = position as i64;
                for column in
                    [&mut found.edge_ids, &mut found.times].into_iter().filter(|it| !it.is_empty())
                {
                    column[kept] = column[at];
                }
                if !found.weights.is_empty() {
                    found.weights[kept] = found.weights[at];
                }
                kept += 1;
            }
            found.offsets[input + 1] = kept as i64;
        }
        [&mut found.ids, &mut found.edge_ids, &mut found.times]
            .into_iter()
            .for_each(|it| it.truncate(kept));
        found.weights.truncate(kept);
        Ok(Hop { frontier: 0..near.ids().len(), found })
    }
}

/// The type that is sampled from, and the one that is found.
fn ends_of(relation: &Relation, sampling: Sampling) -> [&str; 2] {
    let EdgeType { source, target, .. } = &relation.edge_type;
    if sampling.incoming { [target, source] } else { [source, target] }
}

fn join(hops: &[Hop], incoming: bool) -> Result<SampledEdges> {
    let counts = Vec::from_iter(hops.iter().map(|hop| hop.found.ids.len()));
    let mut index = Buffer::dirty(2 * counts.iter().sum::<usize>())?;
    let mut rest = &mut index[..];
    for is_near in [!incoming, incoming] {
        for hop in hops {
            let entries = rest.split_off_mut(..hop.found.ids.len()).expect("they were counted");
            if is_near {
                hop.fill_near_ends(entries);
            } else {
                entries.copy_from_slice(&hop.found.ids);
            }
        }
    }
    Ok(SampledEdges {
        index,
        weights: column(hops, 1.0, |found| &found.weights)?,
        ids: column(hops, 0, |found| &found.edge_ids)?,
        times: column(hops, 0, |found| &found.times)?,
        counts,
    })
}

/// One column of all hops, unless none has it.
fn column<T: Pod>(
    hops: &[Hop],
    absent: T,
    of: impl Fn(&Neighbors) -> &Vec<T>,
) -> Result<Buffer<T>> {
    if hops.iter().all(|hop| of(&hop.found).is_empty()) {
        return Ok(Buffer::default());
    }
    let mut entries = Buffer::dirty(hops.iter().map(|hop| hop.found.ids.len()).sum())?;
    let mut rest = &mut entries[..];
    for Hop { found, .. } in hops {
        let own = rest.split_off_mut(..found.ids.len()).expect("they were counted");
        match &of(found)[..] {
            [] => own.fill(absent),
            given => own.copy_from_slice(given),
        }
    }
    Ok(entries)
}
