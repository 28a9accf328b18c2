//! Frames on one non-blocking socket. Arrays go straight from and to the caller's memory, through
//! the socket or through memory that the node shares.

use std::io::{self, IoSlice, IoSliceMut};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use shardwell_memory::{Buffer, OutOfMemory, SharedMemory};
use shardwell_wire::messages::Reply;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::transport::frame::{FrameError, HeaderReader, Lengths};

use super::call::{Call, Stopwatch};
use super::deadline::poll;
use super::stream::Stream;
use super::window::{Place, place};

/// The most slices that one system call takes.
const MOST_SLICES: usize = 1024;
/// A connection asks for shared memory once it has arrays of this size.
const WORTH_SHARING_BYTES: usize = 32 << 10;

/// Why a connection is of no more use.
#[derive(Debug, thiserror::Error)]
pub(super) enum Broken {
    /// A new connection may do better.
    #[error(transparent)]
    Cut(#[from] io::Error),
    /// The peer does not follow the protocol.
    #[error("{0}")]
    Protocol(String),
    /// The rest of the reply cannot be read.
    #[error("there is no memory for a reply")]
    OutOfMemory,
}

impl From<FrameError> for Broken {
    fn from(error: FrameError) -> Self {
        Self::Protocol(error.to_string())
    }
}

/// How far a list of calls has come on one connection.
#[derive(Default)]
pub(super) struct Progress {
    sent_calls: usize,
    /// Of the call after those.
    sent_bytes: usize,
    is_encoded: bool,
    /// That call waits for a window.
    is_held: bool,
    pub(super) answered: usize,
    /// The header of a reply whose payload is being read.
    arriving: Option<Answer>,
    received_bytes: usize,
}

impl Progress {
    /// Counts a call that was answered without this connection.
    pub(super) fn skip(&mut self) {
        self.sent_calls += 1;
        self.answered += 1;
    }

