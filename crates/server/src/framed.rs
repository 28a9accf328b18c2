//! Frames on a tokio socket.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::time::Duration;

use prost::Message;
use shardwell_wire::frame::{self, FrameError, Lengths, PREFIX_BYTES};
use shardwell_wire::limits::STALL_TIMEOUT;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

pub(crate) struct Framed {
    /// Small frames take one system call; large reads bypass the buffer.
    stream: BufReader<TcpStream>,
}

/// Waits for one read or write that must move some bytes.
async fn progress(step: impl Future<Output = io::Result<usize>>) -> io::Result<usize> {
    match tokio::time::timeout(STALL_TIMEOUT, step).await?? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        bytes => Ok(bytes),
    }
}

impl Framed {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // Frees the connections of machines that vanished without a word.
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Self { stream: BufReader::new(stream) })
    }

    /// Waits for as long as the peer is idle, and says whether it sent more or hung up.
    pub(crate) async fn has_more(&mut self) -> io::Result<bool> {
        Ok(!self.stream.fill_buf().await?.is_empty())
    }

    /// Reads a frame up to its payload, and gives the payload's length.
    pub(crate) async fn read_header<M: Message + Default>(
        &mut self,
        limits: Lengths,
    ) -> Result<(M, usize), LinkError> {
        let mut prefix = [0; PREFIX_BYTES];
        self.read_exact(&mut prefix).await?;
        let lengths = Lengths::parse(prefix, limits)?;
        let mut header = vec![0; lengths.padded_header_bytes()];
        self.read_exact(&mut header).await?;
        Ok((frame::decode(&header, lengths)?, lengths.payload_bytes))
    }

    pub(crate) async fn read_exact(&mut self, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            let bytes = progress(self.stream.read(out)).await?;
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
        while !slices.is_empty() {
            let bytes = progress(self.stream.get_mut().write_vectored(slices)).await?;
            IoSlice::advance_slices(&mut slices, bytes);
        }
        Ok(())
    }
}

impl Drop for Framed {
    fn drop(&mut self) {
        // Closing alone tells the peer nothing while a forked child holds the descriptor too.
        let _ = SockRef::from(self.stream.get_ref()).shutdown(Shutdown::Both);
    }
}
