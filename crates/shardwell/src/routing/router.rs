//! Keeps a process's map of the cluster current.
//!
//! Nothing is polled while calls succeed. A refusal, a failure or a long silence starts a probe.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_model::limits::PROBE_TIMEOUT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Describe, State, request};

use super::topology::Topology;
use crate::error::{Reroute, Role};
use crate::threads::lock;
use crate::transport::{Call, Credentials, Deadline, Endpoint, FailoverDetector, Purpose, Session};
use crate::{Error, Options, Result};

/// The least time between probes on behalf of calls that are only slow.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// Servers to ask before the cluster counts as gone.
const MOST_PROBED: usize = 3;

pub(crate) struct Router {
    /// The addresses that the user gave.
    pub(crate) bootstrap: Endpoint,
    pub(super) credentials: Arc<Credentials>,
    options: Options,
    /// The only cluster that will do, for a handle that was made in another process.
    cluster_id: Option<u64>,
    topology: Mutex<Option<Arc<Topology>>>,
    /// The newest version of the state that this client has seen.
    state_version: AtomicU64,
    prober: Mutex<Prober>,
}

/// Asks nodes for a newer state, on connections that no call is using.
struct Prober {
    session: Session,
    last_probe: Instant,
    /// Goes round the servers.
    turn: usize,
}

impl Router {
    pub(super) fn new(
        bootstrap: Endpoint,
        credentials: Arc<Credentials>,
        options: Options,
        cluster_id: Option<u64>,
    ) -> Self {
        let prober = Prober {
            session: Session::new(&credentials),
            last_probe: Instant::now(),
            turn: shardwell_model::random_u64() as u16 as usize,
        };
        Self {
            bootstrap,
            credentials,
            options,
            cluster_id,
            topology: Mutex::default(),
            state_version: 0.into(),
            prober: prober.into(),
        }
    }

    /// A router for a forked child, which must not wait for the locks that it inherited.
    pub(super) fn after_fork(&self) -> Self {
        if let Ok(mut inherited) = self.prober.try_lock() {
            inherited.session = Session::new(&self.credentials);
        }
        let topology = self.topology.try_lock().ok().and_then(|topology| topology.clone());
        Self {
            topology: topology.into(),
            state_version: self.state_version().into(),
            ..Self::new(
                self.bootstrap.clone(),
                self.credentials.clone(),
                self.options.clone(),
                self.cluster_id,
            )
        }
    }

    pub(super) fn state_version(&self) -> u64 {
        self.state_version.load(Ordering::Relaxed)
    }

    pub(super) fn note_version(&self, version: u64) {
        self.state_version.fetch_max(version, Ordering::Relaxed);
    }

    /// The newest topology, or `None` until the cluster has been reached.
    pub(crate) fn known(&self) -> Option<Arc<Topology>> {
        lock(&self.topology).clone()
    }

    /// Takes up a state that came from `via`, if it has a map and is newer.
    pub(super) fn adopt(&self, state: &State, via: &Endpoint) -> Result<()> {
        if state.map.is_none() {
            return Ok(());
        }
        let mut topology = lock(&self.topology);
        let cluster_id = topology.as_ref().map(|old| old.state.cluster_id).or(self.cluster_id);
        if cluster_id.is_some_and(|id| id != state.cluster_id) {
            let why = "was restarted since this handle was made, and what it held is gone";
            return Err(Error::unavailable(format!("{} {why}", self.bootstrap.name)));
        }
        self.note_version(state.version);
        if topology.as_ref().is_none_or(|old| old.state.version < state.version) {
            let via = topology.as_ref().map_or(via, |old| &old.via);
            let mut new = Topology::new(state, via, topology.as_deref())?;
            if let ([server], true) = (&mut new.servers[..], state.is_of_follower()) {
                // Followers that each have all the rows can stand in for one another.
                let others = self.bootstrap.addresses.iter().filter(|&it| *it != via.addresses[0]);
                server.addresses.extend(others.cloned());
                new.coordinator.addresses.clone_from(&server.addresses);
            }
            *topology = Some(Arc::new(new));
        }
        Ok(())
    }

    /// A detector for a call that is made under `topology`.
    pub(super) fn detector(
        self: &Arc<Self>,
        topology: &Arc<Topology>,
    ) -> Arc<dyn FailoverDetector> {
        Arc::new(Detector { router: self.clone(), topology: topology.clone() })
    }

    /// Asks nodes other than `suspect` for a newer state. Returns whether any answered that would
    /// know of one.
    pub(super) fn probe(&self, suspect: Option<Role>, thorough: bool) -> bool {
        let mut prober = lock(&self.prober);
        let topology = self.known().expect("a call was made");
        let coordinator = topology.coordinator.node_id;
        let suspect = suspect.and_then(|role| match role {
            Role::Coordinator => coordinator,
            Role::Server { node_id } => Some(node_id),
        });
        let mut nodes = Vec::new();
        if coordinator != suspect {
            nodes.push(&topology.coordinator);
        }
        // Only after an election can a server know more than the coordinator that we know.
        if topology.has_succession() {
            prober.turn += 1;
            let (before, after) = topology.servers.split_at(prober.turn % topology.servers.len());
            let servers = after.iter().chain(before);
            let others = servers.filter(|server| ![suspect, coordinator].contains(&server.node_id));
            nodes.extend(others.take(if thorough { MOST_PROBED } else { 1 }));
        }
        let mut answered = false;
        for node in nodes {
            answered |= self.probe_node(&mut prober.session, node, topology.state.version);
            if self.known().is_some_and(|newer| newer.state.version > topology.state.version) {
                break;
            }
        }
        // Every server may have been replaced while this client was idle.
        if thorough && !answered && topology.has_succession() {
            answered = self.probe_node(&mut prober.session, &self.bootstrap, 0);
        }
        prober.last_probe = Instant::now();
        answered
    }

    fn probe_node(&self, session: &mut Session, node: &Endpoint, known: u64) -> bool {
        let mut deadline = Deadline::brief(&self.options);
        deadline.timeout = PROBE_TIMEOUT * node.addresses.len() as u32;
        let call = Call::new(request::Call::Describe(Describe { known, without_tables: true }));
        match session.call(node, call, Purpose::Read, &deadline).map(|response| response.answer) {
            Ok(Answer::State(state)) => self.adopt(&state, node).is_ok(),
            Ok(_) => true,
            // A node that is only slow may yet answer.
            Err(error) => matches!(error.reroute, Some(Reroute::Silent(_))),
        }
    }
}

struct Detector {
    router: Arc<Router>,
    /// The one under which the call was made.
    topology: Arc<Topology>,
}

impl FailoverDetector for Detector {
    fn is_replaced(&self, role: Role, has_failed: bool) -> bool {
        let has_passed =
            || self.router.known().is_some_and(|newer| self.topology.has_passed(role, &newer));
        let can_fail_over = self.topology.state.replicas > 1 || self.topology.has_succession();
        let is_due = || {
            let prober = self.router.prober.try_lock();
            prober.is_ok_and(|prober| has_failed || prober.last_probe.elapsed() > PROBE_INTERVAL)
        };
        if !has_passed() && (has_failed || can_fail_over) && is_due() {
            self.router.probe(Some(role), false);
        }
        has_passed()
    }
}
