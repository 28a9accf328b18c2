//! Using what was trained.

mod search;

pub use search::{Exclude, Metric, Nearest};
