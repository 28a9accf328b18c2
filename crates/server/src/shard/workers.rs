//! The threads that work on rows. Long work has threads of its own, so that the system gives it
//! its share of the cores and no more.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::ThreadPool;
use rayon::prelude::*;
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use tokio::sync::oneshot;

use crate::config::StartError;
use crate::observe::profile;
use crate::sync::Counted;

/// A request this small is done sooner than another thread could be woken for it.
const INLINE_BYTES: usize = 64 << 10;

/// How long some work may take.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    Tiny,
    Bounded,
    /// It may visit a whole table, or sort a whole load.
    Long,
}

impl Effort {
    pub(crate) fn of(bytes: usize) -> Self {
        if bytes <= INLINE_BYTES { Self::Tiny } else { Self::Bounded }
    }

    pub(crate) fn of_block(bytes: usize) -> Self {
        // A block's tallies and padding come on top.
        if bytes <= 2 * CACHED_BLOCK_BYTES { Self::Tiny } else { Self::Bounded }
    }
}

pub(crate) struct Workers {
    rows: ThreadPool,
    long: ThreadPool,
    long_running: Arc<AtomicUsize>,
}

impl Workers {
    pub(crate) fn cores(&self) -> usize {
        self.rows.current_num_threads()
    }

    /// For as long as it is held, no request runs on a thread that carries heartbeats.
    pub(crate) fn count_long(&self) -> Counted {
        Counted::new(&self.long_running)
    }

    pub(crate) fn new(cores: usize) -> Result<Self, StartError> {
        let pool = |name: &'static str| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(cores)
                .thread_name(move |_| name.into());
            pool.build().map_err(|error| StartError::Threads(error.to_string()))
        };
        Ok(Self {
            rows: pool("shardwell-rows")?,
            long: pool("shardwell-long")?,
            long_running: Arc::default(),
        })
    }

    /// Returns `None` if the work panics.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        effort: Effort,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let work = profile::timed(move || catch_unwind(AssertUnwindSafe(work)).ok());
        // Long work may hold a lock, and the threads that carry heartbeats must not wait for that.
        if effort == Effort::Tiny && self.long_running.load(Relaxed) == 0 {
            return profile::note(work());
        }
        let (sender, receiver) = oneshot::channel();
        let long = (effort == Effort::Long).then(|| self.count_long());
        let pool = if long.is_some() { &self.long } else { &self.rows };
        pool.spawn(move || {
            let _ = sender.send(work());
            drop(long);
        });
        profile::note(receiver.await.ok()?)
    }
}

/// Maps over all cores when called from a pool, and otherwise on the calling thread.
pub(crate) fn spread<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> R + Send + Sync,
) -> Vec<R> {
    match rayon::current_thread_index() {
        Some(_) => items.into_par_iter().with_max_len(1).map(work).collect(),
        None => items.into_iter().map(work).collect(),
    }
}
