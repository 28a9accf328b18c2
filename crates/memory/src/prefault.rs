//! Faults pages in ahead of their use, on a thread of their own.
//!
//! Zeroing a huge page takes from 0.1 ms to several, in a virtual machine whose host must find
//! the memory first. That time should not be a request's.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};

const MOST_WAITING: usize = 256;

static PAUSES: AtomicUsize = AtomicUsize::new(0);

/// Holds prefaulting back while `remap` runs. Each change to the process's mappings would
/// otherwise wait for another page to be zeroed.
pub(crate) fn paused<T>(remap: impl FnOnce() -> T) -> T {
    PAUSES.fetch_add(1, Ordering::Relaxed);
    let result = remap();
    PAUSES.fetch_sub(1, Ordering::Relaxed);
    result
}

/// A hint that these addresses will soon be written. It never waits, and may do nothing.
pub(crate) fn prefault(addresses: Range<usize>) {
    static WAITING: OnceLock<SyncSender<Range<usize>>> = OnceLock::new();
    let waiting = WAITING.get_or_init(|| {
        let (sender, receiver) = sync_channel::<Range<usize>>(MOST_WAITING);
        let _ = std::thread::Builder::new().name("shardwell-pages".into()).spawn(move || {
            for addresses in receiver {
                if PAUSES.load(Ordering::Relaxed) == 0 {
                    populate(addresses);
                }
            }
        });
        sender
    });
    let _ = waiting.try_send(addresses);
}

#[cfg(target_os = "linux")]
fn populate(addresses: Range<usize>) {
    use rustix::mm::{Advice, madvise};
    let start = std::ptr::without_provenance_mut(addresses.start);
    // SAFETY: populating changes no byte. If the region has moved or gone meanwhile, the call
    // fails, or populates some other mapping, which is as harmless.
    let _ = unsafe { madvise(start, addresses.len(), Advice::LinuxPopulateWrite) };
}

#[cfg(not(target_os = "linux"))]
fn populate(_: Range<usize>) {}
