//! Sparse and dense tables: from a caller's ids and values to each server's requests, and back.

mod chunks;
mod dense;
mod distinct;
mod follow_up;
mod items;
mod kernels;
mod load;
mod metadata;
mod pull;
mod push;
mod send;
mod sparse;

pub use self::load::VectorFiles;
pub use dense::DenseTable;
pub use distinct::Distinct;
pub(crate) use distinct::PADDING;
pub(crate) use follow_up::FollowUp;
pub use items::Items;
pub(crate) use metadata::TableMetadata;
pub(crate) use pull::{Cursors, Read, Reading, read_rows};
pub use pull::{Missing, Pull};
pub(crate) use push::{OwnedWrite, WriteOp};
pub use push::{Push, Writing};
pub use sparse::SparseTable;
