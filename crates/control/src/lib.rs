//! State machines with no sockets and no clock: inputs are `handle_*`, and the time is an argument.

mod coordinator;
mod jobs;
mod placement;
mod sessions;
mod stages;

pub use coordinator::Coordinator;
pub use jobs::{Effect, Jobs, Reply};
pub use placement::{quota_of_server, slots_of_server};
pub use sessions::Sessions;
pub use stages::Stages;
