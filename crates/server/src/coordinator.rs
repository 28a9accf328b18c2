//! Gives the coordinator's state machine a lock, a clock, and ways to wait.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_control::Coordinator;
use shardwell_model::limits::{CATCH_UP_TIMEOUT, HEARTBEAT, SERVER_HEARTBEAT};
use shardwell_model::{Error, ErrorKind, SlotSet, wall_micros};
use shardwell_wire::messages::act::Step;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{
    Changed, Heartbeat, HeartbeatReply, JobList, Join, Lease, Open, State, Table,
};
use shardwell_wire::table::settings::rate_of;
use tokio::sync::watch::Sender;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::clock::{Clock, TICK};
use crate::federations::Federations;
use crate::framed::LinkError;
use crate::jobs::SharedJobs;
use crate::lock;
use crate::node::Node;
use crate::peer::{Peer, Trouble};

/// A state that others may be told.
pub(crate) struct Published {
    pub(crate) state: State,
    /// Beside its servers.
    pub(crate) shares: Vec<SlotSet>,
}

pub(crate) struct SharedCoordinator {
    machine: Mutex<(Coordinator, Clock)>,
    /// The machine's version. With etcd, a state is published once it is stored there.
    pub(crate) decided: Sender<u64>,
    pub(crate) published: Sender<Arc<Published>>,
    /// If it was elected: until when no other can be.
    pub(crate) office: Option<Mutex<Instant>>,
    pub(crate) deposed: Sender<bool>,
    /// Signalled when a server reports.
    reports: Sender<()>,
    pub(crate) jobs: SharedJobs,
    pub(crate) federations: Federations,
    /// Held by the save or restore that is under way.
    pub(crate) turn: tokio::sync::Mutex<()>,
}

impl SharedCoordinator {
    pub(crate) fn new(machine: Coordinator, office: Option<Instant>) -> Self {
        let state = machine.state().clone();
        Self {
            decided: Sender::new(state.version),
            published: Sender::new(Arc::new(Published { shares: state.shares(), state })),
            machine: Mutex::new((machine, Clock::at(Duration::ZERO))),
            jobs: SharedJobs::new(office.is_some()),
            federations: Federations::default(),
            office: office.map(Mutex::new),
            deposed: Sender::new(false),
            reports: Sender::new(()),
            turn: Default::default(),
        }
    }

    pub(crate) fn state(&self) -> State {
        self.published.borrow().state.clone()
    }

