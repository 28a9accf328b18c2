//! A server's link to its coordinator: it joins, beats, keeps its state current, and leaves.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::limits::{FAILURE_TIMEOUT, HEARTBEAT, JOIN_TIMEOUT, READ_LEASE};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Describe, Drain, Heartbeat, HeartbeatReply, Join, State};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Phase;
use crate::framed::LinkError;
use crate::node::Node;
use crate::peer::{Peer, Trouble};
use crate::shard::Shard;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

struct Membership {
    node: Arc<Node>,
    shard: Arc<Shard>,
    replicas: Option<u32>,
    /// The newest state. Putting one into effect can take long, and heartbeats must not wait.
    newest: watch::Sender<State>,
}

/// `coordinator` is its address.
pub(crate) async fn run(
    node: Arc<Node>,
    mut coordinator: watch::Receiver<Option<String>>,
    replicas: Option<u32>,
) {
    let shard = node.shard().expect("only servers are members").clone();
    tokio::spawn(shard.clone().expire_sessions());
    tokio::spawn(shard.clone().expire_rows());
    tokio::spawn(shard.clone().copy_to_learners());
    tokio::spawn(crate::feeder::run(node.clone(), shard.clone()));
    let member = Membership { node, shard, replicas, newest: watch::Sender::default() };
    tokio::spawn(adopt(member.node.clone(), member.shard.clone(), member.newest.subscribe()));
    let (start, mut warned, mut heard) = (Instant::now(), false, Instant::now());
    loop {
        let Ok(Some(address)) = coordinator.wait_for(Option::is_some).await.map(|it| it.clone())
        else {
            return;
        };
        let trouble = tokio::select! {
            ended = member.follow(&address, &mut heard) => match ended {
                Ok(()) if member.node.has_own_coordinator() => return tracing::info!("drained; it only coordinates now"),
                Ok(()) => return member.node.enter(Phase::Stopped),
                Err(trouble) => trouble,
            },
            Ok(()) = coordinator.changed() => continue,
        };
        warned &= !member.node.set_in_touch(false);
        let joined = member.newest.borrow().version > 0;
        // Servers may start before their coordinator, so only an answer is final at once.
        let absent = matches!(trouble, Trouble::Link(LinkError::Io(_)))
            || matches!(&trouble, Trouble::Refused(it) if matches!(it.kind, ErrorKind::Moved | ErrorKind::OutcomeUnknown));
        if !(joined || absent && start.elapsed() < JOIN_TIMEOUT) {
            let why = format!("cannot join the coordinator at {address}: {trouble}");
            return member.node.enter(Phase::Failed(why));
        }
        let patience = if member.node.etcd.is_some() { 4 * FAILURE_TIMEOUT } else { HEARTBEAT };
        if *member.node.leaving.borrow() && heard.elapsed() > patience {
            tracing::warn!("leaving without a handover, since there is no coordinator");
            return member.node.enter(Phase::Stopped);
        }
        sleep(RETRY_PAUSE).await;
        // A coordinator that stops with its cluster is no cause for a warning.
        if (!joined || heard.elapsed() > 2 * HEARTBEAT) && !std::mem::replace(&mut warned, true) {
            let meanwhile = if joined { "serving with the last map" } else { "waiting for it" };
            tracing::warn!("no coordinator at {address} ({trouble}); {meanwhile}");
        }
    }
}

async fn adopt(node: Arc<Node>, shard: Arc<Shard>, mut newest: watch::Receiver<State>) {
    let mut fatal = shard.fatal.subscribe();
    loop {
        let adopted = tokio::select! {
            Ok(()) = newest.changed() => {
                let state = newest.borrow_and_update().clone();
                node.peers.retain(&state);
                shard.adopt(state).await.map_err(|error| error.message)
            }
            _ = fatal.changed() => Err("there is no memory to keep the copies of its slots alike".into()),
        };
        node.enter(adopted.map_or_else(Phase::Failed, |()| Phase::Serving));
    }
}

