//! One process's way to a cluster's nodes: a router, and a pool of sessions.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Changed, Describe, State, request};
use shardwell_wire::transport::check_address;

use super::router::Router;
use super::topology::Topology;
use crate::threads::lock;
use crate::transport::{
    Call, Credentials, Deadline, Endpoint, Pipeline, Purpose, Response, Session,
};
use crate::{Error, ErrorKind, Options, Result};

const MOST_IDLE_SESSIONS: usize = 32;

pub(crate) struct Client {
    pub(crate) router: Arc<Router>,
    pub(crate) options: Options,
    idle: Mutex<Vec<Session>>,
    closed: AtomicBool,
}

impl Client {
    /// Touches no socket.
    pub(crate) fn new(addresses: &str, options: Options, cluster_id: Option<u64>) -> Result<Self> {
        let name = format!("the cluster at {addresses}");
        let addresses: Vec<String> =
            addresses.split(',').map(|address| address.trim().into()).collect();
        addresses.iter().try_for_each(|address| check_address(address)).map_err(Error::invalid)?;
        if options.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above zero"));
        }
        let credentials = Credentials::new(&options, &addresses)?.into();
        let bootstrap = Endpoint { name, addresses, node_id: None, role: None, is_follower: false };
        let router = Router::new(bootstrap, credentials, options.clone(), cluster_id).into();
        Ok(Self { router, options, idle: Mutex::default(), closed: false.into() })
    }

    /// A client for a forked child: the same knowledge, but sessions and sockets of its own.
    pub(crate) fn after_fork(&self) -> Self {
        if let Ok(mut inherited) = self.idle.try_lock() {
            inherited.clear();
        }
        Self {
            router: self.router.after_fork().into(),
            options: self.options.clone(),
            idle: Mutex::default(),
            closed: self.closed.load(Ordering::Relaxed).into(),
        }
    }

    pub(crate) fn deadline(&self) -> Deadline {
        Deadline::new(&self.options)
    }

    /// The newest version of the cluster's state that this client has heard of.
    pub(crate) fn state_version(&self) -> u64 {
        self.router.state_version()
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Relaxed) {
            let name = &self.router.bootstrap.name;
            return Err(Error::invalid(format!("the handle to {name} is closed")));
        }
        Ok(())
    }

    /// Makes `check_open` fail from now on, and returns whether the client was open.
    pub(crate) fn mark_closed(&self) -> bool {
        !self.closed.swap(true, Ordering::Relaxed)
    }

    pub(crate) fn end_sessions(&self) {
        std::mem::take(&mut *lock(&self.idle)).into_iter().for_each(Session::end);
    }

    /// A session outside the pool, for a thread that needs connections of its own.
    pub(crate) fn new_session(&self) -> Session {
        Session::new(&self.router.credentials)
    }

    /// Lends `work` an idle session or a new one.
    pub(crate) fn with_session<T>(&self, work: impl FnOnce(&mut Session) -> T) -> T {
        let mut session = lock(&self.idle).pop().unwrap_or_else(|| self.new_session());
        let result = work(&mut session);
        let mut idle = lock(&self.idle);
        if idle.len() < MOST_IDLE_SESSIONS {
            idle.push(session);
        } else {
            session.end();
        }
        result
    }

    /// The newest topology. The first time, it waits until the cluster has all its servers.
    pub(crate) fn topology(&self) -> Result<Arc<Topology>> {
        match self.router.known() {
            Some(topology) => Ok(topology),
            None => self.first_topology(&self.deadline()),
        }
    }

    /// Reaches the cluster, and waits until it has all its servers.
    pub(crate) fn first_topology(&self, deadline: &Deadline) -> Result<Arc<Topology>> {
        self.check_open()?;
        let mut via = self.router.bootstrap.clone();
        let mut joined = 0;
        let mut last_join = Instant::now();
        loop {
            let state;
            (state, via) = match self.describe(&via, deadline) {
                // The node that answered before has been started again, and the next one will do.
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && via.node_id.is_some()
                        && last_join.elapsed() < deadline.timeout =>
                {
                    self.describe(&self.router.bootstrap, deadline)?
                }
                described => described?,
            };
            if let Some(topology) = self.router.known() {
                return Ok(topology);
            }
            if state.servers.len() > joined {
                joined = state.servers.len();
                last_join = Instant::now();
            } else if last_join.elapsed() >= deadline.timeout {
                return Err(self.not_ready(&state));
            }
            deadline.announce(self.not_ready(&state));
            deadline.pause(last_join.elapsed().max(Duration::from_millis(1)))?;
        }
    }

    /// The error for a cluster that has no map yet.
    pub(crate) fn not_ready(&self, state: &State) -> Error {
        let name = &self.router.bootstrap.name;
        let joined = state.servers.len();
        Error::unavailable(match state.expected_servers {
            _ if state.is_of_follower() => {
                format!("{name} is not ready: that follower does not have all its tables yet")
            }
            0 => format!("{name} is not ready: that server has not reached its coordinator"),
            expected => {
                format!("{name} is not ready: {joined} of its {expected} servers have joined")
            }
        })
    }

    /// The state as a node knows it, and which node that was.
    pub(crate) fn describe(
        &self,
        node: &Endpoint,
        deadline: &Deadline,
    ) -> Result<(State, Endpoint)> {
        let call = self.versioned(request::Call::Describe(Describe::default()));
        let mut pipeline = Pipeline::new(node, vec![call]);
        self.exchange(std::slice::from_mut(&mut pipeline), Purpose::Read, deadline)?;
        let via = pipeline.peer().clone();
        let Answer::State(state) = pipeline.into_response()?.answer else {
            return Err(Error::unexpected("the cluster's state"));
        };
        self.router.adopt(&state, &via)?;
        Ok((state, via))
    }

    /// The state as the coordinator knows it.
    pub(crate) fn state(&self, deadline: &Deadline) -> Result<State> {
        self.retry(deadline, |topology, deadline| {
            Ok(self.describe(&topology.coordinator, deadline)?.0)
        })
    }

    /// The coordinator's state, unless it is no newer than the version `known`.
    pub(crate) fn state_after(&self, known: u64, deadline: &Deadline) -> Result<Option<State>> {
        self.retry(deadline, |topology, deadline| {
            let call = request::Call::Describe(Describe { known, without_tables: false });
            let response = self.ask(&topology.coordinator, call, Purpose::Read, deadline)?;
            let Answer::State(state) = response.answer else { return Ok(None) };
            self.router.adopt(&state, &topology.coordinator)?;
            Ok(Some(state))
        })
    }

    pub(crate) fn ask_coordinator(
        &self,
        call: request::Call,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Answer> {
        self.retry(deadline, |topology, deadline| {
            Ok(self.ask(&topology.coordinator, call.clone(), purpose, deadline)?.answer)
        })
    }

    /// Asks the coordinator for a change. Later requests carry the version that it answers with.
    pub(crate) fn coordinate(
        &self,
        call: request::Call,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Changed> {
        let answer = self.ask_coordinator(call, purpose, deadline)?;
        let Answer::Changed(changed) = answer else { return Err(Error::unexpected("a change")) };
        self.router.note_version(changed.state_version);
        Ok(changed)
    }

    /// One call to one node, whatever becomes of the map.
    pub(crate) fn ask(
        &self,
        node: &Endpoint,
        call: request::Call,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Response> {
        self.with_session(|session| session.call(node, self.versioned(call), purpose, deadline))
    }

    /// The same call to each of several nodes, with each one's outcome.
    pub(crate) fn ask_all(
        &self,
        nodes: &[Endpoint],
        call: &request::Call,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Vec<Result<Response>>> {
        let pipeline = |node| Pipeline::new(node, vec![self.versioned(call.clone())]);
        let mut pipelines: Vec<_> = nodes.iter().map(pipeline).collect();
        self.exchange(&mut pipelines, purpose, deadline)?;
        Ok(pipelines.into_iter().map(Pipeline::into_response).collect())
    }

    /// Runs the pipelines on an idle session.
    pub(crate) fn exchange(
        &self,
        pipelines: &mut [Pipeline<'_>],
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<()> {
        self.with_session(|session| session.exchange(pipelines, purpose, deadline))
    }

    fn versioned<'a>(&self, call: request::Call) -> Call<'a> {
        Call::new(call).at_version(self.state_version())
    }
}
