//! Random walks. All of a call's walks take each hop together, in one round trip.

use std::ops::Range;

use shardwell_model::Random;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain};

use super::read::Query;
use super::{Graph, Neighbors, Sampling};
use crate::{EdgeType, Error, Result, memory};

/// Node2vec proposes this many neighbours, then this many for walks that refused them all, and then
/// weighs every neighbour, so that no `p` and `q` make it slow without bound.
const PROPOSALS: [Option<u32>; 3] = [Some(4), Some(32), None];

/// How to walk. Start from the default.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Walking {
    /// Take edges in proportion to their weight.
    pub weighted: bool,
    /// Node2vec divides the chance of going back by this.
    pub p: f64,
    /// And by this that of a node to which the one before has no edge.
    pub q: f64,
    /// The same graph, call and seed give the same answer.
    pub seed: Option<u64>,
}

impl Default for Walking {
    fn default() -> Self {
        Self { weighted: false, p: 1.0, q: 1.0, seed: None }
    }
}

/// Walk `i` is the ids from `offsets[i]` to `offsets[i + 1]`. It has no weights.
pub type Walks = Neighbors;

impl Graph {
    /// A walk of at most `length` nodes from each start, which it includes. It ends early at a node
    /// with no edge to take. The edge types are followed in turn, over and over.
    pub fn random_walks(
        &self,
        starts: &[i64],
        length: usize,
        path: &[EdgeType],
        walking: Walking,
    ) -> Result<Walks> {
        let is_biased = check(length, path, walking).map_err(Error::invalid)?;
        let mut random = Random::new(walking.seed.unwrap_or_else(shardwell_model::random_u64), 0);
        // Every visit so far, hop by hop: which walk made it, and to which node.
        let mut walks = memory::collect(0..starts.len())?;
        let mut nodes = memory::copied(starts)?;
        // For each walk that goes on, the node before its last.
        let mut previous = Vec::new();
        let mut last_hop = 0..starts.len();
        for (hop, edge_type) in path.iter().cycle().take(length - 1).enumerate() {
            let here = &nodes[last_hop.clone()];
            let next = if is_biased && hop > 0 {
                self.biased_hop(&previous, here, edge_type, walking, &mut random)?
            } else {
                let sampling = walking.sampling(&mut random);
                let found = self.sample_neighbors(here, Some(1), edge_type, sampling)?;
                let first = |at| found.ids[found.range(at)].first().copied();
                memory::collect((0..here.len()).map(first))?
            };
            previous = memory::with_capacity(next.len())?;
            walks.try_reserve(next.len())?;
            nodes.try_reserve(next.len())?;
            for (visit, next) in last_hop.clone().zip(next) {
                if let Some(next) = next {
                    previous.push(nodes[visit]);
                    walks.push(walks[visit]);
                    nodes.push(next);
                }
            }
            last_hop = last_hop.end..nodes.len();
            if last_hop.is_empty() {
                break;
            }
        }
        sort_by_walk(starts.len(), &walks, &nodes)
    }

