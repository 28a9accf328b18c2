//! What `shardwell run` was asked to do, and how to start this program again.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::reach::Reach;

/// What to run.
pub struct Plan {
    pub servers: Option<u32>,
    pub workers: Option<u32>,
    pub replicas: Option<u32>,
    /// Where the servers keep their data for a later run.
    pub data: Option<PathBuf>,
    /// How often each worker may be restarted.
    pub restarts: u32,
    pub host_pmix: bool,
    pub reach: Reach,
    /// Whether the servers insist on TLS with other machines.
    pub encrypts: bool,
    pub http: Option<shardwell_server::HttpConfig>,
    /// How long workers have between being asked to end and being killed.
    pub grace: Duration,
    /// How long a launcher's tasks wait for one another.
    pub start_timeout: Option<Duration>,
    /// The shared folder for their rendezvous, where there is no PMIx.
    pub meet_in: PathBuf,
    /// A `.py` script or a program, and its arguments.
    pub command: Vec<OsString>,
}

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