    pub(crate) fn publish(&self, state: State) {
        let old =
            self.published.send_replace(Arc::new(Published { shares: state.shares(), state }));
        log_changes(&old.state, &self.published.borrow().state);
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Coordinator, Duration) -> T) -> T {
        let (machine, clock) = &mut *lock(&self.machine);
        let (result, new) = (change(machine, clock.now()), machine.state().version);
        if self.decided.send_if_modified(|version| std::mem::replace(version, new) != new)
            && self.office.is_none()
        {
            self.publish(machine.state().clone());
        }
        result
    }

    /// The state, once all that has been decided so far is in it.
    pub(crate) async fn stored(&self) -> Result<Arc<Published>, Error> {
        let (version, mut published) = (*self.decided.borrow(), self.published.subscribe());
        let stored = self.while_in_office(published.wait_for(|it| it.state.version >= version));
        match timeout(CATCH_UP_TIMEOUT, stored).await {
            Ok(stored) => Ok(stored?.expect("this holds the sender").clone()),
            Err(_) => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "etcd does not answer; the change takes effect once it does",
            )),
        }
    }

    pub(crate) async fn while_in_office<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let mut deposed = self.deposed.subscribe();
        tokio::select! {
            biased;
            done = work => Ok(done),
            _ = deposed.wait_for(|&deposed| deposed) => Err(Error::moved("another server coordinates now")),
        }
    }

    pub(crate) async fn join(&self, join: Join) -> Result<Answer, Error> {
        self.change(|machine, now| machine.handle_join(join, now))?;
        Ok(Answer::HeartbeatReply(HeartbeatReply {
            state: Some(self.stored().await?.state.clone()),
            lease: None,
        }))
    }

    pub(crate) async fn watch(&self, watch: Heartbeat) -> Result<Answer, Error> {
        self.change(|machine, now| machine.handle_heartbeat(&watch, now))?;
        self.reports.send_replace(());
        let Some(known) = watch.known else {
            return Ok(Answer::HeartbeatReply(HeartbeatReply::default()));
        };
        let mut published = self.published.subscribe();
        let newer = timeout(SERVER_HEARTBEAT, published.wait_for(|it| it.state.version > known));
        let state = newer.await.ok().and_then(|it| Some(it.ok()?.state.clone()));
        let holds = |office: &Mutex<Instant>| *lock(office) > Instant::now();
        let lease = self.office.as_ref().is_none_or(holds).then(|| *self.decided.borrow());
        Ok(Answer::HeartbeatReply(HeartbeatReply { state, lease }))
    }

    pub(crate) async fn open(&self, open: Open) -> Result<Answer, Error> {
        let table = self.change(|machine, _| machine.handle_open(open, wall_micros()))?;
        self.settled(Some(table)).await
    }

    pub(crate) async fn drop_table(&self, id: u64) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_drop(id));
        self.settled(None).await
    }

    pub(crate) async fn lease(&self, lease: Lease) -> Result<Answer, Error> {
        let has_dropped = self.change(|machine, now| {
            let version = machine.state().version;
            machine.handle_lease(lease, now).map(|()| machine.state().version != version)
        })?;
        if has_dropped { self.settled(None).await } else { Ok(Answer::Changed(Changed::default())) }
    }

    pub(crate) async fn drain(&self, node_id: u64) -> Result<Answer, Error> {
        self.change(|machine, _| machine.handle_drain(node_id))?;
        // A server that asks this for itself reports nothing meanwhile, so it is not waited for.
        let state_version = self.stored().await?.state.version;
        Ok(Answer::Changed(Changed { state_version, table: None, now_micros: wall_micros() }))
    }

    pub(crate) fn list(
        self: &Arc<Self>,
        node: &Arc<Node>,
        member: Option<u64>,
    ) -> Result<JobList, Error> {
        let federations = if member.is_none() { self.federations.list() } else { Vec::new() };
        self.with_jobs(node, |jobs, _| JobList { jobs: jobs.list(member), federations })
    }

    /// Spells out the rates that are the tables' own.
    pub(crate) fn complete_step(&self, step: &mut Step) {
        let tables = &self.published.borrow().state.tables;
        for rate in step.rates.iter_mut().filter(|rate| rate.lr.is_none()) {
            let table = tables.binary_search_by(|table| table.name.cmp(&rate.table)).ok();
            rate.lr = table.and_then(|at| tables[at].settings?.optimizer).map(rate_of);
        }
    }

    /// Waits for the servers to catch up, so that other clients see the change too. This client
    /// sees it in any case, since its requests name the version.
    pub(crate) async fn settled(&self, table: Option<Table>) -> Result<Answer, Error> {
        let mut published = self.published.borrow().clone();
        // A table that is unchanged opens while etcd is away.
        if table.as_ref().is_none_or(|table| !published.state.tables.contains(table)) {
            published = self.stored().await?;
        }
        let (state_version, mut reports) = (published.state.version, self.reports.subscribe());
        let _ = timeout(HEARTBEAT, async {
            while !self.change(|machine, now| machine.is_settled(state_version, now)) {
                let _ = reports.changed().await;
            }
        })
        .await;
        Ok(Answer::Changed(Changed { state_version, table, now_micros: wall_micros() }))
    }
}

/// Keeps the time, and knocks at the servers that are late. It never returns.
pub(crate) async fn govern(node: Arc<Node>, coordinator: Arc<SharedCoordinator>) {
    let mut knocks = JoinSet::new();
    loop {
        lock(&coordinator.machine).1.tick();
        while let Some(knocked) = knocks.try_join_next() {
            if let Ok(Some(node_id)) = knocked {
                coordinator.change(|machine, now| machine.handle_dead(node_id, now));
            }
        }
        coordinator.change(Coordinator::handle_tick);
        coordinator.tick_jobs(&node);
        coordinator.federations.forget_abandoned();
        node.peers.retain(&coordinator.published.borrow().state);
        for server in if knocks.is_empty() {
            coordinator.change(|it, now| it.suspects(now))
        } else {
            Vec::new()
        } {
            let node = node.clone();
            knocks.spawn(async move { is_dead(&node, &server).await.then_some(server.node_id) });
        }
        sleep(TICK).await;
    }
}

/// Only if nothing, or another process, listens at its address.
pub(crate) async fn is_dead(node: &Node, server: &shardwell_wire::messages::Member) -> bool {
    let knocked = timeout(SERVER_HEARTBEAT, Peer::dial_member(server, node)).await;
    matches!(knocked, Ok(Err(Trouble::Link(LinkError::Io(error)))) if error.kind() == io::ErrorKind::ConnectionRefused)
}

fn log_changes(old: &State, new: &State) {
    for server in &new.servers {
        let (address, before) = (&server.address, old.member(server.node_id));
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
