//! Returns the allocator's free pages to the system.
#![allow(unsafe_code)]

/// glibc keeps freed blocks resident for reuse, but tables are mapped and can never reuse them.
pub(crate) fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only free blocks, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
