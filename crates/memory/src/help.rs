//! Work that its caller does itself, with whatever help comes in time.

use std::sync::{Mutex, PoisonError};

use rayon::ThreadPool;

/// Maps on this thread and on at most `helpers` of the pool's. Unlike a parallel iterator, it
/// neither waits for a thread to wake before it begins, nor sleeps while there are items left.
pub fn map_with_help<T: Send, R: Send>(
    pool: &ThreadPool,
    helpers: usize,
    items: Vec<T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let helpers = helpers.min(items.len().saturating_sub(1));
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.into_iter().zip(&mut results));
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || {
        while let Some((item, result)) = next() {
            *result = Some(work(item));
        }
    };
    pool.in_place_scope(|scope| {
        (0..helpers).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
    drop(queue);
    results.into_iter().map(|result| result.expect("the queue was drained")).collect()
}
