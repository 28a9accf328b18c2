//! What the agents of a launcher's tasks and their leader say to each other.

use prost::Message;

use crate::error::Ending;
use crate::worker::WorkerEnv;

/// An agent's first message to the leader.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Registration {
    #[prost(uint32, tag = "1")]
    pub(crate) rank: u32,
    #[prost(string, tag = "2")]
    pub(crate) host: String,
    #[prost(string, tag = "3")]
    pub(crate) loopback_id: String,
    /// The address that the user chose for this machine, if any.
    #[prost(string, optional, tag = "4")]
    pub(crate) advertised: Option<String>,
    #[prost(uint32, tag = "5")]
    pub(crate) free_port: u32,
    #[prost(bool, tag = "6")]
    pub(crate) has_command: bool,
    #[prost(uint32, optional, tag = "7")]
    pub(crate) servers: Option<u32>,
    #[prost(uint32, optional, tag = "8")]
    pub(crate) workers: Option<u32>,
    /// Why the task cannot take part in the run.
    #[prost(message, optional, tag = "9")]
    pub(crate) failure: Option<Ending>,
    #[prost(uint32, optional, tag = "10")]
    pub(crate) replicas: Option<u32>,
    #[prost(uint32, tag = "11")]
    pub(crate) pid: u32,
}

/// An agent's later messages to the leader.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Report {
    /// How the task's server or worker ended. `None` means that the agent got a signal.
    #[prost(message, optional, tag = "1")]
    pub(crate) ending: Option<Ending>,
}

/// The role that the leader gives a task.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Assignment {
    /// The worker's rank. A server has none.
    #[prost(uint32, optional, tag = "1")]
    pub(crate) rank: Option<u32>,
    #[prost(uint32, tag = "2")]
    pub(crate) local_rank: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) local_servers: u32,
    /// Where the others reach this task's machine.
    #[prost(string, tag = "4")]
    pub(crate) ip: String,
    #[prost(message, required, tag = "5")]
    pub(crate) env: WorkerEnv,
    #[prost(uint32, tag = "6")]
    pub(crate) replicas: u32,
    /// Among the servers. It names the data folder, so it must not depend on the number of workers.
    #[prost(uint32, tag = "40")]
    pub(crate) server_number: u32,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Instruction {
    #[prost(message, tag = "1")]
    Begin(Assignment),
    /// The workers are to end, while the servers stay.
    #[prost(bool, tag = "2")]
    WindDown(bool),
    #[prost(message, tag = "3")]
    Exit(Ending),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Envelope {
    #[prost(oneof = "Instruction", tags = "1, 2, 3")]
    pub(crate) instruction: Option<Instruction>,
}
