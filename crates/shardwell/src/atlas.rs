//! Keeps a process's map of the cluster current, and takes calls round a change in it.
//!
//! Nothing is polled while calls succeed. A refusal, a failure or a long silence makes it look.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use shardwell_model::limits::{RESEND_WINDOW, SERVER_HEARTBEAT};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Describe, State, request};

use crate::client::lock;
use crate::error::{Detour, Duty};
use crate::net::{Call, Conversation, Credentials, Endpoint, Lane, Lookout, Patience, Purpose};
use crate::topology::Topology;
use crate::{Error, ErrorKind, Options, Result};

/// The longest pause before a call that found its slots on the move is tried again.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// Between looks on behalf of calls that are only slow.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// Servers to ask before the cluster counts as gone.
const MOST_ASKED: usize = 3;

pub(crate) struct Atlas {
    /// The addresses that the user gave.
    pub(crate) entrance: Endpoint,
    pub(crate) credentials: Credentials,
    options: Options,
    /// The only cluster that will do, for a handle that was made in another process.
    cluster_id: Option<u64>,
    topology: Mutex<Option<Arc<Topology>>>,
    /// The newest version of the state that this client has seen.
    state_version: AtomicU64,
    scout: Mutex<Scout>,
}

struct Scout {
    lane: Lane,
    looked: Instant,
    /// Goes round the servers.
    turn: usize,
}

impl Atlas {
    pub(crate) fn new(
        entrance: Endpoint,
        credentials: Credentials,
        options: Options,
        cluster_id: Option<u64>,
    ) -> Self {
        let scout = Scout {
            lane: Lane::new(),
            looked: Instant::now(),
            turn: shardwell_model::random_u64() as u16 as usize,
        };
        Self {
            entrance,
            credentials,
            options,
            cluster_id,
            topology: Mutex::default(),
            state_version: 0.into(),
            scout: scout.into(),
        }
    }

    pub(crate) fn after_fork(&self) -> Self {
        if let Ok(mut inherited) = self.scout.try_lock() {
            inherited.lane = Lane::new();
        }
        let topology = self.topology.try_lock().ok().and_then(|topology| topology.clone());
        Self {
            topology: topology.into(),
            state_version: self.state_version().into(),
            ..Self::new(
                self.entrance.clone(),
                self.credentials.clone(),
                self.options.clone(),
                self.cluster_id,
            )
        }
    }

    pub(crate) fn state_version(&self) -> u64 {
        self.state_version.load(Ordering::Relaxed)
    }

    pub(crate) fn note_version(&self, version: u64) {
        self.state_version.fetch_max(version, Ordering::Relaxed);
    }

    pub(crate) fn known(&self) -> Option<Arc<Topology>> {
        lock(&self.topology).clone()
    }

    /// Takes up a state that came from `via`, if it has a map and is newer.
    pub(crate) fn adopt(&self, state: &State, via: &Endpoint) -> Result<()> {
        let mut topology = lock(&self.topology);
        let cluster_id = topology.as_ref().map(|it| it.state.cluster_id).or(self.cluster_id);
        if state.map.is_none() {
            return Ok(());
        }
        if cluster_id.is_some_and(|id| id != state.cluster_id) {
            let why = "was restarted since this handle was made, and what it held is gone";
            return Err(Error::unavailable(format!("{} {why}", self.entrance.name)));
        }
        self.note_version(state.version);
        if topology.as_ref().is_none_or(|old| old.state.version < state.version) {
            let via = topology.as_ref().map_or(via, |old| &old.via);
            *topology = Some(Arc::new(Topology::new(state, via, topology.as_deref())?));
        }
        Ok(())
    }

