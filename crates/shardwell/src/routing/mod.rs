//! Which node holds what, and calls that find their node while that changes.

mod client;
mod router;
mod scatter;
mod topology;

pub(crate) use client::Client;
pub(crate) use scatter::{Request, Scatter, Split};
pub(crate) use topology::{Routes, Topology, endpoints};
