//! A connection that one node makes to another.

use std::io;

use shardwell_memory::Buffer;
use shardwell_model::limits::{HANDSHAKE_TIMEOUT, PROBE_TIMEOUT};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, Reply, Request};
use shardwell_wire::transport::frame::Lengths;
use shardwell_wire::transport::handshake::{Dialler, needs_bound_tls};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::framed::{Encryption, Framed, StreamError};
use crate::memory::no_buffer;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PeerError {
    #[error(transparent)]
    Stream(#[from] StreamError),
    #[error("{0}")]
    Refused(Error),
}

impl From<std::io::Error> for PeerError {
    fn from(error: std::io::Error) -> Self {
        Self::Stream(error.into())
    }
}

impl From<Error> for PeerError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// What a node needs to reach others, or itself.
pub(crate) struct Connector {
    pub(crate) node_id: u64,
    /// Its advertised address may not work from its own machine.
    pub(crate) own_address: String,
    pub(crate) token: Option<String>,
    pub(crate) tls: Option<TlsConnector>,
}

impl Connector {
    /// The address at which this process can reach the member.
    pub(crate) fn address_of<'a>(&'a self, member: &'a Member) -> &'a str {
        if member.node_id == self.node_id { &self.own_address } else { &member.address }
    }

    pub(crate) async fn dial(&self, address: &str) -> Result<Peer, PeerError> {
        let (mut dialler, hello) = Dialler::start(self.token.as_deref());
        let mut peer = Peer::open(address, self.tls.as_ref()).await?;
        let mut challenge = peer.ask(hello.clone(), 0).await?.0;
        if self.tls.is_none() && needs_bound_tls(&challenge) {
            peer = Peer::open(address, Some(&shardwell_tls::bound::dialler().into())).await?;
            dialler.bind(peer.stream.binding()?.expect("it has TLS"));
            challenge = peer.ask(hello, 0).await?.0;
        }
        let proof = dialler.handle_challenge(challenge)?;
        peer.node_id = dialler.handle_welcome(peer.ask(proof, 0).await?.0)?;
        Ok(peer)
    }

    /// Another process at the member's address counts as a refused connection.
    pub(crate) async fn dial_member(&self, member: &Member) -> Result<Peer, PeerError> {
        let peer = self.dial(self.address_of(member)).await?;
        if peer.node_id != member.node_id {
            let why = "it was restarted, and what it held is gone";
            return Err(io::Error::new(io::ErrorKind::ConnectionRefused, why).into());
        }
        Ok(peer)
    }

    /// A member that refuses connections has most likely died. But a firewall refuses them too, so
    /// nothing may depend on its being dead.
    pub(crate) async fn is_refused_by(&self, member: &Member) -> bool {
        match timeout(PROBE_TIMEOUT, self.dial_member(member)).await {
            Ok(Err(PeerError::Stream(StreamError::Io(error)))) => {
                error.kind() == io::ErrorKind::ConnectionRefused
            }
            _ => false,
        }
    }
}

pub(crate) struct Peer {
    stream: Framed,
    pub(crate) node_id: u64,
}

impl Peer {
    async fn open(address: &str, tls: Option<&TlsConnector>) -> Result<Self, PeerError> {
        let encryption = tls.map_or(Encryption::None, |tls| Encryption::Connect(tls, address));
        let connect = async { Framed::new(TcpStream::connect(address).await?, encryption).await };
        let connected = timeout(HANDSHAKE_TIMEOUT, connect).await.map_err(io::Error::from)?;
        let stream = connected.map_err(|error| match shardwell_tls::explain(&error) {
            Some(why) => PeerError::Refused(Error::new(ErrorKind::Unauthorized, why)),
            None => error.into(),
        })?;
        Ok(Self { stream, node_id: 0 })
    }

    /// The answer, unless it is a error, and its payload.
    pub(crate) async fn ask(
        &mut self,
        call: Call,
        state_version: u64,
    ) -> Result<(Answer, Buffer<u8>), PeerError> {
        self.ask_with(call, state_version, &[]).await
    }

    pub(crate) async fn ask_with(
        &mut self,
        call: Call,
        state_version: u64,
        payload: &[&[u8]],
    ) -> Result<(Answer, Buffer<u8>), PeerError> {
        self.stream.write(&Request::new(state_version, call), payload).await?;
        let (reply, payload_bytes) = self.stream.read_header::<Reply>(Lengths::MOST).await?;
        let mut payload = Buffer::dirty(payload_bytes).map_err(no_buffer)?;
        self.stream.read_exact(&mut payload).await?;
        match reply.answer.ok_or_else(|| Error::invalid("the answer is of no known kind"))? {
            Answer::Refusal(refusal) => Err(Error::from(refusal).into()),
            answer => Ok((answer, payload)),
        }
    }
}
