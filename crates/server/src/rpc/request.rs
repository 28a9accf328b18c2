//! One request, whichever way it came: its admission, its answer, and its place in the metrics.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::MAX_PAYLOAD_BYTES;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::class::Class;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::observe::traffic::Span;

use super::admission::Admission;
use super::dispatch::{Payload, Services};
use super::window::Windows;
use crate::lifecycle::Lifecycle;
use crate::memory::no_buffer;
use crate::observe::counters::Counters;
use crate::observe::profile;
use crate::sync::Counted;
use crate::transport::reply::Disconnect;

/// What all of a node's connections use.
pub(crate) struct Shared {
    pub(crate) services: Services,
    pub(crate) admission: Admission,
    pub(crate) windows: Windows,
    pub(crate) counters: Arc<Counters>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) idle_timeout: Duration,
}

/// How one request's arrays come, and how its reply goes.
pub(super) trait Transport {
    /// Counts the requests that wait for this one's memory, which a slow peer must not keep.
    fn set_waiters(&mut self, waiters: Option<Arc<AtomicUsize>>);
    async fn read(&mut self, payload: &mut [u8]) -> io::Result<()>;
    /// Where a reply of at most this size can be made so that it need not be copied.
    fn room(&self, _bytes: usize) -> Option<Buffer<u8>> {
        None
    }
    /// It may take the arrays.
    async fn reply(&mut self, answer: Answer, arrays: &mut Payload) -> io::Result<()>;
}

/// A request whose arrays have not been read.
pub(super) struct Header {
    pub(super) call: Call,
    pub(super) state_version: u64,
    pub(super) payload_bytes: usize,
}

/// What one client's requests have in common.
pub(super) struct Caller<'a> {
    shared: &'a Shared,
    /// Tells it from the others in a profile.
    number: u64,
    /// A write was for another server. Later ones must be refused too, or its resend would be skipped.
    has_moved: bool,
    pub(super) is_node: bool,
    /// Of the read-only token that it has proved.
    pub(super) token_id: Option<u64>,
}

impl<'a> Caller<'a> {
    pub(super) fn new(shared: &'a Shared, number: u64) -> Self {
        Self { shared, number, has_moved: false, is_node: false, token_id: None }
    }

    pub(super) async fn serve(
        &mut self,
        Header { call, state_version, payload_bytes }: Header,
        transport: &mut impl Transport,
    ) -> Result<(), Disconnect> {
        let Shared { services, admission, counters, .. } = self.shared;
        let class = Class::of(&call, payload_bytes);
        check_sizes(&class, payload_bytes)?;
        if class.is_from_node && self.token_id.is_some() {
            let why = "a read-only token cannot act as a server";
            return Err(Error::new(ErrorKind::Unauthorized, why).into());
        }
        self.is_node |= class.is_from_node;
        let _in_flight = class.work.map(|_| Counted::new(&counters.in_flight));
        let is_profiled = services.profiler.is_on();
        let start = Instant::now();
        let mark = || if is_profiled { Instant::now() } else { start };

        // Memory for the request and its reply is taken together, so no holder waits for more.
        let bytes = payload_bytes + class.reply_bytes;
        let queue = admission.queue(class.pool, bytes);
        transport.set_waiters(queue.map(|queue| queue.waiters.clone()));
        let _permit = match queue {
            Some(queue) => Some(queue.admit(bytes).await),
            None => None,
        };
        let admitted = mark();
        let mut payload = Buffer::dirty(payload_bytes).map_err(no_buffer)?;
        transport.read(&mut payload).await?;
        let received = mark();

        let room = transport.room(class.reply_bytes);
        let token_id = self.token_id;
        let answer = async move {
            match token_id {
                Some(id) => {
                    Box::pin(services.answer_reader(id, call, state_version, payload, room)).await
                }
                None => services.answer(call, state_version, payload, room).await,
            }
        };
        let (outcome, working) = if class.is_sequenced && self.has_moved {
            (Err(Error::moved("an earlier write on this connection must be sent again")), None)
        } else if is_profiled {
            profile::watch(Box::pin(answer)).await
        } else {
            (answer.await, None)
        };
        let answered = mark();
        let refused = match &outcome {
            Err(error) => Some(error.kind),
            Ok((Answer::Written(written), _)) if !written.refused.is_empty() => {
                Some(ErrorKind::MemoryFull)
            }
            Ok(_) => None,
        };
        self.has_moved |= class.is_sequenced && refused == Some(ErrorKind::Moved);
        let (answer, mut arrays) = outcome.unwrap_or_else(|error| {
            (Answer::Refusal(error.into()), Payload::Own(Buffer::default()))
        });
        if let Payload::Shared(_) = arrays {
            // It takes none of the pool's memory, so a slow reader keeps nobody waiting.
            transport.set_waiters(None);
        }
        let reply_bytes = arrays.bytes().len();
        let sent = transport.reply(answer, &mut arrays).await;
        transport.set_waiters(None);

        if let Some((work, ids)) = class.work {
            let end = Instant::now();
            let [bytes_in, bytes_out] = [payload_bytes, reply_bytes].map(|it| it as u64);
            counters.count(work, end - start, [ids, bytes_in, bytes_out], refused);
            if is_profiled {
                let [began, ended] = working.unwrap_or([answered; 2]);
                let span = Span {
                    work: work as u32,
                    connection: self.number as u32,
                    ids,
                    bytes: bytes_in + bytes_out,
                    start_nanos: 0,
                    laps: [0; 6],
                };
                services
                    .profiler
                    .record(span, [start, admitted, received, began, ended, answered, end]);
            }
        }
        Ok(sent?)
    }
}

fn check_sizes(class: &Class, payload_bytes: usize) -> Result<(), Error> {
    let Class { payload_limit, reply_bytes, .. } = *class;
    Err(Error::invalid(if payload_bytes > payload_limit {
        format!("{payload_bytes} bytes of arrays are over the limit of {payload_limit}")
    } else if reply_bytes > MAX_PAYLOAD_BYTES {
        format!("a reply of {reply_bytes} bytes is over the limit of {MAX_PAYLOAD_BYTES}")
    } else {
        return Ok(());
    }))
}
