//! Gives the coordinator's state machine a lock, a clock, and ways to wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_control::cluster::Coordinator as Machine;
use shardwell_model::limits::{CATCH_UP_TIMEOUT, HEARTBEAT, HEARTBEAT_INTERVAL};
use shardwell_model::{Error, ErrorKind, SlotSet, wall_micros};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{
    Changed, Drain, Heartbeat, HeartbeatReply, Join, Lease, Open, State, Table, Testimony, Token,
};
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::timeout;

use crate::clock::Clock;
use crate::sync::lock;

/// A server that is further behind than this many states gets the whole of the newest.
const EARLIER_STATES: usize = 16;

/// A state that has been stored, so that others may be told.
pub(crate) struct Published {
    pub(crate) state: State,
    /// For each of its servers, the slots of which that is the primary.
    pub(crate) shares: Vec<SlotSet>,
}

impl Published {
    fn new(state: State) -> Arc<Self> {
        Arc::new(Self { shares: state.shares(), state })
    }
}

pub(crate) struct ClusterState {
    machine: Mutex<(Machine, Clock)>,
    /// The machine's version, which is ahead of the published one until that has been stored.
    decided: Sender<u64>,
    published: Sender<Arc<Published>>,
    /// The last few that were published before it.
    earlier: Mutex<VecDeque<Arc<Published>>>,
    /// The last moment at which this node is known to have been the leader.
    confirmed: Mutex<Instant>,
    deposed: Sender<bool>,
    /// Why the last state could not be stored, until one has been.
    store_error: Mutex<Option<String>>,
    /// Signalled at each heartbeat of any server.
    heartbeats: Sender<()>,
}

impl ClusterState {
    /// The machine's state must have been stored.
    pub(super) fn new(machine: Machine, confirmed: Instant) -> Self {
        Self {
            decided: Sender::new(machine.state().version),
            published: Sender::new(Published::new(machine.state().clone())),
            earlier: Mutex::default(),
            machine: Mutex::new((machine, Clock::at(Duration::ZERO))),
            confirmed: Mutex::new(confirmed),
            deposed: Sender::new(false),
            store_error: Mutex::default(),
            heartbeats: Sender::new(()),
        }
    }

    pub(crate) fn published(&self) -> Arc<Published> {
        self.published.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> Receiver<Arc<Published>> {
        self.published.subscribe()
    }

    pub(crate) fn decided_version(&self) -> u64 {
        *self.decided.borrow()
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Machine, Duration) -> T) -> T {
        let (machine, clock) = &mut *lock(&self.machine);
        let result = change(machine, clock.now());
        let new = machine.state().version;
        self.decided.send_if_modified(|version| std::mem::replace(version, new) != new);
        result
    }

    pub(super) fn tick(&self) {
        let mut machine = lock(&self.machine);
        if machine.0.state().is_in_doubt() {
            return;
        }
        machine.1.tick();
        drop(machine);
        self.change(Machine::handle_tick);
    }

    /// Waits for a state that has been decided but not published.
    pub(super) async fn unpublished(&self) -> State {
        let published = self.published().state.version;
        let _ = self.decided.subscribe().wait_for(|&decided| decided > published).await;
        self.change(|machine, _| machine.state().clone())
    }

    pub(super) fn publish(&self, state: State) {
        *lock(&self.store_error) = None;
        let old = self.published();
        log_changes(&old.state, &state);
        let mut earlier = lock(&self.earlier);
        earlier.truncate(EARLIER_STATES - 1);
        earlier.push_front(old.clone());
        if old.state.is_in_doubt() || state.is_in_doubt() {
            // A server may know another state by the same version.
            earlier.clear();
        }
        drop(earlier);
        self.published.send_replace(Published::new(state));
    }

    pub(super) fn note_store_error(&self, why: String) {
        *lock(&self.store_error) = Some(why);
    }

    pub(super) fn confirm(&self, moment: Instant) {
        *lock(&self.confirmed) = moment;
    }

    pub(super) fn depose(&self) {
        self.deposed.send_replace(true);
    }

    pub(crate) fn is_deposed(&self) -> bool {
        *self.deposed.borrow()
    }

