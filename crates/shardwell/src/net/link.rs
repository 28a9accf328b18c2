//! Frames on one non-blocking socket. Arrays go from and to the caller's memory, uncopied.

use std::io::{self, IoSlice, IoSliceMut};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use shardwell_memory::Buffer;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Reply, Request, request};
use shardwell_wire::transport::frame::{self, FrameError, Lengths, PREFIX_BYTES};

use super::patience::poll;
use super::stream::Stream;

/// The most slices that one system call takes.
const MOST_SLICES: usize = 1024;

/// Why a link is of no more use.
#[derive(Debug, thiserror::Error)]
pub(super) enum Broken {
    /// A new connection may do better.
    #[error(transparent)]
    Cut(#[from] io::Error),
    /// The peer is not what it should be.
    #[error("{0}")]
    Nonsense(String),
}

impl From<FrameError> for Broken {
    fn from(error: FrameError) -> Self {
        Self::Nonsense(error.to_string())
    }
}

/// A request, and in time its reply.
pub(crate) struct Call<'a> {
    head: Vec<u8>,
    payload: Vec<&'a [u8]>,
    /// Where the reply's arrays go, if the caller knows their size.
    out: Vec<&'a mut [u8]>,
    /// Where they go otherwise.
    pub(crate) arrays: Buffer<u8>,
    pub(crate) answer: Option<Answer>,
    /// When its first byte left, by both clocks: one can be set back, and the other stops while
    /// the machine is suspended.
    first_sent: Option<(Instant, SystemTime)>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(call: request::Call, state_version: u64) -> Self {
        Self::with_arrays(call, state_version, Vec::new(), Vec::new(), Vec::new())
    }

    pub(crate) fn with_arrays(
        call: request::Call,
        state_version: u64,
        ids: Vec<&'a [u8]>,
        values: Vec<&'a [u8]>,
        out: Vec<&'a mut [u8]>,
    ) -> Self {
        let padding = frame::padding(ids.iter().map(|ids| ids.len()).sum());
        let payload = [ids, vec![padding], values].concat();
        let request = Request { state_version, call: Some(call) };
        let head = frame::encode(&request, payload.iter().map(|array| array.len()).sum());
        Self { head, payload, out, arrays: Buffer::default(), answer: None, first_sent: None }
    }

    /// How long ago it was first sent, if it was.
    pub(super) fn age(&self) -> Option<Duration> {
        self.first_sent
            .map(|(steady, wall)| steady.elapsed().max(wall.elapsed().unwrap_or_default()))
    }
}

