//! Memory that two processes map. Either may change it at any time, so nothing that is read
//! from it can be trusted until it has been copied.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Buffer;
use crate::region::{ALIGNMENT, Region};

/// It has no name in any file system, so it goes with the last process that maps it.
#[derive(Debug)]
pub struct SharedMemory {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: another thread can do no more to it than the other process can.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// New memory, and the descriptor that another process can [`open`](Self::open).
    pub fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let file = sealed::create(bytes as u64)?;
        Ok((Self::open(&file)?, file))
    }

    /// Refuses a file that could shrink, since a read beyond its end would kill this process.
    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        let bytes = sealed::size(file)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether this many bytes from `offset` on lie inside it.
    pub fn holds(&self, offset: usize, bytes: usize) -> bool {
        offset.checked_add(bytes).is_some_and(|end| end <= self.bytes)
    }

    /// Fills `outs`, one after another, from `offset` on.
    pub fn read<'a>(&self, mut offset: usize, outs: impl IntoIterator<Item = &'a mut [u8]>) {
        for out in outs {
            assert!(self.holds(offset, out.len()), "a read stays inside shared memory");
            // SAFETY: the range is mapped, and `out` is elsewhere. A write by the other process
            // meanwhile changes only which bytes are copied, and callers check their copy.
            unsafe {
                self.start.add(offset).as_ptr().copy_to_nonoverlapping(out.as_mut_ptr(), out.len())
            };
            offset += out.len();
        }
    }

    /// Copies `arrays` in, one after another, from `offset` on.
    pub fn write(&self, mut offset: usize, arrays: &[&[u8]]) {
        for array in arrays {
            assert!(self.holds(offset, array.len()), "a write stays inside shared memory");
            // SAFETY: the range is mapped, and `array` is elsewhere.
            unsafe {
                self.start
                    .add(offset)
                    .as_ptr()
                    .copy_from_nonoverlapping(array.as_ptr(), array.len())
            };
            offset += array.len();
        }
    }
}

impl Buffer<u8> {
    /// Some of the memory, to write results into. The other process may change them meanwhile, so
    /// no index and no decision may be taken from them. `None` unless it is inside and aligned.
    pub fn in_shared(memory: &Arc<SharedMemory>, offset: usize, bytes: usize) -> Option<Self> {
        if !memory.holds(offset, bytes) || !offset.is_multiple_of(ALIGNMENT) {
            return None;
        }
        // SAFETY: the range is mapped for as long as the lender lives, and starts on a boundary.
        // Any bits are valid numbers, so the other process can spoil no more than their values.
        let region = unsafe { Region::borrowed(memory.start.add(offset), bytes, memory.clone()) };
        Some(Self::over(region))
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: `open` mapped exactly this range, and nothing points into it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

#[cfg(target_os = "linux")]
mod sealed {
    use std::io;
    use std::os::fd::OwnedFd;

    use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
    use rustix::process::{Resource, getrlimit};

    pub(super) fn create(bytes: u64) -> io::Result<OwnedFd> {
        // Going past this limit sends a signal that ends the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|most| most < bytes) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = fs::memfd_create("shardwell", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A lack of memory is an error now, and would be a signal at the first touch.
        fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub(super) fn size(file: &OwnedFd) -> io::Result<usize> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memory is not sealed"));
        }
        fs::fstat(file)?.st_size.try_into().map_err(io::Error::other)
    }
}

#[cfg(not(target_os = "linux"))]
mod sealed {
    use std::io;
    use std::os::fd::OwnedFd;

    pub(super) fn create(_: u64) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn size(_: &OwnedFd) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn both_mappings_see_the_same_bytes_and_neither_side_can_shrink_them() {
        let (first, file) = SharedMemory::create(8192).unwrap();
        let second = SharedMemory::open(&file).unwrap();
        first.write(8189, &[&[1], &[2, 3]]);
        let mut out = [0; 3];
        second.read(8189, [&mut out[..]]);
        assert_eq!(out, [1, 2, 3]);
        assert!(rustix::fs::ftruncate(&file, 0).is_err());
        assert!(!second.holds(8190, 3) && !second.holds(usize::MAX, 2));
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = rustix::fs::memfd_create("t", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        assert!(SharedMemory::open(&file).is_err());
    }
}
