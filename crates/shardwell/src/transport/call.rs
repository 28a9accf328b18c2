//! One request, and in time its reply.

use std::time::{Duration, Instant, SystemTime};

use shardwell_memory::Buffer;
use shardwell_model::ErrorKind as Reason;
use shardwell_wire::class::Class;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Request, Window, request};
use shardwell_wire::transport::frame;

/// A request that borrows its arrays from the caller, and perhaps the room for its reply's.
pub(crate) struct Call<'a> {
    pub(super) request: Request,
    /// The frame's prefix and header, encoded each time that the call is begun on a connection.
    head: Vec<u8>,
    pub(super) payload: Vec<&'a [u8]>,
    /// The most that the reply's arrays take, if they are not read into `out` and that is known.
    reply_bytes: usize,
    /// Where the reply's arrays go, if the caller knows their size.
    pub(super) out: Vec<&'a mut [u8]>,
    /// Where they go otherwise.
    pub(super) arrays: Buffer<u8>,
    pub(super) answer: Option<Answer>,
    /// The exchange succeeds even if this is refused.
    pub(super) is_optional: bool,
    /// When its first byte left.
    pub(super) first_sent: Option<Stopwatch>,
}

/// A reply that is no refusal.
pub(crate) struct Response {
    pub(crate) answer: Answer,
    /// Empty if the call gave room for them.
    pub(crate) arrays: Buffer<u8>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(call: request::Call) -> Self {
        Self {
            request: Request::new(0, call),
            head: Vec::new(),
            payload: Vec::new(),
            reply_bytes: 0,
            out: Vec::new(),
            arrays: Buffer::default(),
            answer: None,
            is_optional: false,
            first_sent: None,
        }
    }

    /// Has the server wait until it knows this version of the cluster's state.
    pub(crate) fn at_version(mut self, state_version: u64) -> Self {
        self.request.state_version = state_version;
        self
    }

    /// Starts the payload with ids, and the padding that follows them.
    pub(crate) fn with_ids(mut self, ids: Vec<&'a [u8]>) -> Self {
        let padding = frame::padding(ids.iter().map(|array| array.len()).sum());
        self.payload = ids;
        self.payload.push(padding);
        self
    }

    /// Appends arrays to the payload.
    pub(crate) fn with_arrays(mut self, arrays: impl IntoIterator<Item = &'a [u8]>) -> Self {
        self.payload.extend(arrays);
        self
    }

    /// Has the reply's payload read straight into `out`, which it must fill exactly.
    pub(crate) fn reading_into(mut self, out: Vec<&'a mut [u8]>) -> Self {
        self.out = out;
        self
    }

    /// Says that the reply's payload takes at most this much.
    pub(crate) fn expecting(self, reply_bytes: usize) -> Self {
        Self { reply_bytes, ..self }
    }

    /// For a read that goes along with a write, and must not change what the write comes to.
    pub(crate) fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub(super) fn class(&self) -> Class {
        Class::of(self.request.call.as_ref().expect("it is made with one"), self.payload_bytes())
    }

    pub(super) fn payload_bytes(&self) -> usize {
        self.payload.iter().map(|array| array.len()).sum()
    }

    /// The larger of its payload and its reply's, as far as that is known.
    pub(super) fn most_bytes(&self) -> usize {
        let out_bytes = self.out.iter().map(|out| out.len()).sum();
        self.payload_bytes().max(self.reply_bytes).max(out_bytes)
    }

    /// The reply, unless there is none or it is a refusal.
    pub(crate) fn into_response(self) -> Option<Response> {
        match self.answer? {
            Answer::Refusal(_) => None,
            answer => Some(Response { answer, arrays: self.arrays }),
        }
    }

    /// Why the node refused the call, if it did.
    pub(super) fn refusal(&self) -> Option<Reason> {
        match &self.answer {
            Some(Answer::Refusal(refusal)) => Some(refusal.kind()),
            _ => None,
        }
    }

    /// Makes the frame's header. The payload follows it unless it is in the `window`.
    pub(super) fn encode(&mut self, window: Option<Window>) {
        self.request.window = window;
        let frame_bytes = if self.is_in_window() { 0 } else { self.payload_bytes() };
        self.head = frame::encode(&self.request, frame_bytes);
    }

    /// All the bytes of the frame that was encoded.
    pub(super) fn frame(&self) -> impl Iterator<Item = &[u8]> {
        let payload = if self.is_in_window() { &[][..] } else { &self.payload };
        std::iter::once(&self.head[..]).chain(payload.iter().copied())
    }

    fn is_in_window(&self) -> bool {
        self.request.window.is_some_and(|window| window.payload_bytes > 0)
    }
}

/// Measures by both clocks: one can be set back, and the other stops while the machine is suspended.
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch(Instant, SystemTime);

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    pub(crate) fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}
