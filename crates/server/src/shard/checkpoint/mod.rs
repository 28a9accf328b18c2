//! Moves this server's rows to and from checkpoints, on threads that serve no requests.

pub(crate) mod load;
pub(crate) mod save;

use shardwell_model::Error;

/// Threads for a save or a restore, whose waits for storage must not hold requests up.
pub(crate) fn side_pool(threads: usize) -> Result<rayon::ThreadPool, Error> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|_| "shardwell-files".into());
    pool.build().map_err(|error| Error::unavailable(format!("cannot start threads: {error}")))
}
