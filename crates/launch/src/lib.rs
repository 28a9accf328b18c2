//! Starts servers and workers, and sees to it that none outlives its launcher.
//!
//! A *launcher* is `srun`, `mpirun` or Paddle's, and a *task* is one of the processes that it starts.

mod agent;
mod data;
mod error;
mod events;
mod local;
mod output;
mod plan;
mod pmix;
mod process_tree;
mod protocol;
mod reach;
mod run;
mod worker;
mod worker_group;

pub use error::{Ending, LaunchError};
pub use local::{LocalCluster, LocalOptions};
pub use plan::{Plan, Program};
pub use process_tree::is_orphaned;
pub use reach::Reach;
pub use run::{guard, supervise};
