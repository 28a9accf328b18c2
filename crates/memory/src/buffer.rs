//! Scratch arrays that are reused, because faulting in fresh pages costs more than filling them.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{OutOfMemory, Region, idle};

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
        let region = idle::take(bytes)?;
        Ok(Self { region, len, released: false, item: PhantomData })
    }

    /// Keeps the first `len` items.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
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

impl<T> Buffer<T> {
    /// Whether it was made by [`in_shared`](Buffer::in_shared).
    pub fn is_shared(&self) -> bool {
        self.region.is_borrowed()
    }

    pub(crate) fn over(region: Region) -> Self {
        Self { len: region.capacity() / size_of::<T>(), region, released: false, item: PhantomData }
    }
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
        if !self.released && !self.is_shared() {
            idle::keep(std::mem::take(&mut self.region));
        }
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
