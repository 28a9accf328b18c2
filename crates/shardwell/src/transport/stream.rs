//! A non-blocking socket, with or without TLS.

use std::io::{self, BufReader, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;

use rustls::ClientConnection;
use socket2::SockRef;

/// A program that has not set `SIGPIPE` aside must not die with its server. Apple's systems have a
/// socket option in place of the flag, and socket2 sets it.
#[cfg(not(target_vendor = "apple"))]
const SEND_FLAGS: i32 = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
#[cfg(target_vendor = "apple")]
const SEND_FLAGS: i32 = 0;

pub(super) struct Stream {
    /// Small replies take one system call; large reads bypass the buffer.
    socket: BufReader<TcpStream>,
    tls: Option<Box<ClientConnection>>,
}

struct Sender<'a>(&'a TcpStream);

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        SockRef::from(self.0).send_vectored_with_flags(slices, SEND_FLAGS)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream {
    pub(super) fn new(socket: TcpStream, tls: Option<ClientConnection>) -> Self {
        let room = if tls.is_some() { shardwell_tls::READ_BYTES } else { 8 << 10 };
        Self { socket: BufReader::with_capacity(room, socket), tls: tls.map(Box::new) }
    }

    pub(super) fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// The channel binding of its TLS session, whose handshake must be over.
    pub(super) fn binding(&self) -> io::Result<[u8; 32]> {
        shardwell_tls::bound::binding(self.tls.as_ref().ok_or(ErrorKind::Unsupported)?)
    }

    /// Whether TLS has taken bytes that the socket has not.
    pub(super) fn holds_back(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.socket.buffer().is_empty()
    }

    pub(super) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write_vectored(slices),
            None => Sender(self.socket.get_ref()).write_vectored(slices),
        }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut Sender(self.socket.get_ref()))?;
        }
        Ok(())
    }

    pub(super) fn read(&mut self, slices: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read_vectored(slices) };
        loop {
            match tls.reader().read_vectored(slices) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read,
            }
            if tls.read_tls(&mut self.socket)? == 0 {
                return Ok(0);
            }
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}
