//! Sorts rows by slot through a nameless file, in bounded memory.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use shardwell_model::{Error, SLOTS, slot_of};
use shardwell_store::{RecordBuffer, Tally};

use crate::Result;

const CHUNK_BYTES: usize = 32 << 10;
/// What each row takes beside its words: an id, an origin and a tally.
const HEAD_BYTES: usize = 24;

#[derive(Default)]
struct Slot {
    /// Where the slot's chunks are in the file.
    chunks: Vec<u64>,
    rest: Vec<u8>,
}

pub(super) struct Spill {
    folder: PathBuf,
    file: File,
    written: u64,
    record_bytes: usize,
    chunk_bytes: usize,
    slots: Vec<Slot>,
}

fn failed(folder: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::unavailable(format!("cannot sort the rows in {folder:?}: {error}"))
}

impl Spill {
    pub(super) fn new(folder: &Path, width: usize) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(failed(folder))?;
        let record_bytes = HEAD_BYTES + width * size_of::<f32>();
        let chunk_bytes = CHUNK_BYTES.next_multiple_of(record_bytes);
        let slots = (0..SLOTS).map(|_| Slot::default()).collect();
        Ok(Self { folder: folder.into(), file, written: 0, record_bytes, chunk_bytes, slots })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.written + self.slots.iter().map(|slot| slot.rest.len() as u64).sum::<u64>()
    }

    pub(super) fn add(&mut self, id: i64, origin: u64, tally: Tally, words: &[f32]) -> Result<()> {
        let Slot { chunks, rest } = &mut self.slots[slot_of(id)];
        rest.reserve_exact(self.chunk_bytes - rest.len());
        for bytes in [bytes_of(&id), bytes_of(&origin), bytes_of(&tally), cast_slice(words)] {
            rest.extend_from_slice(bytes);
        }
        if rest.len() == self.chunk_bytes {
            self.file.write_all(rest).map_err(failed(&self.folder))?;
            chunks.push(self.written);
            self.written += std::mem::take(rest).len() as u64;
        }
        Ok(())
    }

    /// Fills `out` with up to a megabyte of a slot's rows, with their origins for times. Says
    /// whether there were any left.
    pub(super) fn take(&mut self, slot: usize, out: &mut RecordBuffer) -> Result<bool> {
        let Slot { chunks, rest } = &mut self.slots[slot];
        let mut bytes = std::mem::take(rest);
        while bytes.len() < 1 << 20
            && let Some(offset) = chunks.pop()
        {
            let start = bytes.len();
            bytes.resize(start + self.chunk_bytes, 0);
            self.file.read_exact_at(&mut bytes[start..], offset).map_err(failed(&self.folder))?;
        }
        out.clear();
        for record in bytes.chunks(self.record_bytes) {
            let (head, words) = record.split_at(HEAD_BYTES);
            out.ids.push(pod_read_unaligned(&head[..8]));
            out.micros.push(pod_read_unaligned(&head[8..16]));
            out.scores.push(pod_read_unaligned(&head[16..]));
            let start = out.words.len();
            out.words.resize(start + words.len() / size_of::<f32>(), 0.0);
            cast_slice_mut(&mut out.words[start..]).copy_from_slice(words);
        }
        Ok(!bytes.is_empty())
    }
}
