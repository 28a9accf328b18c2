//! Counts this process's exchanges that may have changed rows, or have waited for others who did.
//!
//! While the count stands still, no write has come between two of the process's reads by its doing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

static WRITES: AtomicU64 = AtomicU64::new(0);

/// Comes once the exchange is over, however it ended.
pub(super) fn count() {
    WRITES.fetch_add(1, SeqCst);
}

pub(crate) fn so_far() -> u64 {
    WRITES.load(SeqCst)
}
