//! State machines with no sockets and no clock: inputs are `handle_*`, and the time is an argument.

mod coordinator;
mod jobs;
mod leases;
mod log;
mod membership;
mod placement;
mod roles;
mod rounds;
mod sessions;
mod stages;

pub use coordinator::Coordinator;
pub use jobs::{Effect, Jobs, Reply};
pub use log::{Entry, Log, Ticket};
pub use placement::quota_of_server;
pub use roles::Roles;
pub use rounds::{Admission, Instruction, Rounds};
pub use sessions::Sessions;
pub use stages::{Staged, Stages};
