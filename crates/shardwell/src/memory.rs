//! Vectors that give an error where the standard ones abort the process.
//!
//! Every array whose size comes from a caller or a server is made with these, or is a `Buffer`.

use crate::Result;

/// Fails unless the system would grant this many bytes now. It takes none of them.
pub fn check(bytes: u64) -> Result<()> {
    let trial = with_capacity::<u8>(bytes.try_into().unwrap_or(usize::MAX))?;
    // The compiler may otherwise leave out an allocation that is never used.
    std::hint::black_box(trial);
    Ok(())
}

/// An empty vector with room for exactly `capacity` items.
pub fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity)?;
    Ok(vector)
}

/// `len` copies of `value`.
pub fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut vector = with_capacity(len)?;
    vector.resize(len, value);
    Ok(vector)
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
pub fn append<T: Clone>(vector: &mut Vec<T>, items: &[T]) -> Result<()> {
    vector.try_reserve(items.len())?;
    vector.extend_from_slice(items);
    Ok(())
}
