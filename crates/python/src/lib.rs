//! `shardwell._native`. Arrays cross flat and already checked; shapes and names are Python's job.

mod arrays;
mod checkpoints;
mod cluster;
mod dense;
mod distinct;
mod errors;
mod exit;
mod federated;
mod graph;
mod job;
mod lookup;
mod processes;
mod progress;
mod pushes;
mod serving;
mod sources;
mod table;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoints::{checkpoints, read_extra, restore, save};
    #[pymodule_export]
    use crate::cluster::{Cluster, Profile, find_token};
    #[pymodule_export]
    use crate::dense::{Dense, checksums};
    #[pymodule_export]
    use crate::distinct::Distinct;
    #[pymodule_export]
    use crate::exit::{conclude, settle, settle_after_shutdown};
    #[pymodule_export]
    use crate::federated::{
        FederatedClient, Federation, Task, Updates, check_privacy, check_strategy,
        load_federated_model,
    };
    #[pymodule_export]
    use crate::graph::Graph;
    #[pymodule_export]
    use crate::job::{Job, Step};
    #[pymodule_export]
    use crate::lookup::{
        Ahead, Batch, Pending, Plan, Prefetcher, Rules, Snapshot, Trace, are_same, discard, pool,
    };
    #[pymodule_export]
    use crate::processes::{LocalCluster, PrivateServer, main};
    #[pymodule_export]
    use crate::serving::{Export, nearest, write_export};
    #[pymodule_export]
    use crate::table::{Items, Table, check_init, check_optimizer, hash_ids};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_DIM: u32 = shardwell_model::limits::MAX_DIM;
    #[pymodule_export]
    const MAX_IDS_PER_CALL: usize = shardwell_model::limits::MAX_IDS_PER_CALL;
    #[pymodule_export]
    const MAX_SEARCH_K: usize = shardwell_model::limits::MAX_SEARCH_K;
    #[pymodule_export]
    const MAX_SERVERS: usize = shardwell_model::limits::MAX_SERVERS;
    #[pymodule_export]
    const MAX_REPLICAS: u32 = shardwell_model::limits::MAX_REPLICAS;
}
