//! Starts a node on threads of its own, and stops it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use shardwell_checkpoint::Access;
use shardwell_wire::limits::MAX_SERVERS;
use shardwell_wire::messages::{Member, State};
use tokio::runtime::Runtime;

use crate::coordinator::SharedCoordinator;
use crate::memory::{Allowance, default_max_memory};
use crate::node::Node;
use crate::shard::Shard;
use crate::{address, connection, follower, jobs};

/// What a node does.
#[derive(Clone, Debug)]
pub enum Role {
    /// Coordinates this many servers, and is one of them.
    First { servers: usize },
    /// Coordinates this many servers, and holds no rows.
    Coordinator { servers: usize },
    /// Serves under the coordinator at this address.
    Join { coordinator: String },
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
    /// In bytes.
    pub max_memory: Option<u64>,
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
            max_memory: None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Invalid(String),
    #[error("cannot listen on {address}: {source}")]
    Listen { address: String, source: io::Error },
    #[error("cannot start the server's threads: {0}")]
    Threads(String),
}

/// How far a node has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Joining,
    Serving,
    /// A client asked it to stop.
    Stopped,
    Failed(String),
}

/// A running node. Dropping it stops the node, unless this process is only a fork of its maker.
pub struct Server {
    running: Option<(Runtime, Arc<Node>)>,
    address: SocketAddr,
    pid: u32,
}

impl Server {
    /// Returns once the node listens. It joins its cluster in the background.
    pub fn start(config: Config) -> Result<Self, StartError> {
        if let Role::First { servers } | Role::Coordinator { servers } = config.role
            && !(1..=MAX_SERVERS).contains(&servers)
        {
            let why = format!("a cluster has 1 to {MAX_SERVERS} servers, not {servers}");
            return Err(StartError::Invalid(why));
        }
        if let Role::Join { coordinator } = &config.role {
            shardwell_wire::check_address(coordinator).map_err(StartError::Invalid)?;
        }
        let (listener, address) = address::bind(&config.listen, config.token.is_some())?;
        let pid = std::process::id();
        let advertised = address::advertised(address, config.advertise.as_deref())?;
        let member = Member { node_id: shardwell_wire::random_u64(), address: advertised, pid };

        let coordinate = |servers| Some(SharedCoordinator::new(member.clone(), servers));
        let (coordinator, follow) = match config.role.clone() {
            Role::First { servers } => {
                (coordinate(servers), Some(address::of_self(address).to_string()))
            }
            Role::Coordinator { servers } => (coordinate(servers), None),
            Role::Join { coordinator } => (None, Some(coordinator)),
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let allowance = Allowance::new(config.max_memory.unwrap_or_else(default_max_memory));
        let shard =
            follow.is_some().then(|| Shard::new(member.node_id, cores, allowance)).transpose()?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(if shard.is_some() { cores } else { 1 })
            .thread_name("shardwell-io")
            .enable_all()
            .build()
            .map_err(|error| StartError::Threads(error.to_string()))?;

        let node = Arc::new(Node::new(
            member,
            address::of_self(address).to_string(),
            config,
            allowance.requests,
            coordinator,
            shard,
        ));
        runtime.spawn(connection::accept(listener, node.clone()));
        runtime.spawn(jobs::keep_time(node.clone()));
        match follow {
            Some(coordinator) => drop(runtime.spawn(follower::run(node.clone(), coordinator))),
            None => node.enter(Phase::Serving),
        }
        Ok(Self { running: Some((runtime, node)), address, pid })
    }

    /// Where the node listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The cluster as this node knows it.
    pub fn state(&self) -> State {
        self.running().1.state()
    }

    /// The node's phase, once it is other than `known` or `timeout` has passed.
    pub fn wait(&self, known: &Phase, timeout: Duration) -> Phase {
        let (runtime, node) = self.running();
        let mut phase = node.phase.subscribe();
        runtime.block_on(async {
            let _ = tokio::time::timeout(timeout, phase.wait_for(|phase| phase != known)).await;
        });
        phase.borrow().clone()
    }

    fn running(&self) -> &(Runtime, Arc<Node>) {
        self.running.as_ref().expect("taken only when dropped")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        match self.running.take() {
            Some((runtime, node)) if self.pid == std::process::id() => {
                node.tasks.cancel_all();
                runtime.shutdown_timeout(Duration::from_secs(5));
            }
            // A fork has the runtime's memory but none of its threads.
            inherited => std::mem::forget(inherited),
        }
    }
}
