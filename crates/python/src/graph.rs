//! The calls that concern one graph. Features' types cross as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use shardwell::internal::{collect, copied};
use shardwell::{Column, EdgeFiles, EdgeType, Neighbors, NodeFiles, Sampling, Walking};

use crate::arrays::{Ids, Rows, Values, collect_array};
use crate::checkpoints::bar;
use crate::cluster::Cluster;
use crate::errors::{detached, exception, invalid};

type Array<'py, T = i64> = Bound<'py, PyArray1<T>>;
type Triple = (String, String, String);
/// Incoming, weighted, replace, the seed and via.
type PySampling = (bool, bool, bool, Option<u64>, Option<usize>);
type PySubgraph<'py> = (BTreeMap<String, Array<'py>>, Vec<(Array<'py>, Rows<'py>)>);

#[derive(FromPyObject)]
enum PyColumn {
    Position(usize),
    Name(String),
}

fn typed((source, relation, target): Triple) -> EdgeType {
    EdgeType { source, relation, target }
}

fn sampling(given: PySampling) -> Sampling {
    let mut it = Sampling::default();
    (it.incoming, it.weighted, it.replace, it.seed, it.via) = given;
    it
}

fn ragged(py: Python<'_>, it: Neighbors) -> (Array<'_>, Array<'_>, Rows<'_>) {
    (
        PyArray1::from_vec(py, it.offsets),
        PyArray1::from_vec(py, it.ids),
        PyArray1::from_vec(py, it.weights),
    )
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Graph(shardwell::Graph);

#[pymethods]
impl Graph {
    /// Without `in_edges`, it is one that another process opened.
    #[new]
    fn new(cluster: &Bound<'_, Cluster>, name: &str, in_edges: Option<bool>) -> PyResult<Self> {
        let py = cluster.py();
        let cluster = &cluster.get().0;
        let Some(in_edges) = in_edges else {
            return Ok(Self(shardwell::Graph::resume(cluster, name)));
        };
        detached(py, || cluster.graph(name, in_edges)).map(Self)
    }

    fn schema(&self, py: Python<'_>) -> PyResult<String> {
        serde_json::to_string(&detached(py, || self.0.schema())?).map_err(invalid)
    }

    /// The switches are reverse, undirected and whether to hash.
    fn load_edges(
        &self,
        py: Python<'_>,
        paths: Vec<PathBuf>,
        edge_type: Triple,
        columns: Vec<PyColumn>,
        switches: [bool; 3],
    ) -> PyResult<u64> {
        detached(py, || {
            let bar = bar("loading");
            let mut options = EdgeFiles::default();
            options.progress = Some(&bar);
            [options.reverse, options.undirected, options.hash_ids] = switches;
            options.columns.extend(columns.into_iter().map(|column| match column {
                PyColumn::Position(at) => Column::Position(at),
                PyColumn::Name(name) => Column::Name(name),
            }));
            self.0.load_edges(&paths, &typed(edge_type), options)
        })
    }

    fn load_nodes(
        &self,
        py: Python<'_>,
        paths: Vec<PathBuf>,
        node_type: &str,
        features: &str,
        hash_ids: bool,
    ) -> PyResult<u64> {
        let features = serde_json::from_str(features).map_err(invalid)?;
        detached(py, || {
            let bar = bar("loading");
            let mut options = NodeFiles::default();
            options.progress = Some(&bar);
            options.features = features;
            options.hash_ids = hash_ids;
            self.0.load_nodes(&paths, node_type, options)
        })
    }

    fn add_edges(
        &self,
        ends: (Ids<'_>, Ids<'_>),
        weights: Option<Values<'_>>,
        edge_type: Triple,
        undirected: bool,
    ) -> PyResult<()> {
        let sources = ends.0.as_slice()?;
        let targets = ends.1.as_slice()?;
        let weights = weights.as_ref().map(|it| it.as_slice()).transpose()?;
        detached(ends.0.py(), || {
            self.0.add_edges(sources, targets, weights, &typed(edge_type), undirected)
        })
    }

    fn remove_edges(
        &self,
        ends: (Ids<'_>, Ids<'_>),
        edge_type: Triple,
        undirected: bool,
    ) -> PyResult<()> {
        let sources = ends.0.as_slice()?;
        let targets = ends.1.as_slice()?;
        detached(ends.0.py(), || {
            self.0.remove_edges(sources, targets, &typed(edge_type), undirected)
        })
    }

    fn add_nodes(&self, py: Python<'_>, ids: Ids<'_>, node_type: &str) -> PyResult<u64> {
        let ids = ids.as_slice()?;
        detached(py, || self.0.add_nodes(ids, node_type))
    }

    fn remove_nodes(&self, py: Python<'_>, ids: Ids<'_>, node_type: &str) -> PyResult<()> {
        let ids = ids.as_slice()?;
        detached(py, || self.0.remove_nodes(ids, node_type))
    }

    fn clear(
        &self,
        py: Python<'_>,
        node_type: Option<&str>,
        edge_type: Option<Triple>,
    ) -> PyResult<()> {
        detached(py, || self.0.clear(node_type, edge_type.map(typed).as_ref()))
    }

    fn num_nodes(&self, py: Python<'_>, node_type: &str) -> PyResult<u64> {
        detached(py, || self.0.num_nodes(node_type))
    }

    fn num_edges(&self, py: Python<'_>, edge_type: Triple) -> PyResult<u64> {
        detached(py, || self.0.num_edges(&typed(edge_type)))
    }

    fn degree<'py>(
        &self,
        py: Python<'py>,
        ids: Ids<'py>,
        edge_type: Triple,
        incoming: bool,
    ) -> PyResult<Array<'py>> {
        let ids = ids.as_slice()?;
        let degrees = detached(py, || self.0.degree(ids, &typed(edge_type), incoming))?;
        collect_array(py, degrees.into_iter().map(i64::from))
    }

    fn nodes<'py>(
        &self,
        py: Python<'py>,
        node_type: &str,
        start: u64,
        limit: Option<u64>,
        step: u64,
    ) -> PyResult<Array<'py>> {
        Ok(PyArray1::from_vec(py, detached(py, || self.0.nodes(node_type, start, limit, step))?))
    }

    fn sample_nodes<'py>(
        &self,
        py: Python<'py>,
        k: usize,
        node_type: &str,
        replace: bool,
        seed: Option<u64>,
    ) -> PyResult<Array<'py>> {
        Ok(PyArray1::from_vec(
            py,
            detached(py, || self.0.sample_nodes(k, node_type, replace, seed))?,
        ))
    }

    fn sample_neighbors<'py>(
        &self,
        ids: Ids<'py>,
        k: Option<u32>,
        edge_type: Triple,
        how: PySampling,
    ) -> PyResult<(Array<'py>, Array<'py>, Rows<'py>)> {
        let py = ids.py();
        let ids = ids.as_slice()?;
        Ok(ragged(
            py,
            detached(py, || self.0.sample_neighbors(ids, k, &typed(edge_type), sampling(how)))?,
        ))
    }

    /// Each edge type's sources and then its targets are in one array.
    fn sample_subgraph<'py>(
        &self,
        py: Python<'py>,
        seeds: Vec<(String, Ids<'py>)>,
        fanouts: Vec<(Triple, Vec<Option<u32>>)>,
        how: PySampling,
    ) -> PyResult<PySubgraph<'py>> {
        let seeds = seeds
            .iter()
            .map(|(name, ids)| Ok((&**name, ids.as_slice()?)))
            .collect::<PyResult<Vec<_>>>()?;
        let fanouts: Vec<_> =
            fanouts.into_iter().map(|(edge_type, ks)| (typed(edge_type), ks)).collect();
        let found = detached(py, || self.0.sample_subgraph(&seeds, &fanouts, sampling(how)))?;
        let mut edges = Vec::new();
        for ([sources, targets], weights) in found.edge_index.into_iter().zip(found.weights) {
            let ends = collect(sources.into_iter().chain(targets)).map_err(exception)?;
            edges.push((PyArray1::from_vec(py, ends), PyArray1::from_vec(py, weights)));
        }
        let nodes = found.nodes.into_iter().map(|(name, ids)| (name, PyArray1::from_vec(py, ids)));
        Ok((nodes.collect(), edges))
    }

    fn random_walks<'py>(
        &self,
        starts: Ids<'py>,
        length: usize,
        path: Vec<Triple>,
        how: (bool, f64, f64, Option<u64>),
    ) -> PyResult<(Array<'py>, Array<'py>, Rows<'py>)> {
        let py = starts.py();
        let starts = starts.as_slice()?;
        let mut walking = Walking::default();
        (walking.weighted, walking.p, walking.q, walking.seed) = how;
        let path: Vec<_> = path.into_iter().map(typed).collect();
        Ok(ragged(py, detached(py, || self.0.random_walks(starts, length, &path, walking))?))
    }

    /// Each feature's type, its values' lengths, and their bytes.
    fn set_features(
        &self,
        ids: Ids<'_>,
        all: Vec<(String, Ids<'_>, PyReadonlyArray1<'_, u8>)>,
    ) -> PyResult<()> {
        let values = |(feature, lengths, bytes): &(String, Ids<'_>, PyReadonlyArray1<'_, u8>)| {
            let lengths = lengths.as_slice()?.iter();
            let lengths = lengths.map(|&length| Some(length.try_into().unwrap_or(u32::MAX)));
            Ok(shardwell::FeatureValues {
                feature: serde_json::from_str(feature).map_err(invalid)?,
                lengths: collect(lengths).map_err(exception)?,
                bytes: copied(bytes.as_slice()?).map_err(exception)?,
            })
        };
        let all = all.iter().map(values).collect::<PyResult<Vec<_>>>()?;
        let py = ids.py();
        let ids = ids.as_slice()?;
        detached(py, || self.0.set_features(ids, &all))
    }

    /// The same, with a length of -1 for a node without a value.
    fn features<'py>(
        &self,
        names: Vec<String>,
        ids: Ids<'py>,
        node_type: &str,
    ) -> PyResult<Vec<(String, Array<'py>, Array<'py, u8>)>> {
        let py = ids.py();
        let ids = ids.as_slice()?;
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let convert = |values: shardwell::FeatureValues| {
            let feature = serde_json::to_string(&values.feature).map_err(invalid)?;
            let lengths = values.lengths.iter().map(|length| length.map_or(-1, i64::from));
            Ok((feature, collect_array(py, lengths)?, PyArray1::from_vec(py, values.bytes)))
        };
        detached(py, || self.0.features(&names, ids, node_type))?.into_iter().map(convert).collect()
    }
}
