//! Puts a node together from its parts, starts it on threads of its own, and stops it.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_model::limits::{MOVE_TIMEOUT, STALL_TIMEOUT};
use shardwell_model::random_u64;
use shardwell_wal::DataFolder;
use shardwell_wire::messages::{Member, State};
use shardwell_wire::transport::local::{InProcess, this_machine};
use tokio::runtime::Runtime;

use crate::checkpoint::task::Tasks;
use crate::cluster::member::Membership;
use crate::cluster::peers::Peers;
use crate::cluster::restart::Restart;
use crate::config::{Config, FollowConfig, HttpConfig, Role, StartError, Upstream};
use crate::coordinator::Leadership;
use crate::coordinator::election::Candidate;
use crate::coordinator::meta_store::{Etcd, InFile, InMemory, MetaStore};
use crate::data;
use crate::federated::{Federations, Host};
use crate::http::Http;
use crate::http::survey::Surveyor;
use crate::lifecycle::{Lifecycle, Phase};
use crate::memory::{Budgets, default_max_memory};
use crate::observe::counters::Counters;
use crate::observe::profile::Profiler;
use crate::rpc::admission::Admission;
use crate::rpc::direct::Direct;
use crate::rpc::dispatch::Services;
use crate::rpc::listener::{Acceptor, Security};
use crate::rpc::request::Shared;
use crate::rpc::window::Windows;
use crate::serving::follower::{Follower, Split};
use crate::serving::resp::Resp;
use crate::serving::tokens::Tokens;
use crate::shard::Shard;
use crate::stored_state::StateCopy;
use crate::transport::address;
use crate::transport::peer::Connector;
use crate::transport::tls::Tls;

/// A running node. Dropping it stops the node, unless this process is only a fork of its maker.
pub struct Server {
    running: Option<(Runtime, Node)>,
    direct: Arc<Direct>,
    address: SocketAddr,
    page: Option<String>,
    resp: Option<SocketAddr>,
    /// A follower copies on threads of its own, so that no request waits behind that.
    following: Option<Runtime>,
    pid: u32,
}

/// The parts that the node's handle and its background work share.
struct Node {
    member: Member,
    /// The cluster depends on this process.
    hosts_coordinator: bool,
    folder: Option<Arc<DataFolder>>,
    state_copy: Option<Arc<StateCopy>>,
    /// The folder had data when the node started.
    is_returning: bool,
    lifecycle: Arc<Lifecycle>,
    counters: Arc<Counters>,
    budgets: Budgets,
    shard: Option<Arc<Shard>>,
    follower: Option<Arc<Follower>>,
    tokens: Arc<Tokens>,
    peers: Arc<Peers>,
    leadership: Arc<Leadership>,
    tasks: Arc<Tasks>,
    federations: Arc<Federations>,
}