    /// Gives up on `work` if this node ceases to be the leader.
    pub(crate) async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let mut deposed = self.deposed.subscribe();
        tokio::select! {
            biased;
            done = work => Ok(done),
            _ = deposed.wait_for(|&deposed| deposed) => Err(Error::moved("another server coordinates now")),
        }
    }

    /// The state, once all that has been decided so far is in it.
    pub(crate) async fn stored(&self) -> Result<Arc<Published>, Error> {
        let version = self.decided_version();
        let mut published = self.subscribe();
        let stored = self.while_leading(published.wait_for(|it| it.state.version >= version));
        match timeout(CATCH_UP_TIMEOUT, stored).await {
            Ok(stored) => Ok(stored?.expect("this holds the sender").clone()),
            Err(_) => {
                let why = lock(&self.store_error).clone();
                let why = why.unwrap_or_else(|| "storing the cluster's state takes long".into());
                let why = format!("{why}; the change takes effect once it can be stored");
                Err(Error::new(ErrorKind::OutcomeUnknown, why))
            }
        }
    }

    /// The state, once it has a map and is not in doubt. Its term is the last.
    pub(crate) async fn until_formed(&self) -> Arc<Published> {
        let is_formed = |it: &Arc<Published>| it.state.map.is_some() && !it.state.is_in_doubt();
        self.subscribe().wait_for(is_formed).await.expect("this holds the sender").clone()
    }

    pub(crate) fn check_certain(&self) -> Result<(), Error> {
        if !self.published.borrow().state.is_in_doubt() {
            return Ok(());
        }
        self.change(|machine, _| machine.check_certain())?;
        Err(Error::moved("the coordinator is starting"))
    }

    /// It is refused for as long as the state is in doubt.
    pub(crate) async fn testimony(&self, testimony: Testimony) -> Result<(), Error> {
        let offered = testimony.offer.as_ref().map(|offer| offer.version);
        let address = testimony.member.as_ref().map(|it| it.address.clone()).unwrap_or_default();
        self.change(|machine, _| machine.handle_testimony(testimony, wall_micros()))?;
        if let Some(version) = offered {
            lock(&self.machine).1 = Clock::at(Duration::ZERO);
            tracing::warn!(
                "the coordinator's state was lost or old; it goes on from version {version}, which \
                 the server at {address:?} has"
            );
        }
        self.stored().await?;
        self.check_certain()
    }

    pub(crate) async fn join(&self, join: Join) -> Result<Answer, Error> {
        let term = self
            .change(|machine, now| machine.handle_join(join, now).map(|()| machine.state().term))?;
        let state = self.stored().await?.state.clone();
        check_term(&state, term)?;
        let state = Some(state);
        Ok(Answer::HeartbeatReply(HeartbeatReply { state, ..HeartbeatReply::default() }))
    }

    pub(crate) async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<Answer, Error> {
        let received = Instant::now();
        let term = self.change(|machine, now| {
            machine.handle_heartbeat(&heartbeat, now).map(|()| machine.state().term)
        })?;
        self.heartbeats.send_replace(());
        let Some(known) = heartbeat.known else {
            return Ok(Answer::HeartbeatReply(HeartbeatReply::default()));
        };
        let mut published = self.subscribe();
        let newer = timeout(HEARTBEAT_INTERVAL, published.wait_for(|it| it.state.version > known));
        let newer = newer.await.ok().and_then(|newer| Some(newer.ok()?.clone()));
        newer.iter().try_for_each(|newer| check_term(&newer.state, term))?;
        let update = newer.map(|newer| self.update_from(known, &newer.state)).unwrap_or_default();
        let confirmation_age = received.saturating_duration_since(*lock(&self.confirmed));
        let lease = Some(self.change(|machine, _| machine.grant_lease(confirmation_age)));
        Ok(Answer::HeartbeatReply(HeartbeatReply { lease, ..update }))
    }

    /// What brings a server from the version `known` to `state`.
    fn update_from(&self, known: u64, state: &State) -> HeartbeatReply {
        let old = lock(&self.earlier).iter().find(|old| old.state.version == known).cloned();
        let change = old.map(|old| state.changes_since(&old.state));
        let state = change.is_none().then(|| state.clone());
        HeartbeatReply { state, change, lease: None }
    }

    pub(crate) async fn open(&self, open: Open) -> Result<Answer, Error> {
        let table = self.change(|machine, _| machine.handle_open(open, wall_micros()))?;
        self.settled(Some(table)).await
    }

    pub(crate) async fn drop_table(&self, id: u64) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_drop(id));
        self.settled(None).await
    }

    pub(crate) async fn grant(&self, token: Token) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_grant(token))?;
        self.settled(None).await
    }

    pub(crate) async fn revoke(&self, id: u64) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_revoke(id));
        self.settled(None).await
    }

    pub(crate) async fn lease(&self, lease: Lease) -> Result<Answer, Error> {
        // A whole lease releases whatever it does not name.
        let has_released = lease.since == 0 || !lease.released.is_empty();
        let has_dropped = self.change(|machine, now| {
            let version = machine.state().version;
            machine.handle_lease(lease, now).map(|()| machine.state().version != version)
        })?;
        // An earlier copy of this release may have dropped a table that is still in the stored state.
        let is_unstored = || self.decided_version() > self.published().state.version;
        if has_dropped || has_released && is_unstored() {
            self.settled(None).await
        } else {
            Ok(Answer::Changed(Changed::default()))
        }
    }

    pub(crate) async fn drain(&self, drain: Drain) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_drain(drain))?;
        // A server that asks this for itself reports nothing meanwhile, so it is not waited for.
        let state_version = self.stored().await?.state.version;
        Ok(Answer::Changed(Changed { state_version, table: None, now_micros: wall_micros() }))
    }

    /// Waits for the servers to catch up, so that other clients see the change too. This client
    /// sees it in any case, since its requests name the version.
    pub(crate) async fn settled(&self, table: Option<Table>) -> Result<Answer, Error> {
        let mut published = self.published();
        // A table that is unchanged opens while the store is away.
        if table.as_ref().is_none_or(|table| published.state.table(&table.name) != Some(table)) {
            published = self.stored().await?;
        }
        let state_version = published.state.version;
        let _ = timeout(HEARTBEAT, async {
            self.until_in_effect(state_version).await;
            // The servers' counts under that version may have called for new quotas.
            let version = self.change(|machine, _| machine.quotas_changed_at());
            self.until_in_effect(version).await;
        })
        .await;
        Ok(Answer::Changed(Changed { state_version, table, now_micros: wall_micros() }))
    }

    async fn until_in_effect(&self, version: u64) {
        let mut heartbeats = self.heartbeats.subscribe();
        while !self.change(|machine, now| machine.is_settled(version, now)) {
            let _ = heartbeats.changed().await;
        }
    }
}

