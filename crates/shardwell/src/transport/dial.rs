//! Opens a connection: connects, shakes hands, and retries with backoff.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustls::{ClientConfig, ClientConnection};
use shardwell_memory::{OutOfMemory, SharedMemory};
use shardwell_model::Error as Refusal;
use shardwell_model::limits::REFUSED_GRACE;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request;
use shardwell_wire::transport::handshake::needs_bound_tls;
use shardwell_wire::transport::local::Mailbox;
use socket2::{Domain, Socket, Type};

use super::call::Call;
use super::connection::{Broken, Connection, Progress};
use super::credentials::Credentials;
use super::deadline::{Deadline, TICK, poll};
use super::stream::Stream;
use crate::error::{Reroute, Role};
use crate::{Error, ErrorKind, Result};

/// Between tries at a cluster that is to start. Each asks the name server, for thousands of workers.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A node, or several of which any will do.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    /// What errors call it.
    pub(crate) name: String,
    pub(crate) addresses: Vec<String>,
    /// The process that must answer, if it matters.
    pub(crate) node_id: Option<u64>,
    /// Set if another node could take its place.
    pub(crate) role: Option<Role>,
    /// Followers' ids follow from their flags.
    pub(crate) is_follower: bool,
}

impl Endpoint {
    pub(crate) fn of_node(title: &str, address: &str, node_id: u64) -> Self {
        let name = format!("{title} at {address}");
        let addresses = vec![address.into()];
        Self { name, addresses, node_id: Some(node_id), role: None, is_follower: false }
    }

    pub(super) fn unavailable(&self, why: impl std::fmt::Display) -> Error {
        Error::unavailable(format!("{} is unavailable: {why}", self.name))
    }

    pub(super) fn replaced(&self) -> Error {
        Error::from(Refusal::moved("another has taken its place"))
            .blaming(self.role)
            .within(&self.name)
    }
}

/// Counts the failures since a node last answered.
#[derive(Default)]
pub(super) struct Backoff {
    failing_since: Option<Instant>,
    absent_since: Option<Instant>,
    failures: u32,
}

impl Backoff {
    /// Pauses before the next try, or says that there will be none.
    pub(super) fn wait_after(
        &mut self,
        failure: Failure,
        endpoint: &Endpoint,
        deadline: &Deadline,
    ) -> Result<()> {
        let failing = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let is_silent = matches!(failure, Failure::Silent);
        // A connection that breaks once is simply made again.
        let is_suspect = !matches!(failure, Failure::Cut(_)) || self.failures > 1;
        let (why, is_final) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Protocol(why) => (why, true),
            Failure::Silent => (format!("no answer in {:?}", deadline.timeout), true),
            Failure::Absent(error) => {
                let absent = self.absent_since.get_or_insert_with(Instant::now).elapsed();
                (format!("cannot connect: {error}"), absent >= deadline.connect_grace)
            }
            Failure::Cut(error) => {
                self.absent_since = None;
                (error.to_string(), false)
            }
        };
        if is_suspect && deadline.is_replaced(endpoint.role, true) {
            return Err(endpoint.replaced());
        }
        let is_late = is_silent || failing >= deadline.time_left();
        if is_final || is_late {
            let mut error = endpoint.unavailable(why);
            error.reroute =
                endpoint.role.map(if is_late { Reroute::Silent } else { Reroute::Absent });
            return Err(error);
        }
        self.failures += 1;
        if deadline.awaits_start() {
            deadline.announce(endpoint.unavailable(why));
            let left = deadline.time_left() - failing;
            return deadline.sleep((failing / 8).max(SHORTEST_PAUSE).min(LONGEST_PAUSE).min(left));
        }
        deadline.pause(Duration::from_micros(50 << self.failures.min(10)))
    }
}

/// Why a connection could not be opened or used.
pub(super) enum Failure {
    /// Nothing listens there.
    Absent(io::Error),
    /// The connection broke.
    Cut(io::Error),
    Silent,
    /// The peer does not follow the protocol, or is the wrong process.
    Protocol(String),
    /// No retry can help.
    Final(Error),
}

impl From<Broken> for Failure {
    fn from(broken: Broken) -> Self {
        match broken {
            Broken::Cut(error) => Self::Cut(error),
            Broken::Protocol(why) => Self::Protocol(why),
            Broken::OutOfMemory => Self::Final(OutOfMemory.into()),
        }
    }
}

/// A new connection, and the node that it leads to.
pub(super) fn dial(
    endpoint: &Endpoint,
    credentials: &Credentials,
    deadline: &Deadline,
    backoff: &mut Backoff,
) -> Result<(Connection, Endpoint)> {
    loop {
        // The time in which nothing listened counts, but the last try too gets time for an answer.
        let absent = backoff.absent_since.map_or(Duration::ZERO, |since| since.elapsed());
        let left = deadline.time_left();
        let left = left.saturating_sub(absent).max(left.min(REFUSED_GRACE));
        // A silent address must leave time for the others.
        let timeout = left / endpoint.addresses.len() as u32;
        let mut last = Failure::Silent;
        for address in &endpoint.addresses {
            let attempt = Attempt { endpoint, deadline, start: Instant::now(), timeout };
            match attempt.open(address, credentials) {
                Ok((connection, node_id)) => {
                    return Ok((connection, Endpoint::of_node("the node", address, node_id)));
                }
                Err(Failure::Final(error)) => return Err(error),
                Err(failure) => last = failure,
            }
        }
        backoff.wait_after(last, endpoint, deadline)?;
    }
}

