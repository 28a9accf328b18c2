//! Adds edges, with their ids, times and features.

use shardwell_ingest::Edges;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::edit::Action;

use super::edits::{EdgePlan, MOST_RECORDS};
use super::transaction::Transaction;
use super::{FeatureValues, Graph};
use crate::{EdgeSet, EdgeType, Error, Feature, Result, Schema, memory};

/// Edges to add. Start from [`new`](Self::new).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NewEdges<'a> {
    /// The nodes that they leave.
    pub sources: &'a [i64],
    /// The nodes that they lead to.
    pub targets: &'a [i64],
    /// Finite and not negative. By default 1.
    pub weights: Option<&'a [f32]>,
    /// All of a type's edges have times, or none.
    pub times: Option<&'a [i64]>,
    /// Distinct. If the type keeps ids, they are by default the order of adding.
    pub ids: Option<&'a [i64]>,
    /// Of the call's edge type, with a value for each edge.
    pub features: &'a [FeatureValues],
    /// Add each both ways under one id, and a self-loop once.
    pub undirected: bool,
    /// They take the place of the type's edges.
    pub replace: bool,
}

impl<'a> NewEdges<'a> {
    /// Edges with nothing but their ends.
    pub fn new(sources: &'a [i64], targets: &'a [i64]) -> Self {
        Self { sources, targets, ..Self::default() }
    }

    fn check(&self) -> Result<()> {
        let count = self.sources.len();
        if self.targets.len() != count {
            return Err(Error::invalid(format!(
                "{count} sources for {} targets",
                self.targets.len()
            )));
        }
        let lengths = [
            ("weights", self.weights.map(<[_]>::len)),
            ("times", self.times.map(<[_]>::len)),
            ("edge ids", self.ids.map(<[_]>::len)),
        ];
        if let Some((what, Some(length))) =
            lengths.iter().find(|it| it.1.is_some_and(|it| it != count))
        {
            return Err(Error::invalid(format!("{length} {what} for {count} edges")));
        }
        let weights = self.weights.unwrap_or_default();
        match weights.iter().position(|weight| !(0.0..=f32::MAX).contains(weight)) {
            Some(at) => Err(Error::invalid(format!(
                "the weight of edge {at} is {}, and must be finite and not negative",
                weights[at]
            ))),
            None => check_distinct(memory::copied(self.ids.unwrap_or_default())?),
        }
    }
}

pub(super) fn check_distinct(mut ids: Vec<i64>) -> Result<()> {
    ids.sort_unstable();
    match ids.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::invalid(format!("the edge id {} is given twice", pair[0]))),
        None => Ok(()),
    }
}

impl Transaction<'_> {
    /// Declares edges like `given` with these features. Returns whether their type keeps ids.
    pub(super) fn declare_edges(
        &mut self,
        graph: &Graph,
        mut given: EdgeSet,
        features: Vec<Feature>,
    ) -> Result<bool> {
        let is_replaced = !self.terms.cleared.is_empty();
        let old = given.edge_type.as_ref().and_then(|it| self.schema.edge_set(it));
        given.has_ids |= given.has_times
            || !features.is_empty()
            || old.is_some_and(|old| old.has_ids && !is_replaced);
        let has_ids = given.has_ids;
        self.declare(graph, Schema { edges: vec![given], features, ..Schema::default() })?;
        Ok(has_ids)
    }

    /// Gives new edges the next ids, in order.
    pub(super) fn number_edges(&mut self, edge_type: &EdgeType, count: usize) -> Result<Vec<i64>> {
        let first = self.claim(&ListKey::counter(edge_type), count)?;
        memory::collect(first..first + count as i64)
    }

    /// Takes the caller's ids for new edges, which must not get other edges' features.
    pub(super) fn take_ids(
        &mut self,
        graph: &Graph,
        edge_type: &EdgeType,
        ids: &[i64],
    ) -> Result<()> {
        for feature in
            self.schema.edge_features(edge_type).filter(|_| self.terms.cleared.is_empty())
        {
            if let Some(at) = graph.present(feature.key(), ids)?.iter().position(|&it| it) {
                let id = ids[at];
                return Err(Error::invalid(format!(
                    "an edge of {edge_type} already has the id {id}"
                )));
            }
        }
        let Some(greatest) = ids.iter().max() else { return Ok(()) };
        let counter = ListKey::counter(edge_type);
        self.build(|edits| edits.counter(&counter, Action::Add, greatest.saturating_add(1)))
    }
}

impl Graph {
    /// Adds edges and their ends. Parallel edges are kept.
    ///
    /// A type keeps its edges' ids if its first edges come with ids, times or features.
    pub fn add_edges(&self, edge_type: &EdgeType, edges: NewEdges<'_>) -> Result<()> {
        edges.check()?;
        let NewEdges { sources, targets, weights, times, features, undirected, replace, .. } =
            edges;
        if features.iter().any(|values| values.feature.edge_type.as_ref() != Some(edge_type)) {
            return Err(Error::invalid(format!("the features must be of {edge_type}")));
        }
        let count = sources.len();
        let given = EdgeSet {
            edge_type: Some(edge_type.clone()),
            undirected,
            has_ids: edges.ids.is_some(),
            has_times: times.is_some(),
            weighted: weights.is_some(),
            dated: times.is_some_and(EdgeSet::are_dates),
            blank: count == 0 && edges.ids.is_none() && times.is_none() && features.is_empty(),
        };
        let added = self.write(|txn| {
            if replace {
                txn.clear(Some(ListKey::edges(edge_type, false)))?;
            }
            let declared = features.iter().map(|values| values.feature.clone()).collect();
            let has_ids = txn.declare_edges(self, given, declared)?;
            let numbered;
            let ids = match edges.ids {
                _ if !has_ids => &[],
                None if !replace => {
                    numbered = txn.number_edges(edge_type, count)?;
                    &numbered[..]
                }
                given => {
                    numbered = memory::collect(0..if given.is_some() { 0 } else { count as i64 })?;
                    let ids = given.unwrap_or(&numbered);
                    txn.take_ids(self, edge_type, ids).map(|()| ids)?
                }
            };
            let plan = EdgePlan::new(edge_type, Action::Add, undirected, txn.schema, 2 * count)?;
            for start in (0..count).step_by(MOST_RECORDS) {
                let range = start..count.min(start + MOST_RECORDS);
                let batch = Edges {
                    ends: memory::collect(range.clone().map(|at| [sources[at], targets[at]]))?,
                    weights: memory::copied(weights.map_or(&[], |it| &it[range.clone()]))?,
                    times: memory::copied(times.map_or(&[], |it| &it[range.clone()]))?,
                    ids: memory::copied(ids.get(range).unwrap_or_default())?,
                    values: Vec::new(),
                };
                txn.build(|edits| edits.edges(&plan, &batch).map(drop))?;
            }
            features.iter().try_for_each(|values| txn.set_values(ids, values))
        });
        added.map(drop)
    }
}
