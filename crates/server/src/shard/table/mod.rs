//! Sparse and dense tables: reads, writes, and the limits on their rows.

pub(crate) mod batch;
mod limits;
pub(crate) mod pull;
mod read;
pub(crate) mod redo;
pub(crate) mod write;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_model::wall_micros;

use super::replication::Replication;
use super::stripes::Stripes;

#[derive(Clone, Copy)]
pub(crate) struct Tables<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) replication: &'a Replication,
    pub(crate) clock: &'a WriteClock,
}

/// Gives writes their times.
#[derive(Default)]
pub(crate) struct WriteClock(AtomicU64);

impl WriteClock {
    /// The time of day, and later than at any call before, so that writes have an order.
    pub(crate) fn tick(&self) -> u64 {
        self.0.fetch_max(wall_micros(), Relaxed);
        self.0.fetch_add(1, Relaxed)
    }
}
