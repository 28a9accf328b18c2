//! Removes edges. Their features are kept by id, on other servers, so the ids are read first.

use std::collections::HashSet;

use shardwell_ingest::Edges;
use shardwell_wire::graph::gather::MOST_SET_WORDS;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::graph_read::ListEdges;
use shardwell_wire::messages::graph_read::list_edges::Among;

use super::edits::{EdgePlan, MOST_RECORDS};
use super::transaction::Transaction;
use super::{Graph, Sampling};
use crate::{EdgeSet, EdgeType, Error, Result, Schema, memory};

impl Transaction<'_> {
    /// Removes the features of some edges. `ids` is called only if their type has any.
    pub(super) fn erase_features(
        &mut self,
        edge_type: &EdgeType,
        ids: impl FnOnce() -> Result<Vec<i64>>,
    ) -> Result<()> {
        let mut features = self.schema.edge_features(edge_type).peekable();
        let ids = if features.peek().is_some() { ids()? } else { Vec::new() };
        for feature in features {
            for ids in ids.chunks(MOST_RECORDS) {
                self.build(|edits| edits.ids(&feature.key(), Action::Erase, ids))?;
            }
        }
        Ok(())
    }

    /// Has every server remove edges in both of their lists.
    fn remove_everywhere(
        &mut self,
        edge_type: &EdgeType,
        action: Action,
        words: &[i64],
    ) -> Result<()> {
        for incoming in [false, true].into_iter().take(1 + usize::from(self.schema.in_edges)) {
            let key = ListKey::edges(edge_type, incoming);
            for words in words.chunks(MOST_RECORDS) {
                self.build(|edits| edits.broadcast(Some(key.clone()), action, words))?;
            }
        }
        Ok(())
    }
}

impl Graph {
    /// Removes every edge from each source to its target. The nodes stay.
    pub fn remove_edges(
        &self,
        sources: &[i64],
        targets: &[i64],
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
        let ends = memory::collect(
            sources.iter().zip(targets).map(|(&source, &target)| [source, target]),
        )?;
        let removed = self.write(|txn| {
            txn.schema.resolve(&self.name, &ListKey::edges(edge_type, false))?;
            let edges = vec![EdgeSet { undirected, ..EdgeSet::blank(edge_type) }];
            txn.declare(self, Schema { edges, ..Schema::default() })?;
            txn.erase_features(edge_type, || self.ids_between(&ends, edge_type, undirected))?;
            let plan = EdgePlan::new(edge_type, Action::Remove, undirected, txn.schema, 0)?;
            ends.chunks(MOST_RECORDS).try_for_each(|ends| {
                let batch = Edges { ends: memory::copied(ends)?, ..Edges::default() };
                txn.build(|edits| edits.edges(&plan, &batch).map(drop))
            })
        });
        removed.map(drop)
    }

    /// Removes the edges that have these ids. It passes over all of the type's edges, so remove many
    /// at a time.
    pub fn remove_edges_by_id(&self, ids: &[i64], edge_type: &EdgeType) -> Result<()> {
        let removed = self.write(|txn| {
            self.check_column(txn.schema, edge_type, "ids", |edges| edges.has_ids)?;
            txn.erase_features(edge_type, || memory::copied(ids))?;
            txn.remove_everywhere(edge_type, Action::RemoveIds, ids)
        });
        removed.map(drop)
    }

    /// Removes the edges of an earlier time.
    pub fn remove_edges_before(&self, time: i64, edge_type: &EdgeType) -> Result<()> {
        let removed = self.write(|txn| {
            self.check_column(txn.schema, edge_type, "times", |edges| edges.has_times)?;
            let early = ListEdges { before: Some(time), ..ListEdges::default() };
            txn.erase_features(edge_type, || self.ids_of_edges(edge_type, early, &[]))?;
            txn.remove_everywhere(edge_type, Action::Expire, &[time])
        });
        removed.map(drop)
    }

    fn check_column(
        &self,
        schema: &Schema,
        edge_type: &EdgeType,
        column: &str,
        has_it: impl Fn(&EdgeSet) -> bool,
    ) -> Result<()> {
        schema.resolve(&self.name, &ListKey::edges(edge_type, false))?;
        if schema.edge_set(edge_type).is_none_or(|edges| edges.blank || has_it(edges)) {
            Ok(())
        } else {
            Err(Error::invalid(format!("the edges of {edge_type} have no {column}")))
        }
    }

    /// The ids that no edge has once those between these ends are gone.
    fn ids_between(
        &self,
        ends: &[[i64; 2]],
        edge_type: &EdgeType,
        undirected: bool,
    ) -> Result<Vec<i64>> {
        let mut removed = HashSet::<[i64; 2]>::new();
        removed.try_reserve(2 * ends.len())?;
        removed.extend(ends);
        removed
            .extend(ends.iter().filter(|_| undirected).map(|&[source, target]| [target, source]));
        // An edge that was added as undirected shares its id with its reverse.
        let ends_to_read = 1 + usize::from(edge_type.source == edge_type.target);
        let mut nodes = memory::with_capacity(2 * ends.len())?;
        nodes.extend(ends.iter().flat_map(|ends| &ends[..ends_to_read]));
        nodes.sort_unstable();
        nodes.dedup();
        let found = self.sample_neighbors(&nodes, None, None, edge_type, Sampling::default())?;
        let mut gone = Vec::new();
        let mut kept = HashSet::new();
        for (input, &source) in nodes.iter().enumerate() {
            for (&target, &id) in found.ids[found.range(input)]
                .iter()
                .zip(found.edge_ids.get(found.range(input)).unwrap_or_default())
            {
                if removed.contains(&[source, target]) {
                    memory::append(&mut gone, &[id])?;
                } else if removed.contains(&[target, source]) {
                    kept.try_reserve(1)?;
                    kept.insert(id);
                }
            }
        }
        gone.retain(|id| !kept.contains(id));
        Ok(gone)
    }

    /// The ids of one type's edges from or to some nodes.
    pub(super) fn ids_of_edges_at(
        &self,
        nodes: &[i64],
        node_type: &str,
        edge_type: &EdgeType,
        schema: &Schema,
    ) -> Result<Vec<i64>> {
        let mut ids = Vec::new();
        for (end, incoming) in [(&edge_type.source, false), (&edge_type.target, true)] {
            if end != node_type {
                continue;
            }
            if schema.resolve(&self.name, &ListKey::edges(edge_type, incoming)).is_ok() {
                let sampling = Sampling { incoming, ..Sampling::default() };
                let found = self.sample_neighbors(nodes, None, None, edge_type, sampling)?;
                memory::append(&mut ids, &found.edge_ids)?;
                continue;
            }
            let which = ListEdges { among: Among::FarEnds.into(), before: None };
            for nodes in nodes.chunks(MOST_SET_WORDS) {
                memory::append(&mut ids, &self.ids_of_edges(edge_type, which, nodes)?)?;
            }
        }
        Ok(ids)
    }
}