    /// Does `work` under the newest map, and again for as long as a newer one could help.
    pub(crate) fn routed<T>(
        self: &Arc<Self>,
        mut topology: Arc<Topology>,
        patience: &Patience,
        mut work: impl FnMut(&Topology, &Patience) -> Result<T>,
    ) -> Result<T> {
        let (began, mut stuck_since, mut in_doubt) =
            ((Instant::now(), SystemTime::now()), None, false);
        loop {
            let mut watching = patience.clone();
            watching.lookout =
                Some(Arc::new(Watch { atlas: self.clone(), topology: topology.clone() }));
            let mut error = match work(&topology, &watching) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            patience.resume_after(&watching);
            in_doubt |= error.kind() == ErrorKind::OutcomeUnknown;
            let (detour, stuck) =
                (error.detour.take(), stuck_since.get_or_insert_with(Instant::now).elapsed());
            let (has_hope, suspect) = match detour {
                None => (false, None),
                Some(Detour::Silent(duty)) => (false, Some(duty)),
                Some(Detour::Absent(duty)) => (self.look(Some(duty), true), Some(duty)),
                Some(Detour::Moved) => {
                    self.look(None, false);
                    (true, None)
                }
            };
            let newer = self.known().expect("there was one");
            let has_changed = (newer.state.map_version(), newer.state.term)
                != (topology.state.map_version(), topology.state.term);
            let is_hopeless = !has_hope
                || suspect.is_some_and(|duty| {
                    !topology.has_passed(duty, &newer) && !newer.has_successor(duty)
                })
                || !has_changed && stuck >= patience.timeout
                || in_doubt
                    && began.0.elapsed().max(began.1.elapsed().unwrap_or_default()) > RESEND_WINDOW;
            if is_hopeless {
                if let Some(Duty::Server { node_id }) = suspect
                    && let Some(loss) = newer.state.describe_loss(node_id)
                {
                    error = error.and(loss);
                }
                return Err(if in_doubt && error.kind() == ErrorKind::Unavailable {
                    error.in_doubt()
                } else {
                    error
                });
            }
            stuck_since.take_if(|_| has_changed);
            patience.pause(if has_changed {
                Duration::ZERO
            } else {
                (stuck / 2).clamp(LONGEST_PAUSE / 20, LONGEST_PAUSE)
            })?;
            topology = newer;
        }
    }

    /// Asks others than `suspect` for a newer state. Says whether any answered who would know of one.
    fn look(&self, suspect: Option<Duty>, thorough: bool) -> bool {
        let (mut scout, topology) = (lock(&self.scout), self.known().expect("a call was made"));
        let suspect = suspect.and_then(|duty| match duty {
            Duty::Coordinator => topology.coordinator.node_id,
            Duty::Server { node_id } => Some(node_id),
        });
        scout.turn += 1;
        let (before, after) = topology.servers.split_at(scout.turn % topology.servers.len());
        let servers = after
            .iter()
            .chain(before)
            .filter(|it| ![suspect, topology.coordinator.node_id].contains(&it.node_id));
        let others =
            servers.take(if thorough { MOST_ASKED } else { 1 }).filter(|_| topology.is_elected());
        let mut answered = false;
        for node in
            std::iter::once(&topology.coordinator).filter(|it| it.node_id != suspect).chain(others)
        {
            answered |= self.ask(&mut scout.lane, node, topology.state.version);
            if self.known().is_some_and(|it| it.state.version > topology.state.version) {
                break;
            }
        }
        // Every server may have been replaced while this client was idle.
        if thorough && !answered && topology.is_elected() {
            answered = self.ask(&mut scout.lane, &self.entrance, 0);
        }
        scout.looked = Instant::now();
        answered
    }

    fn ask(&self, lane: &mut Lane, node: &Endpoint, known: u64) -> bool {
        let mut patience = Patience::brief(&self.options);
        patience.timeout = SERVER_HEARTBEAT * node.addresses.len() as u32;
        let mut asked = [Conversation::new(
            node,
            vec![Call::new(request::Call::Describe(Describe { known }), 0)],
        )];
        let answer = lane.exchange(&mut asked, Purpose::Read, &self.credentials, &patience);
        match answer.and_then(|()| asked[0].take_answer()) {
            Ok(Answer::State(state)) => self.adopt(&state, node).is_ok(),
            Ok(_) => true,
            // One that is only slow may yet answer.
            Err(error) => matches!(error.detour, Some(Detour::Silent(_))),
        }
    }
}

/// The lookout of a call that was made under `topology`.
struct Watch {
    atlas: Arc<Atlas>,
    topology: Arc<Topology>,
}

impl Lookout for Watch {
    fn is_replaced(&self, duty: Duty, has_failed: bool) -> bool {
        let has_passed =
            || self.atlas.known().is_some_and(|newer| self.topology.has_passed(duty, &newer));
        let is_due = || {
            self.atlas
                .scout
                .try_lock()
                .is_ok_and(|it| has_failed || it.looked.elapsed() > LOOK_INTERVAL)
        };
        if !has_passed()
            && (has_failed || self.topology.state.replicas > 1 || self.topology.is_elected())
            && is_due()
        {
            self.atlas.look(Some(duty), false);
        }
        has_passed()
    }
}
