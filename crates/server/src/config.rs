//! What a node is started with.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use shardwell_checkpoint::Access;
use shardwell_model::limits::{IDLE_TIMEOUT, MAX_REPLICAS, MAX_SERVERS};

use crate::memory::{parse_max_disk, parse_max_memory};

/// What a node does.
#[derive(Clone)]
pub enum Role {
    /// Coordinates this many servers, and is one of them.
    First { servers: usize },
    /// Coordinates this many servers, and holds no rows.
    Coordinator { servers: usize },
    /// Serves under the coordinator at this address.
    Join { coordinator: String },
    /// Serves, and coordinates when it is elected. A new cluster waits for this many servers.
    Elected { etcd: EtcdConfig, servers: usize },
}

#[derive(Clone)]
pub struct Config {
    pub role: Role,
    /// `HOST:PORT`. Port 0 picks a free one.
    pub listen: String,
    /// `HOST` or `HOST:PORT`, where others reach the node if not where it listens.
    pub advertise: Option<String>,
    pub token: Option<String>,
    pub storage: Access,
    /// Without it, all that the node holds ends with its process.
    pub data: Option<DataConfig>,
    /// In bytes.
    pub max_memory: Option<u64>,
    /// By default 1, or what the cluster that it joins has.
    pub replicas: Option<u32>,
    /// Servers that share it can fail together. By default it is this running kernel.
    pub machine: Option<String>,
    pub tls: Option<TlsConfig>,
    /// Without `tls`, other machines must use TLS all the same, with a certificate made for this node.
    pub encrypts: bool,
    pub http: Option<HttpConfig>,
    /// A connection without a request for this long is closed.
    pub idle_timeout: Duration,
}

impl Config {
    /// A node on a free port of the loopback interface, for the user who starts it.
    pub fn local(role: Role, token: &str) -> Self {
        Self {
            role,
            listen: "127.0.0.1:0".into(),
            advertise: None,
            token: Some(token.into()),
            storage: Access::Anywhere,
            data: None,
            max_memory: None,
            replicas: None,
            machine: None,
            tls: None,
            encrypts: false,
            http: None,
            idle_timeout: IDLE_TIMEOUT,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Invalid(String),
    #[error("cannot listen on {address}: {source}")]
    Listen { address: String, source: io::Error },
    #[error("{0}")]
    Data(String),
    #[error("cannot start the server's threads: {0}")]
    Threads(String),
}

#[derive(Clone)]
pub struct DataConfig {
    pub folder: PathBuf,
    /// The node's folder is in that one, and is named after its port.
    pub is_by_port: bool,
    /// Whether every write waits until the disk has it.
    pub syncs_always: bool,
    /// The most that the folder may take. By default it leaves a tenth of its disk free.
    pub max_disk: Option<u64>,
    /// Its clients end with it, so no rank of an earlier run is waited for.
    pub is_launched: bool,
}

impl DataConfig {
    /// For a node that a script or a run has started for itself.
    pub fn launched(folder: PathBuf) -> Self {
        Self { folder, is_by_port: false, syncs_always: false, max_disk: None, is_launched: true }
    }
}

#[derive(Clone, Default)]
pub struct EtcdConfig {
    /// Such as `https://a:2379,https://b:2379/prefix`.
    pub url: String,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A user and a password.
    pub login: Option<(String, String)>,
}

#[derive(Clone)]
pub struct HttpConfig {
    /// `HOST:PORT`.
    pub listen: String,
    /// What a visitor must give, unless the port is on loopback and the visitor is this user.
    pub token: Option<String>,
}

#[derive(Clone)]
pub struct TlsConfig {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// What it trusts in other nodes. By default, what is in its own certificate's file.
    pub ca: Option<PathBuf>,
    /// With one, every peer must show a certificate.
    pub client_ca: Option<PathBuf>,
}

impl Config {
    /// Takes the budgets that the environment sets, for a server that has no command line.
    pub fn with_budgets_of_environment(mut self) -> Result<Self, String> {
        let size = |name: &str, parse: fn(&str) -> Result<u64, String>| {
            let text = shardwell_wire::transport::variable(name)?;
            text.map(|text| parse(&text).map_err(|why| format!("{name}: {why}"))).transpose()
        };
        self.max_memory = size("SHARDWELL_MAX_MEMORY", parse_max_memory)?.or(self.max_memory);
        if let Some(data) = &mut self.data {
            data.max_disk = size("SHARDWELL_MAX_DISK", parse_max_disk)?;
        }
        Ok(self)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match &self.role {
            Role::First { servers }
            | Role::Coordinator { servers }
            | Role::Elected { servers, .. } => check_sizes(*servers, self.replicas.unwrap_or(1)),
            Role::Join { coordinator } => shardwell_wire::transport::check_address(coordinator),
        }
    }
}

fn check_sizes(servers: usize, replicas: u32) -> Result<(), String> {
    Err(if !(1..=MAX_SERVERS).contains(&servers) {
        format!("a cluster has 1 to {MAX_SERVERS} servers, not {servers}")
    } else if !(1..=MAX_REPLICAS).contains(&replicas) {
        format!("replicas must be from 1 to {MAX_REPLICAS}, not {replicas}")
    } else if replicas as usize > servers {
        format!("{replicas} replicas need as many servers, not {servers}")
    } else {
        return Ok(());
    })
}