impl Node {
    fn new(config: &Config, address: SocketAddr, tls: Option<&Tls>) -> Result<Self, StartError> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let folder = data::open(config, address)?;
        let state_copy = folder.as_deref().map(data::state_copy).transpose()?.map(Arc::new);
        let hosts_coordinator =
            matches!(config.role, Role::First { .. } | Role::Coordinator { .. });
        let member = Member {
            node_id: folder.as_ref().map_or_else(|| random_u64().max(1), |it| it.node_id()),
            incarnation: folder.as_ref().and_then(|it| it.incarnations().pop()).unwrap_or(0),
            address: address::advertised(address, config.advertise.as_deref())?,
            pid: std::process::id(),
            machine: config.machine.clone().unwrap_or_else(this_machine),
            cores: cores as u32,
            ..Member::default()
        };
        let follow = match &config.role {
            Role::Follow(follow) => Some((follow, Split::new(follow, &member, &config.listen)?)),
            _ => None,
        };
        let member = follow.as_ref().map_or(member, |(_, split)| split.own().clone());
        let lifecycle = Arc::new(Lifecycle::new());
        let counters = Arc::<Counters>::default();
        let budgets = Budgets::new(config.max_memory.unwrap_or_else(default_max_memory));
        let shard = match config.role {
            Role::Coordinator { .. } | Role::Follow(_) => None,
            _ => Some(Arc::new(Shard::new(
                member.node_id,
                cores,
                budgets.clone(),
                folder
                    .as_deref()
                    .map(data::cold_file)
                    .zip(config.data.as_ref().map(|it| it.max_disk)),
                counters.clone(),
                lifecycle.clone(),
            )?)),
        };
        let connector = Connector {
            node_id: member.node_id,
            own_address: address::of_self(address).to_string(),
            token: config.token.clone(),
            tls: tls.map(|tls| tls.connector.clone()),
        };
        let (store, coordinator): (Box<dyn MetaStore>, _) = match &config.role {
            Role::First { .. } | Role::Coordinator { .. } => match (&folder, &state_copy) {
                (Some(folder), Some(copy)) => {
                    (Box::new(InFile::new(data::state_file(folder, copy)?)), None)
                }
                _ => (Box::new(InMemory), None),
            },
            Role::Join { coordinator } => (Box::new(InMemory), Some(coordinator.clone())),
            Role::Follow(_) => (Box::new(InMemory), None),
            Role::Elected { etcd, .. } => {
                (Box::new(Etcd::new(etcd).map_err(StartError::Invalid)?), None)
            }
        };
        let leadership = Arc::new(Leadership::new(store, coordinator, shard.clone()));
        let federations = Federations::new(Host {
            leadership: leadership.clone(),
            lifecycle: lifecycle.clone(),
            budget: budgets.tables.clone(),
            access: config.storage.clone(),
            // An elected coordinator's successor is on another machine.
            folder: folder.as_deref().filter(|_| hosts_coordinator).map(data::federations),
            token: config.token.clone(),
            idle_timeout: config.idle_timeout,
            in_flight: counters.in_flight.clone(),
        });
        let follower = follow.map(|(follow, split)| {
            let follow = follow.clone();
            Follower::new(
                follow,
                split,
                budgets.clone(),
                counters.clone(),
                lifecycle.clone(),
                leadership.clone(),
            )
        });
        Ok(Self {
            follower: follower.map(Arc::new),
            tokens: Arc::new(Tokens::new(leadership.clone(), config.token.as_deref())),
            member,
            hosts_coordinator,
            is_returning: folder.as_ref().is_some_and(|folder| folder.cluster_id() != 0),
            folder,
            state_copy,
            lifecycle,
            counters,
            budgets,
            peers: Arc::new(Peers::new(Arc::new(connector), shard.clone())),
            shard,
            leadership,
            tasks: Arc::default(),
            federations: Arc::new(federations),
        })
    }

    fn serve(&self, config: &Config, listener: TcpListener, tls: Option<&Tls>) -> Direct {
        let services = Services {
            leadership: self.leadership.clone(),
            shard: self.shard.clone(),
            follower: self.follower.clone(),
            tokens: self.tokens.clone(),
            peers: self.peers.clone(),
            tasks: self.tasks.clone(),
            federations: self.federations.clone(),
            profiler: Profiler::default(),
            access: config.storage.clone(),
            is_durable: self.folder.is_some(),
        };
        let acceptor = Arc::new(Acceptor {
            node_id: self.member.node_id,
            token: config.token.clone(),
            tls: Security::new(tls, config.encrypts),
            shared: Arc::new(Shared {
                services,
                admission: Admission::new(self.budgets.allowance.requests),
                counters: self.counters.clone(),
                lifecycle: self.lifecycle.clone(),
                idle_timeout: config.idle_timeout,
                windows: Windows::new(self.budgets.allowance.shared),
            }),
        });
        let direct = Direct::new(self.member.node_id, acceptor.shared.clone());
        let hosts_coordinator = self.hosts_coordinator;
        self.lifecycle.supervise(async move {
            if hosts_coordinator {
                // A server that came sooner would be told that this is not the coordinator.
                acceptor.shared.services.leadership.until_leading().await;
            }
            acceptor.run(listener).await;
        });
        self.lifecycle.supervise(self.federations.clone().resume_in_each_term());
        self.lifecycle.supervise(self.federations.clone().forget_abandoned());
        direct
    }

    fn serve_http(
        &self,
        config: &HttpConfig,
        (listener, address): (TcpListener, SocketAddr),
        tls: Option<&Tls>,
    ) {
        let surveyor = Surveyor {
            member: self.member.clone(),
            holds_rows: self.holds_rows(),
            leadership: self.leadership.clone(),
            peers: self.peers.clone(),
            federations: self.federations.clone(),
            counters: self.counters.clone(),
        };
        let http = Http {
            address,
            token: config.token.clone(),
            tls: tls.map(|tls| tls.http.clone()),
            lifecycle: self.lifecycle.clone(),
            surveyor,
        };
        self.lifecycle.supervise(http.run(listener));
    }

    fn holds_rows(&self) -> bool {
        self.shard.is_some() || self.follower.is_some()
    }

    fn serve_resp(
        &self,
        config: &Config,
        (listener, address): (TcpListener, SocketAddr),
        tls: Option<&Tls>,
    ) {
        let resp = Resp {
            follower: self.follower.clone().expect("only a follower has the port"),
            peers: self.peers.clone(),
            tokens: self.tokens.clone(),
            token: config.token.clone(),
            tls: tls.map(|tls| tls.acceptor.clone()),
            is_exposed: tls.is_none() && !address.ip().to_canonical().is_loopback(),
            idle_timeout: config.idle_timeout,
        };
        self.lifecycle.supervise(resp.run(listener));
    }

    fn follow(&self, follower: &Arc<Follower>) -> Result<Runtime, StartError> {
        let runtime = start_threads("shardwell-follow", self.member.cores as usize)?;
        let _entered = runtime.enter();
        // A connection belongs to the runtime that opened it.
        let peers = Arc::new(Peers::new(self.peers.connector.clone(), None));
        self.lifecycle.supervise(crate::serving::follow(follower.clone(), peers));
        Ok(runtime)
    }

    fn join(&self, config: &Config) {
        if let Role::First { servers }
        | Role::Coordinator { servers }
        | Role::Elected { servers, .. } = config.role
        {
            let candidate = Candidate {
                member: self.member.clone(),
                servers: servers as u32,
                replicas: config.replicas.unwrap_or(1),
                is_launched: config.data.as_ref().is_some_and(|data| data.is_launched),
                cluster_id: self.folder.as_ref().map_or(0, |folder| folder.cluster_id()),
                leadership: self.leadership.clone(),
                peers: self.peers.clone(),
                lifecycle: self.lifecycle.clone(),
            };
            self.lifecycle.supervise(candidate.run());
        }
        let Some(shard) = &self.shard else { return self.lifecycle.enter(Phase::Serving) };
        shard.start(self.peers.connector.clone());
        let restart = self.folder.clone().zip(config.data.as_ref()).map(|(folder, data)| Restart {
            folder,
            state_copy: self.state_copy.clone().expect("it has a folder"),
            syncs_always: data.syncs_always,
            shard: shard.clone(),
            found: Default::default(),
        });
        let membership = Membership {
            restart: restart.map(Arc::new),
            member: self.member.clone(),
            replicas: config.replicas,
            hosts_coordinator: self.hosts_coordinator,
            shard: shard.clone(),
            peers: self.peers.clone(),
            lifecycle: self.lifecycle.clone(),
            newest: Default::default(),
        };
        self.lifecycle.supervise(membership.run(self.leadership.address.subscribe()));
    }
}

