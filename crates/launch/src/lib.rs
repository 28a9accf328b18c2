//! Starts servers and workers, and sees to it that none outlives its launcher.

mod crew;
mod events;
mod family;
mod local;
mod output;
mod pmix;
mod reach;
mod run;
mod step;
mod worker;

use std::ffi::OsString;
use std::io::Write;
use std::process::Command;

pub use family::is_orphaned;
pub use local::{LocalCluster, LocalOptions};
pub use reach::Reach;
pub use run::{Ending, Plan, guard, supervise};

/// How to start this program again.
#[derive(Clone, Debug)]
pub struct Program {
    /// What stands for `shardwell` on a command line. Never empty.
    pub shardwell: Vec<OsString>,
    /// The interpreter for `.py` workers.
    pub python: OsString,
}

impl Program {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.shardwell[0]);
        command.args(&self.shardwell[1..]);
        command
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// The call was wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<shardwell_server::StartError> for LaunchError {
    fn from(error: shardwell_server::StartError) -> Self {
        match error {
            shardwell_server::StartError::Invalid(why) => Self::Invalid(why),
            error => Self::Failed(error.to_string()),
        }
    }
}

fn announce(server: &shardwell_server::Server) {
    if let Some(url) = server.page() {
        let _ = writeln!(std::io::stderr(), "shardwell: status page at {url}");
    }
}

/// Makes an error of the system say what was being tried.
fn cannot<E: std::fmt::Display>(what: impl std::fmt::Display) -> impl FnOnce(E) -> LaunchError {
    move |error| LaunchError::Failed(format!("cannot {what}: {error}"))
}
