//! How a task finds its leader, or becomes it.

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use shardwell_model::limits::{JOIN_TIMEOUT, MAX_RANKS, MAX_SERVERS};

use super::Launcher;
use super::board::{Board, Invitation};
use super::leader::Leader;
use super::link::Link;
use crate::events::{Events, TICK};
use crate::reach::{self, Place};
use crate::{LaunchError, Plan, cannot, pmix};

/// Paddle's roles are pods or machines that start one by one.
const PADDLE_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Meeting {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) board: Board,
    pub(super) timeout: Duration,
    /// Where the launcher says that this task serves.
    pub(super) serve_at: Option<SocketAddr>,
}

impl Meeting {
    pub(super) fn new(launcher: &Launcher, plan: &Plan) -> Result<Self, LaunchError> {
        let (rank, size, board, timeout, serve_at) = match launcher {
            Launcher::Pmix => {
                let client = pmix::Client::start()?;
                (client.rank(), client.size()?, Board::Pmix(client), JOIN_TIMEOUT, None)
            }
            Launcher::Slurm { rank, size, name } => {
                let folder = plan.meet_in.join(format!(".shardwell-{name}"));
                (*rank, *size, Board::Folder(folder), JOIN_TIMEOUT, None)
            }
            Launcher::Paddle { rank, size, servers } => {
                let token =
                    shardwell_wire::transport::find_token(None).map_err(LaunchError::Invalid)?;
                if token.is_none() && !servers.iter().all(|server| server.ip().is_loopback()) {
                    let why = "Paddle's variables carry no secret; give every role the same SHARDWELL_TOKEN";
                    return Err(LaunchError::Invalid(why.into()));
                }
                let fixed = Invitation {
                    token,
                    loopback_id: String::new(),
                    addresses: vec![servers[0]; 2],
                };
                (
                    *rank,
                    *size,
                    Board::Fixed(fixed),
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
        Ok(Self { rank, size, board, timeout: plan.start_timeout.unwrap_or(timeout), serve_at })
    }

    /// Listens, and tells the other tasks where. Gives a board for this task alone.
    pub(super) fn convene(
        &self,
        place: Option<Place>,
        plan: &Plan,
    ) -> Result<(Leader, Board), LaunchError> {
        let ips = place.map_or_else(reach::outward, |place| Ok(vec![place.advertised]))?;
        let anywhere = ips.first().map_or(Place::LOOPBACK, |&ip| Place::behind(ip));
        let listen = SocketAddr::new(
            place.unwrap_or(anywhere).listen,
            self.serve_at.map_or(0, |it| it.port()),
        );
        let (listener, address) = shardwell_server::bind(&listen.to_string(), true)?;
        let blocking = |listener: TcpListener| listener.set_nonblocking(false).map(|()| listener);
        let listener = blocking(listener).map_err(cannot("listen"))?;
        let token = match &self.board {
            Board::Fixed(invitation) => invitation.token.clone(),
            _ => Some(shardwell_model::random_token()),
        };
        let own = shardwell_server::of_self(address);
        let others = ips.into_iter().map(|ip| SocketAddr::new(ip, address.port()));
        let addresses = std::iter::once(own).chain(others).collect();
        let invitation =
            Invitation { token: token.clone(), loopback_id: reach::loopback_id(), addresses };
        self.board.post(&invitation)?;
        let leader = Leader {
            listener,
            board: self.board.clone(),
            token,
            size: self.size as usize,
            place,
            coordinates_in_server: self.serve_at.is_some(),
            timeout: self.timeout,
            grace: plan.grace,
            http: plan.http.clone(),
        };
        Ok((leader, Board::Fixed(invitation)))
    }

    /// The connection to the leader, and the token.
    pub(super) fn attend(
        &self,
        board: Board,
        events: &Events,
    ) -> Result<(Link, Option<String>), LaunchError> {
        let ((sender, tries), start) = (channel(), Instant::now());
        // PMIx may never return, so it is asked from a thread that can be left behind.
        std::thread::spawn(move || {
            loop {
                let tried = board.look().and_then(dial);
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
        let (rank, timeout) = (self.rank, self.timeout);
        Err(LaunchError::Failed(format!(
            "task {rank} did not reach task 0 within {timeout:?}: {why}"
        )))
    }
}

fn dial(
    Invitation { token, loopback_id, addresses }: Invitation,
) -> Result<(Link, Option<String>), String> {
    let (own, others) = addresses.split_at(1);
    let mut whys = Vec::new();
    for &address in if loopback_id == reach::loopback_id() { own } else { others } {
        match Link::dial(address, token.as_deref()) {
            Ok(link) => return Ok((link, token)),
            Err(error) => whys.push(format!("{address}: {error}")),
        }
    }
    Err(if whys.is_empty() {
        "its machine has no address but loopback".into()
    } else {
        whys.join("; ")
    })
}
