//! Writes one writer's share of a table.

use bytemuck::cast_slice;
use prost::Message;
use shardwell_store::Records;
use shardwell_wire::messages::Edit;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{Block, HEADER, Kind};
use crate::manifest::FileEntry;
use crate::storage::NewFile;
use crate::{Result, Share, Stamp, Storage, names};

/// A file is ended once it has this much.
const FILE_BYTES: u64 = 1 << 30;
const MOST_IDS_IN_BLOCK: usize = 1 << 16;

/// Blocks of each kind must come in ascending order of slot. No blocks make no file.
pub struct TableWriter<'a> {
    storage: &'a Storage,
    stamp: Stamp,
    open: Option<(NewFile, FileEntry, Vec<Block>)>,
    /// The caller says which slots are whole.
    pub share: Share,
}

impl<'a> TableWriter<'a> {
    pub fn new(storage: &'a Storage, stamp: Stamp) -> Self {
        Self { storage, stamp, open: None, share: Share::default() }
    }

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

    /// Returns once the files are durable.
    pub fn finish(mut self) -> Result<Share> {
        self.end_file().map(|()| self.share)
    }

    fn block(&mut self, kind: Kind, slot: usize, count: usize, columns: &[&[u8]]) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        if self.open.is_none() {
            let id = shardwell_model::random_u64();
            let mut file = self.storage.create(self.stamp.path(&names::data_file(id)))?;
            file.write(&HEADER)?;
            let entry = FileEntry { id, bytes: HEADER.len() as u64, ..FileEntry::default() };
            self.open = Some((file, entry, Vec::new()));
        }
        let (file, entry, blocks) = self.open.as_mut().expect("opened above");
        let bytes: usize = columns.iter().map(|column| column.len()).sum();
        let padding = &[0; 8][..bytes.wrapping_neg() % 8];
        let mut hasher = Xxh3Default::new();
        for column in columns.iter().chain([&padding]) {
            hasher.update(column);
            file.write(column)?;
        }
        let offset = entry.bytes;
        let checksum = hasher.digest();
        blocks.push(Block {
            offset,
            checksum,
            count: count as u32,
            slot: slot as u16,
            kind: kind as u16,
        });
        entry.bytes += (bytes + padding.len()) as u64;
        entry.rows += if kind == Kind::Rows { count as u64 } else { 0 };
        entry.slots.insert(slot);
        if entry.bytes >= FILE_BYTES { self.end_file() } else { Ok(()) }
    }

    fn end_file(&mut self) -> Result<()> {
        let Some((mut file, mut entry, blocks)) = self.open.take() else { return Ok(()) };
        let footer = cast_slice(&blocks);
        file.write(footer)?;
        file.finish()?;
        entry.bytes += footer.len() as u64;
        entry.blocks = blocks.len() as u32;
        entry.checksum = xxh3_64(footer);
        self.share.files.push(entry);
        Ok(())
    }
}
