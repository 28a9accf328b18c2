//! Vectors that give an error where the standard ones abort the process.
//!
//! Every array whose size comes from a caller or a server is made with these, or is a `Buffer`.

use bytemuck::Zeroable;
use shardwell_memory::OutOfMemory;

use crate::Result;

/// A result of unknown size that has grown to this is worth a request to learn its size.
pub(crate) const LARGE_BYTES: usize = 64 << 20;

/// Fails unless the system would grant this many bytes now. It takes none of them.
pub(crate) fn check(bytes: u64) -> Result<()> {
    let trial = with_capacity::<u8>(bytes.try_into().unwrap_or(usize::MAX))?;
    // The compiler may otherwise leave out an allocation that is never used.
    std::hint::black_box(trial);
    Ok(())
}

/// An empty vector with room for exactly `capacity` items.
pub(crate) fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity)?;
    Ok(vector)
}

/// `len` zeros, whose pages cost nothing until they are written.
pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| OutOfMemory.into())
}

/// A copy of `items`.
pub fn copied<T: Clone>(items: &[T]) -> Result<Vec<T>> {
    let mut vector = with_capacity(items.len())?;
    vector.extend_from_slice(items);
    Ok(vector)
}

/// Collects an iterator that knows the most items that it can give.
pub fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = with_capacity(items.size_hint().1.expect("the iterator is bounded"))?;
    vector.extend(items);
    Ok(vector)
}

/// Appends a copy of `items`.
pub(crate) fn append<T: Clone>(vector: &mut Vec<T>, items: &[T]) -> Result<()> {
    vector.try_reserve(items.len())?;
    vector.extend_from_slice(items);
    Ok(())
}
