//! Federated learning: a driver runs the rounds of a [`Federation`], and each [`Client`] trains on
//! data that never leaves it.
//!
//! ```no_run
//! use shardwell::federated::{FederationOptions, Numbers, Random, Tensor};
//!
//! # fn main() -> shardwell::Result<()> {
//! let cluster = shardwell::Cluster::connect("127.0.0.1:7470", shardwell::Options::from_env())?;
//! let initial = [Tensor { name: "w", shape: &[2], numbers: Numbers::Weights(&[0.0, 0.0]) }];
//! let federation = cluster.federation("words", &initial, &FederationOptions::new(10, 2))?;
//! let token = federation.enroll("phone")?;
//! while let Some(round) = federation.next_round(&mut Random { seed: 0 })? {
//!     println!("{:?}", round.metrics);
//! }
//! # Ok(()) }
//! ```

mod channel;
mod client;
mod custom;
mod download;
mod driver;
mod masking;
mod model;
mod oort;
mod options;
mod rounds;
mod selector;
mod task;

pub use self::client::Client;
pub use self::custom::{Update, Updates};
pub use self::driver::{Federation, Release, Spending};
pub use self::model::{Model, Numbers, SavedModel, Tensor};
pub use self::oort::Oort;
pub use self::options::{BuiltIn, FederationOptions, Privacy, Strategy, Upload};
pub use self::rounds::{Briefing, EvaluationOptions, Round, Score, Step};
pub use self::selector::{Instruction, Offer, Random, Selector};
pub use self::task::Task;

/// A report or a config.
pub type Values = serde_json::Map<String, serde_json::Value>;

fn to_text(values: &Values) -> String {
    serde_json::to_string(values).expect("plain data")
}

fn from_text(text: &str) -> crate::Result<Values> {
    serde_json::from_str(if text.is_empty() { "{}" } else { text })
        .map_err(|_| crate::Error::invalid("a config is not a JSON object"))
}
