//! A follower's port for the Redis protocol.

mod commands;
mod lookup;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_model::limits::{HANDSHAKE_TIMEOUT, MAX_CONNECTIONS, STALL_TIMEOUT};
use shardwell_wire::serving::resp::{MAX_ARGUMENT_BYTES, Parser};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use self::commands::Session;
use super::follower::Follower;
use super::tokens::Tokens;
use crate::cluster::peers::Peers;
use crate::sync::Counted;

/// The most bytes of one command, before a token is given and after.
const STRANGER_COMMAND_BYTES: usize = 4 * MAX_ARGUMENT_BYTES;
const COMMAND_BYTES: usize = 8 << 20;
const READ_BYTES: usize = 16 << 10;
/// Replies to pipelined commands are sent once they come to this. Larger buffers are not kept.
const BUFFERED_BYTES: usize = 512 << 10;

pub(crate) struct Resp {
    pub(crate) follower: Arc<Follower>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) token: Option<String>,
    pub(crate) tls: Option<TlsAcceptor>,
    /// What clients send crosses a network in clear.
    pub(crate) is_exposed: bool,
    pub(crate) idle_timeout: Duration,
}

impl Resp {
    pub(crate) async fn run(self, listener: std::net::TcpListener) {
        let listener = match TcpListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => return self.follower.lifecycle.fail(format!("cannot listen: {error}")),
        };
        let resp = Arc::new(self);
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        // Fewer than the node's own port takes, so that `status` still gets in.
        let most =
            files.map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files as usize)) / 8 * 5;
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let connections = &resp.follower.counters.connections;
            if connections.load(Relaxed) >= most {
                if resp.tls.is_none() {
                    let _ = socket.try_write(b"-ERR max number of clients reached\r\n");
                }
                continue;
            }
            let counted = Counted::new(connections);
            let resp = resp.clone();
            tokio::spawn(async move {
                if let Err(error) = resp.attend(socket).await {
                    tracing::debug!("lost {peer}: {error}");
                }
                drop(counted);
            });
        }
    }

    async fn attend(&self, socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => self.serve(timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await??).await,
            None => self.serve(socket).await,
        }
    }

    async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let admit_by = Instant::now() + HANDSHAKE_TIMEOUT;
        let mut session = Session::new(self);
        let mut parser = Parser::default();
        let mut input = Vec::new();
        while !session.is_over && !self.follower.lifecycle.closing.load(Relaxed) {
            input.reserve(READ_BYTES);
            let deadline =
                if session.is_admitted() { Instant::now() + self.idle_timeout } else { admit_by };
            if timeout_at(deadline, stream.read_buf(&mut input)).await?? == 0 {
                break;
            }
            let mut rest = &input[..];
            while !session.is_over {
                let most =
                    if session.is_admitted() { COMMAND_BYTES } else { STRANGER_COMMAND_BYTES };
                match parser.parse(rest) {
                    Ok(Some(size)) => {
                        session.answer(&parser.arguments(rest)).await;
                        rest = &rest[size..];
                    }
                    Ok(None) if rest.len() <= most => break,
                    Ok(None) if session.is_admitted() => {
                        session.end(&format!("a command has at most {most} bytes"))
                    }
                    Ok(None) => session.end("a long command must come after AUTH"),
                    Err(why) => session.end(&why),
                }
                if session.replies.bytes.len() >= BUFFERED_BYTES {
                    send(&mut stream, &mut session.replies.bytes).await?;
                }
            }
            input.drain(..input.len() - rest.len());
            if input.is_empty() {
                input.shrink_to(BUFFERED_BYTES);
            }
            send(&mut stream, &mut session.replies.bytes).await?;
        }
        timeout(STALL_TIMEOUT, stream.shutdown()).await?
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &mut Vec<u8>) -> io::Result<()> {
    let sending = async {
        stream.write_all(bytes).await?;
        stream.flush().await
    };
    timeout(STALL_TIMEOUT, sending).await??;
    bytes.clear();
    bytes.shrink_to(2 * BUFFERED_BYTES);
    Ok(())
}
