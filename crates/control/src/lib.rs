//! State machines with no sockets and no clock: inputs are `handle_*`, and the time is an argument.

mod coordinator;
mod placement;
mod sessions;

pub use coordinator::Coordinator;
pub use placement::{quota_of_server, slots_of_server};
pub use sessions::Sessions;
