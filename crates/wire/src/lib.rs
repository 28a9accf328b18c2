//! What both ends of a connection must agree on: frames, messages, and what makes them valid.

#[cfg(target_endian = "big")]
compile_error!("arrays travel as little-endian bytes, without conversion");

pub mod class;
pub mod federated;
pub mod graph;
pub mod messages;
pub mod observe;
mod precision;
pub mod serving;
pub mod table;
pub mod transport;

// The generated messages look for it here.
use self::table::settings;
