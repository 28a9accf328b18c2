//! Zeroed, aligned memory that grows without copying.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::any::Any;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::Pod;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::pages::{MOST_HUGE_PAGE_BYTES, Pages};
use crate::prefault::paused;

pub(crate) const ALIGNMENT: usize = 64;
/// Smaller regions live on the heap, because a process may hold only 65,530 mappings.
pub(crate) const MAPPED_BYTES: usize = 256 << 10;
/// A huge page is resident as a whole, so only regions that can fill two ask for them.
const HUGE_REGION_BYTES: usize = 2 * MOST_HUGE_PAGE_BYTES;

/// The system has no more memory to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory;

/// Bytes that start as zeros, on a cache-line boundary. Pages cost nothing until touched.
#[derive(Debug)]
pub(crate) struct Region {
    start: NonNull<u8>,
    bytes: usize,
    inherited: bool,
    /// Whether it wants huge pages, unless its size is to decide.
    is_huge: Option<bool>,
    /// Keeps bytes alive that the region does not own. Such a region never grows.
    lender: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: a region owns its bytes, like a `Vec<u8>`.
unsafe impl Send for Region {}
// SAFETY: shared references give only shared access to the bytes.
unsafe impl Sync for Region {}

impl Region {
    /// An empty region that a forked child inherits, like any other memory.
    pub(crate) const fn new() -> Self {
        let start = NonNull::without_provenance(std::num::NonZero::new(ALIGNMENT).unwrap());
        Self { start, bytes: 0, inherited: true, is_huge: None, lender: None }
    }

    /// An empty region that `fork` leaves out, so that forking beside a private server neither
    /// takes long nor doubles its tables. The child must neither use nor drop it; a server's
    /// threads do not exist there, and its handle is leaked.
    pub(crate) const fn not_inherited() -> Self {
        let mut region = Self::new();
        region.inherited = false;
        region
    }

    /// # Safety
    /// The bytes must be aligned, and stay mapped and writable for as long as `lender` lives.
    pub(crate) unsafe fn borrowed(
        start: NonNull<u8>,
        bytes: usize,
        lender: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, bytes, inherited: true, is_huge: None, lender: Some(lender) }
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.lender.is_some()
    }

    /// The size in bytes.
    pub(crate) fn capacity(&self) -> usize {
        self.bytes
    }

    /// Grows to at least `bytes`, keeping the contents. On failure nothing has changed.
    #[inline]
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        if bytes <= self.bytes { Ok(()) } else { paused(|| self.grow(bytes.max(2 * self.bytes))) }
    }

    /// Says which pages it is to take from now on. Those that it has stay as they are.
    pub(crate) fn choose_pages(&mut self, is_huge: bool) {
        if self.is_huge.replace(is_huge) != Some(is_huge) {
            paused(|| self.advise());
        }
    }

    /// Lets the system take the pages beyond `bytes`, and says whether it could.
    pub(crate) fn release_from(&mut self, bytes: usize) -> bool {
        let start = bytes.next_multiple_of(Pages::of_system().step_bytes);
        if self.is_borrowed() || self.bytes < MAPPED_BYTES || start >= self.bytes {
            return false;
        }
        #[cfg(target_os = "linux")]
        let advice = mm::Advice::LinuxDontNeed;
        #[cfg(not(target_os = "linux"))]
        let advice = mm::Advice::DontNeed;
        // SAFETY: the range lies in a mapping that we own, and `&mut self` rules out borrowers.
        unsafe { mm::madvise(self.start.as_ptr().add(start).cast(), self.bytes - start, advice) }
            .is_ok()
    }

    /// The whole region as `T`s.
    #[inline(always)]
    pub(crate) fn items<T: Pod>(&self) -> &[T] {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        // SAFETY: the bytes are owned, initialized and aligned, and any bits are a valid `T`.
        unsafe {
            std::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / size_of::<T>())
        }
    }

    /// The whole region as `T`s, for writing.
    #[inline(always)]
    pub(crate) fn items_mut<T: Pod>(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let count = self.bytes / size_of::<T>();
        // SAFETY: as in `items`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().cast(), count) }
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        assert!(!self.is_borrowed(), "borrowed bytes stay where they are");
        let mut larger = Self::allocate(bytes, self.inherited)?;
        larger.is_huge = self.is_huge;
        if cfg!(target_os = "linux") && self.bytes >= MAPPED_BYTES {
            #[cfg(target_os = "linux")]
            self.move_pages(larger)?;
        } else {
            larger.items_mut()[..self.bytes].copy_from_slice(self.items::<u8>());
            *self = larger;
        }
        self.advise();
        Ok(())
    }

    fn allocate(bytes: usize, inherited: bool) -> Result<Self, OutOfMemory> {
        let Pages { step_bytes, huge_bytes } = Pages::of_system();
        let unit = match bytes {
            ..MAPPED_BYTES => ALIGNMENT,
            MAPPED_BYTES..HUGE_REGION_BYTES => step_bytes,
            _ => huge_bytes.unwrap_or(step_bytes),
        };
        let bytes = bytes.checked_next_multiple_of(unit).ok_or(OutOfMemory)?;
        let start = if bytes < MAPPED_BYTES {
            // SAFETY: `bytes` is not zero, since a region only grows.
            unsafe { alloc::alloc_zeroed(heap_layout(bytes)) }
        } else {
            map(bytes, huge_bytes.unwrap_or(step_bytes))?
        };
        Ok(Self {
            start: NonNull::new(start).ok_or(OutOfMemory)?,
            bytes,
            inherited,
            is_huge: None,
            lender: None,
        })
    }

    /// Takes the place of `larger` by moving page-table entries, so a gigabyte takes microseconds.
    /// A plain `mremap` could pick an address that splits every huge page.
    #[cfg(target_os = "linux")]
    fn move_pages(&mut self, larger: Self) -> Result<(), OutOfMemory> {
        // A failed move may already have unmapped its target, which is then not ours to free.
        let larger = std::mem::ManuallyDrop::new(larger);
        let target = larger.start.as_ptr().cast::<c_void>();
        let flags = mm::MremapFlags::MAYMOVE;
        let at = |moved: rustix::io::Result<*mut c_void>| {
            moved.ok().and_then(|start| NonNull::new(start.cast())).ok_or(OutOfMemory)
        };
        // SAFETY: we own both mappings and nothing borrows either. After each call, `start` and
        // `bytes` describe the pages wherever they then are.
        unsafe {
            let start = self.start.as_ptr().cast();
            self.start = at(mm::mremap_fixed(start, self.bytes, self.bytes, flags, target))?;
            // Growing into the gap, unlike keeping the rest of `larger`, leaves a single mapping.
            unmap(target.add(self.bytes), larger.bytes - self.bytes);
            self.start = at(mm::mremap(target, self.bytes, larger.bytes, flags))?;
        }
        self.bytes = larger.bytes;
        Ok(())
    }

    /// Advice only changes speed, so a kernel that refuses it is no error.
    fn advise(&self) {
        #[cfg(target_os = "linux")]
        let is_huge = self.bytes >= HUGE_REGION_BYTES
            && self.is_huge != Some(false)
            && Pages::of_system().huge_bytes.is_some();
        #[cfg(target_os = "linux")]
        for (advice, wanted) in [
            (mm::Advice::LinuxHugepage, is_huge),
            (mm::Advice::LinuxNoHugepage, self.bytes >= MAPPED_BYTES && !is_huge),
            (mm::Advice::LinuxDontFork, self.bytes >= MAPPED_BYTES && !self.inherited),
        ] {
            if wanted {
                // SAFETY: the range is a mapping that we own, and its contents stay as they are.
                let _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.bytes, advice) };
            }
        }
    }
}

