//! Federated learning without any I/O: the rounds' state machine, updates as they travel, what a
//! strategy makes of them, secure aggregation, and differential privacy.
//!
//! A client **encodes** its update, the coordinator **accumulates** it, and an attempt is then
//! **concluded**. A **state** is a model's words, followed by each of the strategy's moments for
//! every weight.

mod aggregate;
mod encode;
mod metrics;
mod optimizer;
mod privacy;
mod rounds;
mod rules;
pub mod saved;
mod secure;
mod update;

pub use aggregate::{Aggregator, Worth};
pub use encode::Encoded;
pub use optimizer::begin_state;
pub use rounds::{Admission, Closed, Closing, Instruction, Rounds};
pub use rules::Rules;
pub use secure::Member;
pub use update::{Format, Parts, Source, check_model};
