//! Federations, their clients and their tasks. Settings and reports cross as JSON.

mod client;
mod driver;
mod model;

pub(crate) use self::client::{FederatedClient, Task};
pub(crate) use self::driver::{Federation, Updates, check_privacy, check_strategy};
pub(crate) use self::model::load_federated_model;
