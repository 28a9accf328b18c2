//! The sockets, threads and clocks around the store and the state machines.
//!
//! A process that listens is a node. It is a server, a coordinator, or both, on one port.

mod address;
mod checkpoints;
mod clock;
mod connection;
mod coordinator;
mod courier;
mod election;
mod etcd;
mod federations;
mod feeder;
mod framed;
mod handle;
mod http;
mod jobs;
mod member;
mod memory;
mod node;
mod peer;
mod profile;
mod relay;
mod room;
mod shard;
mod tasks;
mod tls;
mod traffic;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::{bind, of_self};
pub use etcd::EtcdConfig;
pub use handle::{Config, Phase, Role, Server, StartError};
pub use http::HttpConfig;
pub use memory::{default_max_memory, parse_max_memory};
pub use tls::TlsConfig;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
