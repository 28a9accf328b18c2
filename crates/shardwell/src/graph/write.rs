//! Changes to a graph. Each is staged on the servers until all of it is there, and then commits.

use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{ListKey, Open, Terms};

use super::edits::MOST_RECORDS;
use super::transaction::Transaction;
use super::{FeatureValues, Graph};
use crate::{EdgeType, Error, Result, Schema, memory};

/// About how much of a feature is turned into edits at a time.
const FEATURE_BYTES_AT_A_TIME: usize = 32 << 20;

impl FeatureValues {
    /// The ids that have a value, each with its bytes.
    pub(super) fn by_id(&self, ids: &[i64]) -> Result<Vec<(i64, &[u8])>> {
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

impl Transaction<'_> {
    /// Says which types and features the write needs, and refuses at once if they cannot be had.
    pub(super) fn declare(&mut self, graph: &Graph, needs: Schema) -> Result<()> {
        self.terms.needs = Some(needs);
        self.schema_after(graph).map(drop)
    }

    fn schema_after(&self, graph: &Graph) -> Result<Schema> {
        let after = self.schema.after(&self.terms);
        after.map_err(|why| Error::invalid(format!("graph {:?}: {why}", graph.name)))
    }

    /// Sets one feature. Nodes that get a value are added.
    pub(super) fn set_values(&mut self, ids: &[i64], given: &FeatureValues) -> Result<()> {
        let values = given.by_id(ids)?;
        let key = given.feature.key();
        let bytes_per_record = given.bytes.len() / values.len().max(1) + 16;
        for values in values.chunks((FEATURE_BYTES_AT_A_TIME / bytes_per_record).max(1)) {
            self.build(|edits| {
                if key.is_node_feature() {
                    edits.nodes(&key.node_type, &memory::collect(values.iter().map(|it| it.0))?)?;
                }
                edits.values(&key, memory::copied(values)?)
            })?;
        }
        Ok(())
    }

    /// Empties all that a list covers, or everything, before the write's other edits are applied.
    pub(super) fn clear(&mut self, list: Option<ListKey>) -> Result<()> {
        self.terms.clears_all |= list.is_none();
        self.terms.cleared.extend(list.clone());
        self.build(|edits| edits.broadcast(list, Action::Clear, &[]))
    }
}

impl Graph {
    /// Adds nodes, and gives the number that were new.
    pub fn add_nodes(&self, ids: &[i64], node_type: &str) -> Result<u64> {
        self.write(|txn| {
            txn.declare(self, Schema { node_types: vec![node_type.into()], ..Schema::default() })?;
            ids.chunks(MOST_RECORDS)
                .try_for_each(|ids| txn.build(|edits| edits.nodes(node_type, ids)))
        })
    }

    /// Removes nodes with their features and their edges, in and out. It passes over all edges that
    /// could end at them, so remove many at a time.
    pub fn remove_nodes(&self, ids: &[i64], node_type: &str) -> Result<()> {
        let removed = self.write(|txn| {
            let key = txn.schema.resolve(&self.name, &ListKey::nodes(node_type))?;
            for edge_type in txn.schema.edges.iter().flat_map(|edges| &edges.edge_type) {
                let schema = txn.schema;
                txn.erase_features(edge_type, || {
                    self.ids_of_edges_at(ids, node_type, edge_type, schema)
                })?;
            }
            ids.chunks(MOST_RECORDS).try_for_each(|ids| {
                txn.build(|edits| edits.broadcast(Some(key.clone()), Action::Remove, ids))
            })
        });
        removed.map(drop)
    }

    /// Removes a type's nodes with their edges, a type's edges, or with neither everything. Their
    /// features go too, and may come again in other shapes. The types stay.
    pub fn clear(&self, node_type: Option<&str>, edge_type: Option<&EdgeType>) -> Result<()> {
        self.empty(lists_of(node_type, edge_type), false)
    }

    /// The same as [`clear`](Self::clear), but the types go too.
    pub fn drop_types(&self, node_type: Option<&str>, edge_type: Option<&EdgeType>) -> Result<()> {
        self.empty(lists_of(node_type, edge_type), true)
    }

    /// Removes a feature of some nodes, with its values.
    pub fn drop_feature(&self, name: &str, node_type: &str) -> Result<()> {
        self.empty(vec![ListKey::feature(node_type, name)], false)
    }

    /// Removes a feature of some edges, with its values.
    pub fn drop_edge_feature(&self, name: &str, edge_type: &EdgeType) -> Result<()> {
        self.empty(vec![ListKey::edge_feature(edge_type, name)], false)
    }

    /// Without lists, everything.
    fn empty(&self, lists: Vec<ListKey>, drops: bool) -> Result<()> {
        let cleared = self.write(|txn| {
            txn.terms.drops = drops;
            if lists.is_empty() {
                return txn.clear(None);
            }
            lists.iter().try_for_each(|key| txn.clear(Some(txn.schema.resolve(&self.name, key)?)))
        });
        cleared.map(drop)
    }

    /// Sets features of nodes, which it adds if need be, or of edges, which must exist. A value that
    /// is `None` is left as it is.
    pub fn set_features(&self, ids: &[i64], all: &[FeatureValues]) -> Result<()> {
        let features = all.iter().map(|values| values.feature.clone()).collect();
        let set = self.write(|txn| {
            txn.declare(self, Schema { features, ..Schema::default() })?;
            let mut types = Vec::from_iter(all.iter().flat_map(|it| &it.feature.edge_type));
            types.dedup();
            types.into_iter().try_for_each(|it| self.check_edges_exist(ids, it, txn.schema))?;
            all.iter().try_for_each(|values| txn.set_values(ids, values))
        });
        set.map(drop)
    }

    /// Stages what `work` sends, and commits. Returns the nodes that were new.
    pub(super) fn write(
        &self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<u64> {
        let client = self.cluster.client();
        let (graph_id, schema) = self.describe()?;
        let routes = client.topology()?.routes.clone();
        client.with_session(|session| {
            let mut txn = Transaction::new(client, session, &routes, graph_id, &schema);
            work(&mut txn)?;
            let is_changed = txn.schema_after(self)? != schema;
            let Terms { clears_all, cleared, needs, .. } = &txn.terms;
            let clears = *clears_all || !cleared.is_empty();
            // New types are stored before any data of theirs is.
            if is_changed && !clears {
                let name = self.name.clone();
                let schema = needs.clone();
                self.cluster.open(Open {
                    name,
                    schema,
                    graph_id: Some(graph_id),
                    ..Open::default()
                })?;
            }
            let added = txn.commit()?;
            if is_changed && clears {
                // It waits until the servers know the schema that the commit has left.
                self.describe().map_err(Error::in_doubt)?;
            }
            Ok(added)
        })
    }
}

fn lists_of(node_type: Option<&str>, edge_type: Option<&EdgeType>) -> Vec<ListKey> {
    let edges = edge_type.map(|edge_type| ListKey::edges(edge_type, false));
    node_type.map(ListKey::nodes).into_iter().chain(edges).collect()
}