impl Default for Region {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        match self.bytes {
            _ if self.is_borrowed() => {}
            0 => {}
            // SAFETY: `allocate` took a region of this size from the heap, with this layout.
            1..MAPPED_BYTES => unsafe {
                alloc::dealloc(self.start.as_ptr(), heap_layout(self.bytes))
            },
            // SAFETY: `allocate` mapped exactly this range, and nothing borrows it.
            _ => unsafe { unmap(self.start.as_ptr().cast(), self.bytes) },
        }
    }
}

fn heap_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, ALIGNMENT).expect("the size of an allocation")
}

/// Maps `bytes` on a `boundary` of whole pages. Older kernels do not align for huge pages unasked.
fn map(bytes: usize, boundary: usize) -> Result<*mut u8, OutOfMemory> {
    let padded = bytes.checked_add(boundary).ok_or(OutOfMemory)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
    let mapped = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, access, MapFlags::PRIVATE) }
        .map_err(|_| OutOfMemory)?;
    let before = mapped.addr().next_multiple_of(boundary) - mapped.addr();
    // SAFETY: both trimmed ranges lie in the new mapping, outside the part that is returned.
    unsafe {
        unmap(mapped, before);
        unmap(mapped.add(before + bytes), boundary - before);
        Ok(mapped.add(before).cast())
    }
}

/// # Safety
/// The range must be mapped, owned by the caller, and never used again.
unsafe fn unmap(start: *mut c_void, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the caller's promise. A failure only leaks addresses.
        let _ = unsafe { mm::munmap(start, bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_keeps_contents_and_adds_zeros() {
        let mut region = Region::not_inherited();
        let mut filled = 0;
        for count in [1, 100, 32_767, 40_000, 300_000, 1_200_000] {
            region.reserve(count * 8).unwrap();
            let items = region.items_mut::<u64>();
            assert_eq!(items.as_ptr().addr() % ALIGNMENT, 0);
            assert!(items[..filled].iter().copied().eq(1..=filled as u64));
            assert!(items[filled..].iter().all(|&item| item == 0));
            (filled..count).for_each(|at| items[at] = at as u64 + 1);
            filled = count;
        }
    }

    #[test]
    fn an_impossible_size_changes_nothing() {
        let mut region = Region::new();
        region.reserve(8).unwrap();
        region.items_mut::<u64>()[0] = 7;
        assert_eq!(region.reserve(1 << 62), Err(OutOfMemory));
        assert_eq!(region.reserve(usize::MAX), Err(OutOfMemory));
        assert_eq!(region.items::<u64>()[0], 7);
    }
}
