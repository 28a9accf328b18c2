//! The memory for requests' arrays, in shares, so that no kind of work can take it all.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_wire::graph::gather::REPLY_BYTES;
use shardwell_wire::messages::graph_read::{Op, Sample};
use shardwell_wire::messages::request::Call;
use tokio::sync::{Semaphore, SemaphorePermit};

const SMALL_BYTES: usize = 256 << 10;

pub(crate) struct Rooms {
    small: Room,
    rows: Room,
    bulk: Room,
}

pub(crate) struct Room {
    permits: Semaphore,
    bytes: usize,
    /// The requests that wait for it.
    pub(crate) crowd: Arc<AtomicUsize>,
}

impl Rooms {
    pub(crate) fn new(total: usize) -> Self {
        let room = |eighths: usize| {
            let bytes = (total / 8 * eighths).max(1);
            Room { permits: Semaphore::new(bytes), bytes, crowd: Arc::default() }
        };
        Self { small: room(1), rows: room(5), bulk: room(2) }
    }

    /// Calls without arrays, heartbeats among them, queue for none. Nor do relays and feeds, or two
    /// servers could each wait for room that the other holds.
    pub(crate) fn of(&self, call: &Call, bytes: usize) -> Option<&Room> {
        match call {
            _ if bytes == 0 => None,
            Call::Replicate(_) | Call::JobSnapshot(_) => None,
            Call::GraphRead(read) if read.relay => None,
            _ if bytes <= SMALL_BYTES => Some(&self.small),
            Call::Pull(_) | Call::Contains(_) | Call::Write(_) | Call::GraphRead(_) => {
                Some(&self.rows)
            }
            _ => Some(&self.bulk),
        }
    }
}

/// The most that a graph's reply can hold, which only its reading tells exactly.
pub(crate) fn graph_reply_bytes(call: &Call, payload_bytes: usize) -> usize {
    let Call::GraphRead(read) = call else { return 0 };
    REPLY_BYTES.min(match read.op {
        Some(Op::Sample(Sample { k: Some(k), .. })) => payload_bytes.saturating_mul(k as usize),
        _ if read.has_items() => usize::MAX,
        _ => payload_bytes,
    })
}

impl Room {
    /// A request that is larger than all of it goes alone.
    pub(crate) async fn enter(&self, bytes: usize) -> SemaphorePermit<'_> {
        let permits = bytes.min(self.bytes) as u32;
        if let Ok(permit) = self.permits.try_acquire_many(permits) {
            return permit;
        }
        let _waiting = Counted::new(&self.crowd);
        self.permits.acquire_many(permits).await.expect("the semaphore is never closed")
    }
}

/// Counts one for as long as it lives.
pub(crate) struct Counted(Arc<AtomicUsize>);

impl Counted {
    pub(crate) fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
