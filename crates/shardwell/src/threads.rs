//! Locks and background threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

/// Ignores poisoning: a panic in one of the caller's threads should not fail all the others.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that nobody joins.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = std::thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
}
