//! Reads the blocks of some slots, checks each, and joins neighbours into one request.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use prost::Message;
use shardwell_model::{SLOTS, SlotSet, slot_of};
use shardwell_store::{Records, Table};
use shardwell_wire::messages::{Edit, edit};
use xxhash_rust::xxh3::xxh3_64;

use super::files::DataFile;
use super::{Block, Files, HEADER, Kind, MOST_BLOCK_BYTES, record_bytes};
use crate::manifest::Segment;
use crate::{Location, Result, Stamp};

/// A segment whose header and footer have been checked.
pub(crate) struct OpenSegment {
    file: Arc<DataFile>,
    /// Where it starts in its file. Its blocks' offsets count from there.
    offset: u64,
    table: Table,
    blocks: Vec<Block>,
}

/// A block's contents. The columns of other kinds are empty.
#[derive(Default)]
pub(crate) struct Contents<'a> {
    pub(crate) records: Records<'a>,
    pub(crate) counts: &'a [u32],
    pub(crate) edit: Option<(Edit, &'a [u8])>,
}

impl OpenSegment {
    pub(crate) fn open(files: &Files, stamp: Stamp, entry: &Segment, table: Table) -> Result<Self> {
        let storage = &files.storage;
        let file = files.open(stamp, entry.file)?;
        let path = file.path.clone();
        let damaged = |part| storage.corrupt(&path, format!("its {part} is damaged"));
        let footer_bytes = u64::from(entry.blocks) * size_of::<Block>() as u64;
        let footer_start =
            entry.bytes.checked_sub(footer_bytes).ok_or_else(|| damaged("footer"))?;
        let mut header = [0; HEADER.len()];
        let mut blocks = vec![Block::zeroed(); entry.blocks as usize];
        files.read(&file, entry.offset, &mut header)?;
        if header[..8] == HEADER[..8] && header[8] > HEADER[8] {
            let why =
                format!("it is damaged, or has version {} and needs a newer Shardwell", header[8]);
            return Err(storage.corrupt(&path, why));
        }
        if header != HEADER {
            return Err(damaged("header"));
        }
        files.read(&file, entry.offset + footer_start, cast_slice_mut(&mut blocks))?;
        let segment = Self { file, offset: entry.offset, table, blocks };
        let end = segment.blocks.iter().try_fold(HEADER.len() as u64, |offset, block| {
            let bytes = segment.bytes(block);
            let slot = usize::from(block.slot);
            let placed = block.offset == offset && slot < SLOTS && entry.slots.contains(slot);
            let known = block.kind <= Kind::Edit as u16 && (1..=MOST_BLOCK_BYTES).contains(&bytes);
            (placed && known).then_some(offset + bytes as u64)
        });
        if xxh3_64(cast_slice(&segment.blocks)) != entry.checksum || end != Some(footer_start) {
            return Err(damaged("footer"));
        }
        Ok(segment)
    }

    fn bytes(&self, block: &Block) -> usize {
        let each = match block.kind {
            kind if kind == Kind::Rows as u16 => record_bytes(&self.table),
            kind if kind == Kind::Waiting as u16 => size_of::<i64>() + size_of::<u32>(),
            kind if kind == Kind::Edit as u16 => 1,
            _ => size_of::<i64>(),
        };
        (each * block.count as usize).next_multiple_of(8)
    }

    /// `window` is about the most that it holds in memory.
    pub(crate) fn cursor(&self, kind: Kind, slots: &SlotSet, window: usize) -> Cursor<'_> {
        let wanted =
            |block: &&Block| block.kind == kind as u16 && slots.contains(block.slot.into());
        let mut blocks: Vec<_> = self.blocks.iter().filter(wanted).collect();
        blocks.sort_by_key(|block| block.slot);
        Cursor { segment: self, kind, blocks: blocks.into(), window, held: Vec::new(), start: 0 }
    }
}

