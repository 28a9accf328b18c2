//! Starts a node on threads of its own, and stops it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_checkpoint::Access;
use shardwell_control::Coordinator;
use shardwell_model::limits::{
    IDLE_TIMEOUT, MAX_REPLICAS, MAX_SERVERS, MOVE_TIMEOUT, STALL_TIMEOUT,
};
use shardwell_wire::messages::{Member, State};
use tokio::runtime::Runtime;

use crate::coordinator::{SharedCoordinator, govern};
use crate::election::Candidate;
use crate::etcd::{Etcd, EtcdConfig};
use crate::http::{Http, HttpConfig};
use crate::memory::{Allowance, default_max_memory};
use crate::node::Node;
use crate::shard::Shard;
use crate::tls::{Tls, TlsConfig};
use crate::{address, connection, member};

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
    /// In bytes.
    pub max_memory: Option<u64>,
    /// By default 1, or what the cluster that it joins has.
    pub replicas: Option<u32>,
    /// Servers that share it can fail together. By default it is this running kernel.
    pub machine: Option<String>,
    pub tls: Option<TlsConfig>,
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
            max_memory: None,
            replicas: None,
            machine: None,
            tls: None,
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
    page: Option<String>,
    pid: u32,
}

impl Server {
    /// Returns once the node listens. It joins its cluster in the background.
    pub fn start(config: Config) -> Result<Self, StartError> {
        if let Role::First { servers }
        | Role::Coordinator { servers }
        | Role::Elected { servers, .. } = config.role
        {
            check_sizes(servers, config.replicas.unwrap_or(1)).map_err(StartError::Invalid)?;
        }
        if let Role::Join { coordinator } = &config.role {
            shardwell_wire::transport::check_address(coordinator).map_err(StartError::Invalid)?;
        }
        let (listener, address) = address::bind(&config.listen, config.token.is_some())?;
        let pid = std::process::id();
        let advertised = address::advertised(address, config.advertise.as_deref())?;
        let machine = config.machine.clone().unwrap_or_else(this_machine);
        let node_id = shardwell_model::random_u64().max(1);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let member = Member {
            node_id,
            address: advertised,
            pid,
            machine,
            cores: cores as u32,
            ..Member::default()
        };
        let (role, given) = (config.role.clone(), config.replicas);
        let etcd = match &role {
            Role::Elected { etcd, .. } => Some(Etcd::new(etcd).map_err(StartError::Invalid)?),
            _ => None,
        };
        let entrances = if let Role::Join { coordinator } = &role {
            std::slice::from_ref(coordinator)
        } else {
            &[]
        };
        let tls = config
            .tls
            .as_ref()
            .map(|it| Tls::new(it, entrances))
            .transpose()
            .map_err(StartError::Invalid)?;
        let http = config.http.clone().map(Http::bind).transpose()?;
        let page = http
            .as_ref()
            .map(|it| format!("{}://{}", if tls.is_some() { "https" } else { "http" }, it.address));
        let allowance = Allowance::new(config.max_memory.unwrap_or_else(default_max_memory));
        let shard = (!matches!(role, Role::Coordinator { .. }))
            .then(|| Shard::new(member.node_id, cores, allowance))
            .transpose()?;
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
            allowance,
            etcd,
            tls,
            shard,
        ));
        let replicas = given.unwrap_or(1);
        if let Role::First { servers } | Role::Coordinator { servers } = role {
            let machine = Coordinator::new(
                shardwell_model::random_u64().max(1),
                node.member.clone(),
                servers as u32,
                replicas,
            );
            let coordinator = Arc::new(SharedCoordinator::new(machine, None));
            node.appoint(Some(coordinator.clone()));
            runtime.spawn(govern(node.clone(), coordinator));
        }
        runtime.spawn(connection::accept(listener, node.clone()));
        http.map(|http| runtime.spawn(http.run(node.clone())));
        let leader = tokio::sync::watch::Sender::new(match &role {
            Role::First { .. } => Some(node.address_of(&node.member).into()),
            Role::Join { coordinator } => Some(coordinator.clone()),
            _ => None,
        });
        match node.shard() {
            Ok(_) => drop(runtime.spawn(member::run(node.clone(), leader.subscribe(), given))),
            Err(_) => node.enter(Phase::Serving),
        }
        if let Role::Elected { servers, .. } = role {
            runtime.spawn(
                Candidate { node: node.clone(), servers: servers as u32, replicas, leader }.run(),
            );
        }
        Ok(Self { running: Some((runtime, node)), address, page, pid })
    }

    /// Where the node listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Hands this server's slots to others if it can, and then stops.
    pub fn leave(&self) {
        let node = &self.running().1;
        node.leaving.send_replace(true);
        if node.has_own_coordinator() || *node.phase.borrow() == Phase::Joining {
            node.enter(Phase::Stopped);
        }
    }

    /// The URL of its status page.
    pub fn page(&self) -> Option<&str> {
        self.page.as_deref()
    }

    /// Waits for the saves and restores that run, and then for the requests in flight.
    pub fn finish(&self, interrupted: impl Fn() -> bool) {
        // Long enough for a caller to hear of an end, and for the next block of a write to begin.
        const CALM: Duration = Duration::from_millis(50);
        let node = &self.running().1;
        let wait = |most: Duration, is_busy: &dyn Fn() -> bool| {
            let (start, mut busy_at) = (Instant::now(), Instant::now());
            while busy_at.elapsed() < CALM && start.elapsed() < most && !interrupted() {
                std::thread::sleep(Duration::from_millis(1));
                busy_at = if is_busy() { Instant::now() } else { busy_at };
            }
        };
        wait(MOVE_TIMEOUT, &|| node.tasks.is_busy());
        node.closing.store(true, Relaxed);
        wait(STALL_TIMEOUT, &|| node.counters.in_flight.load(Relaxed) > 0);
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

/// Containers on one machine have host names of their own, but share a kernel.
fn this_machine() -> String {
    let host = || rustix::system::uname().nodename().to_string_lossy().into();
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| host(), |id| id.trim().into())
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
