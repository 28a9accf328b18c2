//! Random walks. All of a call's walks take each step together, in one round trip.

use shardwell_model::Random;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain};

use super::{Graph, Neighbors, Sampling};
use crate::{EdgeType, Error, Result};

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
        let biased = check(length, path, walking).map_err(Error::invalid)?;
        let mut random = Random::new(walking.seed.unwrap_or_else(shardwell_model::random_u64), 0);
        // For each step, the walks that took it and where to.
        let mut steps = vec![((0..starts.len()).collect::<Vec<_>>(), starts.to_vec())];
        let mut before = Vec::new();
        for edge_type in path.iter().cycle().take(length - 1) {
            let (walks, here) = steps.last().expect("there is a start");
            let next = if biased && steps.len() > 1 {
                self.biased_step(&before, here, edge_type, walking, &mut random)?
            } else {
                let sampling = Sampling {
                    weighted: walking.weighted,
                    replace: true,
                    seed: Some(random.bits()),
                    ..Sampling::default()
                };
                let found = self.sample_neighbors(here, Some(1), edge_type, sampling)?;
                (0..here.len()).map(|at| found.ids[found.range(at)].first().copied()).collect()
            };
            let going = || (0..walks.len()).filter(|&at| next[at].is_some());
            before = going().map(|at| here[at]).collect();
            steps.push((
                going().map(|at| walks[at]).collect(),
                next.iter().flatten().copied().collect(),
            ));
            if before.is_empty() {
                break;
            }
        }
        let mut offsets = vec![0; starts.len() + 1];
        steps.iter().flat_map(|(walks, _)| walks).for_each(|&walk| offsets[walk + 1] += 1);
        (0..starts.len()).for_each(|walk| offsets[walk + 1] += offsets[walk]);
        let mut ids = vec![0; offsets[starts.len()] as usize];
        for (step, (walks, nodes)) in steps.iter().enumerate() {
            walks
                .iter()
                .zip(nodes)
                .for_each(|(&walk, &node)| ids[offsets[walk] as usize + step] = node);
        }
        Ok(Neighbors { offsets, ids, weights: Vec::new() })
    }

    fn biased_step(
        &self,
        before: &[i64],
        here: &[i64],
        edge_type: &EdgeType,
        walking: Walking,
        random: &mut Random,
    ) -> Result<Vec<Option<i64>>> {
        let Walking { weighted, p, q, .. } = walking;
        let (mut next, mut open): (_, Vec<_>) = (vec![None; here.len()], (0..here.len()).collect());
        let most = p.recip().max(q.recip()).max(1.0);
        for k in PROPOSALS {
            let sampling = Sampling {
                weighted,
                replace: true,
                seed: Some(random.bits()),
                ..Sampling::default()
            };
            let found = self.sample_neighbors(
                &open.iter().map(|&at| here[at]).collect::<Vec<_>>(),
                k,
                edge_type,
                sampling,
            )?;
            let pairs = open.iter().enumerate().flat_map(|(input, &at)| {
                found.ids[found.range(input)].iter().map(move |&id| [before[at], id])
            });
            let linked = match q == 1.0 {
                true => vec![0; found.ids.len()],
                false => {
                    self.ask(
                        ListKey::edges(edge_type, false),
                        Op::Plain(Plain::Linked.into()),
                        pairs.collect(),
                    )?
                    .counts
                }
            };
            let mut refused = Vec::new();
            for (mut range, at) in open
                .iter()
                .enumerate()
                .map(|(input, &at)| (found.range(input), at))
                .filter(|it| !it.0.is_empty())
            {
                let bias = |edge: usize| match (found.ids[edge] == before[at], linked[edge] != 0) {
                    (true, _) => p.recip(),
                    (_, true) => 1.0,
                    _ => q.recip(),
                };
                let chosen = if k.is_some() {
                    range.find(|&edge| random.unit() * most < bias(edge))
                } else {
                    let share = |edge: usize| {
                        bias(edge)
                            * found
                                .weights
                                .get(edge)
                                .filter(|_| weighted)
                                .map_or(1.0, |&it| f64::from(it))
                    };
                    let (mut point, last) =
                        (random.unit() * range.clone().map(share).sum::<f64>(), range.end - 1);
                    range
                        .find(|&edge| {
                            point -= share(edge);
                            point < 0.0
                        })
                        .or(Some(last))
                };
                next[at] = chosen.map(|edge| found.ids[edge]);
                refused.extend(chosen.is_none().then_some(at));
            }
            open = refused;
            if open.is_empty() {
                break;
            }
        }
        Ok(next)
    }
}

/// Says whether the walk is node2vec's.
fn check(length: usize, path: &[EdgeType], Walking { p, q, .. }: Walking) -> Result<bool, String> {
    if length == 0 || path.is_empty() {
        return Err("a walk needs a length of at least 1, and an edge type".into());
    }
    if ![p, q].iter().all(|it| (1e-100..=1e100).contains(it)) {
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
