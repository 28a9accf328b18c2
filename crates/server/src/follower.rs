//! A server's link to its coordinator: joins, then keeps its copy of the state current.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_wire::frame::Lengths;
use shardwell_wire::handshake::Dialler;
use shardwell_wire::limits::{HANDSHAKE_TIMEOUT, HEARTBEAT, JOIN_TIMEOUT};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Refusal, Reply, Request, Watch};
use tokio::net::TcpStream;

use crate::Phase;
use crate::framed::{Framed, LinkError};
use crate::node::Node;
use crate::shard::Shard;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{0}")]
    Refused(Refusal),
}

impl From<std::io::Error> for Trouble {
    fn from(error: std::io::Error) -> Self {
        Self::Link(error.into())
    }
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

pub(crate) async fn run(node: Arc<Node>, address: String) {
    let shard = node.shard().expect("only servers follow").clone();
    tokio::spawn(shard.clone().expire_sessions());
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
        let connect = tokio::time::timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(&self.address));
        let mut link = Framed::new(connect.await.map_err(std::io::Error::from)??)?;
        let (mut dialler, hello) = Dialler::start(self.node.token());
        let proof = dialler.handle_challenge(ask(&mut link, hello).await?)?;
        let reached = dialler.handle_welcome(ask(&mut link, proof).await?)?;
        // This server's rows belong to its own cluster's map and tables.
        if self.shard.view().state.coordinator.as_ref().is_some_and(|it| it.node_id != reached) {
            return Err(Refusal::invalid("another cluster's coordinator is there now").into());
        }

        let mut call = Call::Join(self.node.member.clone());
        loop {
            match ask(&mut link, call).await? {
                Answer::State(state) => self.shard.adopt(state).await?,
                Answer::Refusal(refusal) => return Err(refusal.into()),
                _ => {}
            }
            self.warned = false;
            self.node.enter(Phase::Serving);
            let version = self.shard.view().state.version;
            call = Call::Watch(Watch { node_id: self.node.member.node_id, version });
        }
    }
}

async fn ask(link: &mut Framed, call: Call) -> Result<Answer, Trouble> {
    link.write(&Request { state_version: 0, call: Some(call) }, &[]).await?;
    let (reply, _) =
        link.read_header::<Reply>(Lengths { payload_bytes: 0, ..Lengths::MOST }).await?;
    Ok(reply.answer.ok_or_else(|| Refusal::invalid("the answer is of no known kind"))?)
}
