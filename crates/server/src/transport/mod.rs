//! Sockets and frames: listening, dialling other nodes, and sending replies.

pub(crate) mod address;
pub(crate) mod framed;
pub(crate) mod peer;
pub(crate) mod reply;
pub(crate) mod tls;
