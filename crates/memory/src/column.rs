//! An array that fills from its start, and pays a budget for the pages that it makes resident.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use bytemuck::Pod;
use rustix::process::{Resource, getrlimit};

use crate::pages::{MOST_HUGE_PAGE_BYTES, Pages};
use crate::prefault::prefault;
use crate::region::MAPPED_BYTES;
use crate::{Budget, Charge, OutOfMemory, Region};

/// An eighth more than is in use is made ready, up to this much.
const MOST_AHEAD_BYTES: usize = 8 << 20;

/// The sizes that a mapping grows through before it doubles. They are far apart because each move
/// waits for the page that is being zeroed, and untouched addresses cost nothing.
const SPANS: [usize; 3] = [MOST_HUGE_PAGE_BYTES, 64 << 20, 512 << 20];

/// A column of rows keeps to small pages up to this size. A model has hundreds, each of which would
/// leave half a huge page unused, and prefetching hides the page walks of so few pages.
const SMALL_PAGED_BYTES: usize = 8 * MOST_HUGE_PAGE_BYTES;

/// Whether untouched addresses do count, against a limit on them or under strict overcommit.
static ADDRESSES_ARE_SCARCE: LazyLock<bool> = LazyLock::new(|| {
    let overcommit = std::fs::read("/proc/sys/vm/overcommit_memory").unwrap_or_default();
    getrlimit(Resource::As).current.is_some() || overcommit.starts_with(b"2")
});

/// It derefs to all of its room, which `fork` leaves out. New items are zeros, unless an earlier
/// `shrink` gave them up.
#[derive(Debug)]
pub struct Column<T> {
    region: Region,
    charge: Charge,
    /// The bytes that can be used before there is more to do.
    ready: usize,
    /// Beyond this it takes huge pages.
    small_paged_bytes: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Column<T> {
    pub fn new(budget: &Budget) -> Self {
        Self {
            region: Region::not_inherited(),
            charge: budget.charge(),
            ready: 0,
            small_paged_bytes: SMALL_PAGED_BYTES,
            item: PhantomData,
        }
    }

    /// One that takes huge pages as soon as it has filled the room of one.
    pub fn on_huge_pages(budget: &Budget) -> Self {
        let mut column = Self::new(budget);
        column.small_paged_bytes = MOST_HUGE_PAGE_BYTES;
        column
    }

    /// Makes room for `len` items. On failure nothing has changed.
    #[inline(always)]
    pub fn grow(&mut self, len: usize) -> Result<(), OutOfMemory> {
        let bytes = len * size_of::<T>();
        if bytes <= self.ready { Ok(()) } else { self.take_pages(bytes) }
    }

    /// Makes room for `len` items even past the budget.
    pub fn insist(&mut self, len: usize) -> Result<(), OutOfMemory> {
        let needed = self.footprint(len * size_of::<T>());
        self.reserve(needed.max(self.charge.bytes()))?;
        self.charge.force(needed.max(self.charge.bytes()));
        self.ready = self.ready.max(needed);
        Ok(())
    }

    /// Returns the memory beyond `len` items to the system.
    pub fn shrink(&mut self, len: usize) {
        let kept = self.footprint(len * size_of::<T>());
        if kept < self.charge.bytes() && self.region.release_from(kept) {
            self.charge.force(kept);
            self.ready = kept;
        }
    }

    /// What making room for `len` items would take from the budget.
    pub fn cost_of(&self, len: usize) -> usize {
        self.footprint(len * size_of::<T>()).saturating_sub(self.bytes())
    }

    /// The memory that it pays for.
    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    pub fn budget(&self) -> &Budget {
        self.charge.budget()
    }

    /// The memory that is resident once this many bytes have been written.
    fn footprint(&self, bytes: usize) -> usize {
        let Pages { step_bytes, huge_bytes } = Pages::of_system();
        match bytes {
            0 => 0,
            1..MAPPED_BYTES => bytes.next_power_of_two(),
            _ if bytes <= self.small_paged_bytes => bytes.next_multiple_of(step_bytes),
            _ => bytes.next_multiple_of(huge_bytes.unwrap_or(step_bytes)),
        }
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        let leaps = bytes >= MAPPED_BYTES && !*ADDRESSES_ARE_SCARCE;
        let span = SPANS.into_iter().find(|&span| leaps && span >= bytes).unwrap_or(bytes);
        self.region.reserve(span).or_else(|_| self.region.reserve(bytes))?;
        self.region.choose_pages(bytes > self.small_paged_bytes);
        Ok(())
    }

    #[cold]
    fn take_pages(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        let paid = self.charge.bytes();
        let needed = self.footprint(bytes);
        // Pages ahead are a luxury, which the last eighth of the budget does not go to.
        let budget = self.charge.budget();
        let plenty = bytes >= MAPPED_BYTES / 2 && budget.used() < budget.limit() / 8 * 7;
        let ahead = if plenty { (bytes / 8).min(MOST_AHEAD_BYTES) } else { 0 };
        let mut wanted = paid.max(self.footprint(bytes + ahead));
        if self.charge.set(wanted).is_err() {
            wanted = paid.max(needed);
            self.charge.set(wanted)?;
        }
        self.reserve(wanted).inspect_err(|_| self.charge.force(paid))?;
        if paid < MAPPED_BYTES {
            self.budget().note_freed(paid);
        }
        self.ready = bytes.max(wanted - ahead);
        let start = self.region.items::<u8>().as_ptr().addr();
        for from in (paid.max(needed)..wanted).step_by(MOST_HUGE_PAGE_BYTES) {
            prefault(start + from..start + wanted.min(from + MOST_HUGE_PAGE_BYTES));
        }
        Ok(())
    }
}

impl<T> Drop for Column<T> {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.region).capacity();
        if bytes < MAPPED_BYTES {
            self.charge.budget().note_freed(bytes);
        }
    }
}

impl<T: Pod> Deref for Column<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        self.region.items()
    }
}

impl<T: Pod> DerefMut for Column<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        self.region.items_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_gives_up_another_can_take() {
        let budget = Budget::new(8 << 20);
        let (mut first, mut second) =
            (Column::<u8>::on_huge_pages(&budget), Column::<u8>::on_huge_pages(&budget));
        first.grow(5 << 20).unwrap();
        first[..5 << 20].fill(7);
        assert_eq!((second.grow(3 << 20), second.bytes()), (Err(OutOfMemory), 0));
        first.shrink(1000);
        second.grow(3 << 20).unwrap();
        assert_eq!(
            (&first[..1000], budget.used()),
            (&[7; 1000][..], second.footprint(3 << 20) + 1024)
        );
    }
}
