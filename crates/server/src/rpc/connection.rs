//! Answers one connection's requests in order.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_model::limits::{LEASE_LIFETIME, MAX_REPLICATION_BYTES};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{RankHeartbeat, Reply, Request};
use shardwell_wire::transport::frame::Lengths;
use tokio::time::timeout;

use super::dispatch::Payload;
use super::request::{Caller, Header, Shared, Transport};
use super::window::{Lent, Window};
use crate::lifecycle::Phase;
use crate::transport::framed::Framed;
use crate::transport::reply::{DONE, Disconnect, send};

pub(super) struct Connection<'a> {
    shared: &'a Shared,
    caller: Caller<'a>,
    /// The connection's end is a sign that this heartbeat's rank has died.
    last_heartbeat: Option<RankHeartbeat>,
    /// The same for a client with temporary tables: its id, and its lease's serial.
    last_lease: Option<(u64, u64)>,
    memory: Option<Lent>,
}

impl<'a> Connection<'a> {
    pub(super) fn new(shared: &'a Shared, number: u64, token_id: Option<u64>) -> Self {
        let mut caller = Caller::new(shared, number);
        caller.token_id = token_id;
        Self { shared, caller, last_heartbeat: None, last_lease: None, memory: None }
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
        if self.caller.is_node {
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
        let most = Lengths { payload_bytes: MAX_REPLICATION_BYTES, ..Lengths::MOST };
        let (request, frame_bytes) = stream.read_header::<Request>(most).await?;
        let call = request.call.ok_or_else(|| Error::invalid("the request is of no known kind"))?;
        let may_write = self.caller.token_id.is_none();
        if let (Call::RankHeartbeat(heartbeat), true) = (&call, may_write) {
            self.last_heartbeat = Some(*heartbeat);
        } else if let (Call::Lease(lease), true) = (&call, may_write) {
            self.last_lease = Some((lease.client, lease.serial));
        } else if let Call::ShareMemory(share) = &call
            && frame_bytes == 0
        {
            let answer = match self.shared.windows.lend(share, stream.local_port().is_some()) {
                Ok(lent) => {
                    self.memory = Some(lent);
                    DONE
                }
                Err(error) => Answer::Refusal(error.into()),
            };
            return Ok(send(stream, answer, &[]).await?);
        }
        let is_stop = may_write && matches!(call, Call::Stop(_));
        let window = request.window.map(|it| Window::new(self.memory.as_ref(), it, frame_bytes));
        let window = window.transpose()?;
        let payload_bytes = frame_bytes + window.as_ref().map_or(0, Window::payload_bytes);
        let header = Header { call, state_version: request.state_version, payload_bytes };
        let served = self.caller.serve(header, &mut Socket { stream, window }).await;
        if is_stop {
            self.shared.lifecycle.enter(Phase::Stopped);
        }
        served
    }
}

/// Frames, whose arrays may be in shared memory.
struct Socket<'a> {
    stream: &'a mut Framed,
    window: Option<Window<'a>>,
}

impl Transport for Socket<'_> {
    fn set_waiters(&mut self, waiters: Option<Arc<AtomicUsize>>) {
        self.stream.waiters = waiters;
    }

    async fn read(&mut self, payload: &mut [u8]) -> io::Result<()> {
        match &self.window {
            Some(window) if window.payload_bytes() > 0 => window.read(payload),
            _ => self.stream.read_exact(payload).await?,
        }
        Ok(())
    }

    fn room(&self, bytes: usize) -> Option<Buffer<u8>> {
        self.window.as_ref()?.room(bytes)
    }

    async fn reply(&mut self, answer: Answer, arrays: &mut Payload) -> io::Result<()> {
        let bytes = arrays.bytes();
        let is_there = matches!(&*arrays, Payload::Own(buffer) if buffer.is_shared());
        if is_there || self.window.as_ref().is_some_and(|window| window.write(bytes)) {
            let reply = Reply { answer: Some(answer), window_bytes: bytes.len() as u32 };
            return send(self.stream, reply, &[]).await;
        }
        send(self.stream, answer, bytes).await
    }
}
