//! One process's connection to a cluster: what it knows of it, and its lanes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use shardwell_model::SlotSet;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Changed, Describe, State, request};

use crate::atlas::Atlas;
use crate::backlog::Backlog;
use crate::job::Geo;
use crate::leases::Leases;
use crate::net::{Call, Conversation, Credentials, Endpoint, Lane, Patience, Purpose};
use crate::topology::Topology;
use crate::{Error, Options, Result};

const MOST_IDLE_LANES: usize = 32;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Client {
    pub(crate) atlas: Arc<Atlas>,
    pub(crate) options: Options,
    pub(crate) backlog: Backlog,
    pub(crate) leases: Leases,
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
            .try_for_each(|it| shardwell_wire::transport::check_address(it))
            .map_err(Error::invalid)?;
        if options.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above zero"));
        }
        let credentials = Credentials::new(&options, &addresses)?;
        let entrance = Endpoint { name, addresses, node_id: None, duty: None };
        Ok(Self::with(Atlas::new(entrance, credentials, options.clone(), cluster_id), options))
    }

    fn with(atlas: Atlas, options: Options) -> Self {
        let (backlog, leases, idle, geo, closed) = Default::default();
        Self { atlas: Arc::new(atlas), options, backlog, leases, idle, geo, closed }
    }

    /// A client for a forked child: the same knowledge, but sessions and sockets of its own.
    pub(crate) fn after_fork(&self) -> Self {
        if let Ok(mut inherited) = self.idle.try_lock() {
            inherited.clear();
        }
        Self {
            closed: self.closed.load(Ordering::Relaxed).into(),
            ..Self::with(self.atlas.after_fork(), self.options.clone())
        }
    }

    pub(crate) fn geo(&self) -> Option<Arc<Geo>> {
        lock(&self.geo).upgrade()
    }

    pub(crate) fn patience(&self) -> Patience {
        Patience::new(&self.options)
    }

    pub(crate) fn state_version(&self) -> u64 {
        self.atlas.state_version()
    }

    /// Begins a call: waits for the pushes made with `wait=false`, and gives their first error.
    pub(crate) fn begin(&self) -> Result<Patience> {
        self.check_open()?;
        let patience = self.patience();
        self.backlog.settle(&patience)?;
        // Closing may have dropped what it waited for.
        self.check_open().map(|()| patience)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.closed.load(Ordering::Relaxed) {
            true => {
                Err(Error::invalid(format!("the handle to {} is closed", self.atlas.entrance.name)))
            }
            false => Ok(()),
        }
    }

    /// Sends what is queued, and then ends the sessions. Repeats are harmless.
    pub(crate) fn close(&self) -> Result<()> {
        if self.closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let result = self.backlog.finish(&self.patience());
        self.leases.end(self);
        std::mem::take(&mut *lock(&self.idle)).into_iter().for_each(Lane::end);
        result
    }

    /// Waits, the first time, until the cluster has all its servers.
    pub(crate) fn topology(&self) -> Result<Arc<Topology>> {
        if let Some(topology) = self.atlas.known() {
            return Ok(topology);
        }
        self.check_open()?;
        let (patience, mut via) = (self.patience(), self.atlas.entrance.clone());
        let (mut joined, mut since) = (0, Instant::now());
        loop {
            let state;
            (state, via) = self.describe(&via, &patience)?;
            if let Some(topology) = self.atlas.known() {
                return Ok(topology);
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
        let (name, joined) = (&self.atlas.entrance.name, state.servers.len());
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
            self.ask(node, request::Call::Describe(Describe::default()), Purpose::Read, patience)?;
        let Answer::State(state) = conversation.take_answer()? else {
            return Err(Error::unexpected("the cluster's state"));
        };
        let via = conversation.reached.unwrap_or_else(|| node.clone());
        self.atlas.adopt(&state, &via)?;
        Ok((state, via))
    }

    /// Does `work` again if the map changes under it. See [`Atlas::routed`].
    pub(crate) fn routed<T>(
        &self,
        patience: &Patience,
        work: impl FnMut(&Topology, &Patience) -> Result<T>,
    ) -> Result<T> {
        self.atlas.routed(self.topology()?, patience, work)
    }

    /// The state as the coordinator knows it.
    pub(crate) fn state(&self, patience: &Patience) -> Result<State> {
        self.routed(patience, |topology, patience| {
            Ok(self.describe(&topology.coordinator, patience)?.0)
        })
    }

    pub(crate) fn ask_coordinator(
        &self,
        call: request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Answer> {
        self.routed(patience, |topology, patience| {
            self.ask(&topology.coordinator, call.clone(), purpose, patience)?.take_answer()
        })
    }

    /// Asks the coordinator for a change. Later requests carry the version that it answers with.
    pub(crate) fn coordinate(
        &self,
        call: request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Changed> {
        let answer = self.ask_coordinator(call, purpose, patience)?;
        let Answer::Changed(changed) = answer else { return Err(Error::unexpected("a change")) };
        self.atlas.note_version(changed.state_version);
        Ok(changed)
    }

    /// Asks about each of some slots once, wherever it is. Gives the answers with their servers' ids.
    pub(crate) fn ask_slots(
        &self,
        mut left: SlotSet,
        call: impl Fn(Vec<u8>) -> request::Call,
        purpose: Purpose,
        patience: &Patience,
    ) -> Result<Vec<(Option<u64>, Answer)>> {
        let mut answers = Vec::new();
        self.routed(patience, |topology, patience| {
            let ask = |(server, slots): (usize, SlotSet)| {
                let call = Call::new(call(slots.to_bytes()), self.state_version());
                (slots, Conversation::new(&topology.servers[server], vec![call]))
            };
            let (shares, mut asked): (Vec<_>, Vec<_>) = topology.split(left).map(ask).unzip();
            let result = self.exchange(purpose, patience, &mut asked);
            let result = result
                .and_then(|()| asked.iter().find_map(Conversation::error).map_or(Ok(()), Err));
            for (slots, mut asked) in shares.into_iter().zip(asked) {
                if let Some(answer) =
                    asked.calls[0].answer.take().filter(|it| !matches!(it, Answer::Refusal(_)))
                {
                    left = left.difference(&slots);
                    answers.push((asked.endpoint.node_id, answer));
                }
            }
            result.map_err(|error| {
                if purpose == Purpose::Write && !answers.is_empty() {
                    error.in_doubt()
                } else {
                    error
                }
            })
        })?;
        Ok(answers)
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
        let mut conversations: Vec<_> = nodes.into_iter().map(ask).collect();
        self.exchange(purpose, patience, &mut conversations).map(|()| conversations)
    }

    /// Carries out the conversations, on an idle lane or a new one.
    pub(crate) fn exchange(
        &self,
        purpose: Purpose,
        patience: &Patience,
        conversations: &mut [Conversation<'_>],
    ) -> Result<()> {
        self.with_lane(|lane| {
            lane.exchange(conversations, purpose, &self.atlas.credentials, patience)
        })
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
