//! Answers one connection's requests in order.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::{LEASE_LIFETIME, MAX_PAYLOAD_BYTES, MAX_REPLICATION_BYTES};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::class::Class;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{RankHeartbeat, Request};
use shardwell_wire::observe::traffic::Span;
use shardwell_wire::transport::frame::Lengths;
use tokio::time::timeout;

use super::admission::Admission;
use super::dispatch::{Payload, Services};
use crate::lifecycle::{Lifecycle, Phase};
use crate::memory::no_buffer;
use crate::observe::counters::Counters;
use crate::observe::profile;
use crate::sync::Counted;
use crate::transport::framed::Framed;
use crate::transport::reply::{Disconnect, send};

/// What all of a node's connections use.
pub(crate) struct Shared {
    pub(crate) services: Services,
    pub(crate) admission: Admission,
    pub(crate) counters: Arc<Counters>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) idle_timeout: Duration,
}

pub(super) struct Connection<'a> {
    shared: &'a Shared,
    /// Tells it from the others in a profile.
    number: u64,
    /// The connection's end is a sign that this heartbeat's rank has died.
    last_heartbeat: Option<RankHeartbeat>,
    /// The same for a client with temporary tables: its id, and its lease's serial.
    last_lease: Option<(u64, u64)>,
    /// A write was for another server. Later ones must be refused too, or its resend would be skipped.
    has_moved: bool,
    is_from_node: bool,
}

impl<'a> Connection<'a> {
    pub(super) fn new(shared: &'a Shared, number: u64) -> Self {
        Self {
            shared,
            number,
            last_heartbeat: None,
            last_lease: None,
            has_moved: false,
            is_from_node: false,
        }
    }

    pub(super) async fn serve(mut self, stream: &mut Framed) -> Result<(), Disconnect> {
        let ended = async {
            while timeout(self.idle_timeout(), stream.has_more()).await.unwrap_or(Ok(false))? {
                self.serve_one(stream).await?;
            }
            Ok(())
        };
        let ended = ended.await;
        let Ok(coordinator) = self.shared.services.leadership.coordinator() else { return ended };
        if let Some(heartbeat) = &self.last_heartbeat {
            coordinator.sequencer.disconnect(heartbeat);
        }
        // A connection that only timed out says nothing of whether its client lives.
        let timed_out = matches!(&ended, Err(Disconnect::Lost(error)) if error.kind() == io::ErrorKind::TimedOut);
        if let Some((client, serial)) = self.last_lease
            && !timed_out
        {
            coordinator
                .cluster
                .change(|machine, now| machine.handle_lease_disconnect(client, serial, now));
        }
        ended
    }

    fn idle_timeout(&self) -> Duration {
        if self.is_from_node {
            Duration::MAX
        } else if self.shared.lifecycle.closing.load(Relaxed) {
            Duration::ZERO
        } else if self.last_lease.is_some() {
            LEASE_LIFETIME
        } else {
            self.shared.idle_timeout
        }
    }

    async fn serve_one(&mut self, stream: &mut Framed) -> Result<(), Disconnect> {
        let Shared { services, admission, counters, lifecycle, .. } = self.shared;
        let most = Lengths { payload_bytes: MAX_REPLICATION_BYTES, ..Lengths::MOST };
        let (request, payload_bytes) = stream.read_header::<Request>(most).await?;
        let call = request.call.ok_or_else(|| Error::invalid("the request is of no known kind"))?;
        let class = Class::of(&call, payload_bytes);
        check_sizes(&class, payload_bytes)?;
        self.is_from_node |= class.is_from_node;
        if let Call::RankHeartbeat(heartbeat) = &call {
            self.last_heartbeat = Some(*heartbeat);
        } else if let Call::Lease(lease) = &call {
            self.last_lease = Some((lease.client, lease.serial));
        }
        let is_stop = matches!(call, Call::Stop(_));
        let _in_flight = class.work.map(|_| Counted::new(&counters.in_flight));
        let is_profiled = services.profiler.is_on();
        let start = Instant::now();
        let mark = || if is_profiled { Instant::now() } else { start };

        // Memory for the request and its reply is taken together, so no holder waits for more.
        let bytes = payload_bytes + class.reply_bytes;
        let queue = admission.queue(class.pool, bytes);
        stream.waiters = queue.map(|queue| queue.waiters.clone());
        let _permit = match queue {
            Some(queue) => Some(queue.admit(bytes).await),
            None => None,
        };
        let admitted = mark();
        let mut payload = Buffer::dirty(payload_bytes).map_err(no_buffer)?;
        stream.read_exact(&mut payload).await?;
        let received = mark();

        let answer = services.answer(call, request.state_version, payload);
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
        let (answer, arrays) = outcome.unwrap_or_else(|error| {
            (Answer::Refusal(error.into()), Payload::Own(Buffer::default()))
        });
        if let Payload::Shared(_) = arrays {
            // It takes none of the pool's memory, so a slow reader keeps nobody waiting.
            stream.waiters = None;
        }
        let sent = send(stream, answer, arrays.bytes()).await;
        stream.waiters = None;

        if let Some((work, ids)) = class.work {
            let end = Instant::now();
            let [bytes_in, bytes_out] = [payload_bytes, arrays.bytes().len()].map(|it| it as u64);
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
        if is_stop {
            lifecycle.enter(Phase::Stopped);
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
