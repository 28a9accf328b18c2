//! A limit on the memory that a server's tables hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{OutOfMemory, heap};

/// The heap is trimmed once holders have freed a sixty-fourth of the limit, or this much.
const MOST_FREED_BYTES: usize = 64 << 20;

/// Clones share the limit.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    overdraft: Arc<AtomicUsize>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    used: AtomicUsize,
    /// What holders have freed on the heap since it was last trimmed.
    freed: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, overdraft: Arc::default(), shared: Arc::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The same budget, whose holders may exceed the limit by `bytes` until that is set anew.
    pub fn with_overdraft(&self, bytes: usize) -> Self {
        Self { overdraft: Arc::new(bytes.into()), ..self.clone() }
    }

    pub fn overdraft(&self) -> usize {
        self.overdraft.load(Relaxed)
    }

    /// Sets the overdraft of this budget and its clones, and returns the previous one.
    pub fn set_overdraft(&self, bytes: usize) -> usize {
        self.overdraft.swap(bytes, Relaxed)
    }

    pub fn used(&self) -> usize {
        self.shared.used.load(Relaxed)
    }

    /// Records that a holder has just freed heap blocks, which stay resident until they are
    /// trimmed. If they might take the process past the limit, they are trimmed at once.
    pub fn note_freed(&self, bytes: usize) {
        let freed = self.shared.freed.fetch_add(bytes, Relaxed) + bytes;
        if freed > self.limit.saturating_sub(self.used()).max(self.limit / 32) {
            self.trim_heap();
        }
    }

    /// Whether holders have freed enough on the heap to be worth returning.
    pub fn needs_trim(&self) -> bool {
        self.shared.freed.load(Relaxed) > MOST_FREED_BYTES.min(self.limit / 64)
    }

    /// Returns the heap's free pages to the system, if that is needed. It can take milliseconds.
    pub fn trim_heap(&self) {
        if self.needs_trim() {
            self.shared.freed.store(0, Relaxed);
            heap::trim();
        }
    }

    /// A share of no bytes yet.
    pub fn charge(&self) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }
}

/// One holder's share of a budget, returned when dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Changes the share, unless that would grow it past the limit.
    pub fn set(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        let limit = self.budget.limit.saturating_add(self.budget.overdraft.load(Relaxed));
        let change = |used: usize| {
            let total = (used - self.bytes).checked_add(bytes)?;
            (bytes <= self.bytes || total <= limit).then_some(total)
        };
        self.budget.shared.used.fetch_update(Relaxed, Relaxed, change).map_err(|_| OutOfMemory)?;
        self.bytes = bytes;
        Ok(())
    }

    /// Changes the share whatever the limit, for memory that cannot be done without.
    pub fn force(&mut self, bytes: usize) {
        self.budget.shared.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.force(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_and_come_back() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.charge(), budget.charge());
        assert_eq!((first.set(60), second.set(41)), (Ok(()), Err(OutOfMemory)));
        second.force(70);
        assert_eq!((first.set(61), first.set(50), budget.used()), (Err(OutOfMemory), Ok(()), 120));
        drop(second);
        assert_eq!((first.set(100), budget.used()), (Ok(()), 100));
    }
}
