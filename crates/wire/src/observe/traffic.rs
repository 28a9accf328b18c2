//! How requests are counted and timed.

use bytemuck::{Pod, Zeroable};

use crate::messages::request::Call;
use crate::messages::write::Action;
use crate::messages::{Part, Work};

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
    pub const ALL: [Self; 7] = [
        Self::Pull,
        Self::Push,
        Self::Write,
        Self::Apply,
        Self::GraphRead,
        Self::GraphWrite,
        Self::Feed,
    ];

    /// With its number of ids, unless the call is none that is counted.
    pub fn of(call: &Call) -> Option<(Self, u64)> {
        let ids = |parts: &[Part]| parts.iter().map(|part| u64::from(part.count)).sum();
        Some(match call {
            Call::Pull(pull) => (Self::Pull, ids(&pull.parts)),
            Call::Contains(contains) => (Self::Pull, ids(&contains.parts)),
            Call::Scan(scan) => (Self::Pull, ids(scan.part.as_slice())),
            Call::Write(write) if write.action() == Action::Push => (Self::Push, ids(&write.parts)),
            Call::Write(write) => (Self::Write, ids(&write.parts)),
            Call::Decision(_) => (Self::Apply, 0),
            Call::GraphRead(_) => (Self::GraphRead, 0),
            Call::GraphWrite(write) => {
                (Self::GraphWrite, write.edit.as_ref().map_or(0, |it| it.count.into()))
            }
            Call::Replicate(_) => (Self::Feed, 0),
            _ => return None,
        })
    }

    pub fn name(self) -> String {
        self.as_str_name().to_lowercase()
    }
}
