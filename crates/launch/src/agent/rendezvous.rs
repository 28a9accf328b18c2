//! How a task finds its leader, or becomes it.

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use shardwell_model::limits::{JOIN_TIMEOUT, MAX_RANKS, MAX_SERVERS};
use shardwell_wire::transport::DefaultToken;

use super::Launcher;
use super::connection::ControlConnection;
use super::leader::Leader;
use super::store::{LeaderContact, RendezvousStore};
use crate::error::{LaunchError, cannot};
use crate::events::{Events, TICK};
use crate::plan::Plan;
use crate::pmix;
use crate::reach::{self, BindAddress};

/// Paddle's roles are pods or machines that start one by one.
const PADDLE_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Rendezvous {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) store: RendezvousStore,
    pub(super) timeout: Duration,
    /// Where the launcher says that this task serves.
    pub(super) serve_at: Option<SocketAddr>,
}

impl Rendezvous {
    pub(super) fn new(launcher: &Launcher, plan: &Plan) -> Result<Self, LaunchError> {
        let (rank, size, store, timeout, serve_at) = match launcher {
            Launcher::Pmix => {
                let client = pmix::Client::start()?;
                (client.rank(), client.size()?, RendezvousStore::Pmix(client), JOIN_TIMEOUT, None)
            }
            Launcher::Slurm { rank, size, name } => {
                let folder = plan.meet_in.join(format!(".shardwell-{name}"));
                (*rank, *size, RendezvousStore::Folder(folder), JOIN_TIMEOUT, None)
            }
            Launcher::Paddle { rank, size, servers } => {
                let token =
                    shardwell_wire::transport::find_token(None).map_err(LaunchError::Invalid)?;
                if token.is_none() && !servers.iter().all(|server| server.ip().is_loopback()) {
                    let why = "Paddle's variables carry no secret; give every role the same SHARDWELL_TOKEN";
                    return Err(LaunchError::Invalid(why.into()));
                }
                let default = || DefaultToken::locate()?.read_or_make();
                let fixed = LeaderContact {
                    token: Some(token.map_or_else(default, Ok).map_err(LaunchError::Invalid)?),
                    loopback_id: String::new(),
                    addresses: vec![servers[0]; 2],
                };
                (
                    *rank,
                    *size,
                    RendezvousStore::Fixed(fixed),
                    PADDLE_TIMEOUT,
                    servers.get(*rank as usize).copied(),
                )
            }
        };
        if size > MAX_RANKS + MAX_SERVERS as u32 {
            return Err(LaunchError::Invalid(format!(
                "{size} tasks are over the limit of {MAX_RANKS} workers"
            )));
        }
        Ok(Self { rank, size, store, timeout: plan.start_timeout.unwrap_or(timeout), serve_at })
    }

    /// Listens, and tells the other tasks where. Also returns a store that leads this task to itself.
    pub(super) fn listen_as_leader(
        &self,
        bind: Option<BindAddress>,
        plan: &Plan,
    ) -> Result<(Leader, RendezvousStore), LaunchError> {
        let ips = bind.map_or_else(reach::outward, |bind| Ok(vec![bind.advertised]))?;
        let anywhere = ips.first().map_or(BindAddress::LOOPBACK, |&ip| BindAddress::behind(ip));
        let listen = SocketAddr::new(
            bind.unwrap_or(anywhere).listen,
            self.serve_at.map_or(0, |it| it.port()),
        );
        let (listener, address) = shardwell_server::bind(&listen.to_string(), true)?;
        let blocking = |listener: TcpListener| listener.set_nonblocking(false).map(|()| listener);
        let listener = blocking(listener).map_err(cannot("listen"))?;
        let token = match &self.store {
            RendezvousStore::Fixed(contact) => contact.token.clone(),
            _ => Some(shardwell_model::random_token()),
        };
        let own = shardwell_server::of_self(address);
        let others = ips.into_iter().map(|ip| SocketAddr::new(ip, address.port()));
        let addresses = std::iter::once(own).chain(others).collect();
        let contact =
            LeaderContact { token: token.clone(), loopback_id: reach::loopback_id(), addresses };
        self.store.publish(&contact)?;
        let leader = Leader {
            listener,
            store: self.store.clone(),
            token,
            size: self.size as usize,
            bind,
            coordinates_in_server: self.serve_at.is_some(),
            timeout: self.timeout,
            grace: plan.grace,
            http: plan.http.clone(),
            encrypts: plan.encrypts,
            data: plan.data.clone(),
        };
        Ok((leader, RendezvousStore::Fixed(contact)))
    }

    /// Returns the connection and the token. It tries until the start timeout.
    pub(super) fn connect_to_leader(
        &self,
        store: RendezvousStore,
        events: &Events,
    ) -> Result<(ControlConnection, Option<String>), LaunchError> {
        let (sender, tries) = channel();
        let start = Instant::now();
        // PMIx may never return, so it is asked from a thread that can be left behind.
        std::thread::spawn(move || {
            loop {
                let tried = store.fetch().and_then(dial);
                let reached = tried.is_ok();
                if sender.send(tried).is_err() || reached {
                    return;
                }
                std::thread::sleep(
                    (start.elapsed() / 4).clamp(Duration::from_millis(2), 10 * TICK),
                );
            }
        });
        let mut why = "it has published no address".to_owned();
        while start.elapsed() < self.timeout {
            match tries.recv_timeout(TICK) {
                Ok(Ok(reached)) => return Ok(reached),
                Ok(Err(newer)) => why = newer,
                Err(_) => {}
            }
            if events.is_interrupted() {
                return Err(LaunchError::Interrupted);
            }
        }
        let rank = self.rank;
        let timeout = self.timeout;
        Err(LaunchError::Failed(format!(
            "task {rank} did not reach task 0 within {timeout:?}: {why}"
        )))
    }
}

fn dial(
    LeaderContact { token, loopback_id, addresses }: LeaderContact,
) -> Result<(ControlConnection, Option<String>), String> {
    let (own, others) = addresses.split_at(1);
    let mut whys = Vec::new();
    for &address in if loopback_id == reach::loopback_id() { own } else { others } {
        match ControlConnection::dial(address, token.as_deref()) {
            Ok(connection) => return Ok((connection, token)),
            Err(error) => whys.push(format!("{address}: {error}")),
        }
    }
    Err(if whys.is_empty() {
        "its machine has no address but loopback".into()
    } else {
        whys.join("; ")
    })
}