async fn ask(peer: &mut Peer, call: Call) -> Result<Answer, Trouble> {
    Ok(timeout(FAILURE_TIMEOUT, peer.ask(call, 0)).await.map_err(std::io::Error::from)??.0)
}

impl Membership {
    /// Returns when this server is to leave.
    async fn follow(&self, address: &str, heard: &mut Instant) -> Result<(), Trouble> {
        let mut peer = Peer::dial(address, &self.node).await?;
        let cluster_id = self.newest.borrow().cluster_id;
        // This server's rows belong to its own cluster's map and tables.
        if matches!(ask(&mut peer, Call::Describe(Describe::default())).await?, Answer::State(it) if cluster_id != 0 && it.cluster_id != cluster_id)
        {
            return Err(Error::invalid("another cluster's coordinator is there now").into());
        }
        let mut reporter = Peer::dial(address, &self.node).await?;
        let mut is_member = cluster_id != 0;
        loop {
            if !is_member {
                let join = Join { member: Some(self.node.member.clone()), replicas: self.replicas };
                self.hear(ask(&mut peer, Call::Join(join)).await?, Instant::now());
            }
            let trouble = tokio::select! {
                Err(trouble) = self.beat(&mut peer, heard) => trouble,
                ended = self.report(&mut reporter) => match ended {
                    Ok(()) => return Ok(()),
                    Err(trouble) => trouble,
                },
            };
            if !matches!(&trouble, Trouble::Refused(it) if it.kind == ErrorKind::NotFound) {
                return Err(trouble);
            }
            if *self.node.leaving.borrow() {
                return Ok(());
            }
            tracing::warn!("this server was taken for dead, and joins again with no rows");
            (peer, reporter) =
                (Peer::dial(address, &self.node).await?, Peer::dial(address, &self.node).await?);
            is_member = false;
        }
    }

    async fn beat(&self, peer: &mut Peer, heard: &mut Instant) -> Result<Infallible, Trouble> {
        loop {
            let (known, asked) = (Some(self.newest.borrow().version), Instant::now());
            self.hear(
                ask(peer, Call::Heartbeat(Heartbeat { known, ..self.shard.report() })).await?,
                asked,
            );
            self.node.set_in_touch(true);
            *heard = Instant::now();
        }
    }

    /// Says at once what others wait for. Returns if this server is to leave and cannot hand over.
    async fn report(&self, peer: &mut Peer) -> Result<(), Trouble> {
        let (mut news, mut leaving) = (self.shard.news.subscribe(), self.node.leaving.subscribe());
        loop {
            ask(peer, Call::Heartbeat(self.shard.report())).await?;
            let is_leaving = *leaving.borrow_and_update();
            if is_leaving && !self.node.has_own_coordinator() {
                match ask(peer, Call::Drain(Drain { node_id: self.node.member.node_id })).await {
                    Err(Trouble::Refused(error)) if error.kind == ErrorKind::InvalidInput => {
                        tracing::warn!("leaving without a handover: {error}");
                        return Ok(());
                    }
                    answered => drop(answered?),
                }
            }
            tokio::select! {
                _ = news.changed() => {}
                _ = leaving.changed() => {}
            }
        }
    }

    fn hear(&self, answer: Answer, asked: Instant) {
        let Answer::HeartbeatReply(HeartbeatReply { state, lease }) = answer else { return };
        lease.inspect(|&version| self.shard.grant_lease(version, asked + READ_LEASE));
        if let Some(state) = state.filter(|state| state.version > self.newest.borrow().version) {
            if state.member(self.node.member.node_id).is_some_and(|it| it.draining > 0) {
                self.node.leaving.send_if_modified(|leaving| !std::mem::replace(leaving, true));
            }
            self.newest.send_replace(state);
        }
    }
}
