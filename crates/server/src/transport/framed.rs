//! Frames on a tokio socket, with or without TLS.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use prost::Message;
use shardwell_model::limits::{CROWDED_BYTES_A_SECOND, CROWDED_STALL_TIMEOUT, STALL_TIMEOUT};
use shardwell_tls::bound;
use shardwell_wire::transport::frame::{self, FrameError, HeaderReader, Lengths};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StreamError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

trait Transport: AsyncBufRead + AsyncWrite + Unpin + Send + Sync {
    fn socket(&self) -> &TcpStream;
    fn binding(&self) -> io::Result<Option<[u8; 32]>>;
}

/// Small frames take one system call; large reads bypass the buffer.
impl Transport for BufReader<TcpStream> {
    fn socket(&self) -> &TcpStream {
        self.get_ref()
    }

    fn binding(&self) -> io::Result<Option<[u8; 32]>> {
        Ok(None)
    }
}

impl Transport for TlsStream<BufReader<TcpStream>> {
    fn socket(&self) -> &TcpStream {
        self.get_ref().0.get_ref()
    }

    fn binding(&self) -> io::Result<Option<[u8; 32]>> {
        match self {
            Self::Client(stream) => bound::binding(stream.get_ref().1).map(Some),
            Self::Server(stream) => bound::binding(stream.get_ref().1).map(Some),
        }
    }
}

/// How a new socket is to be encrypted.
pub(crate) enum Encryption<'a> {
    None,
    Accept(&'a TlsAcceptor),
    /// With the address that was dialled.
    Connect(&'a TlsConnector, &'a str),
}

pub(crate) struct Framed {
    stream: Box<dyn Transport>,
    /// Counts the requests that wait for the memory which this connection holds.
    pub(crate) waiters: Option<Arc<AtomicUsize>>,
}

/// Gives up on a peer that stops in mid-frame, and sooner if other requests wait for it.
async fn unless_stalled<T>(
    waiters: &Option<Arc<AtomicUsize>>,
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let mut step = std::pin::pin!(step);
    let mut waited = Duration::ZERO;
    loop {
        waited += CROWDED_STALL_TIMEOUT;
        match tokio::time::timeout(CROWDED_STALL_TIMEOUT, &mut step).await {
            Err(_)
                if waited < STALL_TIMEOUT
                    && waiters.as_ref().is_none_or(|it| it.load(Relaxed) == 0) => {}
            done => return done?,
        }
    }
}

/// Fails a transfer that keeps others waiting by trickling.
fn check_pace(
    waiters: &Option<Arc<AtomicUsize>>,
    start: &mut Option<Instant>,
    bytes: usize,
) -> io::Result<()> {
    let allowed =
        CROWDED_STALL_TIMEOUT + Duration::from_secs((bytes / CROWDED_BYTES_A_SECOND) as u64);
    let is_crowded = waiters.as_ref().is_some_and(|it| it.load(Relaxed) > 0);
    if is_crowded && start.get_or_insert_with(Instant::now).elapsed() > allowed {
        Err(io::ErrorKind::TimedOut.into())
    } else {
        Ok(())
    }
}

fn moved(bytes: usize) -> io::Result<usize> {
    if bytes == 0 {
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))
    } else {
        Ok(bytes)
    }
}

impl Framed {
    pub(crate) async fn new(socket: TcpStream, encryption: Encryption<'_>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        // Frees the connections of machines that vanished without a word.
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(30))
            .with_interval(Duration::from_secs(5));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let buffered = |socket| BufReader::with_capacity(shardwell_tls::READ_BYTES, socket);
        let stream: Box<dyn Transport> = match encryption {
            Encryption::None => Box::new(BufReader::new(socket)),
            Encryption::Accept(acceptor) => {
                Box::new(TlsStream::from(acceptor.accept(buffered(socket)).await?))
            }
            Encryption::Connect(connector, address) => {
                let name = shardwell_tls::name_of(address).map_err(io::Error::other)?;
                Box::new(TlsStream::from(connector.connect(name, buffered(socket)).await?))
            }
        };
        Ok(Self { stream, waiters: None })
    }

    /// The channel binding of its TLS session, if it has one.
    pub(crate) fn binding(&self) -> io::Result<Option<[u8; 32]>> {
        self.stream.binding()
    }

    /// The peer's port, if the peer is on this machine.
    pub(crate) fn local_port(&self) -> Option<u16> {
        let socket = self.stream.socket();
        let peer = socket.peer_addr().ok()?;
        let is_local =
            peer.ip().to_canonical().is_loopback() || peer.ip() == socket.local_addr().ok()?.ip();
        is_local.then_some(peer.port())
    }

    /// Waits for as long as the peer is idle, and says whether it sent more or hung up.
    pub(crate) async fn has_more(&mut self) -> io::Result<bool> {
        Ok(!self.stream.fill_buf().await?.is_empty())
    }

    /// Reads a frame up to its payload, and returns the payload's length.
    pub(crate) async fn read_header<M: Message + Default>(
        &mut self,
        limits: Lengths,
    ) -> Result<(M, usize), StreamError> {
        let mut reader = HeaderReader::new(limits);
        loop {
            let room = reader.unfilled();
            let bytes = room.len();
            self.read_exact(room).await?;
            if let Some(header) = reader.advance(bytes)? {
                return Ok(header);
            }
        }
    }

    pub(crate) async fn read_exact(&mut self, mut out: &mut [u8]) -> io::Result<()> {
        let mut start = None;
        let total = out.len();
        while !out.is_empty() {
            check_pace(&self.waiters, &mut start, total - out.len())?;
            let bytes = moved(unless_stalled(&self.waiters, self.stream.read(out)).await?)?;
            out = &mut out[bytes..];
        }
        Ok(())
    }

    pub(crate) async fn write(
        &mut self,
        header: &impl Message,
        arrays: &[&[u8]],
    ) -> io::Result<()> {
        let header = frame::encode(header, arrays.iter().map(|array| array.len()).sum());
        let arrays = arrays.iter().copied().filter(|array| !array.is_empty());
        let mut slices: Vec<_> =
            std::iter::once(&header[..]).chain(arrays).map(IoSlice::new).collect();
        let mut slices = &mut slices[..];
        let mut start = None;
        let mut sent = 0;
        while !slices.is_empty() {
            check_pace(&self.waiters, &mut start, sent)?;
            let bytes =
                moved(unless_stalled(&self.waiters, self.stream.write_vectored(slices)).await?)?;
            IoSlice::advance_slices(&mut slices, bytes);
            sent += bytes;
        }
        unless_stalled(&self.waiters, self.stream.flush()).await
    }
}

impl Drop for Framed {
    fn drop(&mut self) {
        // Closing alone tells the peer nothing while a forked child holds the descriptor too.
        let _ = SockRef::from(self.stream.socket()).shutdown(Shutdown::Both);
    }
}
