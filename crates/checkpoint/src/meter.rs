//! How far long work has come, and a way to call it off.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use shardwell_model::Error;

use crate::Result;

#[derive(Debug, Default)]
pub struct Meter {
    done: AtomicU64,
    total: AtomicU64,
    steps: AtomicU64,
    cancelled: AtomicBool,
    /// Rises with any sign of life. Meters that wait for one another share it.
    pulse: Arc<AtomicU64>,
}

impl Meter {
    pub fn with_pulse(pulse: Arc<AtomicU64>) -> Self {
        Self { pulse, ..Self::default() }
    }

    /// Counts bytes as done, and fails if the work was called off.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.done.fetch_add(bytes, Relaxed);
        self.beat();
        if self.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    pub fn beat(&self) {
        self.steps.fetch_add(1, Relaxed);
        self.pulse.fetch_add(1, Relaxed);
    }

    /// How often this meter alone has shown a sign of life, unlike the shared pulse.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Adds to the bytes that the work will take.
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Sets the progress of work that another process does.
    pub fn set(&self, done: u64, total: u64) {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    /// The bytes done, and the bytes in all.
    pub fn bytes(&self) -> (u64, u64) {
        let done = self.done.load(Relaxed);
        (done, self.total.load(Relaxed).max(done))
    }
}
