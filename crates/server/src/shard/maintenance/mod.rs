//! Keeps what a server holds in line with the cluster's state.

pub(crate) mod adopt;
pub(crate) mod sweep;
