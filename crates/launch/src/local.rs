//! Server processes on this machine, with their coordinator in this process.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use shardwell_model::limits::{CLOSE_TIMEOUT, JOIN_TIMEOUT, MOVE_TIMEOUT};
use shardwell_server::{Config, DataFolder, HttpConfig, Role, Server, default_max_memory};
use shardwell_wire::messages::{Slot, State};

use crate::data;
use crate::error::{LaunchError, cannot};
use crate::plan::Program;
use crate::reach::BindAddress;
use crate::reach::Reach;

/// All other variables of Shardwell's are for a standing server, and must not reach one of these.
const SHARED_VARIABLES: [&str; 5] = [
    "SHARDWELL_LOG",
    "SHARDWELL_LOG_FORMAT",
    "SHARDWELL_MAX_MEMORY",
    "SHARDWELL_MAX_DISK",
    shardwell_server::SPILL_ALL,
];

pub struct LocalOptions {
    pub servers: usize,
    pub replicas: u32,
    /// Whether the servers ignore the signals to end, rather than drain.
    pub stay: bool,
    /// Each server's memory budget. By default they split one server's default among them.
    pub max_memory: Option<u64>,
    /// The most that each server's folder may take.
    pub max_disk: Option<u64>,
    /// Where the servers keep their data. All that did so before are started again, even beyond
    /// `servers`.
    pub data: Option<PathBuf>,
    /// With `Reach::Automatic`, the cluster listens only on loopback.
    pub reach: Reach,
    /// Whether the nodes insist on TLS with other machines.
    pub encrypts: bool,
    pub http: Option<HttpConfig>,
}

/// Dropping it ends the servers, unless this process is only a fork of its maker. They also end
/// by themselves when their maker dies.
pub struct LocalCluster {
    servers: Vec<Child>,
    coordinator: Server,
    token: String,
    bind: BindAddress,
    pid: u32,
    program: Program,
    max_memory: Option<u64>,
    max_disk: Option<u64>,
    stay: bool,
    encrypts: bool,
    data: Option<PathBuf>,
    /// The servers' data folders, by process id.
    folders: HashMap<u32, PathBuf>,
}

impl LocalCluster {
    /// Returns once every server has joined, or `interrupted` says so.
    pub fn start(
        program: &Program,
        &LocalOptions {
            servers,
            replicas,
            stay,
            max_memory,
            max_disk,
            ref reach,
            encrypts,
            ref http,
            ref data,
        }: &LocalOptions,
        interrupted: impl FnMut() -> bool,
    ) -> Result<Self, LaunchError> {
        let token = shardwell_model::random_token();
        let bind = reach.bind_address()?.unwrap_or(BindAddress::LOOPBACK);
        let config = bind.config(Role::Coordinator { servers }, 0, Some(&token));
        let coordinator = Server::start(Config {
            replicas: Some(replicas),
            http: http.clone(),
            data: data.as_deref().map(data::of_coordinator).transpose()?,
            encrypts,
            ..config
        })?;
        crate::output::announce(&coordinator);
        let returning = data.as_deref().map(data::in_use).unwrap_or_default();
        let servers = servers.max(returning.len());
        let inherited = std::env::var_os("SHARDWELL_MAX_MEMORY").is_some_and(|it| !it.is_empty());
        let max_memory = match max_memory {
            None if !inherited => Some(default_max_memory() / servers as u64),
            given => given,
        };
        let pid = std::process::id();
        let program = program.clone();
        let mut cluster = Self {
            servers: Vec::new(),
            coordinator,
            token,
            bind,
            pid,
            program,
            max_memory,
            max_disk,
            stay,
            encrypts,
            data: data.clone(),
            folders: HashMap::new(),
        };
        let mut interrupted = interrupted;
        let stored = cluster.wait(0, JOIN_TIMEOUT, &mut interrupted, |state| state.version > 0)?;
        if stored.replicas != replicas {
            let why = format!(
                "the cluster in that folder has {} replicas, not {replicas}",
                stored.replicas
            );
            return Err(LaunchError::Invalid(why));
        }
        // A replay changes nothing in the state for as long as it takes.
        let timeout = if returning.is_empty() { JOIN_TIMEOUT } else { MOVE_TIMEOUT };
        let mut returning = returning.into_iter();
        let pids = (0..servers).map(|_| cluster.spawn(returning.next()));
        let pids = pids.collect::<Result<Vec<_>, _>>()?;
        let has_joined =
            |state: &State, pid| state.servers.iter().any(|it| it.pid == pid && it.is_up());
        let is_formed =
            |state: &State| state.map.is_some() && pids.iter().all(|&pid| has_joined(state, pid));
        cluster.wait(0, timeout, interrupted, is_formed)?;
        Ok(cluster)
    }

