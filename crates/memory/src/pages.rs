//! The system's page sizes. On Arm, a page may have 16 or 64 KiB, and a huge one 32 or 512 MiB.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Larger huge pages are refused. One is resident as a whole and zeroed at its first touch, so it
/// would overrun a budget and stall a request. Systems that have them have large small pages too.
pub(crate) const MOST_HUGE_PAGE_BYTES: usize = 2 << 20;
/// Taking pages one by one would cost a system call for every few rows.
const LEAST_STEP_BYTES: usize = 64 << 10;
const HUGE_SIZE_FILE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Pages {
    /// A mapping on small pages grows and shrinks by multiples of this, which is whole pages.
    pub(crate) step_bytes: usize,
    /// The size of a huge page, unless it is too large to use.
    pub(crate) huge_bytes: Option<usize>,
}

impl Pages {
    pub(crate) fn of_system() -> Self {
        // Not a `LazyLock`, which a `fork` could copy while another thread fills it.
        static HUGE_BYTES: AtomicUsize = AtomicUsize::new(0);
        let page_bytes = rustix::param::page_size();
        if HUGE_BYTES.load(Ordering::Relaxed) == 0 {
            let told = std::fs::read_to_string(HUGE_SIZE_FILE).unwrap_or_default();
            // Where /sys is hidden: a huge page is what one page of table entries maps.
            let usual = page_bytes * (page_bytes / size_of::<u64>());
            HUGE_BYTES.store(told.trim().parse().unwrap_or(usual), Ordering::Relaxed);
        }
        Self::new(page_bytes, HUGE_BYTES.load(Ordering::Relaxed))
    }

    fn new(page_bytes: usize, huge_bytes: usize) -> Self {
        let step_bytes = page_bytes.max(LEAST_STEP_BYTES);
        let is_usable = (step_bytes..=MOST_HUGE_PAGE_BYTES).contains(&huge_bytes);
        Self { step_bytes, huge_bytes: is_usable.then_some(huge_bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_whole_pages_and_huge_pages_fit_a_budget() {
        for (page, huge, step_bytes, huge_bytes) in [
            (4 << 10, 2 << 20, 64 << 10, Some(2 << 20)),
            (4 << 10, 1 << 20, 64 << 10, Some(1 << 20)),
            (16 << 10, 32 << 20, 64 << 10, None),
            (64 << 10, 2 << 20, 64 << 10, Some(2 << 20)),
            (64 << 10, 512 << 20, 64 << 10, None),
            (256 << 10, 1 << 30, 256 << 10, None),
        ] {
            assert_eq!(Pages::new(page, huge), Pages { step_bytes, huge_bytes });
        }
    }
}
