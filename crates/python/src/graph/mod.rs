//! The calls that concern one graph. Features' types cross as JSON.

mod sample;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::internal::{collect, copied};
use shardwell::{
    EdgeFiles, EdgeType, FeatureValues, NewEdges, NodeFiles, Seeds, SubgraphKind, Walking,
};

use self::sample::{PyNeighbors, PyRelation, PySampling, PySubgraph, neighbors, subgraph};
use crate::arrays::{Ids, Rows, Values, collect_array, into_array, to_bytes};
use crate::cluster::Cluster;
use crate::errors::{detached, exception, invalid};
use crate::sources::{PyColumn, PySource, features_of};

type Array<'py, T = i64> = Bound<'py, PyArray1<T>>;
type Triple = (String, String, String);
/// A feature's type, its values' lengths, and their bytes.
type PyValues<'py> = (String, Ids<'py>, PyReadonlyArray1<'py, u8>);
/// Sources, targets, weights, ids and times.
type PyEdges<'py> = (Array<'py>, Array<'py>, Rows<'py>, Array<'py>, Array<'py>);

/// Whose feature it is.
#[derive(FromPyObject)]
enum Owner {
    Nodes(String),
    Edges(Triple),
}

fn typed((source, relation, target): Triple) -> EdgeType {
    EdgeType { source, relation, target }
}

fn slice<'a>(array: &'a Option<Ids<'_>>) -> PyResult<Option<&'a [i64]>> {
    Ok(array.as_ref().map(|array| array.as_slice()).transpose()?)
}

