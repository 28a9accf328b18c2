//! A server's side of membership: it joins, sends heartbeats, keeps its state current, and leaves.

use std::convert::Infallible;
use std::io::ErrorKind::ConnectionRefused;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::limits::{FAILURE_TIMEOUT, HEARTBEAT, JOIN_TIMEOUT};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::commit::Scope;
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    Commit, Describe, Drain, Heartbeat, HeartbeatReply, Join, Member, State,
};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::peers::Peers;
use super::restart::Restart;
use crate::lifecycle::{Lifecycle, Phase};
use crate::shard::Shard;
use crate::transport::framed::StreamError;
use crate::transport::peer::{Peer, PeerError};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Between looks for transactions whose clients have fallen silent.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Membership {
    pub(crate) member: Member,
    /// If the server was given a number of replicas, the cluster's must be the same.
    pub(crate) replicas: Option<u32>,
    /// The cluster depends on this process, so it goes on running when it has been drained.
    pub(crate) hosts_coordinator: bool,
    pub(crate) shard: Arc<Shard>,
    /// Present if the server has a data folder.
    pub(crate) restart: Option<Arc<Restart>>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    /// The newest state. Putting one into effect can take long, and heartbeats must not wait.
    pub(crate) newest: watch::Sender<State>,
}

/// Why a server stops following its coordinator.
enum Departure {
    /// Other servers have all its slots.
    Drained,
    /// A signal is ending it, and every other server is dead or is ending too.
    Last,
}

/// Whether the coordinator's process has ended. One that is only silent may have stalled.
fn shows_end(error: &PeerError) -> bool {
    match error {
        PeerError::Stream(StreamError::Io(error)) => error.kind() == ConnectionRefused,
        PeerError::Stream(_) => false,
        PeerError::Refused(error) => {
            matches!(error.kind, ErrorKind::InvalidInput | ErrorKind::Unauthorized)
        }
    }
}

/// Whether asking again may help.
fn is_absent(error: &PeerError) -> bool {
    match error {
        PeerError::Stream(error) => matches!(error, StreamError::Io(_)),
        PeerError::Refused(error) => {
            matches!(error.kind, ErrorKind::Moved | ErrorKind::OutcomeUnknown)
        }
    }
}

async fn ask(peer: &mut Peer, call: Call) -> Result<Answer, PeerError> {
    Ok(timeout(FAILURE_TIMEOUT, peer.ask(call, 0)).await.map_err(std::io::Error::from)??.0)
}

async fn adopt_states(
    mut newest: watch::Receiver<State>,
    shard: Arc<Shard>,
    restart: Option<Arc<Restart>>,
    peers: Arc<Peers>,
    lifecycle: Arc<Lifecycle>,
) {
    while newest.changed().await.is_ok() {
        let state = newest.borrow_and_update().clone();
        peers.retain(&state);
        if let Some(restart) = &restart
            && let Err(error) = restart.keep_state(&state).await
        {
            return lifecycle.fail(error.message);
        }
        match shard.adopt(state).await {
            Ok(()) => lifecycle.enter(Phase::Serving),
            Err(error) => return lifecycle.fail(error.message),
        }
    }
}

