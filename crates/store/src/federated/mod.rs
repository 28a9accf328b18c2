//! The arithmetic of federated rounds: updates as they travel, and what a strategy makes of them.
//!
//! A **state** is a model's words, followed by each of the strategy's moments for every weight.

mod aggregate;
mod update;

pub use aggregate::{Aggregator, Worth, begin_state};
pub use update::{Format, Source, check_model};
