//! Streams files and frames to the servers.

use std::fs::Metadata;

use shardwell_ingest::{EdgeFormat, Edges, NodeFormat, Nodes, Values};
use shardwell_wire::messages::edit::Action;

use super::add_edges::check_distinct;
use super::edits::{EdgePlan, Edits};
use super::{FeatureValues, Graph};
use crate::{
    Column, EdgeColumns, EdgeSet, EdgeType, Error, ErrorKind, Feature, Result, Schema, Source,
    memory,
};

/// How to read edges. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct EdgeFiles<'a> {
    /// Swap the ends.
    pub reverse: bool,
    /// Add each edge both ways, and a self-loop once.
    pub undirected: bool,
    /// By default the header or the order says.
    pub columns: EdgeColumns,
    /// Those to read, each with its column. Their edge type is the call's.
    pub features: Vec<(Feature, Column)>,
    /// Read names, through [`hash_id`](crate::hash_id).
    pub hash_ids: bool,
    /// Is told the bytes read and the bytes in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// How to read nodes. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct NodeFiles<'a> {
    /// The id's column. By default the header says.
    pub id: Option<Column>,
    /// Those to read, each with its column. Their node type is the call's.
    pub features: Vec<(Feature, Column)>,
    /// Read names, through [`hash_id`](crate::hash_id).
    pub hash_ids: bool,
    /// Is told the bytes read and the bytes in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// What a load has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The edges that it added, the nodes that were new, or the rows that it set.
    pub count: u64,
    /// How it understood the columns, in words.
    pub columns: String,
}

/// A batch of edges, as far as it can be made ready before its turn.
enum Prepared<'a> {
    Edits(u64, Edits<'a>),
    /// They need ids first.
    Edges(Edges),
}

fn typed(feature: &Feature, Values { lengths, bytes }: Values) -> FeatureValues {
    FeatureValues { feature: feature.clone(), lengths, bytes }
}

/// Files have fewer nodes than bytes. Folders, globs and frames are taken to be large.
fn most_nodes(source: &Source<'_>) -> usize {
    let Source::Files(paths) = source else { return usize::MAX };
    let sizes = paths
        .iter()
        .map(|path| Some(path.metadata().ok().filter(Metadata::is_file)?.len() as usize));
    sizes.sum::<Option<usize>>().unwrap_or(usize::MAX)
}

impl Graph {
    /// Adds edges. A load that is refused adds nothing.
    pub fn load_edges(
        &self,
        source: Source<'_>,
        edge_type: &EdgeType,
        options: EdgeFiles<'_>,
    ) -> Result<Loaded> {
        let EdgeFiles { reverse, undirected, columns, mut features, hash_ids, progress } = options;
        for (feature, _) in &mut features {
            feature.node_type.clear();
            feature.edge_type = Some(edge_type.clone());
        }
        let mut given = EdgeSet {
            edge_type: Some(edge_type.clone()),
            undirected,
            has_ids: columns.id.is_some(),
            has_times: columns.time.is_some(),
            ..EdgeSet::default()
        };
        let declared = Vec::from_iter(features.iter().map(|(feature, _)| feature.clone()));
        let format = EdgeFormat { columns, features, names: hash_ids, undirected };
        let mut loaded = Loaded { count: 0, columns: String::new() };
        self.write(|txn| {
            let has_ids = txn.declare_edges(self, given.clone(), declared.clone())?;
            let plan =
                EdgePlan::new(edge_type, Action::Add, undirected, txn.schema, most_nodes(&source))?;
            let routes = txn.routes();
            let prepare = |mut edges: Edges| {
                if reverse {
                    edges.ends.iter_mut().for_each(|ends| ends.reverse());
                }
                let is_weighted = !edges.weights.is_empty();
                if has_ids {
                    return Ok((is_weighted, Prepared::Edges(edges)));
                }
                let mut edits = Edits::new(routes);
                edits.edges(&plan, &edges).map(|count| (is_weighted, Prepared::Edits(count, edits)))
            };
            let mut given_ids = Vec::new();
            loaded.columns =
                shardwell_ingest::read(source, &format, prepare, |prepared, done, total| {
                    progress.inspect(|report| report(done, total));
                    let Some((is_weighted, prepared)) = prepared.transpose()? else {
                        return txn.stage(Edits::new(routes));
                    };
                    given.weighted |= is_weighted;
                    let mut edges = match prepared {
                        Prepared::Edits(count, edits) => {
                            loaded.count += count;
                            return txn.stage(edits);
                        }
                        Prepared::Edges(edges) => edges,
                    };
                    given.dated |= EdgeSet::are_dates(&edges.times);
                    if given.has_ids {
                        memory::append(&mut given_ids, &edges.ids)?;
                        txn.take_ids(self, edge_type, &edges.ids)?;
                    } else {
                        edges.ids = txn.number_edges(edge_type, edges.ends.len())?;
                    }
                    txn.build(|edits| {
                        edits.edges(&plan, &edges).map(|count| loaded.count += count)
                    })?;
                    let mut all = declared.iter().zip(edges.values);
                    all.try_for_each(|(feature, values)| {
                        txn.set_values(&edges.ids, &typed(feature, values))
                    })
                })?;
            check_distinct(given_ids)?;
            txn.declare_edges(self, given, declared).map(drop)
        })?;
        Ok(loaded)
    }

