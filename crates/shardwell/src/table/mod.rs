//! Sparse and dense tables: from a caller's ids and values to each server's requests, and back.

mod chunks;
mod dense;
mod distinct;
mod items;
mod kernels;
mod metadata;
mod pull;
mod push;
mod send;
mod sparse;

pub use dense::DenseTable;
pub use distinct::Distinct;
pub use items::Items;
pub use kernels::Bags;
pub(crate) use metadata::TableMetadata;
pub use pull::{Missing, Pull, Reading};
pub(crate) use push::{Prepared, WriteOp};
pub use push::{Push, Writing};
pub use sparse::SparseTable;
