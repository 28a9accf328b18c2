//! The connection between a task's agent and the leader.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use prost::Message;
use rustls::{ClientConnection, Connection, ServerConfig, ServerConnection};
use shardwell_model::Error;
use shardwell_model::limits::HANDSHAKE_TIMEOUT;
use shardwell_tls::bound;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Reply, Request};
use shardwell_wire::transport::frame::{self, HeaderReader, Lengths};
use shardwell_wire::transport::handshake::{Dialler, Listener};
use socket2::{SockRef, TcpKeepalive};

/// An address that leads nowhere must leave time for the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// An encrypted connection whose ends have both proven that they know the token. One thread may
/// receive while others send.
pub(super) struct ControlConnection {
    pub(super) socket: TcpStream,
    tls: Mutex<Connection>,
}

fn refused(error: Error) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, error.message)
}

impl ControlConnection {
    pub(super) fn dial(address: SocketAddr, token: Option<&str>) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        let tls = ClientConnection::new(bound::dialler(), address.ip().into());
        Self::open(socket, tls.map_err(io::Error::other)?.into(), |connection, binding| {
            let ask = |call| {
                connection.send(&Request::new(0, call))?;
                connection
                    .receive::<Reply>()?
                    .answer
                    .ok_or(io::Error::from(io::ErrorKind::InvalidData))
            };
            let (mut dialler, hello) = Dialler::start(token);
            dialler.bind(binding);
            let proof = dialler.handle_challenge(ask(hello)?).map_err(refused)?;
            dialler.handle_welcome(ask(proof)?).map(drop).map_err(refused)
        })
    }

    pub(super) fn accept(
        socket: TcpStream,
        tls: Arc<ServerConfig>,
        token: Option<&str>,
    ) -> io::Result<Self> {
        let tls = ServerConnection::new(tls).map_err(io::Error::other)?;
        Self::open(socket, tls.into(), |connection, binding| {
            let call = || -> io::Result<Call> {
                connection.receive::<Request>()?.call.ok_or(io::ErrorKind::InvalidData.into())
            };
            let answer = |answer| connection.send(&Reply::from(answer));
            let refuse = |error: Error| {
                let _ = answer(Answer::Refusal(error.clone().into()));
                refused(error)
            };
            let (mut listener, challenge) =
                Listener::handle_hello(token, call()?).map_err(refuse)?;
            listener.bind(binding);
            answer(challenge)?;
            answer(listener.handle_proof(call()?, 0).map_err(refuse)?)
        })
    }

    fn open(
        mut socket: TcpStream,
        mut tls: Connection,
        shake: impl FnOnce(&Self, [u8; 32]) -> io::Result<()>,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        socket.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
        // A machine that vanishes is noticed within a minute.
        let pause = Duration::from_secs(5);
        SockRef::from(&socket)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        let binding = match &tls {
            Connection::Client(session) => bound::binding(session)?,
            Connection::Server(session) => bound::binding(session)?,
        };
        let connection = Self { socket, tls: tls.into() };
        shake(&connection, binding)?;
        connection.socket.set_read_timeout(None).map(|()| connection)
    }

    pub(super) fn send(&self, message: &impl Message) -> io::Result<()> {
        let mut tls = self.tls();
        tls.writer().write_all(&frame::encode(message, 0))?;
        while tls.wants_write() {
            tls.write_tls(&mut &self.socket)?;
        }
        Ok(())
    }

    pub(super) fn receive<M: Message + Default>(&self) -> io::Result<M> {
        const MOST: Lengths = Lengths { header_bytes: 64 << 10, payload_bytes: 0 };
        let mut reader = HeaderReader::new(MOST);
        let mut plaintext = self;
        loop {
            let room = reader.unfilled();
            let bytes = room.len();
            plaintext.read_exact(room)?;
            if let Some((message, _)) = reader.advance(bytes).map_err(io::Error::other)? {
                return Ok(message);
            }
        }
    }

    fn tls(&self) -> MutexGuard<'_, Connection> {
        self.tls.lock().expect("no thread panics while it holds the session")
    }
}

impl Read for &ControlConnection {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls().reader().read(out) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            // It waits without the lock, which senders need.
            self.socket.peek(&mut [0])?;
            let mut tls = self.tls();
            tls.read_tls(&mut &self.socket)?;
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}
