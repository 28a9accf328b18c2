//! Counts the requests that a node answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use shardwell_model::ErrorKind;
use shardwell_wire::messages::{Traffic, Usage, Work};
use shardwell_wire::observe::traffic::LATENCY_BOUNDS;

#[derive(Default)]
pub(crate) struct Counters {
    works: [OfWork; Work::ALL.len()],
    pub(crate) connections: Arc<AtomicUsize>,
    /// Requests that have begun to arrive and are not yet answered, but for those that only wait.
    pub(crate) in_flight: Arc<AtomicUsize>,
}

#[derive(Default)]
struct OfWork {
    buckets: [AtomicU64; LATENCY_BOUNDS.len() + 1],
    /// Nanoseconds, ids, and bytes received and sent.
    sums: [AtomicU64; 4],
    refusals: [AtomicU64; 16],
}

impl Counters {
    pub(crate) fn count(
        &self,
        work: Work,
        time: Duration,
        [ids, received, sent]: [u64; 3],
        refused: Option<ErrorKind>,
    ) {
        let of = &self.works[work as usize];
        of.buckets[LATENCY_BOUNDS.partition_point(|&bound| Duration::from_micros(bound) < time)]
            .fetch_add(1, Relaxed);
        for (sum, more) in of.sums.iter().zip([time.as_nanos() as u64, ids, received, sent]) {
            sum.fetch_add(more, Relaxed);
        }
        refused
            .and_then(|reason| of.refusals.get(reason as usize))
            .map(|count| count.fetch_add(1, Relaxed));
    }

    pub(crate) fn add_to(&self, usage: &mut Usage) {
        let read = |counts: &[AtomicU64]| counts.iter().map(|it| it.load(Relaxed)).collect();
        for (work, of) in Work::ALL.into_iter().zip(&self.works) {
            let [nanos, ids, received_bytes, sent_bytes] =
                of.sums.each_ref().map(|it| it.load(Relaxed));
            let buckets = read(&of.buckets);
            let refusals = read(&of.refusals);
            usage.traffic.push(Traffic {
                work: work.into(),
                buckets,
                nanos,
                ids,
                received_bytes,
                sent_bytes,
                refusals,
            });
        }
        usage.connections = self.connections.load(Relaxed) as u64;
        usage.resident_bytes = crate::memory::resident().unwrap_or(0);
    }
}
