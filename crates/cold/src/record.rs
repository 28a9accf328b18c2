//! How rows lie in an extent.
//!
//! A record is an id, a checksum of 4 bytes and the row's words, all little-endian. An extent's
//! n-th record begins at n times that size. The checksum is the low half of the words' XXH3, seeded
//! with the table's seed XOR the id. So a row that is read for another id or table is not sound.

use std::sync::Arc;

use bytemuck::{cast_slice, pod_read_unaligned};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::direct::{BLOCK_BYTES, Blocks};
use crate::extent::{EXTENT_BYTES, Extent};

const ID_BYTES: usize = 8;
const HEAD_BYTES: usize = ID_BYTES + 4;

/// What the records of one table share.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// The words in a row.
    pub width: usize,
    pub seed: u64,
}

impl Layout {
    pub fn record_bytes(&self) -> usize {
        HEAD_BYTES + self.width * size_of::<f32>()
    }

    pub fn extent_rows(&self) -> usize {
        EXTENT_BYTES / self.record_bytes()
    }

    /// The first record that a new run can have.
    pub fn first_free(&self, extent: &Extent) -> usize {
        extent.bytes().next_multiple_of(BLOCK_BYTES).div_ceil(self.record_bytes())
    }

    /// The id that a record claims.
    pub fn id(record: &[u8]) -> i64 {
        pod_read_unaligned(&record[..ID_BYTES])
    }

    /// The checksum that a record has.
    pub(crate) fn stored_checksum(record: &[u8]) -> [u8; 4] {
        pod_read_unaligned(&record[ID_BYTES..HEAD_BYTES])
    }

    pub fn checksum(&self, id: i64, words: &[u8]) -> [u8; 4] {
        (xxh3_64_with_seed(words, self.seed ^ id as u64) as u32).to_le_bytes()
    }

    /// A record's words, if it is sound and is that of `id`.
    pub(crate) fn words<'a>(&self, id: i64, record: &'a [u8]) -> Option<&'a [u8]> {
        let words = &record[HEAD_BYTES..];
        (Self::stored_checksum(record) == self.checksum(id, words)).then_some(words)
    }
}

/// Records on their way to the end of an extent.
pub struct Run {
    pub extent: Arc<Extent>,
    /// The position of its first record there.
    pub first: usize,
    layout: Layout,
    /// Where `blocks` begin in the extent.
    pub(crate) offset: usize,
    pub(crate) blocks: Blocks,
    pub ids: Vec<i64>,
}

impl Run {
    /// Takes the room for `count` records in the extent, which must have it.
    pub fn new(layout: Layout, extent: Arc<Extent>, count: usize) -> Self {
        let first = layout.first_free(&extent);
        assert!(first + count <= layout.extent_rows(), "a run lies in one extent");
        let offset = first * layout.record_bytes() / BLOCK_BYTES * BLOCK_BYTES;
        let blocks = Blocks::zeroed((first + count) * layout.record_bytes() - offset);
        extent.extend_to(offset + blocks.len());
        Self { extent, first, layout, offset, blocks, ids: Vec::with_capacity(count) }
    }

    pub fn push(&mut self, id: i64, words: &[f32]) {
        let checksum = self.layout.checksum(id, cast_slice(words));
        let record = self.next(id);
        record[ID_BYTES..HEAD_BYTES].copy_from_slice(&checksum);
        record[HEAD_BYTES..].copy_from_slice(cast_slice(words));
    }

    /// Moves a record with its checksum, so that a damaged one stays so.
    pub fn push_record(&mut self, id: i64, record: &[u8]) {
        self.next(id)[ID_BYTES..].copy_from_slice(&record[ID_BYTES..]);
    }

    pub fn bytes(&self) -> usize {
        self.blocks.len()
    }

    fn next(&mut self, id: i64) -> &mut [u8] {
        let bytes = self.layout.record_bytes();
        let start = (self.first + self.ids.len()) * bytes - self.offset;
        self.ids.push(id);
        let record = &mut self.blocks[start..][..bytes];
        record[..ID_BYTES].copy_from_slice(&id.to_le_bytes());
        record
    }
}
