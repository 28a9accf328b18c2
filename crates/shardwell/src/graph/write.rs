//! Changes to a graph. Each is staged on the servers until all of it is there, and then commits.

use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{ListKey, Open};

use super::edits::{EdgePlan, MOST_RECORDS, SeenNodes};
use super::transaction::Transaction;
use super::{FeatureValues, Graph};
use crate::{EdgeSet, EdgeType, Error, Result, Schema, memory};

/// About how much of a feature is turned into edits at a time.
const FEATURE_BYTES_AT_A_TIME: usize = 32 << 20;

pub(super) fn with_edges(edge_type: &EdgeType, undirected: bool) -> Schema {
    Schema {
        edges: vec![EdgeSet { edge_type: Some(edge_type.clone()), undirected }],
        ..Schema::default()
    }
}

impl FeatureValues {
    /// The ids that have a value, each with its bytes.
    fn by_id(&self, ids: &[i64]) -> Result<Vec<(i64, &[u8])>> {
        let Self { feature, lengths, bytes } = self;
        let item = feature.item_bytes().map_err(Error::invalid)?;
        let fits = |value: &&[u8]| {
            if feature.ragged { value.len().is_multiple_of(item) } else { value.len() == item }
        };
        let misfit = || {
            let name = &feature.name;
            Error::invalid(format!("the values of feature {name:?} do not fit the ids or its type"))
        };
        let mut rest = &bytes[..];
        let mut values = memory::with_capacity(ids.len())?;
        for (&id, &length) in ids.iter().zip(lengths) {
            if let Some(length) = length {
                values
                    .push((id, rest.split_off(..length as usize).filter(fits).ok_or_else(misfit)?));
            }
        }
        if !rest.is_empty() || ids.len() != lengths.len() {
            return Err(misfit());
        }
        Ok(values)
    }
}

impl Graph {
    /// Adds nodes, and gives the number that were new.
    pub fn add_nodes(&self, ids: &[i64], node_type: &str) -> Result<u64> {
        let types = Schema { node_types: vec![node_type.into()], ..Schema::default() };
        self.write(types, |txn| {
            ids.chunks(MOST_RECORDS)
                .try_for_each(|ids| txn.build(|edits| edits.nodes(node_type, ids)))
        })
    }

    /// Adds edges and their ends. Parallel edges are kept. `undirected` adds each both ways, and a
    /// self-loop once.
    pub fn add_edges(
        &self,
        sources: &[i64],
        targets: &[i64],
        weights: Option<&[f32]>,
        edge_type: &EdgeType,
        undirected: bool,
    ) -> Result<()> {
        let is_weighted = weights.is_some();
        let weights = weights.unwrap_or_default();
        if is_weighted && weights.len() != sources.len() {
            return Err(Error::invalid(format!(
                "{} weights for {} edges",
                weights.len(),
                sources.len()
            )));
        }
        if let Some(at) = weights.iter().position(|weight| !(0.0..=f32::MAX).contains(weight)) {
            return Err(Error::invalid(format!(
                "the weight of edge {at} is {}, and must be finite and not negative",
                weights[at]
            )));
        }
        self.change_edges(Action::Add, [sources, targets], weights, edge_type, undirected)
    }

    /// Removes every edge from each source to its target. The nodes stay.
    pub fn remove_edges(
        &self,
        sources: &[i64],
        targets: &[i64],
        edge_type: &EdgeType,
        undirected: bool,
    ) -> Result<()> {
        self.change_edges(Action::Remove, [sources, targets], &[], edge_type, undirected)
    }

    /// Removes nodes with their features and their edges, in and out. It passes over all edges that
    /// could end at them, so remove many at a time.
    pub fn remove_nodes(&self, ids: &[i64], node_type: &str) -> Result<()> {
        let removed = self.write(Schema::default(), |txn| {
            let key = txn.schema.resolve(&self.name, &ListKey::nodes(node_type))?;
            ids.chunks(MOST_RECORDS).try_for_each(|ids| {
                txn.build(|edits| edits.broadcast(Some(key.clone()), Action::Remove, ids))
            })
        });
        removed.map(drop)
    }

