//! A connection that one node makes to another.

use std::collections::HashMap;
use std::sync::Mutex;

use shardwell_memory::Buffer;
use shardwell_model::limits::HANDSHAKE_TIMEOUT;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, Reply, Request, State};
use shardwell_wire::transport::frame::Lengths;
use shardwell_wire::transport::handshake::Dialler;
use tokio::net::TcpStream;

use crate::framed::{Encryption, Framed, LinkError};
use crate::lock;
use crate::node::Node;
use crate::shard::no_buffer;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Trouble {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{0}")]
    Refused(Error),
}

impl From<std::io::Error> for Trouble {
    fn from(error: std::io::Error) -> Self {
        Self::Link(error.into())
    }
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub(crate) struct Peer {
    link: Framed,
    node_id: u64,
}

impl Peer {
    pub(crate) async fn dial(address: &str, node: &Node) -> Result<Self, Trouble> {
        let encryption = node
            .tls
            .as_ref()
            .map_or(Encryption::None, |tls| Encryption::Connect(&tls.connector, address));
        let connect = async { Framed::new(TcpStream::connect(address).await?, encryption).await };
        let connected =
            tokio::time::timeout(HANDSHAKE_TIMEOUT, connect).await.map_err(std::io::Error::from)?;
        let link = connected.map_err(|error| match shardwell_tls::explain(&error) {
            Some(why) => Trouble::Refused(Error::new(ErrorKind::Unauthorized, why)),
            None => error.into(),
        })?;
        let mut peer = Self { link, node_id: 0 };
        let (mut dialler, hello) = Dialler::start(node.token());
        let proof = dialler.handle_challenge(peer.ask(hello, 0).await?.0)?;
        peer.node_id = dialler.handle_welcome(peer.ask(proof, 0).await?.0)?;
        Ok(peer)
    }

    /// Makes sure that it is the same process.
    pub(crate) async fn dial_member(member: &Member, node: &Node) -> Result<Self, Trouble> {
        let peer = Self::dial(node.address_of(member), node).await?;
        if peer.node_id != member.node_id {
            let why = "it was restarted, and what it held is gone";
            return Err(std::io::Error::new(std::io::ErrorKind::ConnectionRefused, why).into());
        }
        Ok(peer)
    }

    /// The answer, unless it is a error, and its payload.
    pub(crate) async fn ask(
        &mut self,
        call: Call,
        state_version: u64,
    ) -> Result<(Answer, Buffer<u8>), Trouble> {
        self.ask_with(call, state_version, &[]).await
    }

    pub(crate) async fn ask_with(
        &mut self,
        call: Call,
        state_version: u64,
        payload: &[&[u8]],
    ) -> Result<(Answer, Buffer<u8>), Trouble> {
        self.link.write(&Request { state_version, call: Some(call) }, payload).await?;
        let (reply, payload_bytes) = self.link.read_header::<Reply>(Lengths::MOST).await?;
        let mut payload = Buffer::dirty(payload_bytes).map_err(no_buffer)?;
        self.link.read_exact(&mut payload).await?;
        match reply.answer.ok_or_else(|| Error::invalid("the answer is of no known kind"))? {
            Answer::Refusal(refusal) => Err(Error::from(refusal).into()),
            answer => Ok((answer, payload)),
        }
    }
}

const MOST_IDLE_PEERS: usize = 8;

/// By node id.
#[derive(Default)]
pub(crate) struct IdlePeers(Mutex<HashMap<u64, Vec<Peer>>>);

impl IdlePeers {
    /// Closes the connections to servers that have left.
    pub(crate) fn retain(&self, state: &State) {
        lock(&self.0).retain(|&node_id, _| state.member(node_id).is_some());
    }

    fn of<T>(&self, server: &Member, work: impl FnOnce(&mut Vec<Peer>) -> T) -> T {
        work(lock(&self.0).entry(server.node_id).or_default())
    }
}

impl Node {
    /// Asks a server, which may be this one, on a connection that is kept for the next time.
    pub(crate) async fn forward(
        &self,
        server: &Member,
        call: Call,
        version: u64,
        payload: Buffer<u8>,
    ) -> Result<(Answer, Buffer<u8>), Trouble> {
        if server.node_id == self.member.node_id {
            return Ok(self.answer_for_shard(call, version, payload).await?);
        }
        loop {
            let idle = self.peers.of(server, Vec::pop);
            let fresh = idle.is_none();
            let mut peer = match idle {
                Some(peer) => peer,
                None => Peer::dial_member(server, self).await?,
            };
            match peer.ask_with(call.clone(), version, &[&payload]).await {
                Ok(reply) => {
                    self.peers.of(server, |idle| {
                        idle.extend((idle.len() < MOST_IDLE_PEERS).then_some(peer))
                    });
                    return Ok(reply);
                }
                // It may have been closed while it was idle.
                Err(Trouble::Link(_)) if !fresh => {}
                Err(trouble) => return Err(trouble),
            }
        }
    }
}
