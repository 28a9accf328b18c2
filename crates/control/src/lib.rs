//! Every decision that a guarantee rests on, as state machines with no sockets and no clock. Their
//! inputs are the `handle_*` methods, and the time is an argument.

pub mod cluster;
pub mod job;
pub mod replication;
pub mod txn;
