//! One hop along one type of edges. The servers draw by an edge's own time and weight. A time or a
//! weight that is a feature lies on other servers, so then all edges come here to be drawn from.

use std::collections::HashMap;

use bytemuck::cast_slice;
use shardwell_model::limits::MAX_DRAWS;
use shardwell_model::random_u64;
use shardwell_store::Chooser;
use shardwell_wire::graph::gather::{MOST_SET_WORDS, Ragged};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Sample, Temporal};

use super::read::Query;
use super::{Graph, Neighbors, Sampling};
use crate::{EdgeType, Error, Feature, Result, memory};

/// Where an edge's time or weight is.
#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    /// It is the one that the edge was added with.
    Own,
    /// It is a feature of the edge, or of the node that a sample finds at its other end. An edge
    /// without a value is never drawn.
    Feature(Feature),
}

/// A type of edges, and how to draw from it. Start from [`new`](Self::new).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Relation {
    /// The edges.
    pub edge_type: EdgeType,
    /// Draw only edges whose time is at most the one that is sampled for.
    pub time: Option<Attribute>,
    /// Draw in proportion to this.
    pub weight: Option<Attribute>,
    /// The sources and targets of edges that are never drawn.
    pub excluded: Vec<[i64; 2]>,
}

impl Relation {
    /// Draws uniformly from all edges of a type.
    pub fn new(edge_type: EdgeType) -> Self {
        Self { edge_type, time: None, weight: None, excluded: Vec::new() }
    }
}

impl Graph {
    /// As [`sample_neighbors`](Self::sample_neighbors). If the relation has a time, `times` has one
    /// for each id.
    pub fn sample_relation(
        &self,
        ids: &[i64],
        times: &[i64],
        k: Option<u32>,
        relation: &Relation,
        sampling: Sampling,
    ) -> Result<Neighbors> {
        let Sampling { incoming, replace, latest, window, forward, keeps_zeros, .. } = sampling;
        if relation.time.is_some() && times.len() != ids.len() {
            return Err(Error::invalid(format!("{} times for {} nodes", times.len(), ids.len())));
        }
        let sample = Sample {
            k,
            weighted: relation.weight.is_some(),
            replace,
            seed: sampling.seed.unwrap_or_else(random_u64),
            labelled: true,
            temporal: relation.time.as_ref().map(|_| Temporal { latest, window, forward }),
            keeps_zeros,
        };
        let near_and_far = |&[source, target]: &[i64; 2]| {
            if incoming { [target, source] } else { [source, target] }
        };
        let mut excluded = memory::collect(relation.excluded.iter().map(near_and_far))?;
        excluded.sort_unstable();
        let is_feature = |it: &Option<Attribute>| matches!(it, Some(Attribute::Feature(_)));
        if is_feature(&relation.time)
            || is_feature(&relation.weight)
            || 2 * excluded.len() > MOST_SET_WORDS
        {
            return self.draw_here(ids, times, sample, relation, &excluded, sampling);
        }
        let edge_type = &relation.edge_type;
        let count_neighbors = |_: &[_]| {
            let drawn = |degree: u32| match k {
                Some(k) if replace && degree > 0 => k,
                Some(k) => k.min(degree),
                None => degree,
            };
            Ok(self.degree(ids, edge_type, incoming)?.into_iter().map(drawn).map(u64::from).sum())
        };
        let mut query = Query::new(ListKey::edges(edge_type, incoming), Op::Sample(sample));
        query.set = excluded.into_flattened();
        query.via = sampling.via;
        let inputs = ids.iter().zip(0..);
        let (found, _) = if sample.temporal.is_some() {
            let inputs = inputs.zip(times).map(|((&id, position), &time)| [id, position, time]);
            self.gather(query, memory::collect(inputs)?)?
        } else {
            query.count_items = Some(&count_neighbors);
            self.gather(query, memory::collect(inputs.map(|(&id, position)| [id, position]))?)?
        };
        Neighbors::new(found)
    }

