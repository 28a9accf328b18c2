//! A value of which each process has its own.
//!
//! A lock cannot guard it, since `fork` may copy a lock that another thread holds.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

struct Owned<T> {
    pid: u32,
    value: T,
}

pub(crate) struct PerProcess<T> {
    /// From `Box::into_raw`. Freed only by `drop`; one that is replaced is leaked.
    current: AtomicPtr<Owned<T>>,
    value: PhantomData<T>,
}

impl<T: Send + Sync> PerProcess<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { current: AtomicPtr::new(boxed(value)), value: PhantomData }
    }

    /// This process's value. After a `fork`, `renew` makes it from the inherited one, whose locks
    /// it must not wait for.
    pub(crate) fn get(&self, renew: impl Fn(&T) -> T) -> &T {
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: whatever `current` has ever held stays allocated while `self` is borrowed.
            let owned = unsafe { &*seen };
            if owned.pid == std::process::id() {
                return &owned.value;
            }
            let new = boxed(renew(&owned.value));
            if self
                .current
                .compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire)
                .is_err()
            {
                // SAFETY: another thread was first, so `new` was never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

fn boxed<T>(value: T) -> *mut Owned<T> {
    Box::into_raw(Box::new(Owned { pid: std::process::id(), value }))
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::into_raw`, and `&mut self` rules out borrowers.
        let owned = unsafe { Box::from_raw(*self.current.get_mut()) };
        if owned.pid != std::process::id() {
            // The parent's threads may have been halfway through changing it.
            std::mem::forget(owned);
        }
    }
}