/// Asks an idle connection's node for shared memory. If there is none, frames carry the arrays.
pub(super) fn share_memory(
    connection: &mut Connection,
    endpoint: &Endpoint,
    deadline: &Deadline,
) -> Result<(), Failure> {
    connection.may_share = false;
    let Ok(mailbox) = Mailbox::open() else { return Ok(()) };
    let attempt =
        Attempt { endpoint, deadline, start: Instant::now(), timeout: deadline.time_left() };
    let call = request::Call::ShareMemory(mailbox.request.clone());
    if let Answer::Done(_) = attempt.ask(connection, call)? {
        connection.memory = mailbox.take().and_then(|file| SharedMemory::open(&file)).ok();
    }
    Ok(())
}

/// One try at one address.
struct Attempt<'a> {
    endpoint: &'a Endpoint,
    deadline: &'a Deadline,
    start: Instant,
    timeout: Duration,
}

impl Attempt<'_> {
    fn open(&self, address: &str, credentials: &Credentials) -> Result<(Connection, u64), Failure> {
        let endpoint = self.endpoint;
        let mut connection = self.reach(address, credentials.tls.clone())?;
        let refused = |refusal| Failure::Final(Error::from(refusal).within(&endpoint.name));
        let (mut dialler, hello) = credentials.start_handshake().map_err(Failure::Final)?;
        let mut challenge = self.ask(&mut connection, hello.clone())?;
        if credentials.tls.is_none() && needs_bound_tls(&challenge) {
            connection = self.reach(address, Some(shardwell_tls::bound::dialler()))?;
            challenge = self.ask(&mut connection, hello)?;
            dialler.bind(connection.binding().map_err(Failure::Cut)?);
        }
        let proof = dialler.handle_challenge(challenge).map_err(refused)?;
        let welcome = self.ask(&mut connection, proof)?;
        if let (Answer::Welcome(welcome), Some(port)) = (&welcome, connection.port()) {
            connection.may_share =
                credentials.may_share_memory && welcome.local_port == u32::from(port);
        }
        let node_id = dialler.handle_welcome(welcome).map_err(|refusal| {
            Failure::Final(credentials.explain(refusal.into()).within(&endpoint.name))
        })?;
        if endpoint.node_id.is_some_and(|expected| expected != node_id) {
            let why = match endpoint.is_follower {
                true => {
                    "its --follow, --split, --tables or --dtype differs from the other followers'"
                }
                false => "it was restarted, and what it held is gone",
            };
            return Err(Failure::Protocol(why.into()));
        }
        Ok((connection, node_id))
    }

    /// A connection to the first of a name's addresses where something listens.
    fn reach(&self, address: &str, tls: Option<Arc<ClientConfig>>) -> Result<Connection, Failure> {
        let mut socket = Err(Failure::Absent(io::Error::other("the name has no address")));
        for address in address.to_socket_addrs().map_err(Failure::Absent)? {
            socket = self.connect(address);
            if !matches!(socket, Err(Failure::Absent(_))) {
                break;
            }
        }
        let tls = tls.map(|config| {
            ClientConnection::new(config, shardwell_tls::name_of(address)?)
                .map_err(|error| error.to_string())
        });
        let socket = socket?.into();
        Ok(Connection::new(Stream::new(socket, tls.transpose().map_err(Failure::Protocol)?)))
    }

    fn connect(&self, address: SocketAddr) -> Result<Socket, Failure> {
        let start = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_nonblocking(true)?;
            socket.set_tcp_nodelay(true)?;
            match socket.connect(&address.into()) {
                Err(error)
                    if error.raw_os_error()
                        != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
                {
                    Err(error)
                }
                _ => Ok(socket),
            }
        };
        let socket = start().map_err(Failure::Absent)?;
        self.wait(PollFd::new(&socket, PollFlags::OUT))?;
        match socket.take_error() {
            Ok(None) => Ok(socket),
            Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionReset => {
                Err(Failure::Cut(error))
            }
            Ok(Some(error)) | Err(error) => Err(Failure::Absent(error)),
        }
    }

    fn ask(&self, connection: &mut Connection, call: request::Call) -> Result<Answer, Failure> {
        let mut calls = [Call::new(call)];
        let mut progress = Progress::default();
        loop {
            connection.send(&mut calls, &mut progress).map_err(Failure::Cut)?;
            self.wait(connection.interest(&calls, &progress))?;
            connection.receive(&mut calls, &mut progress).map_err(|broken| {
                let why = if let Broken::Cut(error) = &broken {
                    shardwell_tls::explain(error)
                } else {
                    None
                };
                let refused =
                    |why| Error::new(ErrorKind::Unauthorized, why).within(&self.endpoint.name);
                why.map(refused).map_or(broken.into(), Failure::Final)
            })?;
            if let Some(answer) = calls[0].answer.take() {
                return Ok(answer);
            }
        }
    }

    fn wait(&self, socket: PollFd<'_>) -> Result<(), Failure> {
        let mut sockets = [socket];
        loop {
            let ready = poll(&mut sockets, TICK);
            if self.start.elapsed() >= self.timeout {
                return Err(Failure::Silent);
            }
            self.deadline.check_interrupt().map_err(Failure::Final)?;
            if ready {
                return Ok(());
            }
            if self.deadline.awaits_start() {
                self.deadline.announce(self.endpoint.unavailable("it has not answered"));
            }
            if self.start.elapsed() > self.deadline.suspect_after
                && self.deadline.is_replaced(self.endpoint.role, false)
            {
                return Err(Failure::Final(self.endpoint.replaced()));
            }
        }
    }
}
