//! Finds out which node coordinates, stands when none does, and leads when it has won.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_control::cluster::Coordinator as Machine;
use shardwell_model::limits::{HEARTBEAT, HEARTBEAT_INTERVAL, JOIN_TIMEOUT};
use shardwell_model::{random_u64, wall_micros};
use shardwell_wire::messages::{Member, State};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Leadership;
use super::files::Files;
use super::meta_store::{LeadershipLease, StoreError};
use super::sequencer::Sequencer;
use super::state::ClusterState;
use crate::clock::TICK;
use crate::cluster::peers::Peers;
use crate::coordinator::Coordinator;
use crate::lifecycle::Lifecycle;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Candidate {
    pub(crate) member: Member,
    /// How many servers and replicas the cluster has, if this node founds it.
    pub(crate) servers: u32,
    pub(crate) replicas: u32,
    /// That of the data in this node's folder, or 0.
    pub(crate) cluster_id: u64,
    /// The ranks that an earlier coordinator had have ended with it.
    pub(crate) is_launched: bool,
    pub(crate) leadership: Arc<Leadership>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) lifecycle: Arc<Lifecycle>,
}

impl Candidate {
    pub(crate) async fn run(self) {
        let start = Instant::now();
        let mut has_warned = false;
        let mut in_touch = self.lifecycle.in_touch.subscribe();
        loop {
            match self.follow_or_lead().await {
                Ok(()) => has_warned = false,
                Err(error) => {
                    let is_final =
                        matches!(error, StoreError::Refused(_)) || start.elapsed() > JOIN_TIMEOUT;
                    if is_final && self.lifecycle.is_joining() {
                        return self.lifecycle.fail(error.to_string());
                    }
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error}");
                    }
                }
            }
            sleep(RETRY_PAUSE).await;
            let _ = timeout(HEARTBEAT, in_touch.wait_for(|&in_touch| !in_touch)).await;
        }
    }

    async fn follow_or_lead(&self) -> Result<(), StoreError> {
        let store = &self.leadership.store;
        if let Some((leader, lease)) = store.leader().await? {
            let is_other = leader.node_id != self.member.node_id;
            let is_in_touch = *self.lifecycle.in_touch.borrow();
            if is_other && (is_in_touch || !self.peers.connector.is_refused_by(&leader).await) {
                self.follow(&leader);
                return Ok(());
            }
            // Deposing a leader that lives is safe too: it can store no state and no job snapshot,
            // and the read leases that it has granted end before a successor replaces any server.
            store.revoke(lease).await;
        }
        let asked = Instant::now();
        let Some(mut lease) = store.campaign(&self.member).await? else { return Ok(()) };
        let machine = self.machine_after(lease.state.take());
        let known = self.leadership.state();
        let state = machine.state();
        // A fixed coordinator is offered its cluster's state by its own server.
        let is_foreign = self.cluster_id != 0 && state.cluster_id != self.cluster_id;
        if is_foreign && known.version == 0 && store.is_shared() {
            store.revoke(lease.id).await;
            let why = "the data folder is of a cluster whose state is not stored there; put that \
                       state back, or give the server another --data";
            return Err(StoreError::Refused(why.into()));
        }
        if known.version > 0
            && (state.cluster_id != known.cluster_id || state.version <= known.version)
        {
            store.revoke(lease.id).await;
            let why = "the cluster's stored state is gone; serving with the last map";
            return Err(StoreError::Refused(why.into()));
        }
        if store.store(&mut lease, state).await? {
            self.lead(lease, Arc::new(ClusterState::new(machine, asked))).await;
        }
        Ok(())
    }

    fn machine_after(&self, stored: Option<State>) -> Machine {
        let store = &self.leadership.store;
        let mut machine =
            Machine::new(random_u64().max(1), self.member.clone(), self.servers, self.replicas);
        // A term tells clients to wait for a successor, which may be this node after a restart.
        if store.is_shared() || self.member.is_durable() {
            let state = stored.unwrap_or_else(|| machine.state().clone());
            machine =
                Machine::succeed(state, self.member.clone(), wall_micros()).expecting(self.servers);
        }
        if !store.is_shared() && self.member.is_durable() {
            machine.note_start(wall_micros());
        }
        machine
    }

    fn follow(&self, leader: &Member) {
        let address = Some(self.peers.connector.address_of(leader).to_owned());
        self.leadership
            .address
            .send_if_modified(|known| std::mem::replace(known, address.clone()) != address);
    }

    /// It goes on while the store is away, but can then change nothing and grants no read leases.
    async fn lead(&self, lease: LeadershipLease, cluster: Arc<ClusterState>) {
        let sequencer = Arc::new(Sequencer::new(cluster.clone(), self.peers.clone()));
        let coordinator = Coordinator {
            cluster: cluster.clone(),
            sequencer: sequencer.clone(),
            files: Arc::new(Files::new(cluster.clone(), self.peers.clone())),
            turn: Default::default(),
        };
        if self.leadership.store.is_shared() {
            tracing::info!("this server coordinates");
        }
        self.leadership.current.send_replace(Some(Arc::new(coordinator)));
        self.follow(&self.member);
        let why = tokio::select! {
            () = self.renew(lease.id, &cluster) => "its lease has ended".into(),
            () = self.store_changes(lease, &cluster) => "another has taken its place".into(),
            error = sequencer.keep_snapshots(self.is_launched) => error.message,
            never = self.keep_time(&cluster, &sequencer) => match never {},
        };
        self.leadership.current.send_replace(None);
        cluster.depose();
        tracing::warn!("this server no longer coordinates: {why}");
    }

    /// Returns when the lease has ended.
    async fn renew(&self, lease: i64, cluster: &ClusterState) {
        loop {
            let asked = Instant::now();
            match self.leadership.store.renew(lease).await {
                Ok(true) => cluster.confirm(asked),
                Ok(false) => return,
                Err(_) => {}
            }
            // After a member of etcd has hung, the lease has no time for a pause.
            sleep(HEARTBEAT_INTERVAL.saturating_sub(asked.elapsed())).await;
        }
    }

    /// Publishes each state once it is stored. Returns when the lease has ended.
    async fn store_changes(&self, mut lease: LeadershipLease, cluster: &ClusterState) {
        let mut has_warned = false;
        loop {
            let state = cluster.unpublished().await;
            match self.leadership.store.store(&mut lease, &state).await {
                Ok(true) => {
                    has_warned = false;
                    self.peers.retain(&state);
                    cluster.publish(state);
                }
                Ok(false) => return,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("no change can take effect: {error}");
                    }
                    cluster.note_store_error(error.to_string());
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Advances the state machines' clocks, and probes the servers whose heartbeats are late.
    async fn keep_time(&self, cluster: &ClusterState, sequencer: &Arc<Sequencer>) -> Infallible {
        let mut probes = JoinSet::new();
        loop {
            while let Some(probed) = probes.try_join_next() {
                if let Ok(Some(node_id)) = probed {
                    cluster.change(|machine, now| machine.handle_dead(node_id, now));
                }
            }
            cluster.tick();
            sequencer.tick();
            if probes.is_empty() {
                for server in cluster.change(|machine, now| machine.suspects(now)) {
                    let connector = self.peers.connector.clone();
                    probes.spawn(async move {
                        connector.is_refused_by(&server).await.then_some(server.node_id)
                    });
                }
            }
            sleep(TICK).await;
        }
    }
}
