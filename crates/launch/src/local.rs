//! Server processes on this machine, with their coordinator in this process.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use shardwell_server::{Role, Server, default_max_memory};
use shardwell_wire::limits::JOIN_TIMEOUT;

use crate::reach::Place;
use crate::{LaunchError, Program, Reach, cannot};

/// Settings of a standing server, which must not reach one that is launched.
const SERVE_VARIABLES: [&str; 3] =
    ["SHARDWELL_SERVERS", "SHARDWELL_ADVERTISE", "SHARDWELL_STORAGE"];

pub struct LocalOptions {
    pub servers: usize,
    /// Each server's. By default they share what one would take.
    pub max_memory: Option<u64>,
    /// Automatic means loopback.
    pub reach: Reach,
}

/// Dropping it ends the servers, unless this process is only a fork of its maker. They also end
/// by themselves when their maker dies.
pub struct LocalCluster {
    servers: Vec<Child>,
    coordinator: Server,
    token: String,
    place: Place,
    pid: u32,
}

impl LocalCluster {
    /// Returns once every server has joined, or `interrupted` says so.
    pub fn start(
        program: &Program,
        &LocalOptions { servers, max_memory, ref reach }: &LocalOptions,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<Self, LaunchError> {
        let token = shardwell_wire::random_token();
        let place = reach.place()?.unwrap_or(Place::LOOPBACK);
        let coordinator =
            Server::start(place.config(Role::Coordinator { servers }, 0, Some(&token)))?;
        let mut cluster =
            Self { servers: Vec::new(), coordinator, token, place, pid: std::process::id() };
        let inherited = std::env::var_os("SHARDWELL_MAX_MEMORY").is_some_and(|it| !it.is_empty());
        let max_memory = max_memory.or((!inherited).then(|| default_max_memory() / servers as u64));
        for _ in 0..servers {
            let server = cluster.spawn(program, max_memory).map_err(cannot("start a server"))?;
            cluster.servers.push(server);
        }

        let start = Instant::now();
        while cluster.coordinator.state().map.is_none() {
            if let Some(status) = cluster.servers.iter_mut().find_map(|it| it.try_wait().ok()?) {
                return Err(LaunchError::Failed(format!(
                    "a server ended as it started ({status})"
                )));
            }
            if start.elapsed() > JOIN_TIMEOUT {
                let joined = cluster.coordinator.state().servers.len();
                let why = format!("only {joined} of {servers} servers started in {JOIN_TIMEOUT:?}");
                return Err(LaunchError::Failed(why));
            }
            if interrupted() {
                return Err(LaunchError::Interrupted);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(cluster)
    }

    /// The coordinator's address.
    pub fn address(&self) -> String {
        SocketAddr::new(self.place.advertised, self.coordinator.address().port()).to_string()
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// In the order of the servers' numbers.
    pub fn pids(&self) -> Vec<u32> {
        self.coordinator.state().servers.iter().map(|server| server.pid).collect()
    }

    fn spawn(&self, program: &Program, max_memory: Option<u64>) -> std::io::Result<Child> {
        let mut command = program.command();
        let listen = SocketAddr::new(self.place.listen, 0).to_string();
        command.args(["serve", "--listen", &listen, "--join", &self.address()]);
        command.args(["--advertise", &self.place.advertised.to_string()]);
        command.args(["--parent", &self.pid.to_string()]).env("SHARDWELL_TOKEN", &self.token);
        command.envs(max_memory.map(|bytes| ("SHARDWELL_MAX_MEMORY", bytes.to_string())));
        SERVE_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        // In a group of its own, a server is still there for the script that handles Ctrl-C.
        command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).spawn()
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            return;
        }
        // One that somebody else has waited for may have passed its pid on.
        self.servers
            .retain_mut(|server| matches!(server.try_wait(), Ok(None)) && server.kill().is_ok());
        self.servers.iter_mut().for_each(|server| _ = server.wait());
    }
}
