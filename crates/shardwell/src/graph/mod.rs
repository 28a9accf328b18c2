//! The handle to a graph, and its plain reads.

mod add_edges;
mod edits;
mod hop;
mod list_edges;
mod load;
mod notes;
mod reached;
mod read;
mod remove_edges;
mod rows;
mod sample;
mod subgraph;
mod transaction;
mod walk;
mod write;

use shardwell_model::SLOTS;
use shardwell_wire::graph::gather::{ABSENT, Input};
use shardwell_wire::messages::graph_read::{Between, Op, Plain};
use shardwell_wire::messages::{ListKey, Open, TableKind};

pub use self::add_edges::NewEdges;
pub use self::hop::{Attribute, Relation};
pub use self::list_edges::EdgeList;
pub use self::load::{EdgeFiles, Loaded, NodeFiles};
use self::read::Query;
pub use self::sample::{Neighbors, Sampling};
pub use self::subgraph::{SampledEdges, SampledNodes, Seeds, Subgraph, SubgraphKind};
pub use self::walk::{Walking, Walks};
use crate::{Cluster, EdgeType, Error, Feature, Result, Schema, memory};

/// Nodes and edges of any types, with weights, times and features, spread over the servers.
///
/// Ids are any 64 bits, scoped by node type. A write is applied once, and one that is refused
/// changes nothing.
#[derive(Clone, Debug)]
pub struct Graph {
    cluster: Cluster,
    name: String,
}

/// One feature of some nodes or edges.
#[derive(Clone, Debug)]
pub struct FeatureValues {
    /// What the bytes mean. Numbers are little-endian.
    pub feature: Feature,
    /// The bytes of each value, or `None` where there is none.
    pub lengths: Vec<Option<u32>>,
    /// The values, one after another.
    pub bytes: Vec<u8>,
}

impl Cluster {
    /// Creates a graph, or opens it. With `in_edges`, edges are also indexed by their target.
    pub fn graph(&self, name: &str, in_edges: bool) -> Result<Graph> {
        self.open(Open {
            name: name.into(),
            schema: Some(Schema { in_edges, ..Schema::default() }),
            ..Open::default()
        })?;
        Ok(Graph::resume(self, name))
    }
}

/// The inputs of a read that is about whole slots.
fn all_slots() -> impl Iterator<Item = Input> {
    (0..SLOTS as i64).map(|slot| [0, slot])
}

impl Graph {
    #[doc(hidden)]
    pub fn resume(cluster: &Cluster, name: &str) -> Self {
        Self { cluster: cluster.clone(), name: name.into() }
    }

    /// The graph's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its types and features, as they are now.
    pub fn schema(&self) -> Result<Schema> {
        self.describe().map(|(_, schema)| schema)
    }

    /// The number of nodes of a type.
    pub fn num_nodes(&self, node_type: &str) -> Result<u64> {
        Ok(self.count_nodes(node_type, i64::MAX)?.into_iter().map(u64::from).sum())
    }

    /// The number of edges of a type.
    pub fn num_edges(&self, edge_type: &EdgeType) -> Result<u64> {
        let counts = self.ask(
            ListKey::edges(edge_type, false),
            Op::Plain(Plain::Edges.into()),
            all_slots(),
        )?;
        Ok(counts.items.iter().sum::<i64>() as u64)
    }

    /// How many edges leave each node, or with `incoming` end there.
    pub fn degree(&self, ids: &[i64], edge_type: &EdgeType, incoming: bool) -> Result<Vec<u32>> {
        let key = ListKey::edges(edge_type, incoming);
        let inputs = ids.iter().map(|&id| [id, 0]);
        Ok(self.ask(key, Op::Plain(Plain::Degree.into()), inputs)?.counts)
    }