fn start_threads(name: &str, count: usize) -> Result<Runtime, StartError> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let built = builder.worker_threads(count).thread_name(name).enable_all().build();
    built.map_err(|error| StartError::Threads(error.to_string()))
}

impl Server {
    /// Returns once the node listens. It joins its cluster in the background.
    pub fn start(config: Config) -> Result<Self, StartError> {
        config.check().map_err(StartError::Invalid)?;
        let (listener, address) = data::bind(&config)?;
        let entrances = match &config.role {
            Role::Join { coordinator } => std::slice::from_ref(coordinator),
            Role::Follow(FollowConfig { upstream: Upstream::Cluster(addresses), .. }) => addresses,
            _ => &[],
        };
        let tls = config.tls.as_ref().map(|tls| Tls::new(tls, entrances));
        let tls = tls.transpose().map_err(StartError::Invalid)?;
        let http =
            config.http.as_ref().map(|http| address::bind(&http.listen, http.token.is_some()));
        let http = http.transpose()?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let page = http.as_ref().map(|(_, address)| format!("{scheme}://{address}"));
        let node = Node::new(&config, address, tls.as_ref())?;
        let resp = match &config.role {
            Role::Follow(FollowConfig { resp: Some(resp), .. }) => {
                Some(address::bind(resp, config.token.is_some())?)
            }
            _ => None,
        };
        let resp_address = resp.as_ref().map(|&(_, address)| address);
        let runtime = start_threads(
            "shardwell-io",
            if node.holds_rows() { node.member.cores as usize } else { 1 },
        )?;
        let following = node.follower.as_ref().map(|follower| node.follow(follower)).transpose()?;
        let entered = runtime.enter();
        node.join(&config);
        let direct = node.serve(&config, listener, tls.as_ref()).into();
        if let Some((config, bound)) = config.http.as_ref().zip(http) {
            node.serve_http(config, bound, tls.as_ref());
        }
        if let Some(bound) = resp {
            node.serve_resp(&config, bound, tls.as_ref());
        }
        drop(entered);
        Ok(Self {
            running: Some((runtime, node)),
            direct,
            address,
            page,
            resp: resp_address,
            following,
            pid: std::process::id(),
        })
    }

