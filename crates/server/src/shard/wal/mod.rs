//! A server's write-ahead log. A server without a data folder has none, and then all of this is free.

pub(crate) mod compact;
pub(crate) mod replay;

use std::sync::{Arc, OnceLock};

use prost::Message;
use shardwell_memory::OutOfMemory;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wal::{Entry, Log, Recovered, Ticket};
use shardwell_wire::messages::Logged;

use super::replication::record::{Record, Recorded};
use crate::lifecycle::Lifecycle;

/// A row with Adam's state is three times as large as its gradient.
const LOGGED_BYTES_A_BYTE: u64 = 3;

pub(crate) struct Wal {
    started: OnceLock<Started>,
    lifecycle: Arc<Lifecycle>,
}

struct Started {
    log: Log,
    has_replayed: bool,
    syncs_always: bool,
}

impl Wal {
    pub(crate) fn new(lifecycle: Arc<Lifecycle>) -> Self {
        Self { started: OnceLock::new(), lifecycle }
    }

    /// Must come before the first state is put into effect. It returns once the log has a frame on
    /// the disk, so that an empty log is never that of a server with data.
    pub(crate) async fn start(
        &self,
        recovered: Recovered,
        syncs_always: bool,
    ) -> Result<(), Error> {
        let has_replayed = !recovered.is_empty();
        let log = Log::start(recovered)
            .map_err(|error| Error::unavailable(format!("cannot start the log: {error}")))?;
        if !has_replayed {
            log.flush_copies();
            log.wait(log.flush(true)).await?;
        }
        let is_first = self.started.set(Started { log, has_replayed, syncs_always }).is_ok();
        assert!(is_first, "a server has one log");
        Ok(())
    }

    pub(crate) fn log(&self) -> Option<&Log> {
        self.started.get().map(|started| &started.log)
    }

    pub(crate) fn is_on(&self) -> bool {
        self.log().is_some()
    }

    pub(crate) fn has_replayed(&self) -> bool {
        self.started.get().is_some_and(|started| started.has_replayed)
    }

    /// Queues a change to some slots, whose stripe must be locked.
    pub(crate) fn append(&self, slots: &SlotSet, record: impl FnOnce() -> Recorded) {
        if let Some(log) = self.log()
            && !slots.is_empty()
        {
            match record() {
                Ok(record) => log.append([entry(slots, record)]),
                Err(OutOfMemory) => self.lifecycle.fail("there is no memory to log a change"),
            }
        }
    }

    /// Refuses a write with so many bytes of arrays if the disk is nearly full.
    pub(crate) fn check_room(&self, bytes: usize) -> Result<(), Error> {
        self.log().map_or(Ok(()), |log| log.check_room(LOGGED_BYTES_A_BYTE * bytes as u64))
    }

    /// The same for a removal, which makes room, or for what a primary has accepted already.
    pub(crate) fn check_copy_room(&self, bytes: usize) -> Result<(), Error> {
        self.log().map_or(Ok(()), |log| log.check_spare_room(2 * bytes as u64))
    }

    /// Does some work, and waits until the log has its changes and all before them.
    pub(crate) async fn logged<T>(
        &self,
        must_sync: bool,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let Some(Started { log, syncs_always, .. }) = self.started.get() else {
            return Ok(work.await);
        };
        let request = log.open_request();
        let done = work.await;
        drop(request);
        self.wait(log, log.flush(must_sync || *syncs_always)).await?;
        self.lifecycle.check().map(|()| done)
    }

    pub(crate) async fn wait(&self, log: &Log, ticket: Ticket) -> Result<(), Error> {
        match log.wait(ticket).await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.lifecycle.fail(error.message);
                self.lifecycle.check()
            }
            outcome => outcome,
        }
    }

    /// Writes and syncs what is left.
    pub(crate) fn close(&self) {
        self.log().into_iter().for_each(Log::close);
    }
}

fn entry(slots: &SlotSet, Record { change, payload, range }: Record) -> Entry {
    let logged = Logged { slots: slots.to_bytes(), change: Some(Arc::unwrap_or_clone(change)) };
    Entry { head: logged.encode_to_vec(), payload, range }
}
