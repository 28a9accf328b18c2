//! A server's link to its coordinator: joins, then keeps its copy of the state current.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_wire::limits::{HEARTBEAT, JOIN_TIMEOUT};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Refusal, Watch};

use crate::Phase;
use crate::framed::LinkError;
use crate::node::Node;
use crate::peer::{Peer, Trouble};
use crate::shard::Shard;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn run(node: Arc<Node>, address: String) {
    let shard = node.shard().expect("only servers follow").clone();
    tokio::spawn(shard.clone().expire_sessions());
    tokio::spawn(shard.clone().expire_rows());
    let mut follower = Follower { node, shard, address, warned: false };
    let start = Instant::now();
    loop {
        let Err(trouble) = follower.follow().await;
        let (address, joined) = (&follower.address, follower.shard.view().state.version > 0);
        // Servers may start before their coordinator, so only an answer is final at once.
        let absent = matches!(trouble, Trouble::Link(LinkError::Io(_)));
        if !(joined || absent && start.elapsed() < JOIN_TIMEOUT) {
            let why = format!("cannot join the coordinator at {address}: {trouble}");
            return follower.node.enter(Phase::Failed(why));
        }
        // A coordinator that stops with its cluster is no cause for a warning.
        tokio::time::sleep(if joined { HEARTBEAT } else { RETRY_PAUSE }).await;
        if !std::mem::replace(&mut follower.warned, true) {
            let meanwhile = if joined { "serving with the last map" } else { "waiting for it" };
            tracing::warn!("no coordinator at {address} ({trouble}); {meanwhile}");
        }
    }
}

struct Follower {
    node: Arc<Node>,
    shard: Arc<Shard>,
    address: String,
    warned: bool,
}

impl Follower {
    async fn follow(&mut self) -> Result<Infallible, Trouble> {
        let mut peer = Peer::dial(&self.address, self.node.token()).await?;
        // This server's rows belong to its own cluster's map and tables.
        if self.shard.view().state.coordinator.as_ref().is_some_and(|it| it.node_id != peer.node_id)
        {
            return Err(Refusal::invalid("another cluster's coordinator is there now").into());
        }

        let mut call = Call::Join(self.node.member.clone());
        loop {
            if let (Answer::State(state), _) = peer.ask(call, 0).await? {
                self.shard.adopt(state).await?;
            }
            self.warned = false;
            self.node.enter(Phase::Serving);
            let version = self.shard.view().state.version;
            call = Call::Watch(Watch { node_id: self.node.member.node_id, version });
        }
    }
}
