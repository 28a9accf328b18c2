//! The client of Shardwell, a parameter server for embedding tables keyed by any 64-bit id.
//!
//! ```no_run
//! use shardwell::{Adagrad, Cluster, Missing, Options, SparseSettings};
//!
//! # fn main() -> shardwell::Result<()> {
//! let cluster = Cluster::connect("127.0.0.1:7470", Options::from_env())?;
//! let settings = SparseSettings::new(2).with_optimizer(Adagrad { lr: 0.1, ..Adagrad::default() });
//! let table = cluster.sparse_table("users", settings)?;
//! table.push(&[7, -1], &[0.5, 0.5, 1.0, 1.0])?;
//! let row = table.pull(&[7], Missing::Init)?;
//! # Ok(()) }
//! ```
//!
//! Calls block, and no async runtime is involved. Handles are cheap to clone, can be shared
//! between threads, and keep working on both sides of a `fork`.
//!
//! Settings may gain fields, so end a literal with `..Default::default()`. Hidden items, and the
//! `prost` and `serde` implementations other than [`Status`]'s, may change in any release.
#![warn(missing_docs)]

mod admin;
mod checkpoint;
mod cluster;
mod cores;
mod error;
mod exit;
pub mod federated;
mod graph;
#[doc(hidden)]
pub mod internal;
mod job;
mod lookup;
mod memory;
mod options;
mod per_process;
mod routing;
mod serving;
mod table;
mod threads;
mod transport;
mod txn;

pub use shardwell_ingest::{Column, EdgeColumns, Source};
pub use shardwell_memory::Buffer;
pub use shardwell_store::serving::RowFormat;
pub use shardwell_wire::messages::{EdgeSet, EdgeType, Feature, Schema};
pub use shardwell_wire::observe::status::{
    DiskStatus, EvaluationStatus, FederationStatus, FollowerStatus, JobStatus, RoundStatus,
    ServerRole, ServerStatus, Standing, Status, TableStatus, WorkerStatus,
};
pub use shardwell_wire::table::settings::{
    Adagrad, Adam, AdamW, Constant, Dtype, Ftrl, Init, Normal, Optimizer, RowwiseAdagrad, Sgd,
    SparseSettings, Uniform,
};

pub use crate::admin::{Profile, TokenOptions};
pub use crate::checkpoint::{Checkpoint, RestoreOptions, SaveOptions};
pub use crate::cluster::Cluster;
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::graph::{
    Attribute, EdgeFiles, EdgeList, FeatureValues, Graph, Loaded, Neighbors, NewEdges, NodeFiles,
    Relation, SampledEdges, SampledNodes, Sampling, Seeds, Subgraph, SubgraphKind, Walking, Walks,
};
pub use crate::job::{Job, JobOptions, Mode, OnLost, Step};
pub use crate::options::Options;
pub use crate::serving::{Exclude, Export, Metric, Nearest};
pub use crate::table::{DenseTable, Items, Missing, Pull, Push, SparseTable, VectorFiles};

/// The id of a name: XXH3-64 of its UTF-8 bytes, with seed 0.
///
/// ```
/// assert_eq!(shardwell::hash_id(""), 0x2d06_8005_38d3_94c2);
/// ```
pub fn hash_id(name: &str) -> i64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as i64
}
