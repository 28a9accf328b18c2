//! Sorts records by slot in bounded memory, through a file that has no name.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use shardwell_model::SLOTS;

/// What a slot holds in memory.
const PIECE_BYTES: usize = 32 << 10;

#[derive(Clone, Default)]
struct Slot {
    spilled: Vec<Range<u64>>,
    held: Vec<u8>,
}

pub(crate) struct Spill {
    folder: PathBuf,
    /// A small table needs none.
    file: Option<File>,
    end: u64,
    slots: Vec<Slot>,
}

impl Spill {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, end: 0, slots: vec![Slot::default(); SLOTS] }
    }

    pub(crate) fn add(&mut self, slot: usize, record: &[u8]) -> io::Result<()> {
        let Slot { spilled, held } = &mut self.slots[slot];
        if held.len() + record.len() <= PIECE_BYTES {
            held.extend_from_slice(record);
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder)?),
        };
        let start = self.end;
        for bytes in [&held[..], record] {
            file.write_all_at(bytes, self.end)?;
            self.end += bytes.len() as u64;
        }
        spilled.push(start..self.end);
        held.clear();
        Ok(())
    }

    /// Moves a slot's records into `records`, in place of what that has.
    pub(crate) fn take(&mut self, slot: usize, records: &mut Vec<u8>) -> io::Result<()> {
        let Slot { spilled, held } = std::mem::take(&mut self.slots[slot]);
        records.clear();
        records.extend(held);
        for piece in spilled {
            let start = records.len();
            let bytes = (piece.end - piece.start) as usize;
            records.try_reserve(bytes)?;
            records.resize(start + bytes, 0);
            let file = self.file.as_ref().expect("it has been written");
            file.read_exact_at(&mut records[start..], piece.start)?;
        }
        Ok(())
    }
}