impl Membership {
    /// Follows whichever coordinator is at the given address, until this server is to stop.
    pub(crate) async fn run(self, mut addresses: watch::Receiver<Option<String>>) {
        let lifecycle = &self.lifecycle;
        lifecycle.supervise(adopt_states(
            self.newest.subscribe(),
            self.shard.clone(),
            self.restart.clone(),
            self.peers.clone(),
            lifecycle.clone(),
        ));
        // A server with data waits for its cluster, in whatever order the others are started.
        let is_returning = self.restart.as_ref().is_some_and(|restart| restart.has_data());
        if let Some(restart) = &self.restart
            && let Err(error) = self.replay(restart, &mut addresses).await
        {
            return lifecycle.fail(error.message);
        }
        let start = Instant::now();
        let mut heard = start;
        let mut found_ended = None;
        let mut has_warned = false;
        loop {
            let known = addresses.wait_for(Option::is_some).await.map(|address| address.clone());
            let Ok(Some(address)) = known else { return };
            let error = tokio::select! {
                ended = self.follow(&address, &mut heard) => match ended {
                    Ok(Departure::Drained) if self.hosts_coordinator => return self.only_coordinate(&address).await,
                    Ok(departure) => return self.depart(departure).await,
                    Err(error) => error,
                },
                Ok(()) = addresses.changed() => continue,
                () = self.until_ending_alone(), if self.restart.is_some() => return self.stop(),
            };
            if lifecycle.in_touch.send_replace(false) {
                has_warned = false;
            }
            let has_joined = self.newest.borrow().version > 0;
            // Servers may start before their coordinator, so only an answer is final at once.
            if !(has_joined
                || is_absent(&error) && (is_returning || start.elapsed() < JOIN_TIMEOUT))
            {
                return lifecycle
                    .fail(format!("cannot join the coordinator at {address}: {error}"));
            }
            if shows_end(&error) {
                found_ended = Some(Instant::now());
            }
            let is_ended = found_ended.is_some_and(|found| found > heard);
            // A server with a data folder loses nothing by going.
            let may_go = is_ended || self.restart.is_some();
            if *lifecycle.ending.borrow() && may_go && heard.elapsed() > self.longest_wait() {
                tracing::warn!("leaving without a handover, since there is no coordinator");
                return self.stop();
            }
            sleep(RETRY_PAUSE).await;
            // A coordinator that stops with its cluster is no cause for a warning.
            if !has_warned && (!has_joined || heard.elapsed() > 2 * HEARTBEAT) {
                has_warned = true;
                let meanwhile =
                    if has_joined { "serving with the last map" } else { "waiting for it" };
                tracing::warn!("no coordinator at {address} ({error}); {meanwhile}");
            }
        }
    }

    /// How long a server that is ending waits for a coordinator, which an election may bring.
    fn longest_wait(&self) -> Duration {
        let state = self.newest.borrow();
        if state.has_succession() && state.starts == 0 { 4 * FAILURE_TIMEOUT } else { HEARTBEAT }
    }

    /// Returns once the server is ending, and its coordinator has been silent for that long.
    async fn until_ending_alone(&self) {
        let _ = self.lifecycle.ending.subscribe().wait_for(|&ending| ending).await;
        let mut in_touch = self.lifecycle.in_touch.subscribe();
        while timeout(self.longest_wait(), in_touch.wait_for(|&it| it)).await.is_ok() {
            let _ = in_touch.wait_for(|&it| !it).await;
        }
    }

    async fn depart(&self, departure: Departure) {
        if let (Departure::Drained, Some(restart)) = (departure, &self.restart) {
            restart.forget().await;
        }
        self.stop();
    }

    fn stop(&self) {
        self.shard.views.end();
        self.lifecycle.enter(Phase::Stopped);
    }

    /// The other servers cannot do without their coordinator, so a signal ends it only after them.
    async fn only_coordinate(&self, address: &str) {
        tracing::info!("drained; it only coordinates now");
        let _ = self.lifecycle.ending.subscribe().wait_for(|&ending| ending).await;
        tracing::warn!("it coordinates until the other servers have left; SIGINT ends it at once");
        while self.until_alone(address).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        self.stop();
    }

