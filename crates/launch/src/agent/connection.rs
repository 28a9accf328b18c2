//! The connection between a task's agent and the leader.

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

/// An address that leads nowhere must leave time for the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection whose ends have both proven that they know the token.
pub(super) struct ControlConnection(pub(super) TcpStream);

fn refused(error: Error) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, error.message)
}

impl ControlConnection {
    pub(super) fn dial(address: SocketAddr, token: Option<&str>) -> io::Result<Self> {
        Self::open(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?, |connection| {
            let ask = |call| {
                connection.send(&Request::new(0, call))?;
                connection
                    .receive::<Reply>()?
                    .answer
                    .ok_or(io::Error::from(io::ErrorKind::InvalidData))
            };
            let (mut dialler, hello) = Dialler::start(token);
            let proof = dialler.handle_challenge(ask(hello)?).map_err(refused)?;
            dialler.handle_welcome(ask(proof)?).map(drop).map_err(refused)
        })
    }

    pub(super) fn accept(stream: TcpStream, token: Option<&str>) -> io::Result<Self> {
        Self::open(stream, |connection| {
            let call = || -> io::Result<Call> {
                connection.receive::<Request>()?.call.ok_or(io::ErrorKind::InvalidData.into())
            };
            let answer = |answer| connection.send(&Reply::from(answer));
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
        let connection = Self(stream);
        shake(&connection)?;
        connection.0.set_read_timeout(None).map(|()| connection)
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
