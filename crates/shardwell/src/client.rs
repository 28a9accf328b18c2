//! One process's connection to a cluster: what it knows of it, and its lanes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Changed, Empty, State, request};

use crate::backlog::Backlog;
use crate::job::Geo;
use crate::net::{Call, Conversation, Endpoint, Lane, Patience, Purpose};
use crate::topology::Topology;
use crate::{Error, Options, Result};

const MOST_IDLE_LANES: usize = 32;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Client {
    /// The addresses that the user gave.
    pub(crate) entrance: Endpoint,
    pub(crate) options: Options,
    pub(crate) backlog: Backlog,
    /// The only cluster that will do, for a handle that was made in another process.
    cluster_id: Option<u64>,
    topology: Mutex<Option<Arc<Topology>>>,
    /// The newest version of the state that this client has seen.
    state_version: AtomicU64,
    idle: Mutex<Vec<Lane>>,
    /// The local copies of the geo job that runs on this connection.
    pub(crate) geo: Mutex<Weak<Geo>>,
    closed: AtomicBool,
}

impl Client {
    /// Touches no socket.
    pub(crate) fn new(addresses: &str, options: Options, cluster_id: Option<u64>) -> Result<Self> {
        let name = format!("the cluster at {addresses}");
        let addresses: Vec<String> = addresses.split(',').map(|it| it.trim().into()).collect();
        addresses
            .iter()
            .try_for_each(|it| shardwell_wire::check_address(it))
            .map_err(Error::invalid)?;
        if options.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above zero"));
        }
        Ok(Self::at(Endpoint { name, addresses, node_id: None }, options, cluster_id))
    }

    fn at(entrance: Endpoint, options: Options, cluster_id: Option<u64>) -> Self {
        Self {
            entrance,
            options,
            backlog: Backlog::default(),
            cluster_id,
            topology: Mutex::default(),
            state_version: AtomicU64::new(0),
            idle: Mutex::default(),
            geo: Mutex::default(),
            closed: AtomicBool::new(false),
        }
    }

    /// A client for a forked child: the same knowledge, but sessions and sockets of its own.
    pub(crate) fn after_fork(&self) -> Self {
        if let Ok(mut inherited) = self.idle.try_lock() {
            inherited.clear();
        }
        let topology = self.topology.try_lock().ok().and_then(|topology| topology.clone());
        Self {
            topology: Mutex::new(topology),
            state_version: self.state_version().into(),
            closed: self.closed.load(Ordering::Relaxed).into(),
            ..Self::at(self.entrance.clone(), self.options.clone(), self.cluster_id)
        }
    }

    pub(crate) fn geo(&self) -> Option<Arc<Geo>> {
        lock(&self.geo).upgrade()
    }

    pub(crate) fn patience(&self) -> Patience {
        Patience::new(&self.options)
    }

    pub(crate) fn state_version(&self) -> u64 {
        self.state_version.load(Ordering::Relaxed)
    }

    /// Begins a call: waits for the pushes made with `wait=false`, and gives their first error.
    pub(crate) fn begin(&self) -> Result<Patience> {
        self.check_open()?;
        let patience = self.patience();
        self.backlog.settle(&patience)?;
        Ok(patience)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.closed.load(Ordering::Relaxed) {
            true => Err(Error::invalid(format!("the handle to {} is closed", self.entrance.name))),
            false => Ok(()),
        }
    }

    /// Sends what is queued, and then ends the sessions. Repeats are harmless.
    pub(crate) fn close(&self) -> Result<()> {
        if self.closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let result = self.backlog.finish(&self.patience());
        std::mem::take(&mut *lock(&self.idle)).into_iter().for_each(Lane::end);
        result
    }

    /// Waits, the first time, until the cluster has all its servers.
    pub(crate) fn topology(&self) -> Result<Arc<Topology>> {
        if let Some(topology) = &*lock(&self.topology) {
            return Ok(topology.clone());
        }
        self.check_open()?;
        let (patience, mut via) = (self.patience(), self.entrance.clone());
        let (mut joined, mut since) = (0, Instant::now());
        loop {
            let state;
            (state, via) = self.describe(&via, &patience)?;
            if let Some(topology) = Topology::new(&state, &via)? {
                if self.cluster_id.is_some_and(|id| id != topology.cluster_id) {
                    let why = "was restarted since this handle was made, and what it held is gone";
                    return Err(Error::unavailable(format!("{} {why}", self.entrance.name)));
                }
                return Ok(lock(&self.topology).get_or_insert(Arc::new(topology)).clone());
            }
            if state.servers.len() > joined {
                (joined, since) = (state.servers.len(), Instant::now());
            } else if since.elapsed() >= patience.timeout {
                return Err(self.unformed(&state));
            }
            patience.pause(since.elapsed().max(Duration::from_millis(1)))?;
        }
    }

    pub(crate) fn unformed(&self, state: &State) -> Error {
        let (name, joined) = (&self.entrance.name, state.servers.len());
        Error::unavailable(match state.expected_servers {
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
        patience: &Patience,
    ) -> Result<(State, Endpoint)> {
        let mut conversation =
            self.ask(node, request::Call::Describe(Empty {}), Purpose::Read, patience)?;
        let Answer::State(state) = conversation.take_answer()? else {
            return Err(Error::unexpected("the cluster's state"));
        };
        if self.cluster_id.is_none_or(|id| id == state.cluster_id) {
            self.state_version.fetch_max(state.version, Ordering::Relaxed);
        }
        Ok((state, conversation.reached.unwrap_or_else(|| node.clone())))
    }

    /// Asks the coordinator about a table. Later requests carry the version that it answers with.
    pub(crate) fn coordinate(
        &self,
        call: request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Changed> {
        let topology = self.topology()?;
        let answer = self.ask(&topology.coordinator, call, purpose, patience)?.take_answer()?;
        let Answer::Changed(changed) = answer else { return Err(Error::unexpected("a change")) };
        self.state_version.fetch_max(changed.state_version, Ordering::Relaxed);
        Ok(changed)
    }

    /// One call to one node.
    pub(crate) fn ask<'a>(
        &self,
        node: &'a Endpoint,
        call: request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Conversation<'a>> {
        let mut answered = self.ask_all([node], &call, purpose, patience)?;
        Ok(answered.pop().expect("one was asked"))
    }

    /// The same call to each of several nodes.
    pub(crate) fn ask_all<'a>(
        &self,
        nodes: impl IntoIterator<Item = &'a Endpoint>,
        call: &request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Vec<Conversation<'a>>> {
        let ask =
            |node| Conversation::new(node, vec![Call::new(call.clone(), self.state_version())]);
        self.exchange(purpose, patience, nodes.into_iter().map(ask).collect())
    }

    /// Carries out the conversations, on an idle lane or a new one.
    pub(crate) fn exchange<'a>(
        &self,
        purpose: Purpose,
        patience: &Patience,
        mut conversations: Vec<Conversation<'a>>,
    ) -> Result<Vec<Conversation<'a>>> {
        let token = self.options.token.as_deref();
        self.with_lane(|lane| lane.exchange(&mut conversations, purpose, token, patience))?;
        Ok(conversations)
    }

    pub(crate) fn with_lane<T>(&self, work: impl FnOnce(&mut Lane) -> T) -> T {
        let mut lane = lock(&self.idle).pop().unwrap_or_else(Lane::new);
        let result = work(&mut lane);
        let mut idle = lock(&self.idle);
        if idle.len() < MOST_IDLE_LANES {
            idle.push(lane);
        } else {
            lane.end();
        }
        result
    }
}
