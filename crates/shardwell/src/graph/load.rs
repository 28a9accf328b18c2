//! Streams files to the servers.

use std::fs::Metadata;
use std::path::PathBuf;

use shardwell_ingest::{EdgeFormat, Edges, NodeFormat, Nodes};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::edit::Action;

use super::Graph;
use super::edits::{EdgePlan, Edits, SeenNodes};
use super::write::with_edges;
use crate::{Column, EdgeType, Error, ErrorKind, Feature, Result, Schema};

/// How to read edge files. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct EdgeFiles<'a> {
    /// Swap the ends.
    pub reverse: bool,
    /// Add each edge both ways, and a self-loop once.
    pub undirected: bool,
    /// The source, the target and perhaps the weight. By default the header or the order says.
    pub columns: Vec<Column>,
    /// Read names, through [`hash_id`](crate::hash_id).
    pub hash_ids: bool,
    /// Is told the bytes read and the bytes in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// How to read node files. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct NodeFiles<'a> {
    /// Those to read. Their node type is the call's.
    pub features: Vec<Feature>,
    /// Read names, through [`hash_id`](crate::hash_id).
    pub hash_ids: bool,
    /// Is told the bytes read and the bytes in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

impl Graph {
    /// Adds the edges in files, folders or globs of text, gzip or Parquet, and gives their number.
    /// A load that is refused adds nothing.
    pub fn load_edges(
        &self,
        paths: &[PathBuf],
        edge_type: &EdgeType,
        options: EdgeFiles<'_>,
    ) -> Result<u64> {
        let EdgeFiles { reverse, undirected, columns, hash_ids, progress } = options;
        if !matches!(columns.len(), 0 | 2 | 3) {
            return Err(Error::invalid(
                "columns are the source, the target and perhaps the weight",
            ));
        }
        let format = EdgeFormat { columns, names: hash_ids };
        // A file has fewer nodes than bytes. Folders and globs are taken to be large.
        let file_bytes = |path: &PathBuf| {
            let metadata = path.metadata().ok().filter(Metadata::is_file)?;
            Some(metadata.len() as usize)
        };
        let most_nodes = paths.iter().map(file_bytes).sum::<Option<usize>>().unwrap_or(usize::MAX);
        let has_two_types = edge_type.source != edge_type.target;
        let sources = SeenNodes::new(most_nodes)?;
        let targets = SeenNodes::new(if has_two_types { most_nodes } else { 0 })?;
        let seen = [&sources, if has_two_types { &targets } else { &sources }];
        let mut edges = 0;
        self.write(with_edges(edge_type, undirected), |txn| {
            let in_edges = txn.schema.in_edges;
            let plan = EdgePlan { edge_type, action: Action::Add, undirected, in_edges };
            let routes = txn.routes();
            let prepare = |Edges { mut ends, weights }| {
                if reverse {
                    ends.iter_mut().for_each(|ends| ends.reverse());
                }
                let mut edits = Edits::new(routes);
                edits.edges(&plan, ends, weights, seen).map(|count| (count, edits))
            };
            shardwell_ingest::read(paths, &format, prepare, |prepared, done, total| {
                let (count, edits) = prepared.unwrap_or_else(|| Ok((0, Edits::new(routes))))?;
                edges += count;
                progress.inspect(|report| report(done, total));
                txn.stage(edits)
            })
        })?;
        Ok(edges)
    }

    /// Adds the nodes of one type in files, with some features, and gives the number that were new.
    pub fn load_nodes(
        &self,
        paths: &[PathBuf],
        node_type: &str,
        options: NodeFiles<'_>,
    ) -> Result<u64> {
        let NodeFiles { mut features, hash_ids, progress } = options;
        features.iter_mut().for_each(|feature| feature.node_type = node_type.into());
        let types = Schema {
            node_types: vec![node_type.into()],
            features: features.clone(),
            ..Schema::default()
        };
        let format = NodeFormat { node_type: node_type.into(), features, names: hash_ids };
        self.write(types, |txn| {
            let routes = txn.routes();
            // Whether the files have any node, and then any value of each feature.
            let mut seen = vec![false; 1 + format.features.len()];
            let prepare = |Nodes { ids, values }| {
                let mut edits = Edits::new(routes);
                let mut seen = vec![!ids.is_empty()];
                edits.nodes(node_type, &ids)?;
                for (at, feature) in format.features.iter().enumerate() {
                    let values: Vec<_> = values
                        .iter()
                        .filter(|&&(feature, ..)| feature == at)
                        .map(|(_, id, value)| (*id, &value[..]))
                        .collect();
                    seen.push(!values.is_empty());
                    edits.values(&ListKey::feature(node_type, &feature.name), values)?;
                }
                Ok::<_, Error>((seen, edits))
            };
            shardwell_ingest::read(paths, &format, prepare, |prepared, done, total| {
                let (more, edits) =
                    prepared.unwrap_or_else(|| Ok((Vec::new(), Edits::new(routes))))?;
                seen.iter_mut().zip(more).for_each(|(seen, more)| *seen |= more);
                progress.inspect(|report| report(done, total));
                txn.stage(edits)
            })?;
            let what = match seen.iter().position(|&seen| !seen) {
                None => return Ok(()),
                Some(0) => format!("node of type {node_type:?}"),
                Some(at) => {
                    format!("feature {:?} for type {node_type:?}", format.features[at - 1].name)
                }
            };
            Err(Error::new(ErrorKind::NotFound, format!("there is no {what} in {paths:?}")))
        })
    }
}