    fn draw_here(
        &self,
        ids: &[i64],
        times: &[i64],
        sample: Sample,
        relation: &Relation,
        excluded: &[[i64; 2]],
        sampling: Sampling,
    ) -> Result<Neighbors> {
        if sample.replace && sample.k.is_some_and(|k| k > MAX_DRAWS) {
            return Err(Error::invalid(format!("k is at most {MAX_DRAWS} with replacement")));
        }
        let mut nodes = memory::copied(ids)?;
        nodes.sort_unstable();
        nodes.dedup();
        let whole =
            Sampling { incoming: sampling.incoming, via: sampling.via, ..Sampling::default() };
        let all = self.sample_neighbors(&nodes, None, None, &relation.edge_type, whole)?;
        let edge_times = self.times_of(&all, relation)?;
        let edge_weights = self.weights_of(&all, relation)?;

        // For each node, the edges that may be drawn, in the order of time.
        let mut candidates = HashMap::new();
        candidates.try_reserve(nodes.len())?;
        for (input, &node) in nodes.iter().enumerate() {
            let is_allowed = |&at: &usize| {
                edge_times[at].is_some()
                    && edge_weights[at].is_some()
                    && excluded.binary_search(&[node, all.ids[at]]).is_err()
            };
            let mut edges = memory::collect(all.range(input).filter(is_allowed))?;
            edges.sort_unstable_by_key(|&at| (edge_times[at], at));
            let times = memory::collect(edges.iter().filter_map(|&at| edge_times[at]))?;
            let weights = memory::collect(edges.iter().filter_map(|&at| edge_weights[at]))?;
            candidates.insert(node, (edges, times, weights));
        }

        let mut chooser = Chooser::default();
        let mut counts = memory::with_capacity(ids.len())?;
        let mut drawn = Vec::new();
        for (position, id) in ids.iter().enumerate() {
            let (edges, own_times, weights) = &candidates[id];
            let (low, high) = sample.temporal.map_or((0, 0), |it| it.bounds(times[position]));
            let range = own_times.partition_point(|&time| time < low)
                ..own_times.partition_point(|&time| time <= high);
            let picks =
                chooser.choose(sample, position as i64, range.len(), &weights[range.clone()]);
            counts.push(picks.len() as u32);
            drawn.try_reserve(picks.len())?;
            drawn.extend(picks.iter().map(|&pick| edges[range.start + pick as usize]));
        }
        let column = |entries: &[i64]| {
            memory::collect(drawn.iter().filter_map(|&at| entries.get(at).copied()))
        };
        Neighbors::new(Ragged {
            counts,
            items: column(&all.ids)?,
            weights: memory::collect(drawn.iter().filter_map(|&at| all.weights.get(at).copied()))?,
            columns: [column(&all.edge_ids)?, column(&all.times)?, Vec::new()],
        })
    }

    /// For each edge, what `convert` makes of its value of a feature.
    fn values_of<T>(
        &self,
        edges: &Neighbors,
        feature: &Feature,
        convert: impl Fn(&[u8]) -> T,
    ) -> Result<Vec<Option<T>>> {
        let ids = if feature.edge_type.is_some() { &edges.edge_ids } else { &edges.ids };
        let rows = self.feature_rows(std::slice::from_ref(feature), ids)?.remove(0);
        let width = feature.item_bytes().map_err(Error::invalid)?;
        let value = |at: usize| {
            (rows.present.get(at) == Some(&1)).then(|| convert(&rows.bytes[at * width..][..width]))
        };
        memory::collect((0..edges.ids.len()).map(value))
    }

    fn times_of(&self, edges: &Neighbors, relation: &Relation) -> Result<Vec<Option<i64>>> {
        match &relation.time {
            None => memory::collect(edges.ids.iter().map(|_| Some(0))),
            Some(Attribute::Own) if edges.times.len() == edges.ids.len() => {
                memory::collect(edges.times.iter().copied().map(Some))
            }
            Some(Attribute::Own) => {
                Err(Error::invalid(format!("the edges of {} have no times", relation.edge_type)))
            }
            Some(Attribute::Feature(feature)) if is_one(feature, &["int64"]) => {
                self.values_of(edges, feature, |bytes| cast_slice(bytes)[0])
            }
            Some(Attribute::Feature(Feature { name, .. })) => {
                Err(Error::invalid(format!("to be a time, feature {name:?} must hold one int64")))
            }
        }
    }

    fn weights_of(&self, edges: &Neighbors, relation: &Relation) -> Result<Vec<Option<f32>>> {
        let Some(Attribute::Feature(feature)) = &relation.weight else {
            let own = |at| Some(edges.weights.get(at).copied().unwrap_or(1.0));
            return memory::collect((0..edges.ids.len()).map(own));
        };
        let name = &feature.name;
        if !is_one(feature, &["float32", "float64", "int32", "int64"]) {
            let why = format!(
                "to be a weight, feature {name:?} must hold one float32, float64, int32 or int64"
            );
            return Err(Error::invalid(why));
        }
        let weights = self.values_of(edges, feature, |bytes| match &*feature.dtype {
            "float32" => cast_slice::<_, f32>(bytes)[0],
            "float64" => cast_slice::<_, f64>(bytes)[0] as f32,
            "int32" => cast_slice::<_, i32>(bytes)[0] as f32,
            _ => cast_slice::<_, i64>(bytes)[0] as f32,
        })?;
        match weights.iter().flatten().find(|&weight| !(0.0..=f32::MAX).contains(weight)) {
            Some(weight) => Err(Error::invalid(format!(
                "feature {name:?} has {weight}, and a weight must be finite and not negative"
            ))),
            None => Ok(weights),
        }
    }
}

fn is_one(feature: &Feature, dtypes: &[&str]) -> bool {
    !feature.ragged
        && feature.shape.iter().all(|&axis| axis == 1)
        && dtypes.contains(&&*feature.dtype)
}