    /// Removes a type's nodes with their edges, a type's edges, or with neither everything.
    pub fn clear(&self, node_type: Option<&str>, edge_type: Option<&EdgeType>) -> Result<()> {
        let cleared = self.write(Schema::default(), |txn| {
            let mut lists = Vec::from_iter(node_type.map(ListKey::nodes));
            lists.extend(edge_type.map(|edge_type| ListKey::edges(edge_type, false)));
            lists.iter().try_for_each(|key| txn.schema.resolve(&self.name, key).map(drop))?;
            lists.extend(edge_type.map(|edge_type| ListKey::edges(edge_type, true)));
            let lists: Vec<_> =
                if lists.is_empty() { vec![None] } else { lists.into_iter().map(Some).collect() };
            txn.build(|edits| {
                lists.into_iter().try_for_each(|list| edits.broadcast(list, Action::Clear, &[]))
            })
        });
        cleared.map(drop)
    }

    /// Sets features of nodes, which it adds if need be. A value that is `None` is left as it is.
    pub fn set_features(&self, ids: &[i64], all: &[FeatureValues]) -> Result<()> {
        let types = Schema {
            features: all.iter().map(|values| values.feature.clone()).collect(),
            ..Schema::default()
        };
        let set = self.write(types, |txn| {
            for given @ FeatureValues { feature, bytes, .. } in all {
                let values = given.by_id(ids)?;
                let key = ListKey::feature(&feature.node_type, &feature.name);
                let bytes_per_record = bytes.len() / values.len().max(1) + 16;
                for values in values.chunks((FEATURE_BYTES_AT_A_TIME / bytes_per_record).max(1)) {
                    let ids = memory::collect(values.iter().map(|&(id, _)| id))?;
                    txn.build(|edits| {
                        edits.nodes(&feature.node_type, &ids)?;
                        edits.values(&key, memory::copied(values)?)
                    })?;
                }
            }
            Ok(())
        });
        set.map(drop)
    }

    fn change_edges(
        &self,
        action: Action,
        [sources, targets]: [&[i64]; 2],
        weights: &[f32],
        edge_type: &EdgeType,
        undirected: bool,
    ) -> Result<()> {
        if sources.len() != targets.len() {
            return Err(Error::invalid(format!(
                "{} sources for {} targets",
                sources.len(),
                targets.len()
            )));
        }
        let changed = self.write(with_edges(edge_type, undirected), |txn| {
            if action == Action::Remove {
                txn.schema.resolve(&self.name, &ListKey::edges(edge_type, false))?;
            }
            let plan = EdgePlan { edge_type, action, undirected, in_edges: txn.schema.in_edges };
            let has_two_types = edge_type.source != edge_type.target;
            let seen_sources = SeenNodes::new(2 * sources.len())?;
            let seen_targets = SeenNodes::new(if has_two_types { sources.len() } else { 0 })?;
            let seen = [&seen_sources, if has_two_types { &seen_targets } else { &seen_sources }];
            (0..sources.len()).step_by(MOST_RECORDS).try_for_each(|start| {
                let range = start..sources.len().min(start + MOST_RECORDS);
                let ends = memory::collect(range.clone().map(|at| [sources[at], targets[at]]))?;
                let weights = memory::copied(weights.get(range).unwrap_or_default())?;
                txn.build(|edits| edits.edges(&plan, ends, weights, seen).map(drop))
            })
        });
        changed.map(drop)
    }

    /// Stages what `work` sends, declares `types`, and commits. Returns the nodes that were new.
    pub(super) fn write(
        &self,
        types: Schema,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<u64> {
        let client = self.cluster.client();
        let (graph_id, schema) = self.describe()?;
        let extended = schema
            .extended(&types)
            .map_err(|why| Error::invalid(format!("graph {:?}: {why}", self.name)))?;
        let routes = client.topology()?.routes.clone();
        client.with_session(|session| {
            let mut txn = Transaction::new(client, session, &routes, graph_id, &schema);
            work(&mut txn)?;
            if extended != schema {
                self.cluster.open(Open {
                    name: self.name.clone(),
                    schema: Some(types),
                    graph_id: Some(graph_id),
                    ..Open::default()
                })?;
            }
            txn.commit()
        })
    }
}
