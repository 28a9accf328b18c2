//! A node among the others: its connections to the servers, and a server's to its coordinator.

pub(crate) mod member;
pub(crate) mod peers;
pub(crate) mod restart;
