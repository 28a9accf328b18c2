//! Lists edges, all of them or those with certain ids.

use shardwell_model::SLOTS;
use shardwell_wire::graph::gather::MOST_SET_WORDS;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::list_edges::Among;
use shardwell_wire::messages::graph_read::{ListEdges, Op};

use super::Graph;
use super::read::Query;
use crate::{EdgeType, Error, ErrorKind, Result, Schema, memory};

/// Some edges of one type.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EdgeList {
    /// The nodes that they leave.
    pub sources: Vec<i64>,
    /// The nodes that they lead to.
    pub targets: Vec<i64>,
    /// Empty if all are 1.
    pub weights: Vec<f32>,
    /// Empty if the type keeps none.
    pub ids: Vec<i64>,
    /// Empty if the type has none.
    pub times: Vec<i64>,
}

impl Graph {
    /// One of so many parts of a type's edges. The parts are about equal up to 1,024 of them.
    pub fn edges(&self, edge_type: &EdgeType, part: usize, parts: usize) -> Result<EdgeList> {
        if part >= parts {
            return Err(Error::invalid(format!("there is no part {part} of {parts}")));
        }
        let slots = (0..SLOTS).filter(|slot| slot % parts == part);
        self.list_edges(edge_type, ListEdges::default(), &[], slots)
    }

    fn list_edges(
        &self,
        edge_type: &EdgeType,
        which: ListEdges,
        set: &[i64],
        slots: impl Iterator<Item = usize>,
    ) -> Result<EdgeList> {
        let query = Query {
            set: set.into(),
            ..Query::new(ListKey::edges(edge_type, false), Op::ListEdges(which))
        };
        let (found, _) = self.gather(query, slots.map(|slot| [0, slot as i64]).collect())?;
        let [ids, times, sources] = found.columns;
        Ok(EdgeList { sources, targets: found.items, weights: found.weights, ids, times })
    }

    /// It passes over all of the type's edges.
    pub(super) fn ids_of_edges(
        &self,
        edge_type: &EdgeType,
        which: ListEdges,
        set: &[i64],
    ) -> Result<Vec<i64>> {
        Ok(self.list_edges(edge_type, which, set, 0..SLOTS)?.ids)
    }

    /// Whether an edge has each id. It passes over all of the type's edges.
    pub fn has_edges(&self, ids: &[i64], edge_type: &EdgeType) -> Result<Vec<bool>> {
        let which = ListEdges { among: Among::Ids.into(), before: None };
        let mut answers = memory::with_capacity(ids.len())?;
        for ids in ids.chunks(MOST_SET_WORDS) {
            let mut found = self.ids_of_edges(edge_type, which, ids)?;
            found.sort_unstable();
            answers.extend(ids.iter().map(|id| found.binary_search(id).is_ok()));
        }
        Ok(answers)
    }

    pub(super) fn check_edges_exist(
        &self,
        ids: &[i64],
        edge_type: &EdgeType,
        schema: &Schema,
    ) -> Result<()> {
        let mut doubtful = memory::copied(ids)?;
        // An edge that has a feature exists, which spares most calls the pass over all edges.
        for feature in schema.edge_features(edge_type) {
            let mut present = self.present(feature.key(), &doubtful)?.into_iter();
            doubtful.retain(|_| present.next() != Some(true));
        }
        match self.has_edges(&doubtful, edge_type)?.iter().position(|&exists| !exists) {
            Some(at) => {
                let why = format!("no edge of {edge_type} has the id {}", doubtful[at]);
                Err(Error::new(ErrorKind::NotFound, why))
            }
            None => Ok(()),
        }
    }
}
