//! What a task and its leader say to each other, and the connection for it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use prost::Message;
use shardwell_model::Error;
use shardwell_model::limits::HANDSHAKE_TIMEOUT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Reply, Request};
use shardwell_wire::transport::frame::{self, HeaderReader, Lengths};
use shardwell_wire::transport::handshake::{Dialler, Listener};
use socket2::{SockRef, TcpKeepalive};

use crate::Ending;
use crate::worker::Team;

/// An address that leads nowhere must leave time for the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A task's first message.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Card {
    #[prost(uint32, tag = "1")]
    pub(super) rank: u32,
    #[prost(string, tag = "2")]
    pub(super) host: String,
    #[prost(string, tag = "3")]
    pub(super) loopback_id: String,
    /// If the user chose one.
    #[prost(string, optional, tag = "4")]
    pub(super) advertised: Option<String>,
    #[prost(uint32, tag = "5")]
    pub(super) free_port: u32,
    #[prost(bool, tag = "6")]
    pub(super) has_command: bool,
    #[prost(uint32, optional, tag = "7")]
    pub(super) servers: Option<u32>,
    #[prost(uint32, optional, tag = "8")]
    pub(super) workers: Option<u32>,
    /// Why it cannot take part.
    #[prost(message, optional, tag = "9")]
    pub(super) failure: Option<Ending>,
    #[prost(uint32, optional, tag = "10")]
    pub(super) replicas: Option<u32>,
    #[prost(uint32, tag = "11")]
    pub(super) pid: u32,
}

/// A task's later messages.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Report {
    /// How its part has ended. Without one, it has had a signal.
    #[prost(message, optional, tag = "1")]
    pub(super) ending: Option<Ending>,
}

/// What a task is to be.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Post {
    /// Among the workers. A server has none.
    #[prost(uint32, optional, tag = "1")]
    pub(super) rank: Option<u32>,
    #[prost(uint32, tag = "2")]
    pub(super) local_rank: u32,
    #[prost(uint32, tag = "3")]
    pub(super) local_servers: u32,
    /// Where the others reach this task's machine.
    #[prost(string, tag = "4")]
    pub(super) ip: String,
    #[prost(message, required, tag = "5")]
    pub(super) chain: Team,
    #[prost(uint32, tag = "6")]
    pub(super) replicas: u32,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Order {
    #[prost(message, tag = "1")]
    Begin(Post),
    /// The workers are to end, while the servers stay.
    #[prost(bool, tag = "2")]
    WindDown(bool),
    #[prost(message, tag = "3")]
    Exit(Ending),
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Envelope {
    #[prost(oneof = "Order", tags = "1, 2, 3")]
    pub(super) order: Option<Order>,
}

/// Both ends have proven the token.
pub(super) struct Link(pub(super) TcpStream);

fn refused(error: Error) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, error.message)
}

impl Link {
    pub(super) fn dial(address: SocketAddr, token: Option<&str>) -> io::Result<Self> {
        Self::open(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?, |link| {
            let ask = |call| {
                link.send(&Request { state_version: 0, call: Some(call) })?;
                link.receive::<Reply>()?.answer.ok_or(io::Error::from(io::ErrorKind::InvalidData))
            };
            let (mut dialler, hello) = Dialler::start(token);
            let proof = dialler.handle_challenge(ask(hello)?).map_err(refused)?;
            dialler.handle_welcome(ask(proof)?).map(drop).map_err(refused)
        })
    }

    pub(super) fn accept(stream: TcpStream, token: Option<&str>) -> io::Result<Self> {
        Self::open(stream, |link| {
            let call = || -> io::Result<Call> {
                link.receive::<Request>()?.call.ok_or(io::ErrorKind::InvalidData.into())
            };
            let answer = |answer| link.send(&Reply { answer: Some(answer) });
            let refuse = |error: Error| {
                let _ = answer(Answer::Refusal(error.clone().into()));
                refused(error)
            };
            let (listener, challenge) = Listener::handle_hello(token, call()?).map_err(refuse)?;
            answer(challenge)?;
            answer(listener.handle_proof(call()?, 0).map_err(refuse)?)
        })
    }

    fn open(stream: TcpStream, shake: impl FnOnce(&Self) -> io::Result<()>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        stream.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
        // A machine that vanishes is noticed within a minute.
        let pause = Duration::from_secs(5);
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        let link = Self(stream);
        shake(&link)?;
        link.0.set_read_timeout(None).map(|()| link)
    }

    pub(super) fn send(&self, message: &impl Message) -> io::Result<()> {
        (&self.0).write_all(&frame::encode(message, 0))
    }

    pub(super) fn receive<M: Message + Default>(&self) -> io::Result<M> {
        const MOST: Lengths = Lengths { header_bytes: 64 << 10, payload_bytes: 0 };
        let mut reader = HeaderReader::new(MOST);
        loop {
            let room = reader.unfilled();
            let bytes = room.len();
            (&self.0).read_exact(room)?;
            if let Some((message, _)) = reader.advance(bytes).map_err(io::Error::other)? {
                return Ok(message);
            }
        }
    }
}