fn parse_edit(block: &[u8], slot: usize) -> Option<(Edit, &[u8])> {
    let mut rest = block;
    let edit = Edit::decode_length_delimited(&mut rest)
        .ok()
        .filter(|it| !it.is_broadcast() && it.action() != edit::Action::Claim)?;
    let payload = block.get((block.len() - rest.len()).next_multiple_of(8)..)?;
    let bounds = edit.bounds(payload).ok()?;
    (bounds[slot] == (0, 0) && bounds[slot + 1] == bounds[SLOTS]).then_some((edit, payload))
}

/// One kind of block of one segment, slot after slot.
pub(crate) struct Cursor<'a> {
    segment: &'a OpenSegment,
    pub(crate) kind: Kind,
    blocks: VecDeque<&'a Block>,
    window: usize,
    /// The segment from `start` on, in words so that it is aligned.
    held: Vec<u64>,
    start: u64,
}

impl Cursor<'_> {
    /// The next block of `slot`. Slots must be asked for in ascending order.
    pub(crate) fn next(&mut self, files: &Files, slot: usize) -> Result<Option<Contents<'_>>> {
        let Some(block) = self.blocks.front().copied().filter(|it| usize::from(it.slot) == slot)
        else {
            if self.blocks.is_empty() {
                self.held = Vec::new();
            }
            return Ok(None);
        };
        let segment = self.segment;
        let count = block.count as usize;
        let end = block.offset + segment.bytes(block) as u64;
        if block.offset < self.start || end > self.start + size_of_val(&*self.held) as u64 {
            self.fetch(files)?;
        }
        self.blocks.pop_front();
        let held: &[u8] = cast_slice(&self.held);
        let mut bytes = &held[(block.offset - self.start) as usize..][..segment.bytes(block)];
        let intact = xxh3_64(bytes) == block.checksum;
        let damaged = || {
            let [from, to] = [block.offset, end].map(|offset| segment.offset + offset);
            let why = format!("it is damaged between bytes {from} and {to}");
            files.storage.corrupt(&segment.file.path, why)
        };
        if self.kind == Kind::Edit {
            if !intact {
                return Err(damaged());
            }
            let edit = parse_edit(&bytes[..count], slot).ok_or_else(damaged)?;
            return Ok(Some(Contents { edit: Some(edit), ..Contents::default() }));
        }
        let mut column = |each: usize, present: bool| {
            bytes.split_off(..if present { each * count } else { 0 }).expect("sized by `bytes`")
        };
        let rows = self.kind == Kind::Rows;
        let table = &segment.table;
        let records = Records {
            ids: cast_slice(column(8, true)),
            micros: cast_slice(column(8, rows && table.is_timed())),
            scores: cast_slice(column(8, rows && table.settings.track_scores)),
            words: cast_slice(column(4 * table.width(), rows)),
        };
        let counts = cast_slice(column(4, self.kind == Kind::Waiting));
        if !intact || records.ids.iter().any(|&id| slot_of(id) != slot) {
            return Err(damaged());
        }
        Ok(Some(Contents { records, counts, edit: None }))
    }

    /// Reads the next block, and those after it that are cheaper to take along than to ask for.
    fn fetch(&mut self, files: &Files) -> Result<()> {
        let (gap, window) = match files.storage.location() {
            // Small enough to be in cache when it is checked and copied.
            Location::Folder(_) => (4 << 10, self.window.min(512 << 10)),
            Location::Bucket { .. } => (1 << 20, self.window),
        };
        let start = self.blocks[0].offset;
        let mut end = start;
        for block in &self.blocks {
            let next = block.offset + self.segment.bytes(block) as u64;
            if end > start
                && (!(end..=end + gap).contains(&block.offset) || next - start > window as u64)
            {
                break;
            }
            end = next;
        }
        self.held.resize((end - start) as usize / 8, 0);
        self.start = start;
        files.read(&self.segment.file, self.segment.offset + start, cast_slice_mut(&mut self.held))
    }
}
