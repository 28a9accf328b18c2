//! Using what was trained.

mod export;
mod search;

pub use export::Export;
pub use search::{Exclude, Metric, Nearest};
