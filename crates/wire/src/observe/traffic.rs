//! How requests are counted and timed.

use bytemuck::{Pod, Zeroable};

use crate::messages::Work;

/// In microseconds.
pub const LATENCY_BOUNDS: [u64; 16] = [
    25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    1_000_000, 2_500_000, 10_000_000,
];

/// One request in a profile.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub work: u32,
    pub connection: u32,
    pub ids: u64,
    pub bytes: u64,
    /// By the server's clock, since 1970.
    pub start_nanos: u64,
    /// Waiting for room, receiving, waiting for a thread, working, waiting for backups, sending.
    pub laps: [u64; 6],
}

impl Work {
    pub const ALL: [Self; 8] = [
        Self::Pull,
        Self::Push,
        Self::Write,
        Self::Apply,
        Self::GraphRead,
        Self::GraphWrite,
        Self::Feed,
        Self::Search,
    ];

    pub fn name(self) -> String {
        self.as_str_name().to_lowercase()
    }
}
