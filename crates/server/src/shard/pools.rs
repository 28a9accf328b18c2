//! The threads that work on rows. Long work has threads of its own, so that the system gives it
//! its share of the cores and no more.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::ThreadPool;
use rayon::prelude::*;
use shardwell_model::Error;
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use tokio::sync::oneshot;

use super::Shard;
use crate::node::bug;
use crate::room::Counted;
use crate::{StartError, profile};

/// A request this small is done sooner than another thread could be woken for it.
const INLINE_BYTES: usize = 64 << 10;

/// How long some work may take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    Tiny,
    Bounded,
    /// It may visit a whole table, or sort a whole load.
    Long,
}

impl Effort {
    pub(super) fn of(bytes: usize) -> Self {
        if bytes <= INLINE_BYTES { Self::Tiny } else { Self::Bounded }
    }

    pub(super) fn of_block(bytes: usize) -> Self {
        // A block's tallies and padding come on top.
        if bytes <= 2 * CACHED_BLOCK_BYTES { Self::Tiny } else { Self::Bounded }
    }
}

pub(super) struct Pools {
    rows: ThreadPool,
    long: ThreadPool,
    long_running: Arc<AtomicUsize>,
}

impl Pools {
    pub(super) fn cores(&self) -> usize {
        self.rows.current_num_threads()
    }

    /// For as long as it is held, no request runs on a thread that carries heartbeats.
    pub(super) fn count_long(&self) -> Counted {
        Counted::new(&self.long_running)
    }

    pub(super) fn new(cores: usize) -> Result<Self, StartError> {
        let pool = |name: &'static str| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(cores)
                .thread_name(move |_| name.into());
            // Without a handler rayon aborts. With one, a bug costs a request and not the tables.
            let pool = pool.panic_handler(|_| tracing::error!("a request panicked"));
            pool.build().map_err(|error| StartError::Threads(error.to_string()))
        };
        Ok(Self {
            rows: pool("shardwell-rows")?,
            long: pool("shardwell-long")?,
            long_running: Arc::default(),
        })
    }
}

impl Shard {
    pub(super) async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        effort: Effort,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (work, pools) = (profile::timed(move |shard: Arc<Self>| work(&shard)), &self.pools);
        // Long work may hold a lock, and the threads that carry heartbeats must not wait for that.
        if effort == Effort::Tiny && pools.long_running.load(Relaxed) == 0 {
            return profile::note(work(self.clone()));
        }
        let ((sender, receiver), shard) = (oneshot::channel(), self.clone());
        let long = (effort == Effort::Long).then(|| pools.count_long());
        let pool = if long.is_some() { &pools.long } else { &pools.rows };
        pool.spawn(move || drop((sender.send(work(shard)), long)));
        profile::note(receiver.await.map_err(|_| bug())?)
    }

    /// Maps over all cores when called from a pool, and otherwise right here.
    pub(super) fn spread<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> R + Send + Sync,
    ) -> Vec<R> {
        match self.pools.rows.current_thread_index().or(self.pools.long.current_thread_index()) {
            Some(_) => items.into_par_iter().with_max_len(1).map(work).collect(),
            None => items.into_iter().map(work).collect(),
        }
    }
}