    /// Starts one more server, and gives its number once it has its share of the slots.
    pub fn add_server(
        &mut self,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<usize, LaunchError> {
        self.reap();
        let first = self.servers.len();
        let pid = self.spawn(None)?;
        let number = |state: &State| state.servers.iter().position(|it| it.pid == pid);
        self.wait(first, JOIN_TIMEOUT, &mut interrupted, |state| number(state).is_some())?;
        let has_share = |state: &State| {
            number(state).is_some_and(|at| !state.shares()[at].is_empty())
                && !state.slots().iter().any(Slot::is_moving)
        };
        Ok(number(&self.wait(first, MOVE_TIMEOUT, interrupted, has_share)?)
            .expect("it has its share"))
    }

    /// Forgets the servers that have ended.
    pub fn reap(&mut self) {
        self.servers.retain_mut(|server| matches!(server.try_wait(), Ok(None)));
    }

    /// Fails if a server from the `first` on ends, or the state stands still for `timeout`.
    fn wait(
        &mut self,
        first: usize,
        timeout: Duration,
        mut interrupted: impl FnMut() -> bool,
        done: impl Fn(&State) -> bool,
    ) -> Result<State, LaunchError> {
        let mut version = 0;
        let mut since = Instant::now();
        loop {
            let state = self.coordinator.state();
            if done(&state) {
                return Ok(state);
            }
            if let Some(status) =
                self.servers[first..].iter_mut().find_map(|it| it.try_wait().ok()?)
            {
                return Err(LaunchError::Failed(format!(
                    "a server ended as it started ({status})"
                )));
            }
            if std::mem::replace(&mut version, state.version) != state.version {
                since = Instant::now();
            } else if since.elapsed() > timeout {
                let joined = state.servers.len();
                let started = self.servers.len();
                let why = format!(
                    "{joined} of {started} servers have joined, and nothing has moved in {timeout:?}"
                );
                return Err(LaunchError::Failed(why));
            }
            if interrupted() {
                return Err(LaunchError::Interrupted);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// The coordinator's address.
    pub fn address(&self) -> String {
        SocketAddr::new(self.bind.advertised, self.coordinator.address().port()).to_string()
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// Whether some slots had their only copy in this process.
    pub fn depends_on(&self, pid: u32) -> bool {
        let state = self.coordinator.state();
        state.servers.iter().any(|it| it.pid == pid && !state.only_on(it.node_id).is_empty())
    }

    /// The servers' process ids, in the order of their numbers.
    pub fn pids(&self) -> Vec<u32> {
        self.coordinator.state().servers.iter().map(|server| server.pid).collect()
    }

    /// A folder that holds no data, and that no running server has.
    fn free_folder(&self) -> Option<PathBuf> {
        let root = self.data.as_deref()?;
        let taken = Vec::from_iter(self.servers.iter().filter_map(|it| self.folders.get(&it.id())));
        let mut folders = (0..).map(|number| data::of_server(root, number));
        folders.find(|folder| !DataFolder::is_in_use(folder) && !taken.contains(&folder))
    }

    fn spawn(&mut self, folder: Option<PathBuf>) -> Result<u32, LaunchError> {
        let folder = folder.or_else(|| self.free_folder());
        let mut command = self.program.command();
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if name.starts_with("SHARDWELL_") && !SHARED_VARIABLES.contains(&&name[..]) {
                command.env_remove(name);
            }
        }
        let listen = SocketAddr::new(self.bind.listen, 0).to_string();
        command.args(["serve", "--listen", &listen, "--join", &self.address()]);
        command.args(["--advertise", &self.bind.advertised.to_string()]);
        command.args(["--parent", &self.pid.to_string()]).env("SHARDWELL_TOKEN", &self.token);
        match &folder {
            Some(folder) => command.env("SHARDWELL_DATA", folder),
            None => command.arg("--in-memory").env_remove("SHARDWELL_MAX_DISK"),
        };
        command.args(self.stay.then_some("--stay"));
        command.args(self.encrypts.then_some("--encrypt"));
        command.envs(self.max_memory.map(|bytes| ("SHARDWELL_MAX_MEMORY", bytes.to_string())));
        command.envs(self.max_disk.map(|bytes| ("SHARDWELL_MAX_DISK", bytes.to_string())));
        // In a group of its own, a server is still there for the script that handles Ctrl-C.
        let server = command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).spawn();
        let server = server.map_err(cannot("start a server"))?;
        let pid = server.id();
        self.servers.push(server);
        self.folders.extend(folder.map(|folder| (pid, folder)));
        Ok(pid)
    }
}

impl LocalCluster {
    fn let_servers_sync(&mut self) {
        self.reap();
        self.servers.iter().for_each(|it| _ = kill_process(Pid::from_child(it), Signal::INT));
        let start = Instant::now();
        while !self.servers.is_empty() && start.elapsed() < CLOSE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
            self.reap();
        }
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            return;
        }
        if self.data.is_some() {
            self.let_servers_sync();
        }
        // A server that other code has reaped must not be killed: its pid may be in use again.
        self.servers
            .retain_mut(|server| matches!(server.try_wait(), Ok(None)) && server.kill().is_ok());
        self.servers.iter_mut().for_each(|server| _ = server.wait());
    }
}
