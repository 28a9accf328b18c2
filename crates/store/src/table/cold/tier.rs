//! What decides which rows stay in memory.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};

/// A row outlasts at most so many passes of the clock without being used.
const MOST_USES: u8 = 15;
/// In place of the uses, while the row is being written to the disk.
const LEAVING: u8 = u8::MAX;

/// What all the rows of a server with a disk share. The budget refuses them nothing: their server
/// makes room before each write, and says here when it cannot.
#[derive(Debug, Default)]
pub struct Tier {
    /// Rises before rows are chosen to leave.
    pub generation: AtomicU32,
    /// New rows are refused.
    pub is_full: AtomicBool,
}

impl Tier {
    pub(crate) fn now(&self) -> u8 {
        self.generation.load(Relaxed) as u8
    }
}

/// The generations in which requests that are still running may have used rows.
#[derive(Clone, Copy, Debug)]
pub struct Pins {
    pub oldest: u32,
    pub newest: u32,
}

/// How much and how lately a hot row was used.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Heat {
    /// Only its lowest bits, so a row that was last used long ago may seem pinned for one pass.
    generation: u8,
    uses: u8,
}

impl Heat {
    #[inline(always)]
    pub(crate) fn touch(&mut self, generation: u8, uses: u8) {
        let before = if self.is_leaving() { 0 } else { self.uses };
        *self = Self { generation, uses: MOST_USES.min(before + uses) };
    }

    #[inline(always)]
    pub(crate) fn is_leaving(self) -> bool {
        self.uses == LEAVING
    }

    /// Takes away so many uses as the clock passes. Says whether the row is to leave.
    #[inline(always)]
    pub(crate) fn cool(&mut self, pins: Pins, uses: u8) -> bool {
        let age = (pins.newest as u8).wrapping_sub(self.generation);
        let is_pinned = u32::from(age) <= pins.newest.wrapping_sub(pins.oldest);
        let left = if self.is_leaving() { None } else { self.uses.checked_sub(uses) };
        self.uses = left.unwrap_or(if is_pinned { 0 } else { LEAVING });
        self.is_leaving()
    }
}
