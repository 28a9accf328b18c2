//! The threads that work on rows. Long work has threads of its own, so that the system gives it
//! its share of the cores and no more.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::ThreadPool;
use rayon::prelude::*;
use shardwell_memory::map_with_help;
use shardwell_model::limits::{CACHED_BLOCK_BYTES, FEW_CORES};
use tokio::sync::oneshot;

use crate::config::StartError;
use crate::observe::profile;
use crate::sync::Counted;

/// A request this small is done sooner than another thread could be woken for it.
const INLINE_BYTES: usize = 64 << 10;

thread_local! {
    /// The pool that helps with the block which this thread is working on.
    static HELPERS: Cell<Option<Arc<ThreadPool>>> = const { Cell::new(None) };
}

/// How long some work may take.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    Tiny,
    /// It stays on the thread that read it, whose cache holds it, and the other cores help.
    Block,
    Bounded,
    /// It may visit a whole table, or sort a whole load.
    Long,
    /// It visits a whole table, but holds no lock for long. No other work waits for its threads.
    Search,
}

impl Effort {
    pub(crate) fn of(bytes: usize) -> Self {
        if bytes <= INLINE_BYTES { Self::Tiny } else { Self::Bounded }
    }

    pub(crate) fn of_block(bytes: usize) -> Self {
        // A block's tallies and padding come on top.
        let is_block = (INLINE_BYTES..=2 * CACHED_BLOCK_BYTES).contains(&bytes);
        if is_block { Self::Block } else { Self::of(bytes) }
    }
}

pub(crate) struct Workers {
    rows: ThreadPool,
    /// One for each other core. A pool with more would wake one that has no core to run on.
    helpers: Option<Arc<ThreadPool>>,
    long: ThreadPool,
    searches: ThreadPool,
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
        let pool = |name: &'static str, threads| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .thread_name(move |_| name.into());
            pool.build().map_err(|error| StartError::Threads(error.to_string()))
        };
        let is_few = (2..=FEW_CORES as usize).contains(&cores);
        Ok(Self {
            rows: pool("shardwell-rows", cores)?,
            helpers: if is_few { Some(pool("shardwell-help", cores - 1)?.into()) } else { None },
            long: pool("shardwell-long", cores)?,
            searches: pool("shardwell-search", cores)?,
            long_running: Arc::default(),
        })
    }

    /// Runs work that spreads over the cores, and blocks until it is done.
    pub(crate) fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.long.install(work)
    }

    /// Returns `None` if the work panics.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        effort: Effort,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let work = profile::timed(move || catch_unwind(AssertUnwindSafe(work)).ok());
        // Long work may hold a lock, and the threads that carry heartbeats must not wait for that.
        if matches!(effort, Effort::Tiny | Effort::Block) && self.long_running.load(Relaxed) == 0 {
            HELPERS.set(if effort == Effort::Block { self.helpers.clone() } else { None });
            let done = work();
            HELPERS.set(None);
            return profile::note(done);
        }
        let (sender, receiver) = oneshot::channel();
        let long = (effort == Effort::Long).then(|| self.count_long());
        let pool = match effort {
            Effort::Long => &self.long,
            Effort::Search => &self.searches,
            Effort::Tiny | Effort::Block | Effort::Bounded => &self.rows,
        };
        pool.spawn(move || {
            let _ = sender.send(work());
            drop(long);
        });
        profile::note(receiver.await.ok()?)
    }
}

/// Maps over all cores when called from a pool or for a block, and otherwise on the calling thread.
pub(crate) fn spread<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> R + Send + Sync,
) -> Vec<R> {
    if rayon::current_thread_index().is_some() {
        return items.into_par_iter().with_max_len(1).map(work).collect();
    }
    let Some(pool) = HELPERS.take() else { return items.into_iter().map(work).collect() };
    let results = map_with_help(&pool, pool.current_num_threads(), items, work);
    HELPERS.set(Some(pool));
    results
}

/// The same for work that takes little time for each id, and is not worth waking a helper.
pub(crate) fn spread_light<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> R + Send + Sync,
) -> Vec<R> {
    let helpers = HELPERS.take();
    let results = spread(items, work);
    HELPERS.set(helpers);
    results
}
