//! Scratch arrays that are reused, because faulting in fresh pages costs more than filling them.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use bytemuck::Pod;

use crate::{OutOfMemory, Region};

/// The allocator already reuses anything smaller.
const POOLED_BYTES: usize = 16 << 10;
const MOST_IDLE_REGIONS: usize = 512;

/// Oldest first.
static IDLE: Mutex<Vec<Region>> = Mutex::new(Vec::new());

static MOST_IDLE_BYTES: AtomicUsize = AtomicUsize::new(256 << 20);

/// Lowers the memory that this process keeps for reuse.
pub fn limit_idle_buffers(bytes: usize) {
    MOST_IDLE_BYTES.fetch_min(bytes, Ordering::Relaxed);
}

/// Never blocks: after a `fork`, the lock may belong to a thread that no longer exists.
fn idle() -> Option<MutexGuard<'static, Vec<Region>>> {
    (0..1000).find_map(|_| IDLE.try_lock().ok())
}

/// An array on a cache-line boundary that returns to a process-wide pool when dropped.
#[derive(Debug)]
pub struct Buffer<T> {
    region: Region,
    len: usize,
    /// Pages that were given back must be faulted in again, so the pool gains nothing by it.
    released: bool,
    item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// `len` items that hold whatever their last user left: overwrite all of them.
    pub fn dirty(len: usize) -> Result<Self, OutOfMemory> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or(OutOfMemory)?;
        let region = match reuse(bytes) {
            Some(region) => region,
            None => {
                let mut region = Region::new();
                // With headroom, the next batch fits even if it is a little larger.
                region.reserve(bytes.saturating_add(bytes / 8))?;
                region
            }
        };
        Ok(Self { region, len, released: false, item: PhantomData })
    }

    /// Keeps the first `len` items, and returns the memory of the rest to the system.
    pub fn release_from(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.released |= self.region.release_from(self.len * size_of::<T>());
    }

    /// The parts, one after another.
    pub fn concat(parts: &[&[T]]) -> Result<Self, OutOfMemory> {
        let mut buffer = Self::dirty(parts.iter().map(|part| part.len()).sum())?;
        let mut rest = &mut buffer[..];
        for part in parts {
            rest.split_off_mut(..part.len()).expect("counted above").copy_from_slice(part);
        }
        Ok(buffer)
    }

    /// `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self, OutOfMemory> {
        let mut buffer = Self::dirty(len)?;
        buffer.fill(T::zeroed());
        Ok(buffer)
    }
}

fn reuse(bytes: usize) -> Option<Region> {
    if bytes < POOLED_BYTES {
        return None;
    }
    let mut idle = idle()?;
    // The newest that fits is the likeliest to be in cache.
    let fits = |region: &Region| region.capacity() >= bytes && region.capacity() / 2 <= bytes;
    let position = idle.iter().rposition(fits)?;
    Some(idle.remove(position))
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { region: Region::new(), len: 0, released: false, item: PhantomData }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.region.items()[..self.len]
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.region.items_mut()[..self.len]
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let most = MOST_IDLE_BYTES.load(Ordering::Relaxed);
        if self.released || !(POOLED_BYTES..=most / 2).contains(&self.region.capacity()) {
            return;
        }
        let Some(mut idle) = idle() else { return };
        idle.push(std::mem::take(&mut self.region));
        let mut bytes: usize = idle.iter().map(Region::capacity).sum();
        let mut evicted = Vec::new();
        while bytes > most || idle.len() > MOST_IDLE_REGIONS {
            bytes -= idle[0].capacity();
            evicted.push(idle.remove(0));
        }
        // Unmapping is slow, so it happens after the lock is released.
        drop(idle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_buffer_serves_the_next_of_its_size() {
        let mut first = Buffer::<u32>::dirty(100_000).unwrap();
        first.fill(7);
        let address = first.as_ptr();
        drop(first);
        let second = Buffer::<u32>::zeroed(101_000).unwrap();
        assert_eq!((second.as_ptr(), second.len()), (address, 101_000));
        assert!(second.iter().all(|&item| item == 0));
    }

    #[test]
    fn a_buffer_that_gave_pages_back_is_not_kept() {
        let mut first = Buffer::<u32>::dirty(1_000_000).unwrap();
        first.fill(7);
        first.release_from(100_000);
        assert_eq!(first[..], [7; 100_000]);
        drop(first);
        assert_eq!(Buffer::<u32>::dirty(1_000_000).unwrap()[0], 0);
    }
}