    /// At most `limit` ids in ascending order: every `step`-th, from the one at position `start`.
    pub fn nodes(
        &self,
        node_type: &str,
        start: u64,
        limit: Option<u64>,
        step: u64,
    ) -> Result<Vec<i64>> {
        if step == 0 {
            return Err(Error::invalid("step must be at least 1"));
        }
        let count = self.num_nodes(node_type)?;
        if start >= count || limit == Some(0) {
            return Ok(Vec::new());
        }
        let last = limit
            .map(|limit| start.saturating_add((limit - 1).saturating_mul(step)))
            .filter(|&last| last < count - 1);
        // Every id from the first to the last travels.
        let travelling = last.map_or(count, |last| last + 1) - start;
        memory::check(travelling.saturating_mul(size_of::<i64>() as u64))?;
        let low = if start == 0 { i64::MIN } else { self.nth_node(node_type, start)? };
        let high = last.map_or(Ok(i64::MAX), |last| self.nth_node(node_type, last))?;
        let op = Op::Between(Between { low, high, counted: false });
        let mut ids = self.ask(ListKey::nodes(node_type), op, all_slots())?.items;
        ids.sort_unstable();
        ids.truncate(limit.unwrap_or(u64::MAX).saturating_mul(step) as usize);
        if step == 1 { Ok(ids) } else { memory::collect(ids.into_iter().step_by(step as usize)) }
    }

    /// Whether each id is a node of the type.
    pub fn has_nodes(&self, ids: &[i64], node_type: &str) -> Result<Vec<bool>> {
        self.present(ListKey::nodes(node_type), ids)
    }

    /// Several features of some nodes, in one request to each server.
    pub fn features(
        &self,
        names: &[&str],
        ids: &[i64],
        node_type: &str,
    ) -> Result<Vec<FeatureValues>> {
        self.values(names.iter().map(|name| ListKey::feature(node_type, name)).collect(), ids)
    }

    /// The same of some edges, by their ids.
    pub fn edge_features(
        &self,
        names: &[&str],
        ids: &[i64],
        edge_type: &EdgeType,
    ) -> Result<Vec<FeatureValues>> {
        self.values(names.iter().map(|name| ListKey::edge_feature(edge_type, name)).collect(), ids)
    }

    fn values(&self, lists: Vec<ListKey>, ids: &[i64]) -> Result<Vec<FeatureValues>> {
        let count = lists.len();
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut inputs = memory::with_capacity(count.saturating_mul(ids.len()))?;
        for list in 0..count as i64 {
            inputs.extend(ids.iter().map(|&id| [id, list]));
        }
        let count_bytes = |features: &[Feature]| {
            let fixed = features.iter().filter(|feature| !feature.ragged);
            let bytes_per_id: usize = fixed.filter_map(|feature| feature.item_bytes().ok()).sum();
            Ok((bytes_per_id as u64).saturating_mul(ids.len() as u64))
        };
        let op = Op::Plain(Plain::Value.into());
        let query =
            Query { lists, op, set: Vec::new(), via: None, count_items: Some(&count_bytes) };
        let (mut found, features) = self.gather::<u8, 2>(query, inputs)?;
        if features.len() != count {
            return Err(Error::unexpected("those features"));
        }
        let mut all = Vec::new();
        // From the last, so that the first keeps its bytes uncopied.
        for feature in features.into_iter().rev() {
            let counts = found.counts.drain(found.counts.len() - ids.len()..);
            let lengths = memory::collect(counts.map(|count| (count != ABSENT).then_some(count)))?;
            let length: usize = lengths.iter().flatten().map(|&length| length as usize).sum();
            let start = found.items.len() - length;
            let bytes = if start == 0 {
                std::mem::take(&mut found.items)
            } else {
                memory::copied(&found.items[start..])?
            };
            found.items.truncate(start);
            all.insert(0, FeatureValues { feature, lengths, bytes });
        }
        Ok(all)
    }

    /// The id and the schema of the graph that has this name now.
    fn describe(&self) -> Result<(u64, Schema)> {
        let table = self.cluster.find(&self.name)?;
        match table.kind() {
            TableKind::Graph(schema) => Ok((table.id, schema.clone())),
            _ => Err(Error::invalid(format!("{:?} is no longer a graph", self.name))),
        }
    }

    /// For each slot, its nodes up to an id.
    fn count_nodes(&self, node_type: &str, high: i64) -> Result<Vec<u32>> {
        let op = Op::Between(Between { low: i64::MIN, high, counted: true });
        Ok(self.ask(ListKey::nodes(node_type), op, all_slots())?.counts)
    }

    /// By bisection, so that a page costs the same wherever it is.
    fn nth_node(&self, node_type: &str, position: u64) -> Result<i64> {
        let mut low = i64::MIN;
        let mut high = i64::MAX;
        while low < high {
            let middle = ((i128::from(low) + i128::from(high)) >> 1) as i64;
            let up_to: u64 = self.count_nodes(node_type, middle)?.into_iter().map(u64::from).sum();
            if up_to > position {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Ok(low)
    }
}
