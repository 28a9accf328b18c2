//! Checkpoints: their format (docs/checkpoint-format.md), where they are kept, and the tools that
//! need no cluster. Every call blocks.

mod bar;
mod catalog;
mod chain;
mod data;
mod draft;
mod export;
mod health;
mod leftovers;
mod location;
mod manifest;
mod meter;
mod names;
pub mod paddle;
mod prune;
mod retention;
mod storage;

pub use bar::Bar;
pub use catalog::{find, list, numbers};
pub use chain::{Chain, Sink, verify};
pub use data::{FileWriter, TableWriter, record_bytes};
pub use draft::Draft;
pub use export::{Exported, export, export_all};
pub use health::Inspection;
pub use location::{Access, Location};
pub use manifest::{Manifest, Origin, OriginId, Share, TableEntry};
pub use meter::Meter;
pub use names::Stamp;
pub use prune::{Pruned, prune};
pub use shardwell_store::serving::RowFormat;
pub use storage::Storage;

/// Errors are of the type that servers send to clients, since most of them end up there.
pub type Result<T> = std::result::Result<T, shardwell_model::Error>;
