//! What a node is started with.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use shardwell_checkpoint::Access;
use shardwell_model::limits::{IDLE_TIMEOUT, MAX_REPLICAS, MAX_SERVERS};
use shardwell_store::serving::RowFormat;
use shardwell_wire::messages::Token;
use shardwell_wire::table::settings::check_name;
use shardwell_wire::transport::check_address;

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
    /// Serves a read-only copy of tables that are trained elsewhere.
    Follow(FollowConfig),
}

#[derive(Clone)]
pub struct FollowConfig {
    pub upstream: Upstream,
    /// Empty for all.
    pub tables: Vec<String>,
    /// By default the weights are kept exactly.
    pub dtype: Option<RowFormat>,
    /// The addresses of all the followers that split the rows, or none.
    pub split: Vec<String>,
    /// Where it answers in the Redis protocol.
    pub resp: Option<String>,
}

/// What a follower follows.
#[derive(Clone)]
pub enum Upstream {
    /// Any of these nodes of a cluster, or of other followers.
    Cluster(Vec<String>),
    Checkpoints(String),
}

impl Upstream {
    /// Whatever is not a list of addresses is a place for checkpoints.
    pub fn parse(text: &str) -> Result<Self, String> {
        let addresses: Vec<String> = text.split(',').map(|address| address.trim().into()).collect();
        match addresses.iter().try_for_each(|address| check_address(address)) {
            Ok(()) => Ok(Self::Cluster(addresses)),
            Err(why) if text.is_empty() || text.contains(':') && !text.contains('/') => Err(why),
            Err(_) => match shardwell_checkpoint::Location::parse(text) {
                Ok(_) => Ok(Self::Checkpoints(text.into())),
                Err(error) => Err(error.message),
            },
        }
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster(addresses) => formatter.write_str(&addresses.join(",")),
            Self::Checkpoints(url) => write!(formatter, "{}", url.escape_debug()),
        }
    }
}

impl FollowConfig {
    fn check(&self) -> Result<(), String> {
        self.tables.iter().try_for_each(|name| check_name(name))?;
        self.split.iter().try_for_each(|address| check_address(address))?;
        check_sizes(self.split.len().max(1), 1)?;
        match self.split.iter().enumerate().find(|(at, it)| self.split[..*at].contains(it)) {
            Some((_, address)) => Err(format!("--split lists {address} twice")),
            None => Ok(()),
        }
    }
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
            Role::Follow(follow) => follow.check(),
            _ if self.token.as_deref().and_then(Token::of).is_some() => {
                Err("the token is read-only, so only a follower can be started with it".into())
            }
            Role::First { servers }
            | Role::Coordinator { servers }
            | Role::Elected { servers, .. } => check_sizes(*servers, self.replicas.unwrap_or(1)),
            Role::Join { coordinator } => check_address(coordinator),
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
