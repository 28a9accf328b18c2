//! A graph's types, the records of its edits, and its reads.

mod edit;
pub mod gather;
mod keys;
mod schema;

pub use self::edit::{Bound, COUNTER_SLOT, Edge, Form, ONE, Records};

pub const DEFAULT_NODE_TYPE: &str = "node";
