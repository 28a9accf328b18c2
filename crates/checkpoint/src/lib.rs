//! Checkpoints: their format (docs/checkpoint-format.md), where they are kept, and the tools that
//! need no cluster. Every call blocks.

mod bar;
mod catalog;
mod chain;
mod data;
mod draft;
mod export;
mod location;
mod manifest;
mod meter;
mod names;
pub mod paddle;
mod storage;

pub use bar::Bar;
pub use catalog::{find, list, numbers, prune};
pub use chain::{Chain, Sink, verify};
pub use data::{TableWriter, record_bytes};
pub use draft::Draft;
pub use export::export;
pub use location::{Access, Location};
pub use manifest::{Manifest, Share, TableEntry};
pub use meter::Meter;
pub use names::Stamp;
pub use storage::Storage;

/// Errors are of the type that servers send to clients, since most of them end up there.
pub type Result<T> = std::result::Result<T, shardwell_model::Error>;
