//! The memory for requests' arrays, in pools, so that no kind of work can take it all.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use shardwell_wire::class::Pool;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::sync::Counted;

/// A client's request up to this size does not queue behind large ones.
const SMALL_BYTES: usize = 256 << 10;

pub(crate) struct Admission {
    small: Queue,
    rows: Queue,
    bulk: Queue,
    relay: Queue,
    job_snapshot: Queue,
    replication: Queue,
}

/// One pool's memory, and the requests that wait for it.
pub(crate) struct Queue {
    permits: Semaphore,
    bytes: usize,
    pub(crate) waiters: Arc<AtomicUsize>,
}

impl Admission {
    pub(crate) fn new(total: usize) -> Self {
        let queue = |parts_of_32: usize| {
            let bytes = (total / 32 * parts_of_32).max(1);
            Queue { permits: Semaphore::new(bytes), bytes, waiters: Arc::default() }
        };
        Self {
            small: queue(4),
            rows: queue(15),
            bulk: queue(6),
            relay: queue(2),
            job_snapshot: queue(1),
            replication: queue(4),
        }
    }

    /// Calls without arrays, heartbeats among them, never queue.
    pub(crate) fn queue(&self, pool: Pool, bytes: usize) -> Option<&Queue> {
        Some(match pool {
            _ if bytes == 0 => return None,
            Pool::Rows | Pool::Bulk if bytes <= SMALL_BYTES => &self.small,
            Pool::Rows => &self.rows,
            Pool::Bulk => &self.bulk,
            Pool::Relay => &self.relay,
            Pool::JobSnapshot => &self.job_snapshot,
            Pool::Replication => &self.replication,
        })
    }
}

impl Queue {
    /// A request that is larger than the whole pool goes alone.
    pub(crate) async fn admit(&self, bytes: usize) -> SemaphorePermit<'_> {
        let permits = bytes.min(self.bytes) as u32;
        if let Ok(permit) = self.permits.try_acquire_many(permits) {
            return permit;
        }
        let _waiting = Counted::new(&self.waiters);
        self.permits.acquire_many(permits).await.expect("the semaphore is never closed")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use shardwell_wire::class::Class;
    use shardwell_wire::messages::request::Call;
    use shardwell_wire::messages::{GraphRead, JobSnapshot, Replicate, Write};

    use super::*;

    #[tokio::test]
    async fn nodes_queue_too_but_never_behind_what_waits_for_them() {
        let admission = Admission::new(32 << 20);
        let calls = [
            Call::GraphRead(GraphRead { relay: true, ..GraphRead::default() }),
            Call::Write(Write::default()),
            Call::JobSnapshot(JobSnapshot::default()),
            Call::Replicate(Replicate::default()),
        ];
        let bytes = 32 << 20;
        let mut admitted = Vec::new();
        for call in calls {
            let queue = admission.queue(Class::of(&call, bytes).pool, bytes).unwrap();
            let admit = || tokio::time::timeout(Duration::ZERO, queue.admit(bytes));
            admitted.push(admit().await.expect("it has a pool of its own"));
            assert!(admit().await.is_err());
        }
    }
}
