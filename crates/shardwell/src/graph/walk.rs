//! Random walks. All of a call's walks take each hop together, in one round trip.

use std::ops::Range;

use shardwell_model::Random;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain};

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
    /// A walk with times goes back in time, and not forward.
    pub backward: bool,
    /// The most time between one edge of such a walk and the next.
    pub window: Option<u64>,
}

impl Default for Walking {
    fn default() -> Self {
        Self { weighted: false, p: 1.0, q: 1.0, seed: None, backward: false, window: None }
    }
}

/// Walk `i` is the ids from `offsets[i]` to `offsets[i + 1]`. It has no weights. If it
/// respects time, `times` has its start's time and then each edge's.
pub type Walks = Neighbors;

impl Graph {
    /// A walk of at most `length` nodes from each start, which it includes. It ends early at a node
    /// with no edge to take. The edge types are followed in turn, over and over.
    ///
    /// With a time for each start, no edge is earlier than the one before it, or than that time.
    pub fn random_walks(
        &self,
        starts: &[i64],
        start_times: Option<&[i64]>,
        length: usize,
        path: &[EdgeType],
        walking: Walking,
    ) -> Result<Walks> {
        let is_biased = check(length, path, walking).map_err(Error::invalid)?;
        if let Some(times) = start_times.filter(|times| times.len() != starts.len()) {
            return Err(Error::invalid(format!(
                "{} times for {} starts",
                times.len(),
                starts.len()
            )));
        }
        let mut random = Random::new(walking.seed.unwrap_or_else(shardwell_model::random_u64), 0);
        // Every visit so far, hop by hop: which walk made it, to which node, and when.
        let mut walks = memory::collect(0..starts.len())?;
        let mut nodes = memory::copied(starts)?;
        let mut times = memory::copied(start_times.unwrap_or_default())?;
        // For each walk that goes on, the node before its last.
        let mut previous = Vec::new();
        let mut last_hop = 0..starts.len();
        for (hop, edge_type) in path.iter().cycle().take(length - 1).enumerate() {
            let here = &nodes[last_hop.clone()];
            let now = start_times.map(|_| &times[last_hop.clone()]);
            let next = if is_biased && hop > 0 {
                self.biased_hop(&previous, (here, now), edge_type, walking, &mut random)?
            } else {
                let sampling = walking.sampling(&mut random);
                let found = self.sample_neighbors(here, now, Some(1), edge_type, sampling)?;
                let first = |at| found.range(at).next().map(|edge| visit(&found, edge));
                memory::collect((0..here.len()).map(first))?
            };
            previous = memory::with_capacity(next.len())?;
            walks.try_reserve(next.len())?;
            nodes.try_reserve(next.len())?;
            times.try_reserve(start_times.map_or(0, |_| next.len()))?;
            for (visit, next) in last_hop.clone().zip(next) {
                if let Some((node, time)) = next {
                    previous.push(nodes[visit]);
                    walks.push(walks[visit]);
                    nodes.push(node);
                    times.extend(start_times.map(|_| time));
                }
            }
            last_hop = last_hop.end..nodes.len();
            if last_hop.is_empty() {
                break;
            }
        }
        sort_by_walk(starts.len(), &walks, &nodes, &times)
    }

    /// Node2vec's next visit for each walk that is `here`, perhaps `now`, and came from `previous`.
    fn biased_hop(
        &self,
        previous: &[i64],
        (here, now): (&[i64], Option<&[i64]>),
        edge_type: &EdgeType,
        walking: Walking,
        random: &mut Random,
    ) -> Result<Vec<Option<(i64, i64)>>> {
        let Walking { weighted, p, q, .. } = walking;
        let largest_bias = p.recip().max(q.recip()).max(1.0);
        let mut next = memory::collect(here.iter().map(|_| None))?;
        let mut undecided = memory::collect(0..here.len())?;
        for k in PROPOSALS {
            let sources = memory::collect(undecided.iter().map(|&walk| here[walk]))?;
            let times = now
                .map(|now| memory::collect(undecided.iter().map(|&walk| now[walk])))
                .transpose()?;
            let sampling = walking.sampling(random);
            let found =
                self.sample_neighbors(&sources, times.as_deref(), k, edge_type, sampling)?;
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
                let op = Op::Plain(Plain::Linked.into());
                self.ask(ListKey::edges(edge_type, false), op, pairs.into_iter())?.counts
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
                    Some(edge) => next[walk] = Some(visit(&found, edge)),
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
        let Self { weighted, backward, window, .. } = self;
        Sampling {
            weighted,
            replace: true,
            seed,
            forward: !backward,
            window,
            ..Sampling::default()
        }
    }
}

/// The node that an edge leads to, and the edge's time.
fn visit(found: &Neighbors, edge: usize) -> (i64, i64) {
    (found.ids[edge], found.times.get(edge).copied().unwrap_or(0))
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
fn sort_by_walk(count: usize, walks: &[usize], nodes: &[i64], times: &[i64]) -> Result<Walks> {
    let mut offsets = memory::zeroed::<i64>(count + 1)?;
    walks.iter().for_each(|&walk| offsets[walk + 1] += 1);
    (0..count).for_each(|walk| offsets[walk + 1] += offsets[walk]);
    let sorted = |entries: &[i64]| {
        let mut cursors = memory::copied(&offsets)?;
        let mut sorted = memory::zeroed(entries.len())?;
        for (&walk, &entry) in walks.iter().zip(entries) {
            sorted[cursors[walk] as usize] = entry;
            cursors[walk] += 1;
        }
        Ok::<_, Error>(sorted)
    };
    Ok(Neighbors { ids: sorted(nodes)?, times: sorted(times)?, offsets, ..Neighbors::default() })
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
