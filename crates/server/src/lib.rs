//! The sockets, threads and clocks around the store and the state machines.
//!
//! A process that listens is a node. It is a server, a coordinator, or both, on one port.

mod address;
mod connection;
mod coordinator;
mod follower;
mod framed;
mod handle;
mod node;
mod shard;

pub use handle::{Config, Phase, Role, Server, StartError};
