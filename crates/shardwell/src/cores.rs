//! Shares a call's arithmetic among this machine's cores.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};
use shardwell_memory::map_with_help;

/// More threads would only wait for memory, and take cores from the model.
const MOST_THREADS: usize = 8;
/// A thread is woken only for a share of the work that takes longer than its waking.
const LEAST_NANOS_A_THREAD: usize = 100_000;

/// Threads that help the caller. Each process has its own, and starts them when they are needed.
#[derive(Default)]
pub(crate) struct Cores(OnceLock<Option<ThreadPool>>);

impl Cores {
    /// Maps items that take about `nanos` in all.
    pub(crate) fn map<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        nanos: usize,
        work: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let threads = if items.len() > 1 { self.threads_for(nanos) } else { 1 };
        match self.0.get() {
            Some(Some(pool)) if threads > 1 => map_with_help(pool, threads - 1, items, work),
            _ => items.into_iter().map(work).collect(),
        }
    }

    /// How many threads share work of about `nanos`, the caller's among them.
    pub(crate) fn threads_for(&self, nanos: usize) -> usize {
        let useful = nanos / LEAST_NANOS_A_THREAD;
        let pool = if useful > 1 { self.0.get_or_init(start).as_ref() } else { None };
        pool.map_or(1, |pool| useful.min(pool.current_num_threads() + 1))
    }
}

/// Without more cores or threads, the caller works alone.
fn start() -> Option<ThreadPool> {
    let cores = std::thread::available_parallelism().ok()?.get().min(MOST_THREADS);
    let builder = ThreadPoolBuilder::new().thread_name(|_| "shardwell-pool".into());
    if cores > 1 { builder.num_threads(cores - 1).build().ok() } else { None }
}
