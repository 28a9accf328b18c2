//! Federated learning without any I/O: the rounds' state machine, updates as they travel, and what
//! a strategy makes of them.
//!
//! A **state** is a model's words, followed by each of the strategy's moments for every weight.

mod aggregate;
mod rounds;
mod update;

pub use aggregate::{Aggregator, Worth, begin_state};
pub use rounds::{Admission, Instruction, Rounds};
pub use update::{Format, Source, check_model};
