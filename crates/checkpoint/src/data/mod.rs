//! Data files. Each is a run of segments, and a segment is of one table: a header, blocks that each
//! belong to one slot, and a footer that lists them.

mod files;
mod read;
mod write;

use bytemuck::{Pod, Zeroable};
use shardwell_store::{Table, Tally};

pub(crate) use self::files::Files;
pub(crate) use self::read::{Cursor, OpenSegment};
pub use self::write::{FileWriter, TableWriter};

/// The magic, and then the format version.
const HEADER: [u8; 16] = *b"SHWLROWS\x01\0\0\0\0\0\0\0";
/// No reader takes a larger block, and no writer comes near it.
const MOST_BLOCK_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Rows = 0,
    /// Ids and their counts towards admission.
    Waiting = 1,
    Removed = 2,
    /// An edit of a graph. Its count is of bytes.
    Edit = 3,
}

/// A footer's entry.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    offset: u64,
    checksum: u64,
    count: u32,
    slot: u16,
    kind: u16,
}

/// What one row takes in a file.
pub fn record_bytes(table: &Table) -> usize {
    let micros = if table.is_timed() { size_of::<u64>() } else { 0 };
    let scores = if table.settings.track_scores { size_of::<Tally>() } else { 0 };
    size_of::<i64>() + micros + scores + table.width() * size_of::<f32>()
}