    /// Where the node listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn data_folder(&self) -> Option<&Path> {
        self.running().1.folder.as_deref().map(DataFolder::path)
    }

    /// Whether it was started with the data of an earlier run.
    pub fn is_returning(&self) -> bool {
        self.running().1.is_returning
    }

    /// Lets a client in this process call the node without a socket.
    pub fn in_process(&self) -> Arc<dyn InProcess> {
        self.direct.clone()
    }

    /// Hands this server's slots to others if it can, and then stops. A fixed coordinator first
    /// waits for the other servers to leave, unless it has a data folder: then they wait for it.
    pub fn leave(&self) {
        let node = &self.running().1;
        let will_return = node.hosts_coordinator && node.folder.is_some();
        if node.shard.is_none() || will_return || node.lifecycle.is_joining() {
            node.lifecycle.enter(Phase::Stopped);
        } else {
            tracing::info!("leaving, once others have its rows; SIGINT ends it at once");
            node.lifecycle.ending.send_replace(true);
            node.lifecycle.leaving.send_replace(true);
        }
    }

    /// What a node that has been told to `leave` is waiting for.
    pub fn waits_for(&self) -> String {
        let node = &self.running().1;
        let state = node.leadership.state();
        let others = state.servers.iter().filter(|it| it.node_id != node.member.node_id);
        let list = |servers: Vec<&Member>| {
            Vec::from_iter(servers.into_iter().map(|it| &*it.address)).join(", ")
        };
        let takers = Vec::from_iter(others.clone().filter(|it| it.is_up() && it.draining == 0));
        let held = state.slots_where(|slot| slot.holders().any(|it| it == node.member.node_id));
        if held.is_empty() && node.hosts_coordinator {
            format!("the servers that it coordinates to leave ({})", list(others.collect()))
        } else if !*node.lifecycle.in_touch.borrow() {
            let address = node.leadership.address.borrow().clone().unwrap_or_default();
            format!("the coordinator at {address} to answer")
        } else if takers.is_empty() {
            format!("a silent server to come back and take its {} slots", held.len())
        } else {
            format!("{} to take its {} slots", list(takers), held.len())
        }
    }

    /// The URL of its status page.
    pub fn page(&self) -> Option<&str> {
        self.page.as_deref()
    }

    /// Where it answers in the Redis protocol.
    pub fn resp_address(&self) -> Option<SocketAddr> {
        self.resp
    }

    /// Waits for the saves and restores that run, and then for the requests in flight.
    pub fn finish(&self, interrupted: impl Fn() -> bool) {
        // Long enough for a caller to hear of an end, and for the next block of a write to begin.
        const CALM: Duration = Duration::from_millis(50);
        let node = &self.running().1;
        let wait = |most: Duration, is_busy: &dyn Fn() -> bool| {
            let start = Instant::now();
            let mut busy_at = Instant::now();
            while busy_at.elapsed() < CALM && start.elapsed() < most && !interrupted() {
                std::thread::sleep(Duration::from_millis(1));
                busy_at = if is_busy() { Instant::now() } else { busy_at };
            }
        };
        wait(MOVE_TIMEOUT, &|| node.tasks.is_busy());
        node.lifecycle.closing.store(true, Relaxed);
        wait(STALL_TIMEOUT, &|| node.counters.in_flight.load(Relaxed) > 0);
    }

    /// The cluster as this node knows it.
    pub fn state(&self) -> State {
        self.running().1.leadership.state()
    }

    /// The node's phase, once it is other than `known` or `timeout` has passed.
    pub fn wait(&self, known: &Phase, timeout: Duration) -> Phase {
        let (runtime, node) = self.running();
        let mut phase = node.lifecycle.phase.subscribe();
        runtime.block_on(async {
            let _ = tokio::time::timeout(timeout, phase.wait_for(|phase| phase != known)).await;
        });
        phase.borrow().clone()
    }

    fn running(&self) -> &(Runtime, Node) {
        self.running.as_ref().expect("taken only when dropped")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        match self.running.take() {
            Some((runtime, node)) if self.pid == std::process::id() => {
                self.direct.close();
                node.tasks.cancel_all();
                node.lifecycle.closing.store(true, Relaxed);
                self.following.take().into_iter().for_each(Runtime::shutdown_background);
                runtime.shutdown_timeout(Duration::from_secs(5));
                node.shard.iter().for_each(|shard| shard.wal().close());
                node.folder.iter().for_each(|folder| folder.unlock());
            }
            // A fork has the runtime's memory but none of its threads.
            inherited => std::mem::forget((inherited, self.following.take())),
        }
    }
}
