//! From a socket to the part of the node that answers: connections, admission, and dispatch.

pub(crate) mod admission;
mod connection;
pub(crate) mod direct;
pub(crate) mod dispatch;
pub(crate) mod listener;
mod relay;
pub(crate) mod request;
pub(crate) mod window;