/// How far a list of calls has come on one link.
#[derive(Default)]
pub(super) struct Progress {
    sent_calls: usize,
    sent_bytes: usize,
    pub(super) answered: usize,
    stage: Stage,
    /// The bytes of `stage` that have come.
    filled: usize,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each link")]
enum Stage {
    Prefix([u8; PREFIX_BYTES]),
    Header(Vec<u8>, Lengths),
    Payload(Answer, usize),
}

impl Default for Stage {
    fn default() -> Self {
        Self::Prefix([0; PREFIX_BYTES])
    }
}

impl Progress {
    /// Goes back to the first call without an answer, for a new link.
    pub(super) fn rewind(&mut self) {
        *self = Self { sent_calls: self.answered, answered: self.answered, ..Self::default() };
    }
}

/// `None` when the socket would block.
fn moved(result: io::Result<usize>) -> io::Result<Option<usize>> {
    use io::ErrorKind::{Interrupted, UnexpectedEof, WouldBlock};
    match result {
        Ok(0) => Err(io::Error::new(UnexpectedEof, "the connection was closed")),
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Dropping a link closes it without `shutdown`, so a forked child cannot cut off its parent.
pub(super) struct Link {
    stream: Stream,
}

impl Link {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream }
    }

    /// Whether an idle link is still open, as far as this machine knows.
    pub(super) fn is_sound(&self) -> bool {
        !poll(&mut [PollFd::new(self.stream.socket(), PollFlags::IN)], Duration::ZERO)
    }

    /// What to wait for before the next `send` or `receive`.
    pub(super) fn interest(&self, calls: &[Call<'_>], progress: &Progress) -> PollFd<'_> {
        let sending = progress.sent_calls < calls.len() || self.stream.holds_back();
        let flags = if sending { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(self.stream.socket(), flags)
    }

    /// Writes as much as the socket takes.
    pub(super) fn send(
        &mut self,
        calls: &mut [Call<'_>],
        progress: &mut Progress,
    ) -> io::Result<()> {
        while let Some(call) = calls.get_mut(progress.sent_calls) {
            let arrays = std::iter::once(&call.head[..]).chain(call.payload.iter().copied());
            let mut slices: Vec<_> = arrays.map(IoSlice::new).collect();
            let mut rest = &mut slices[..];
            IoSlice::advance_slices(&mut rest, progress.sent_bytes);
            while !rest.is_empty() {
                let batch = &rest[..rest.len().min(MOST_SLICES)];
                let Some(bytes) = moved(self.stream.write(batch))? else {
                    return Ok(());
                };
                call.first_sent.get_or_insert_with(|| (Instant::now(), SystemTime::now()));
                progress.sent_bytes += bytes;
                IoSlice::advance_slices(&mut rest, bytes);
            }
            (progress.sent_calls, progress.sent_bytes) = (progress.sent_calls + 1, 0);
        }
        moved(self.stream.flush().map(|()| 1)).map(drop)
    }

    /// Reads as much as has come.
    pub(super) fn receive(
        &mut self,
        calls: &mut [Call<'_>],
        progress: &mut Progress,
    ) -> Result<(), Broken> {
        while let Some(call) = calls.get_mut(progress.answered) {
            let mut slices = match &mut progress.stage {
                Stage::Prefix(prefix) => vec![IoSliceMut::new(prefix)],
                Stage::Header(header, _) => vec![IoSliceMut::new(header)],
                Stage::Payload(_, 0) => vec![],
                Stage::Payload(..) if call.out.is_empty() => {
                    vec![IoSliceMut::new(&mut call.arrays)]
                }
                Stage::Payload(..) => call.out.iter_mut().map(|out| IoSliceMut::new(out)).collect(),
            };
            let mut rest = &mut slices[..];
            IoSliceMut::advance_slices(&mut rest, progress.filled);
            while !rest.is_empty() {
                let Some(bytes) = moved(self.stream.read(rest))? else { return Ok(()) };
                progress.filled += bytes;
                IoSliceMut::advance_slices(&mut rest, bytes);
            }
            progress.filled = 0;
            progress.stage = match std::mem::take(&mut progress.stage) {
                Stage::Prefix(prefix) => {
                    let lengths = Lengths::parse(prefix, Lengths::MOST)?;
                    Stage::Header(vec![0; lengths.padded_header_bytes()], lengths)
                }
                Stage::Header(header, lengths) => {
                    Stage::Payload(prepare(call, &header, lengths)?, lengths.payload_bytes)
                }
                Stage::Payload(answer, _) => {
                    call.answer = Some(answer);
                    progress.answered += 1;
                    Stage::default()
                }
            };
        }
        Ok(())
    }

    /// Whether every byte of `calls` has left, so that the link can carry others.
    pub(super) fn is_drained(&self, calls: &[Call<'_>], progress: &Progress) -> bool {
        progress.sent_calls == calls.len() && !self.stream.has_unread() && !self.stream.holds_back()
    }
}

/// Reads a reply's header, and makes sure that its arrays have a place.
fn prepare(call: &mut Call<'_>, header: &[u8], lengths: Lengths) -> Result<Answer, Broken> {
    let (answer, bytes) = (frame::decode::<Reply>(header, lengths)?.answer, lengths.payload_bytes);
    let answer = answer.ok_or_else(|| Broken::Nonsense("its answer is of no known kind".into()))?;
    let refused = matches!(answer, Answer::Refusal(_));
    if call.out.is_empty() {
        let no_room = |_| Broken::Nonsense(format!("there is no memory for its {bytes} bytes"));
        call.arrays = Buffer::dirty(bytes).map_err(no_room)?;
    } else if bytes != if refused { 0 } else { call.out.iter().map(|out| out.len()).sum() } {
        return Err(Broken::Nonsense(format!("its answer has the wrong size, {bytes} bytes")));
    }
    Ok(answer)
}
