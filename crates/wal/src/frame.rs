//! The log's format: frames of entries. A frame is replayed whole or not at all.
//!
//! A frame is a [`Header`] and a body. In the body, each entry is the lengths of its head and its
//! arrays, and then those two, each padded to 8 bytes. All numbers are 64-bit and little-endian.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use shardwell_memory::Buffer;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

const MAGIC: [u8; 8] = *b"SHWLLOG1";
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
pub(crate) const ALIGNMENT: usize = 8;

/// A place in the endless rounds of copying.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Cursor {
    pub round: u64,
    pub table_id: u64,
    pub position: u64,
}

impl Cursor {
    pub fn a_round_later(self) -> Self {
        Self { round: self.round + 1, ..self }
    }
}

/// How far the copying has come at some place in the log.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Copied {
    /// Nothing from here on has been copied.
    pub(crate) begun: Cursor,
    /// Everything before this has.
    pub(crate) done: Cursor,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) magic: [u8; 8],
    /// The bytes of all frames that were ever written before it.
    pub(crate) position: u64,
    pub(crate) body_bytes: u64,
    /// Up to this position the log was on the disk when the frame was written.
    pub(crate) synced: u64,
    /// The position from which a replay must begin.
    pub(crate) start: u64,
    /// Tells apart the times that the machine was started.
    pub(crate) boot: u64,
    /// At the frame's end.
    pub(crate) copied: Copied,
    pub(crate) body_checksum: u64,
    pub(crate) checksum: u64,
}

impl Header {
    pub(crate) fn sealed(mut self, body: &[&[u8]], seed: u64) -> Self {
        let mut hasher = Xxh3::new();
        body.iter().for_each(|part| hasher.update(part));
        self.magic = MAGIC;
        self.body_bytes = body.iter().map(|part| part.len() as u64).sum();
        self.body_checksum = hasher.digest();
        self.checksum = self.own_checksum(seed);
        self
    }

    /// The header that `bytes` begin with, if it is sound and was written at `position`.
    pub(crate) fn read(bytes: &[u8], position: u64, seed: u64) -> Option<Self> {
        let bytes = bytes.get(..HEADER_BYTES).filter(|bytes| bytes.starts_with(&MAGIC))?;
        let header: Self = pod_read_unaligned(bytes);
        (header.position == position && header.checksum == header.own_checksum(seed))
            .then_some(header)
    }

    pub(crate) fn end(&self) -> u64 {
        self.position + HEADER_BYTES as u64 + self.body_bytes
    }

    /// The seed keeps another server's frame, or one inside a user's data, from passing for ours.
    fn own_checksum(&self, seed: u64) -> u64 {
        xxh3_64_with_seed(&bytes_of(self)[..HEADER_BYTES - size_of::<u64>()], seed)
    }
}

/// Some bytes that say what happened, and arrays that are a stretch of a shared buffer.
#[derive(Clone)]
pub struct Entry {
    pub head: Vec<u8>,
    pub payload: Arc<Buffer<u8>>,
    pub range: Range<usize>,
}

impl Entry {
    pub(crate) fn lengths(&self) -> [u64; 2] {
        [self.head.len() as u64, self.range.len() as u64]
    }

    /// Its stretches of a body.
    pub(crate) fn parts<'a>(&'a self, lengths: &'a [u64; 2]) -> [&'a [u8]; 5] {
        let padding = |bytes: usize| &[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes];
        let arrays = &self.payload[self.range.clone()];
        [bytes_of(lengths), &self.head, padding(self.head.len()), arrays, padding(arrays.len())]
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parts(&self.lengths()).iter().map(|part| part.len() as u64).sum()
    }

    /// The entries of a body, if it is that of `header`.
    pub(crate) fn all_in(header: &Header, body: Buffer<u8>) -> Option<Vec<Self>> {
        if xxhash_rust::xxh3::xxh3_64(&body) != header.body_checksum {
            return None;
        }
        let payload = Arc::new(body);
        let mut entries = Vec::new();
        let mut at = 0;
        while at < payload.len() {
            let mut next = |bytes: u64| {
                let range = at..at.checked_add(usize::try_from(bytes).ok()?)?;
                payload.get(range.clone())?;
                at = range.end.next_multiple_of(ALIGNMENT);
                Some(range)
            };
            let [head, arrays]: [u64; 2] = pod_read_unaligned(&payload[next(16)?]);
            let head = payload[next(head)?].to_vec();
            entries.push(Self { head, range: next(arrays)?, payload: payload.clone() });
        }
        Some(entries)
    }
}
