//! From a caller's ids and values to each server's requests, and back.

mod blocks;
mod distinct;
mod kernels;
mod read;
mod send;
mod write;

pub use distinct::Distinct;
pub use kernels::Bags;
pub use read::Reading;
pub(crate) use read::{contains, pull, pull_remote};
pub(crate) use send::send;
pub use write::Writing;
pub(crate) use write::{Order, Prepared, check, send_checked};
