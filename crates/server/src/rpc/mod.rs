//! From a socket to the part of the node that answers: connections, admission, and dispatch.

pub(crate) mod admission;
pub(crate) mod connection;
pub(crate) mod dispatch;
pub(crate) mod listener;
mod relay;
