//! Writes one writer's share of the tables.

use bytemuck::cast_slice;
use prost::Message;
use shardwell_store::Records;
use shardwell_wire::messages::Edit;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{Block, HEADER, Kind};
use crate::manifest::Segment;
use crate::storage::NewFile;
use crate::{Result, Share, Stamp, Storage, names};

/// A file is ended once it has this much.
const FILE_BYTES: u64 = 1 << 30;
const MOST_IDS_IN_BLOCK: usize = 1 << 16;

/// Puts table after table into one file, so that the number of files grows with bytes alone.
pub struct FileWriter<'a> {
    storage: &'a Storage,
    stamp: Stamp,
    open: Option<OpenFile>,
}

struct OpenFile {
    file: NewFile,
    id: u64,
    /// The end of its last whole segment.
    bytes: u64,
}

impl<'a> FileWriter<'a> {
    pub fn new(storage: &'a Storage, stamp: Stamp) -> Self {
        Self { storage, stamp, open: None }
    }

    pub fn table(&mut self) -> TableWriter<'_, 'a> {
        TableWriter { files: self, open: None, share: Share::default() }
    }

    /// Returns once all that was written is durable.
    pub fn finish(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |open| open.file.finish())
    }

    fn file(&mut self) -> Result<&mut OpenFile> {
        if self.open.is_none() {
            let id = shardwell_model::random_u64();
            let file = self.storage.create(self.stamp.path(&names::data_file(id)))?;
            self.open = Some(OpenFile { file, id, bytes: 0 });
        }
        Ok(self.open.as_mut().expect("opened above"))
    }
}

/// Blocks of each kind must come in ascending order of slot. No blocks make no segment.
pub struct TableWriter<'a, 'storage> {
    files: &'a mut FileWriter<'storage>,
    open: Option<(Segment, Vec<Block>)>,
    /// The caller says which slots are whole, and counts the rows.
    pub share: Share,
}

impl TableWriter<'_, '_> {
    /// Makes one block, so `records` should be about a megabyte.
    pub fn rows(&mut self, slot: usize, records: Records<'_>) -> Result<()> {
        let Records { ids, micros, scores, words } = records;
        let columns = [cast_slice(ids), cast_slice(micros), cast_slice(scores), cast_slice(words)];
        self.block(Kind::Rows, slot, ids.len(), &columns)
    }

    pub fn waiting(&mut self, slot: usize, counts: &[(i64, u32)]) -> Result<()> {
        counts.chunks(MOST_IDS_IN_BLOCK).try_for_each(|chunk| {
            let (ids, counts): (Vec<i64>, Vec<u32>) = chunk.iter().copied().unzip();
            self.block(Kind::Waiting, slot, ids.len(), &[cast_slice(&ids), cast_slice(&counts)])
        })
    }

    pub fn removed(&mut self, slot: usize, ids: &[i64]) -> Result<()> {
        ids.chunks(MOST_IDS_IN_BLOCK)
            .try_for_each(|ids| self.block(Kind::Removed, slot, ids.len(), &[cast_slice(ids)]))
    }

    pub fn edit(&mut self, slot: usize, edit: &Edit, payload: &[u8]) -> Result<()> {
        let mut head = edit.encode_length_delimited_to_vec();
        head.resize(head.len().next_multiple_of(8), 0);
        self.block(Kind::Edit, slot, head.len() + payload.len(), &[&head, payload])
    }

    /// The share is durable only after [`FileWriter::finish`].
    pub fn finish(mut self) -> Result<Share> {
        self.end_segment().map(|()| self.share)
    }

    fn block(&mut self, kind: Kind, slot: usize, count: usize, columns: &[&[u8]]) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let OpenFile { file, id, bytes: start } = self.files.file()?;
        if self.open.is_none() {
            file.write(&HEADER)?;
            let bytes = HEADER.len() as u64;
            let segment = Segment { file: *id, offset: *start, bytes, ..Segment::default() };
            self.open = Some((segment, Vec::new()));
        }
        let (segment, blocks) = self.open.as_mut().expect("opened above");
        let bytes: usize = columns.iter().map(|column| column.len()).sum();
        let padding = &[0; 8][..bytes.wrapping_neg() % 8];
        let mut hasher = Xxh3Default::new();
        for column in columns.iter().chain([&padding]) {
            hasher.update(column);
            file.write(column)?;
        }
        let offset = segment.bytes;
        let checksum = hasher.digest();
        blocks.push(Block {
            offset,
            checksum,
            count: count as u32,
            slot: slot as u16,
            kind: kind as u16,
        });
        segment.bytes += (bytes + padding.len()) as u64;
        segment.rows += if kind == Kind::Rows { count as u64 } else { 0 };
        segment.slots.insert(slot);
        if segment.end() >= FILE_BYTES { self.end_segment() } else { Ok(()) }
    }

    fn end_segment(&mut self) -> Result<()> {
        let Some((mut segment, blocks)) = self.open.take() else { return Ok(()) };
        let footer = cast_slice(&blocks);
        segment.bytes += footer.len() as u64;
        segment.blocks = blocks.len() as u32;
        segment.checksum = xxh3_64(footer);
        let open = self.files.file()?;
        open.file.write(footer)?;
        open.bytes = segment.end();
        self.share.segments.push(segment);
        if open.bytes >= FILE_BYTES { self.files.finish() } else { Ok(()) }
    }
}
