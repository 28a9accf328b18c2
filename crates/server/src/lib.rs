//! The sockets, threads and clocks around the store and the state machines.
//!
//! A process that listens is a node. It is a server, a coordinator, or both, on one port.

mod checkpoint;
mod clock;
mod cluster;
mod config;
mod coordinator;
mod data;
mod federated;
mod http;
mod lifecycle;
mod memory;
mod node;
mod observe;
mod rpc;
mod serving;
mod shard;
mod stored_state;
mod sync;
mod transport;

pub use config::{
    Config, DataConfig, EtcdConfig, FollowConfig, HttpConfig, Role, StartError, TlsConfig, Upstream,
};
pub use lifecycle::Phase;
pub use memory::{default_max_memory, parse_max_disk, parse_max_memory};
pub use node::Server;
pub use shard::SPILL_ALL;
pub use shardwell_wal::DataFolder;
pub use transport::address::{bind, check_loopback, of_self};
