//! One request, and in time its reply.

use std::time::{Duration, Instant, SystemTime};

use shardwell_memory::Buffer;
use shardwell_model::ErrorKind as Reason;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Request, request};
use shardwell_wire::transport::frame;

/// A request that borrows its arrays from the caller, and perhaps the room for its reply's.
pub(crate) struct Call<'a> {
    request: Request,
    /// The frame's prefix and header, encoded when the call is first sent.
    head: Vec<u8>,
    payload: Vec<&'a [u8]>,
    /// Where the reply's arrays go, if the caller knows their size.
    pub(super) out: Vec<&'a mut [u8]>,
    /// Where they go otherwise.
    pub(super) arrays: Buffer<u8>,
    pub(super) answer: Option<Answer>,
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
            request: Request { state_version: 0, call: Some(call) },
            head: Vec::new(),
            payload: Vec::new(),
            out: Vec::new(),
            arrays: Buffer::default(),
            answer: None,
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

    /// All the bytes of the request's frame.
    pub(super) fn frame(&mut self) -> impl Iterator<Item = &[u8]> {
        if self.head.is_empty() {
            let payload_bytes = self.payload.iter().map(|array| array.len()).sum();
            self.head = frame::encode(&self.request, payload_bytes);
        }
        std::iter::once(&self.head[..]).chain(self.payload.iter().copied())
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
