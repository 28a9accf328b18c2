//! The regions that buffers have left, by size, for the next buffers to take.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::{OutOfMemory, Region};

/// The allocator is as quick for anything smaller.
const LEAST_BYTES: usize = 1 << 10;
const MOST_OF_A_CLASS: usize = 1024;
/// Four for each doubling of the size.
const CLASSES: usize = 4 * usize::BITS as usize;

struct Idle {
    /// In each, the oldest region first, with the count of regions that had come before it.
    classes: [VecDeque<(u64, Region)>; CLASSES],
    count: u64,
    bytes: usize,
}

static IDLE: Mutex<Idle> =
    Mutex::new(Idle { classes: [const { VecDeque::new() }; CLASSES], count: 0, bytes: 0 });
static MOST_BYTES: AtomicUsize = AtomicUsize::new(256 << 20);

/// Lowers the memory that this process keeps for reuse.
pub fn limit_idle_buffers(bytes: usize) {
    MOST_BYTES.fetch_min(bytes, Ordering::Relaxed);
}

/// Never blocks: after a `fork`, the lock may belong to a thread that no longer exists.
fn lock() -> Option<MutexGuard<'static, Idle>> {
    (0..1000).find_map(|_| IDLE.try_lock().ok())
}

/// The last class whose least size is at most `bytes`.
fn class_of(bytes: usize) -> usize {
    let doublings = bytes.ilog2();
    4 * doublings as usize + (bytes >> (doublings - 2)) % 4
}

/// A region of at least `bytes`, with any contents.
pub(crate) fn take(bytes: usize) -> Result<Region, OutOfMemory> {
    let mut size = bytes;
    if (LEAST_BYTES..=MOST_BYTES.load(Ordering::Relaxed) / 2).contains(&bytes) {
        size = bytes.next_multiple_of(1 << (bytes.ilog2() - 2));
        if let Some(mut idle) = lock() {
            // The newest is the likeliest to be in cache. A mapping's size is rounded up.
            let classes = &mut idle.classes[class_of(size)..][..3];
            if let Some((_, region)) = classes.iter_mut().find_map(VecDeque::pop_back) {
                idle.bytes -= region.capacity();
                return Ok(region);
            }
        }
    }
    let mut region = Region::new();
    region.reserve(size)?;
    Ok(region)
}

pub(crate) fn keep(region: Region) {
    let most = MOST_BYTES.load(Ordering::Relaxed);
    let bytes = region.capacity();
    if !(LEAST_BYTES..=most / 2).contains(&bytes) {
        return;
    }
    // Unmapping is slow, so these are dropped after the lock.
    let mut evicted = Vec::new();
    let Some(mut guard) = lock() else { return };
    let idle = &mut *guard;
    let class = &mut idle.classes[class_of(bytes)];
    if class.len() == MOST_OF_A_CLASS {
        return;
    }
    class.push_back((idle.count, region));
    idle.count += 1;
    idle.bytes += bytes;
    while idle.bytes > most {
        let oldest =
            idle.classes.iter_mut().min_by_key(|class| class.front().map_or(u64::MAX, |it| it.0));
        let (_, region) = oldest.and_then(VecDeque::pop_front).expect("the bytes are somewhere");
        idle.bytes -= region.capacity();
        evicted.push(region);
    }
}
