//! A connection that one node makes to another.

use shardwell_wire::frame::Lengths;
use shardwell_wire::handshake::Dialler;
use shardwell_wire::limits::HANDSHAKE_TIMEOUT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, Refusal, Reply, Request};
use tokio::net::TcpStream;

use crate::framed::{Framed, LinkError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Trouble {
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

pub(crate) struct Peer {
    link: Framed,
    pub(crate) node_id: u64,
}

impl Peer {
    pub(crate) async fn dial(address: &str, token: Option<&str>) -> Result<Self, Trouble> {
        let connect = tokio::time::timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(address));
        let link = Framed::new(connect.await.map_err(std::io::Error::from)??)?;
        let mut peer = Self { link, node_id: 0 };
        let (mut dialler, hello) = Dialler::start(token);
        let proof = dialler.handle_challenge(peer.ask(hello, 0).await?.0)?;
        peer.node_id = dialler.handle_welcome(peer.ask(proof, 0).await?.0)?;
        Ok(peer)
    }

    /// Makes sure that it is the same process.
    pub(crate) async fn dial_member(member: &Member, token: Option<&str>) -> Result<Self, Trouble> {
        let peer = Self::dial(&member.address, token).await?;
        if peer.node_id != member.node_id {
            return Err(Refusal::unavailable("it was restarted, and what it held is gone").into());
        }
        Ok(peer)
    }

    /// The answer, unless it is a refusal, and its payload.
    pub(crate) async fn ask(
        &mut self,
        call: Call,
        state_version: u64,
    ) -> Result<(Answer, Vec<u8>), Trouble> {
        self.ask_with(call, state_version, &[]).await
    }

    pub(crate) async fn ask_with(
        &mut self,
        call: Call,
        state_version: u64,
        payload: &[u8],
    ) -> Result<(Answer, Vec<u8>), Trouble> {
        self.link.write(&Request { state_version, call: Some(call) }, payload).await?;
        let (reply, payload_bytes) = self.link.read_header::<Reply>(Lengths::MOST).await?;
        let mut payload = vec![0; payload_bytes];
        self.link.read_exact(&mut payload).await?;
        match reply.answer.ok_or_else(|| Refusal::invalid("the answer is of no known kind"))? {
            Answer::Refusal(refusal) => Err(refusal.into()),
            answer => Ok((answer, payload)),
        }
    }
}