/// A cluster that has not formed may give way to a mended one while a server waits for its answer.
fn check_term(state: &State, term: u64) -> Result<(), Error> {
    if state.term == term { Ok(()) } else { Err(Error::moved("the cluster's state was mended")) }
}

fn log_changes(old: &State, new: &State) {
    for server in &new.servers {
        let address = &server.address;
        let before = old.member(server.node_id);
        match (before.is_some_and(|it| it.draining > 0), server.draining > 0) {
            (false, true) => tracing::info!("server {address} is draining"),
            (true, false) => tracing::info!("server {address} no longer drains"),
            _ => {}
        }
        match before.map(|it| it.health) {
            None => tracing::info!("server {address} joined ({} in all)", new.servers.len()),
            Some(health) if health == server.health => {}
            Some(_) if server.is_up() => tracing::info!("server {address} is back"),
            Some(_) => {
                let loss =
                    new.describe_loss(server.node_id).unwrap_or("its backups take over".into());
                tracing::warn!("server {address} is down: {loss}");
            }
        }
    }
    for server in old.servers.iter().filter(|it| new.member(it.node_id).is_none()) {
        match server.draining {
            0 => tracing::warn!("server {} is down, and others have its slots", server.address),
            _ => tracing::info!("server {} has left", server.address),
        }
    }
}
