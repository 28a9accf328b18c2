//! What a client and a node on one machine use in place of a socket's bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use shardwell_memory::Buffer;
use shardwell_model::random_bytes;

use crate::messages::reply::Answer;
use crate::messages::{Request, ShareMemory};

const RANDOM_BYTES: usize = 16;
/// More than the kernel queues for one socket.
const MOST_DATAGRAMS: usize = 1024;

/// Containers on one machine have host names of their own, but share a kernel.
pub fn this_machine() -> String {
    let host = || rustix::system::uname().nodename().to_string_lossy().into();
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_or_else(|_| host(), |id| id.trim().into())
}

/// A server that runs in the client's own process, and can be called as a function.
pub trait InProcess: Send + Sync {
    /// Whether it is this node. It is none in a fork, which lacks the server's threads.
    fn is_node(&self, node_id: u64) -> bool;

    /// Answers on the calling thread. It asks `gives_up` whenever it has waited a while, and gives
    /// `None` if that says so or if the server has stopped.
    fn call(
        &self,
        request: Request,
        payload: &[&[u8]],
        gives_up: &mut dyn FnMut() -> bool,
    ) -> Option<(Answer, Buffer<u8>)>;
}

/// Where a client is sent the descriptor of shared memory. Only its network namespace reaches it.
pub struct Mailbox {
    socket: UnixDatagram,
    /// Any local user can find the socket, but only the node is told the secret.
    pub request: ShareMemory,
}

impl Mailbox {
    pub fn open() -> io::Result<Self> {
        let [mailbox, secret] = [(); 2].map(|()| random_bytes::<RANDOM_BYTES>().to_vec());
        let socket = UnixDatagram::bind_addr(&address(&mailbox)?)?;
        Ok(Self { socket, request: ShareMemory { mailbox, secret } })
    }

    /// The descriptor that came with the secret. It waits for nothing.
    pub fn take(&self) -> io::Result<OwnedFd> {
        #[cfg(target_os = "linux")]
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        #[cfg(not(target_os = "linux"))]
        let flags = RecvFlags::DONTWAIT;
        for _ in 0..MOST_DATAGRAMS {
            let mut secret = [0; RANDOM_BYTES];
            let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut room);
            recvmsg(&self.socket, &mut [IoSliceMut::new(&mut secret)], &mut control, flags)?;
            if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next()
                && let Some(file) = files.next()
                && self.request.secret == secret
            {
                return Ok(file);
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Sends a descriptor to the mailbox of a request. It waits for nothing.
pub fn deliver(request: &ShareMemory, file: &OwnedFd) -> io::Result<()> {
    if request.mailbox.len() != RANDOM_BYTES || request.secret.len() != RANDOM_BYTES {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&address(&request.mailbox)?)?;
    let files = [file.as_fd()];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&socket, &[IoSlice::new(&request.secret)], &mut control, SendFlags::DONTWAIT)?;
    Ok(())
}

/// The prefix keeps a client from having a node write to any other program's socket.
#[cfg(target_os = "linux")]
fn address(mailbox: &[u8]) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name([b"shardwell/", mailbox].concat())
}

#[cfg(not(target_os = "linux"))]
fn address(_: &[u8]) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use shardwell_memory::SharedMemory;

    use super::*;

    #[test]
    fn only_a_descriptor_that_comes_with_the_secret_is_taken() {
        let mailbox = Mailbox::open().unwrap();
        let forged = ShareMemory { secret: vec![0; RANDOM_BYTES], ..mailbox.request.clone() };
        deliver(&forged, &SharedMemory::create(4096).unwrap().1).unwrap();
        deliver(&mailbox.request, &SharedMemory::create(8192).unwrap().1).unwrap();
        assert_eq!(SharedMemory::open(&mailbox.take().unwrap()).unwrap().bytes(), 8192);
        assert!(mailbox.take().is_err());
    }
}