fn values(all: &[PyValues<'_>]) -> PyResult<Vec<FeatureValues>> {
    let convert = |(feature, lengths, bytes): &PyValues<'_>| {
        let lengths = lengths.as_slice()?.iter();
        let lengths = lengths.map(|&length| Some(length.try_into().unwrap_or(u32::MAX)));
        Ok(FeatureValues {
            feature: serde_json::from_str(feature).map_err(invalid)?,
            lengths: collect(lengths).map_err(exception)?,
            bytes: copied(bytes.as_slice()?).map_err(exception)?,
        })
    };
    all.iter().map(convert).collect()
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

    /// The columns are those of the source, the target, the weight, the time and the id. The
    /// switches are reverse, undirected and whether to hash.
    fn load_edges(
        &self,
        py: Python<'_>,
        source: PySource,
        edge_type: Triple,
        columns: [Option<PyColumn>; 5],
        features: Vec<(String, PyColumn)>,
        switches: [bool; 3],
    ) -> PyResult<(u64, String)> {
        let features = features_of(features)?;
        source.load(py, |source, progress| {
            let mut options = EdgeFiles::default();
            options.progress = progress;
            options.features = features;
            [options.reverse, options.undirected, options.hash_ids] = switches;
            let [from, to, weight, time, id] = columns.map(|column| column.map(Into::into));
            options.columns.ends = from.zip(to).map(Into::into);
            options.columns.weight = weight;
            options.columns.time = time;
            options.columns.id = id;
            self.0.load_edges(source, &typed(edge_type), options)
        })
    }

    fn load_nodes(
        &self,
        py: Python<'_>,
        source: PySource,
        node_type: &str,
        id: Option<PyColumn>,
        features: Vec<(String, PyColumn)>,
        hash_ids: bool,
    ) -> PyResult<(u64, String)> {
        let features = features_of(features)?;
        source.load(py, |source, progress| {
            let mut options = NodeFiles::default();
            options.progress = progress;
            options.id = id.map(Into::into);
            options.features = features;
            options.hash_ids = hash_ids;
            self.0.load_nodes(source, node_type, options)
        })
    }

    /// The labels are the times and the ids. The switches are undirected and replace.
    fn add_edges(
        &self,
        ends: (Ids<'_>, Ids<'_>),
        weights: Option<Values<'_>>,
        labels: (Option<Ids<'_>>, Option<Ids<'_>>),
        features: Vec<PyValues<'_>>,
        edge_type: Triple,
        switches: [bool; 2],
    ) -> PyResult<()> {
        let features = values(&features)?;
        let mut edges = NewEdges::new(ends.0.as_slice()?, ends.1.as_slice()?);
        edges.weights = weights.as_ref().map(|it| it.as_slice()).transpose()?;
        edges.times = slice(&labels.0)?;
        edges.ids = slice(&labels.1)?;
        edges.features = &features;
        [edges.undirected, edges.replace] = switches;
        detached(ends.0.py(), || self.0.add_edges(&typed(edge_type), edges))
    }

    fn remove_edges_by_id(&self, py: Python<'_>, ids: Ids<'_>, edge_type: Triple) -> PyResult<()> {
        let ids = ids.as_slice()?;
        detached(py, || self.0.remove_edges_by_id(ids, &typed(edge_type)))
    }

    fn remove_edges_before(&self, py: Python<'_>, time: i64, edge_type: Triple) -> PyResult<()> {
        detached(py, || self.0.remove_edges_before(time, &typed(edge_type)))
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
        drops: bool,
    ) -> PyResult<()> {
        let empty = if drops { shardwell::Graph::drop_types } else { shardwell::Graph::clear };
        detached(py, || empty(&self.0, node_type, edge_type.map(typed).as_ref()))
    }

    fn drop_feature(&self, py: Python<'_>, name: &str, owner: Owner) -> PyResult<()> {
        detached(py, || match owner {
            Owner::Nodes(node_type) => self.0.drop_feature(name, &node_type),
            Owner::Edges(edge_type) => self.0.drop_edge_feature(name, &typed(edge_type)),
        })
    }

    /// Whether each id is that of a node, or of an edge.
    fn contains<'py>(&self, ids: Ids<'py>, owner: Owner) -> PyResult<Array<'py, bool>> {
        let py = ids.py();
        let ids = ids.as_slice()?;
        let found = detached(py, || match owner {
            Owner::Nodes(node_type) => self.0.has_nodes(ids, &node_type),
            Owner::Edges(edge_type) => self.0.has_edges(ids, &typed(edge_type)),
        });
        Ok(PyArray1::from_vec(py, found?))
    }

    fn edges<'py>(
        &self,
        py: Python<'py>,
        edge_type: Triple,
        part: usize,
        parts: usize,
    ) -> PyResult<PyEdges<'py>> {
        let found = detached(py, || self.0.edges(&typed(edge_type), part, parts))?;
        let [sources, targets, ids, times] = [found.sources, found.targets, found.ids, found.times]
            .map(|it| PyArray1::from_vec(py, it));
        Ok((sources, targets, PyArray1::from_vec(py, found.weights), ids, times))
    }

    fn set_note(&self, py: Python<'_>, name: &str, bytes: &[u8]) -> PyResult<()> {
        detached(py, || self.0.set_note(name, bytes))
    }

    fn note<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyBytes>> {
        to_bytes(py, &detached(py, || self.0.note(name))?)
    }

    fn take_ticket(&self, py: Python<'_>, name: &str) -> PyResult<i64> {
        detached(py, || self.0.take_ticket(name))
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
        times: Option<Ids<'py>>,
        k: Option<u32>,
        relation: PyRelation<'py>,
        how: PySampling,
    ) -> PyResult<PyNeighbors<'py>> {
        let py = ids.py();
        let ids = ids.as_slice()?;
        let times = slice(&times)?.unwrap_or_default();
        let relation = relation.convert()?;
        Ok(neighbors(
            py,
            detached(py, || self.0.sample_relation(ids, times, k, &relation, how.into()))?,
        ))
    }

    fn sample_subgraph<'py>(
        &self,
        py: Python<'py>,
        seeds: Vec<(String, Ids<'py>, Option<Ids<'py>>)>,
        fanouts: Vec<(PyRelation<'py>, Vec<Option<u32>>)>,
        kind: &str,
        how: PySampling,
    ) -> PyResult<PySubgraph<'py>> {
        let seeds = seeds.iter().map(|(node_type, ids, times)| {
            Ok(Seeds { node_type, ids: ids.as_slice()?, times: slice(times)?.unwrap_or_default() })
        });
        let seeds = seeds.collect::<PyResult<Vec<_>>>()?;
        let fanouts = fanouts.into_iter().map(|(relation, ks)| Ok((relation.convert()?, ks)));
        let fanouts = fanouts.collect::<PyResult<Vec<_>>>()?;
        let kind = match kind {
            "disjoint" => SubgraphKind::Disjoint,
            "induced" => SubgraphKind::Induced,
            _ => SubgraphKind::Shared,
        };
        subgraph(py, detached(py, || self.0.sample_subgraph(&seeds, &fanouts, kind, how.into()))?)
    }

    /// `how` has weighted, p, q, the seed, backward and the window.
    fn random_walks<'py>(
        &self,
        starts: Ids<'py>,
        times: Option<Ids<'py>>,
        length: usize,
        path: Vec<Triple>,
        how: (bool, f64, f64, Option<u64>, bool, Option<u64>),
    ) -> PyResult<PyNeighbors<'py>> {
        let py = starts.py();
        let starts = starts.as_slice()?;
        let times = slice(&times)?;
        let mut walking = Walking::default();
        (walking.weighted, walking.p, walking.q, walking.seed, walking.backward, walking.window) =
            how;
        let path: Vec<_> = path.into_iter().map(typed).collect();
        Ok(neighbors(
            py,
            detached(py, || self.0.random_walks(starts, times, length, &path, walking))?,
        ))
    }

    fn set_features(&self, ids: Ids<'_>, all: Vec<PyValues<'_>>) -> PyResult<()> {
        let all = values(&all)?;
        let py = ids.py();
        let ids = ids.as_slice()?;
        detached(py, || self.0.set_features(ids, &all))
    }

    /// Each feature's type, its values' lengths with -1 where there is none, and their bytes.
    fn features<'py>(
        &self,
        names: Vec<String>,
        ids: Ids<'py>,
        owner: Owner,
    ) -> PyResult<Vec<(String, Array<'py>, Array<'py, u8>)>> {
        let py = ids.py();
        let ids = ids.as_slice()?;
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let convert = |values: FeatureValues| {
            let feature = serde_json::to_string(&values.feature).map_err(invalid)?;
            let lengths = values.lengths.iter().map(|length| length.map_or(-1, i64::from));
            Ok((feature, collect_array(py, lengths)?, PyArray1::from_vec(py, values.bytes)))
        };
        let found = detached(py, || match owner {
            Owner::Nodes(node_type) => self.0.features(&names, ids, &node_type),
            Owner::Edges(edge_type) => self.0.edge_features(&names, ids, &typed(edge_type)),
        });
        found?.into_iter().map(convert).collect()
    }

    /// For each feature of a list in JSON: its rows' bytes, and whether each id has a value.
    fn feature_rows<'py>(
        &self,
        features: &str,
        ids: Ids<'py>,
    ) -> PyResult<Vec<(Array<'py, u8>, Array<'py, u8>)>> {
        let features: Vec<_> = serde_json::from_str(features).map_err(invalid)?;
        let py = ids.py();
        let ids = ids.as_slice()?;
        let found = detached(py, || self.0.feature_rows(&features, ids))?;
        found
            .into_iter()
            .map(|it| Ok((into_array(py, it.bytes)?, into_array(py, it.present)?)))
            .collect()
    }
}