    /// Adds nodes of one type, with some features. A load that is refused adds nothing.
    pub fn load_nodes(
        &self,
        source: Source<'_>,
        node_type: &str,
        options: NodeFiles<'_>,
    ) -> Result<Loaded> {
        let NodeFiles { id, mut features, hash_ids, progress } = options;
        for (feature, _) in &mut features {
            feature.node_type = node_type.into();
            feature.edge_type = None;
        }
        let declared = Vec::from_iter(features.iter().map(|(feature, _)| feature.clone()));
        let features =
            features.into_iter().map(|(feature, column)| (feature, Some(column))).collect();
        let format =
            NodeFormat { node_type: Some(node_type.into()), id, features, names: hash_ids };
        let paths = if let Source::Files(paths) = source { Some(paths) } else { None };
        let mut columns = String::new();
        let count = self.write(|txn| {
            let node_types = vec![node_type.into()];
            txn.declare(
                self,
                Schema { node_types, features: declared.clone(), ..Schema::default() },
            )?;
            let routes = txn.routes();
            // Whether there is any node, and then any value of each feature.
            let mut seen = vec![false; 1 + declared.len()];
            let prepare = |Nodes { ids, values }| {
                let mut edits = Edits::new(routes);
                let mut seen = vec![!ids.is_empty()];
                edits.nodes(node_type, &ids)?;
                for (feature, values) in declared.iter().zip(values) {
                    let values = typed(feature, values);
                    let values = values.by_id(&ids)?;
                    seen.push(!values.is_empty());
                    edits.values(&feature.key(), values)?;
                }
                Ok::<_, Error>((seen, edits))
            };
            columns = shardwell_ingest::read(source, &format, prepare, |prepared, done, total| {
                let (more, edits) =
                    prepared.unwrap_or_else(|| Ok((Vec::new(), Edits::new(routes))))?;
                seen.iter_mut().zip(more).for_each(|(seen, more)| *seen |= more);
                progress.inspect(|report| report(done, total));
                txn.stage(edits)
            })?;
            let (what, paths) = match seen.iter().position(|&seen| !seen).zip(paths) {
                None => return Ok(()),
                Some((0, paths)) => (format!("node of type {node_type:?}"), paths),
                Some((at, paths)) => {
                    (format!("feature {:?} for type {node_type:?}", declared[at - 1].name), paths)
                }
            };
            Err(Error::new(ErrorKind::NotFound, format!("there is no {what} in {paths:?}")))
        })?;
        Ok(Loaded { count, columns })
    }
}