    async fn until_alone(&self, address: &str) -> Result<(), PeerError> {
        let mut peer = self.peers.connector.dial(address).await?;
        let mut known = 0;
        loop {
            let describe = Call::Describe(Describe { known, without_tables: true });
            if let Answer::State(state) = ask(&mut peer, describe).await? {
                if state.servers.iter().all(|server| server.health() == Health::Dead) {
                    return Ok(());
                }
                known = state.version;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns when this server is to leave. `heard` is when a heartbeat was last answered.
    async fn follow(&self, address: &str, heard: &mut Instant) -> Result<Departure, PeerError> {
        let connector = &self.peers.connector;
        let mut peer = connector.dial(address).await?;
        let state = self.testify(&mut peer).await?;
        let mut is_member = self.is_member_of(&state)?;
        if let Some(other) = state.member(self.member.node_id).filter(|_| is_member)
            && other.incarnation != self.member.incarnation
            && other.address != self.member.address
            && state.version > self.newest.borrow().version
        {
            let address = &other.address;
            let why =
                format!("a server with a copy of its folder has taken its place, at {address}");
            self.lifecycle.fail(why);
        }
        // An elected server has no state until it leads.
        if let Some(restart) = self.restart.as_ref().filter(|_| state.version > 0) {
            restart.meet(&state).await?;
        }
        loop {
            let mut reporter = connector.dial(address).await?;
            if !is_member {
                self.take_reply(self.join(&mut peer).await?, Instant::now());
                self.lifecycle.in_touch.send_replace(true);
            }
            let error = tokio::select! {
                Err(error) = self.send_heartbeats(&mut peer, heard) => error,
                ended = self.send_reports(&mut reporter) => match ended {
                    Ok(()) => return Ok(Departure::Last),
                    Err(error) => error,
                },
            };
            if !matches!(&error, PeerError::Refused(error) if error.kind == ErrorKind::NotFound) {
                return Err(error);
            }
            if *self.lifecycle.leaving.borrow() {
                return Ok(Departure::Drained);
            }
            tracing::warn!("this server was taken for dead, and joins again");
            peer = connector.dial(address).await?;
            is_member = false;
        }
    }

    /// This server's rows belong to its own cluster's map and tables, so another cluster is an error.
    fn is_member_of(&self, state: &State) -> Result<bool, Error> {
        let own = self.newest.borrow();
        // A coordinator that has lost its folder begins a new cluster, until it is offered the old one.
        let is_mended = own.map.is_none() && state.starts > 0 && state.version > own.version;
        match own.cluster_id {
            id if id == state.cluster_id => Ok(id != 0),
            id if id == 0 || is_mended => Ok(false),
            _ => Err(Error::invalid("another cluster's coordinator is there now")),
        }
    }

    /// Tells the coordinator what it must know of its state, and returns that, without the tables.
    async fn testify(&self, peer: &mut Peer) -> Result<State, PeerError> {
        loop {
            let describe = Describe { known: 0, without_tables: true };
            let Answer::State(state) = ask(peer, Call::Describe(describe)).await? else {
                return Err(Error::moved("the server there has no state").into());
            };
            let Some(restart) = &self.restart else { return Ok(state) };
            let Some(testimony) = restart.testimony(&self.member, &state).await? else {
                return Ok(state);
            };
            if let Err(error) = ask(peer, Call::Testimony(testimony)).await {
                if !is_absent(&error) {
                    restart.check_coordinator(&state).await?;
                }
                return Err(error);
            }
        }
    }

    /// Only the coordinator knows which tables are left, so a replay waits for it.
    async fn replay(
        &self,
        restart: &Restart,
        addresses: &mut watch::Receiver<Option<String>>,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let mut has_warned = false;
        while restart.has_data() {
            let known = addresses.wait_for(Option::is_some).await.map(|address| address.clone());
            let Ok(Some(address)) = known else { return Err(Error::cancelled()) };
            match self.newest_state(&address).await {
                Ok(state) => return restart.replay(state).await,
                Err(error) if !is_absent(&error) => {
                    let why = format!("cannot join the coordinator at {address}: {error}");
                    return Err(Error::unavailable(why));
                }
                Err(error) if !has_warned && start.elapsed() > HEARTBEAT => {
                    has_warned = true;
                    tracing::warn!("no coordinator at {address} ({error}); waiting for it");
                }
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
        restart.replay(State::default()).await
    }

    async fn newest_state(&self, address: &str) -> Result<State, PeerError> {
        let mut peer = self.peers.connector.dial(address).await?;
        let node_id = peer.node_id;
        self.testify(&mut peer).await?;
        match ask(&mut peer, Call::Describe(Describe::default())).await? {
            Answer::State(state) if state.coordinator.iter().any(|it| it.node_id == node_id) => {
                Ok(state)
            }
            _ => Err(Error::moved("the server there does not coordinate").into()),
        }
    }

    async fn join(&self, peer: &mut Peer) -> Result<Answer, PeerError> {
        let join =
            Join { member: Some(self.member.clone()), replicas: self.replicas, ..Join::default() };
        let Some(restart) = &self.restart else { return ask(peer, Call::Join(join)).await };
        let start = Instant::now();
        let mut has_warned = false;
        let answer = loop {
            let join = Join { is_patient: start.elapsed() < JOIN_TIMEOUT, ..join.clone() };
            match ask(peer, Call::Join(restart.describe(join).await)).await {
                Err(PeerError::Refused(error)) if error.kind == ErrorKind::Moved => {
                    if start.elapsed() > FAILURE_TIMEOUT
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        tracing::warn!("this server cannot join yet: {error}");
                    }
                    sleep(RETRY_PAUSE).await;
                }
                Err(PeerError::Refused(error)) => return Err(restart.explain(error).await.into()),
                answered => break answered?,
            }
        };
        if let Answer::HeartbeatReply(HeartbeatReply { state: Some(state), .. }) = &answer {
            restart.note_admitted(state.cluster_id).await?;
        }
        Ok(answer)
    }

    fn heartbeat(&self) -> Heartbeat {
        Heartbeat { incarnation: self.member.incarnation, ..self.shard.heartbeat() }
    }

    /// The coordinator holds each for a while, so that it can answer at once with a new state.
    async fn send_heartbeats(
        &self,
        peer: &mut Peer,
        heard: &mut Instant,
    ) -> Result<Infallible, PeerError> {
        loop {
            // A server that has failed must fall silent, so that its backups take over.
            self.lifecycle.check()?;
            let known = Some(self.newest.borrow().version);
            let heartbeat = Heartbeat { known, ..self.heartbeat() };
            let asked = Instant::now();
            self.take_reply(ask(peer, Call::Heartbeat(heartbeat)).await?, asked);
            self.lifecycle.in_touch.send_if_modified(|in_touch| !std::mem::replace(in_touch, true));
            *heard = Instant::now();
        }
    }

    /// Says at once what others wait for. Returns if this server is ending and cannot hand over.
    async fn send_reports(&self, peer: &mut Peer) -> Result<(), PeerError> {
        let mut report_due = self.shard.report_due();
        let mut ending = self.lifecycle.ending.subscribe();
        loop {
            self.lifecycle.check()?;
            ask(peer, Call::Heartbeat(self.heartbeat())).await?;
            let is_ending = *ending.borrow_and_update();
            if is_ending && self.restart.is_some() && !self.has_taker() {
                return Ok(());
            }
            if is_ending {
                let drain = Drain { node_id: self.member.node_id, is_ending, ..Drain::default() };
                match ask(peer, Call::Drain(drain)).await {
                    Err(PeerError::Refused(error)) if error.kind == ErrorKind::InvalidInput => {
                        tracing::warn!("leaving without a handover: {error}");
                        return Ok(());
                    }
                    answered => drop(answered?),
                }
            }
            tokio::select! {
                _ = report_due.changed() => {}
                _ = ending.changed() => {}
                () = sleep(EXPIRY_INTERVAL) => self.abort_abandoned(peer).await?,
            }
        }
    }

    fn has_taker(&self) -> bool {
        let is_taker =
            |it: &Member| it.node_id != self.member.node_id && it.is_up() && it.draining == 0;
        self.newest.borrow().servers.iter().any(is_taker)
    }

    /// Only the coordinator knows whether such a transaction has been committed after all.
    async fn abort_abandoned(&self, peer: &mut Peer) -> Result<(), PeerError> {
        for txn in self.shard.abandoned_txns() {
            let scope = Some(Scope::GraphId(0));
            let abort = Commit { txn: Some(txn), scope, abort: true, ..Commit::default() };
            if let Err(error @ PeerError::Stream(_)) = ask(peer, Call::Commit(abort)).await {
                return Err(error);
            }
        }
        Ok(())
    }

    fn take_reply(&self, answer: Answer, asked: Instant) {
        let Answer::HeartbeatReply(HeartbeatReply { mut state, change, lease }) = answer else {
            return;
        };
        if let Some(grant) = lease {
            self.shard.take_lease(grant, asked);
        }
        if let Some(change) = change.filter(|change| change.since == self.newest.borrow().version) {
            state.insert(self.newest.borrow().clone()).apply(change);
        }
        let Some(state) = state.filter(|state| state.version > self.newest.borrow().version) else {
            return;
        };
        // A drain can be called off, but a signal cannot.
        if let Some(member) = state.member(self.member.node_id) {
            self.lifecycle.leaving.send_modify(|leaving| {
                *leaving = member.draining > 0 || *self.lifecycle.ending.borrow();
            });
        }
        self.newest.send_replace(state);
    }
}
