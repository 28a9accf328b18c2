//! The arguments and the results of sampling.

use std::collections::BTreeMap;

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell::internal::copied;
use shardwell::{Attribute, Neighbors, Relation, Sampling, Subgraph};

use super::{Array, Triple, slice, typed};
use crate::arrays::{Ids, Rows, into_array};
use crate::errors::{exception, invalid};

/// Offsets, ids, weights, the edges' ids and their times.
pub(super) type PyNeighbors<'py> = (Array<'py>, Array<'py>, Rows<'py>, Array<'py>, Array<'py>);
/// Each node type's ids, seeds and counts, and each relation's index, weights, ids, times and counts.
pub(super) type PySubgraph<'py> = (
    BTreeMap<String, (Array<'py>, Array<'py>, Vec<usize>)>,
    Vec<(Array<'py>, Rows<'py>, Array<'py>, Array<'py>, Vec<usize>)>,
);

/// Incoming, replace, the seed, via, latest, the window and whether it keeps zeros.
#[derive(FromPyObject)]
pub(super) struct PySampling(bool, bool, Option<u64>, Option<usize>, bool, Option<u64>, bool);

impl From<PySampling> for Sampling {
    fn from(given: PySampling) -> Self {
        let mut it = Self::default();
        PySampling(
            it.incoming,
            it.replace,
            it.seed,
            it.via,
            it.latest,
            it.window,
            it.keeps_zeros,
        ) = given;
        it
    }
}

/// The edge type, its time, its weight, and the ends of the excluded edges in pairs. A time or a
/// weight is a feature in JSON, or empty for the edges' own.
#[derive(FromPyObject)]
pub(super) struct PyRelation<'py>(Triple, Option<String>, Option<String>, Option<Ids<'py>>);

impl PyRelation<'_> {
    pub(super) fn convert(self) -> PyResult<Relation> {
        let Self(edge_type, time, weight, excluded) = self;
        let attribute = |given: String| match &*given {
            "" => Ok(Attribute::Own),
            feature => serde_json::from_str(feature).map(Attribute::Feature).map_err(invalid),
        };
        let mut relation = Relation::new(typed(edge_type));
        relation.time = time.map(attribute).transpose()?;
        relation.weight = weight.map(attribute).transpose()?;
        relation.excluded =
            copied(slice(&excluded)?.unwrap_or_default().as_chunks().0).map_err(exception)?;
        Ok(relation)
    }
}

pub(super) fn neighbors(py: Python<'_>, found: Neighbors) -> PyNeighbors<'_> {
    let [offsets, ids, edge_ids, times] = [found.offsets, found.ids, found.edge_ids, found.times]
        .map(|it| PyArray1::from_vec(py, it));
    (offsets, ids, PyArray1::from_vec(py, found.weights), edge_ids, times)
}

pub(super) fn subgraph(py: Python<'_>, found: Subgraph) -> PyResult<PySubgraph<'_>> {
    let array = |numbers| into_array(py, numbers);
    let nodes = found
        .nodes
        .into_iter()
        .map(|(name, it)| Ok((name, (array(it.ids)?, array(it.seeds)?, it.counts))));
    let edges = found.edges.into_iter().map(|it| {
        Ok((
            array(it.index)?,
            into_array(py, it.weights)?,
            array(it.ids)?,
            array(it.times)?,
            it.counts,
        ))
    });
    Ok((nodes.collect::<PyResult<_>>()?, edges.collect::<PyResult<_>>()?))
}