    /// Goes back to the first call without an answer, for a new connection.
    pub(super) fn rewind(&mut self) {
        *self = Self { sent_calls: self.answered, answered: self.answered, ..Self::default() };
    }
}

/// The bytes that a read or write moved, or `None` if the socket would block.
fn transferred(result: io::Result<usize>) -> io::Result<Option<usize>> {
    use io::ErrorKind::{Interrupted, UnexpectedEof, WouldBlock};
    match result {
        Ok(0) => Err(io::Error::new(UnexpectedEof, "the connection was closed")),
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Dropping a connection closes it without `shutdown`, so a forked child cannot cut off its parent.
pub(super) struct Connection {
    stream: Stream,
    headers: HeaderReader,
    /// The node is on this machine, and has not been asked for shared memory yet.
    pub(super) may_share: bool,
    pub(super) memory: Option<SharedMemory>,
    last_reply_bytes: usize,
}

impl Connection {
    pub(super) fn new(stream: Stream) -> Self {
        let headers = HeaderReader::new(Lengths::MOST);
        Self { stream, headers, may_share: false, memory: None, last_reply_bytes: 0 }
    }

    pub(super) fn port(&self) -> Option<u16> {
        self.stream.socket().local_addr().ok().map(|address| address.port())
    }

    /// See [`Stream::binding`].
    pub(super) fn binding(&self) -> io::Result<[u8; 32]> {
        self.stream.binding()
    }

    pub(super) fn should_share(&self, calls: &[Call<'_>]) -> bool {
        let mut sizes = calls.iter().map(Call::most_bytes).chain([self.last_reply_bytes]);
        self.may_share && sizes.any(|bytes| bytes >= WORTH_SHARING_BYTES)
    }

    /// Whether an idle connection is still open, as far as this machine knows.
    pub(super) fn is_open(&self) -> bool {
        !poll(&mut [PollFd::new(self.stream.socket(), PollFlags::IN)], Duration::ZERO)
    }

    /// What to wait for before the next `send` or `receive`.
    pub(super) fn interest(&self, calls: &[Call<'_>], progress: &Progress) -> PollFd<'_> {
        let has_next = progress.sent_calls < calls.len() && !progress.is_held;
        let sending = has_next || self.stream.holds_back();
        let flags = if sending { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(self.stream.socket(), flags)
    }

    /// Writes as much as the socket takes.
    pub(super) fn send(
        &mut self,
        calls: &mut [Call<'_>],
        progress: &mut Progress,
    ) -> io::Result<()> {
        while let (sent, [call, later @ ..]) = calls.split_at_mut(progress.sent_calls) {
            if !progress.is_encoded {
                let unanswered = sent.get(progress.answered..).unwrap_or_default();
                let place = match &self.memory {
                    Some(memory) => place(memory, unanswered, call, later.is_empty()),
                    None => Place::Frame,
                };
                progress.is_held = matches!(place, Place::Later);
                match place {
                    Place::Frame => call.encode(None),
                    Place::Window(window) => call.encode(Some(window)),
                    Place::Later => break,
                }
                progress.is_encoded = true;
            }
            let is_whole = self.write(call.frame(), &mut progress.sent_bytes);
            if progress.sent_bytes > 0 {
                call.first_sent.get_or_insert_with(Stopwatch::start);
            }
            if !is_whole? {
                return Ok(());
            }
            progress.sent_calls += 1;
            progress.sent_bytes = 0;
            progress.is_encoded = false;
        }
        transferred(self.stream.flush().map(|()| 1)).map(drop)
    }

    /// Writes `arrays` from byte `sent` on, and returns whether it reached their end.
    fn write<'a>(
        &mut self,
        arrays: impl Iterator<Item = &'a [u8]>,
        sent: &mut usize,
    ) -> io::Result<bool> {
        let mut slices: Vec<_> = arrays.map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        IoSlice::advance_slices(&mut rest, *sent);
        while !rest.is_empty() {
            let batch = &rest[..rest.len().min(MOST_SLICES)];
            let Some(bytes) = transferred(self.stream.write(batch))? else { return Ok(false) };
            *sent += bytes;
            IoSlice::advance_slices(&mut rest, bytes);
        }
        Ok(true)
    }

    /// Reads as much as has come.
    pub(super) fn receive(
        &mut self,
        calls: &mut [Call<'_>],
        progress: &mut Progress,
    ) -> Result<(), Broken> {
        while let Some(call) = calls.get_mut(progress.answered) {
            while progress.arriving.is_none() {
                let room = &mut [IoSliceMut::new(self.headers.unfilled())];
                let Some(bytes) = transferred(self.stream.read(room))? else { return Ok(()) };
                if let Some((reply, frame_bytes)) = self.headers.advance(bytes)? {
                    progress.received_bytes = self.begin_reply(call, &reply, frame_bytes)?;
                    progress.arriving = reply.answer;
                }
            }
            let mut slices: Vec<_> = match progress.arriving {
                _ if call.out.is_empty() => vec![IoSliceMut::new(&mut call.arrays)],
                Some(Answer::Refusal(_)) => Vec::new(),
                _ => call.out.iter_mut().map(|out| IoSliceMut::new(out)).collect(),
            };
            let mut rest = &mut slices[..];
            IoSliceMut::advance_slices(&mut rest, progress.received_bytes);
            while !rest.is_empty() {
                let Some(bytes) = transferred(self.stream.read(rest))? else { return Ok(()) };
                progress.received_bytes += bytes;
                IoSliceMut::advance_slices(&mut rest, bytes);
            }
            call.answer = progress.arriving.take();
            progress.received_bytes = 0;
            progress.answered += 1;
        }
        Ok(())
    }

    /// Makes room for a reply's payload. Returns how much of it has come through shared memory.
    fn begin_reply(
        &mut self,
        call: &mut Call<'_>,
        reply: &Reply,
        frame_bytes: usize,
    ) -> Result<usize, Broken> {
        let shared_bytes = reply.window_bytes as usize;
        self.last_reply_bytes = frame_bytes + shared_bytes;
        let window = call.request.window.filter(|window| reply.window_bytes <= window.bytes);
        let shared = match self.memory.as_ref().zip(window) {
            _ if shared_bytes == 0 => None,
            Some(shared) if frame_bytes == 0 => Some(shared),
            _ => return Err(Broken::Protocol("its answer is outside the shared memory".into())),
        };
        make_room(call, reply, self.last_reply_bytes)?;
        if let Some((memory, window)) = shared {
            let outs = call.out.iter_mut().map(|out| &mut **out).chain([&mut call.arrays[..]]);
            memory.read(window.offset as usize, outs);
        }
        Ok(shared_bytes)
    }

    /// Whether every byte of `calls` has left, so that the connection can carry others.
    pub(super) fn is_drained(&self, calls: &[Call<'_>], progress: &Progress) -> bool {
        progress.sent_calls == calls.len() && !self.stream.has_unread() && !self.stream.holds_back()
    }
}

/// Makes sure that a reply's payload of `bytes` has a place.
fn make_room(call: &mut Call<'_>, reply: &Reply, bytes: usize) -> Result<(), Broken> {
    let expected = match reply.answer {
        None => return Err(Broken::Protocol("its answer is of no known kind".into())),
        _ if call.out.is_empty() => {
            call.arrays = Buffer::dirty(bytes).map_err(|OutOfMemory| Broken::OutOfMemory)?;
            bytes
        }
        Some(Answer::Refusal(_)) => 0,
        Some(_) => call.out.iter().map(|out| out.len()).sum(),
    };
    if bytes != expected {
        return Err(Broken::Protocol(format!("its answer has the wrong size, {bytes} bytes")));
    }
    Ok(())
}