    /// Node2vec's next node for each walk that is `here` and came from `previous`.
    fn biased_hop(
        &self,
        previous: &[i64],
        here: &[i64],
        edge_type: &EdgeType,
        walking: Walking,
        random: &mut Random,
    ) -> Result<Vec<Option<i64>>> {
        let Walking { weighted, p, q, .. } = walking;
        let largest_bias = p.recip().max(q.recip()).max(1.0);
        let mut next = memory::collect(here.iter().map(|_| None))?;
        let mut undecided = memory::collect(0..here.len())?;
        for k in PROPOSALS {
            let sources = memory::collect(undecided.iter().map(|&walk| here[walk]))?;
            let found = self.sample_neighbors(&sources, k, edge_type, walking.sampling(random))?;
            // For each proposal, whether the previous node has an edge to it.
            let linked = if q == 1.0 {
                memory::zeroed(found.ids.len())?
            } else {
                let mut pairs = memory::with_capacity(found.ids.len())?;
                for (input, &walk) in undecided.iter().enumerate() {
                    pairs.extend(
                        found.ids[found.range(input)].iter().map(|&id| [previous[walk], id]),
                    );
                }
                let lists = vec![ListKey::edges(edge_type, false)];
                let op = Op::Plain(Plain::Linked.into());
                self.gather::<i64>(Query { lists, op, via: None, count_items: None }, pairs)?
                    .0
                    .counts
            };
            let mut refused = memory::with_capacity(undecided.len())?;
            for (input, &walk) in undecided.iter().enumerate() {
                let mut proposals = found.range(input);
                if proposals.is_empty() {
                    continue;
                }
                let bias = |edge: usize| match (found.ids[edge] == previous[walk], linked[edge]) {
                    (true, _) => p.recip(),
                    (false, 0) => q.recip(),
                    (false, _) => 1.0,
                };
                let chosen = if k.is_some() {
                    proposals.find(|&edge| random.unit() * largest_bias < bias(edge))
                } else {
                    let chance = |edge: usize| match found.weights.get(edge) {
                        Some(&weight) if weighted => bias(edge) * f64::from(weight),
                        _ => bias(edge),
                    };
                    Some(draw(proposals, chance, random))
                };
                match chosen {
                    Some(edge) => next[walk] = Some(found.ids[edge]),
                    None => refused.push(walk),
                }
            }
            undecided = refused;
            if undecided.is_empty() {
                break;
            }
        }
        Ok(next)
    }
}

impl Walking {
    /// How to draw one hop's neighbours.
    fn sampling(self, random: &mut Random) -> Sampling {
        let seed = Some(random.bits());
        Sampling { weighted: self.weighted, replace: true, seed, ..Sampling::default() }
    }
}

/// One of `edges`, of which there must be some, in proportion to its `chance`.
fn draw(mut edges: Range<usize>, chance: impl Fn(usize) -> f64, random: &mut Random) -> usize {
    let last = edges.end - 1;
    let mut point = random.unit() * edges.clone().map(&chance).sum::<f64>();
    let reaches_point = |&edge: &usize| {
        point -= chance(edge);
        point < 0.0
    };
    edges.find(reaches_point).unwrap_or(last)
}

/// A counting sort of visits, which keeps each walk's in their order.
fn sort_by_walk(count: usize, walks: &[usize], nodes: &[i64]) -> Result<Walks> {
    let mut offsets = memory::zeroed::<i64>(count + 1)?;
    walks.iter().for_each(|&walk| offsets[walk + 1] += 1);
    (0..count).for_each(|walk| offsets[walk + 1] += offsets[walk]);
    let mut cursors = memory::copied(&offsets)?;
    let mut ids = memory::zeroed(nodes.len())?;
    for (&walk, &node) in walks.iter().zip(nodes) {
        ids[cursors[walk] as usize] = node;
        cursors[walk] += 1;
    }
    Ok(Neighbors { offsets, ids, weights: Vec::new() })
}

/// Says whether the walk is node2vec's.
fn check(length: usize, path: &[EdgeType], Walking { p, q, .. }: Walking) -> Result<bool, String> {
    if length == 0 || path.is_empty() {
        return Err("a walk needs a length of at least 1, and an edge type".into());
    }
    if ![p, q].iter().all(|bias| (1e-100..=1e100).contains(bias)) {
        return Err(format!("p and q must be above zero, not {p} and {q}"));
    }
    let mut joints = path.iter().zip(path.iter().cycle().skip(1)).take(length.saturating_sub(2));
    if let Some((first, second)) = joints.find(|(first, second)| first.target != second.source) {
        return Err(format!("a walk cannot follow {second} after {first}"));
    }
    match (p, q) != (1.0, 1.0) {
        true if path.len() > 1 => Err("p and q need a single edge type".into()),
        biased => Ok(biased),
    }
}
