//! A training step's lookups in many tables: their rows, their outputs, and their gradients.
//!
//! It serves `shardwell.torch`, which makes one call here for each pass, however many tables it has.

mod bags;
mod fetch;
mod gradient;
mod pooling;
mod prefetch;
mod trace;

pub use bags::Bags;
pub use fetch::{Fetched, Wanted};
pub use gradient::Gradient;
pub use pooling::Strided;
pub use prefetch::{Ahead, Prefetcher};
pub use trace::Lookup;
