//! A limit on the memory that a server's tables hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::OutOfMemory;

/// Clones share the limit.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    overdraft: Arc<AtomicUsize>,
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, overdraft: Arc::default(), used: Arc::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The same budget, whose holders may exceed the limit by `bytes` until that is set anew.
    pub fn with_overdraft(&self, bytes: usize) -> Self {
        Self { overdraft: Arc::new(bytes.into()), ..self.clone() }
    }

    /// Gives what it was.
    pub fn set_overdraft(&self, bytes: usize) -> usize {
        self.overdraft.swap(bytes, Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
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
        self.budget.used.fetch_update(Relaxed, Relaxed, change).map_err(|_| OutOfMemory)?;
        self.bytes = bytes;
        Ok(())
    }

    /// Changes the share whatever the limit, for memory that cannot be done without.
    pub fn force(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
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
