//! Software prefetch.
#![allow(unsafe_code)]

const CACHE_LINE_BYTES: usize = 64;
/// Far enough ahead for a line to arrive in time, whatever the size of a page.
const ONWARD_BYTES: usize = 4096;
/// Past this, the processor's own prefetcher has noticed the stream.
const MOST_LINES: usize = 16;

/// Starts loading the cache line of `items[index]`. An index out of range is harmless.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    prefetch_address(items.as_ptr().wrapping_add(index).cast());
}

/// Starts loading `items[start..start + count]`. A range out of bounds is harmless.
#[inline(always)]
pub fn prefetch_all<T>(items: &[T], start: usize, count: usize) {
    let first: *const u8 = items.as_ptr().wrapping_add(start).cast();
    let bytes = count * size_of::<T>();
    for line in 0..bytes.div_ceil(CACHE_LINE_BYTES).min(MOST_LINES) {
        prefetch_address(first.wrapping_add(line * CACHE_LINE_BYTES));
    }
    // A range that starts in mid-line may end one line further on.
    if !(first.addr() | bytes).is_multiple_of(CACHE_LINE_BYTES) {
        prefetch_address(first.wrapping_add(bytes).wrapping_sub(1));
    }
}

/// For a walk through a long array: starts loading what lies some way beyond `items`. The
/// processor's own prefetcher stops at the end of each page.
#[inline(always)]
pub fn prefetch_onward<T>(items: &[T]) {
    let first = items.as_ptr().cast::<u8>().wrapping_add(ONWARD_BYTES);
    for line in 0..size_of_val(items).div_ceil(CACHE_LINE_BYTES).min(MOST_LINES) {
        prefetch_address(first.wrapping_add(line * CACHE_LINE_BYTES));
    }
}

/// Into the second-level cache, which can have several times more loads under way than the first.
#[inline(always)]
fn prefetch_address(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, whatever the address, and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
