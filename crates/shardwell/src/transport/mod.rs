//! Sockets: requests to many nodes at once, and resends when a connection breaks.
//!
//! A `Session` has a `Connection` to each node. In an exchange, each connection carries a
//! `Pipeline` of `Call`s. Nothing here knows which node holds what.

mod call;
mod connection;
mod credentials;
mod deadline;
mod dial;
mod direct;
mod exchange;
mod session;
mod stream;
mod window;
pub(crate) mod writes;

pub(crate) use call::{Call, Response, Stopwatch};
pub(crate) use credentials::Credentials;
pub(crate) use deadline::{Deadline, FailoverDetector, TICK};
pub(crate) use dial::Endpoint;
pub(crate) use exchange::{Pipeline, Purpose};
pub(crate) use session::Session;
