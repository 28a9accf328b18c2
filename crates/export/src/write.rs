//! Writes an export. Its rows are in the order of their ids' `mix`, whose top bits are the slot. So
//! one slot at a time is sorted, and the same rows always give the same file.

use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::{cast_slice, pod_read_unaligned};
use shardwell_memory::first_beyond;
use shardwell_model::{Error, SLOTS, mix, slot_of};
use shardwell_store::Table;
use shardwell_store::serving::RowFormat;

use crate::Result;
use crate::draft::{Draft, Finished};
use crate::header::Layout;
use crate::pages::{PAGE_BYTES, checksum};
use crate::spill::Spill;

/// What is written, or read back, at a time.
const STRETCH_BYTES: usize = 256 * PAGE_BYTES;

/// Refuses weights that `format` would change by more than rounding. `id_of` takes a position.
pub fn check_range(
    table: &str,
    format: RowFormat,
    weights: &[f32],
    id_of: impl Fn(usize) -> Option<i64>,
) -> Result<()> {
    let Some(at) = first_beyond(weights, format.largest()) else { return Ok(()) };
    let row = id_of(at).map_or(String::new(), |id| format!(" in the row of id {id}"));
    Err(Error::invalid(format!(
        "table {table:?} holds {:e}{row}, which is too large for {format}; nothing was exported",
        weights[at]
    )))
}

pub struct Writer {
    draft: Draft,
    name: String,
    table: Table,
    format: RowFormat,
    /// Each record is an id and its row.
    spill: Spill,
    rows: usize,
}

impl Writer {
    pub fn new(out: &Path, name: &str, table: &Table, format: RowFormat) -> Result<Self> {
        let draft = Draft::new(out)?;
        let spill = Spill::new(draft.folder());
        Ok(Self { draft, name: name.into(), table: *table, format, spill, rows: 0 })
    }

    pub fn rows(&self) -> u64 {
        self.rows as u64
    }

    /// Takes rows in any order.
    pub fn add(&mut self, ids: &[i64], weights: &[f32]) -> Result<()> {
        let dim = self.table.dim();
        assert_eq!(weights.len(), ids.len() * dim);
        check_range(&self.name, self.format, weights, |at| Some(ids[at / dim]))?;
        let mut record = vec![0; 8 + self.format.row_bytes(dim)];
        for (&id, row) in ids.iter().zip(weights.chunks(dim)) {
            record[..8].copy_from_slice(&id.to_le_bytes());
            self.format.quantize(dim, row, &mut record[8..]);
            self.draft.named(self.spill.add(slot_of(id), &record))?;
        }
        self.rows += ids.len();
        Ok(())
    }

    /// It gives up as soon as `go_on` fails.
    pub fn finish<E: From<Error>>(
        mut self,
        mut go_on: impl FnMut() -> Result<(), E>,
    ) -> Result<Finished, E> {
        let (layout, header) = Layout::plan(&self.name, &self.table, self.format, self.rows);
        self.draft.write_at(&header, 0)?;
        let [mut ids, mut index, mut weights, mut checksums] =
            [&layout.ids, &layout.index, &layout.weights, &layout.checksums].map(|bytes| {
                Appender { draft: &self.draft, offset: bytes.start, held: Vec::new() }
            });

        let mut records = Vec::new();
        let mut next_bucket = 0;
        let mut written = 0u64;
        for slot in 0..SLOTS {
            go_on()?;
            self.draft.named(self.spill.take(slot, &mut records))?;
            let each = records.chunks(8 + self.format.row_bytes(layout.dim));
            let mut sorted: Vec<_> =
                each.map(|it| (mix(pod_read_unaligned(&it[..8])), it)).collect();
            sorted.sort_unstable_by_key(|&(hash, _)| hash);
            if let Some(pair) = sorted.windows(2).find(|pair| pair[0].0 == pair[1].0) {
                let id: i64 = pod_read_unaligned(&pair[0].1[..8]);
                let why = format!("table {:?} gave id {id} twice; nothing was exported", self.name);
                return Err(Error::unavailable(why).into());
            }
            for (hash, record) in sorted {
                while next_bucket <= layout.bucket(hash) {
                    index.append(&written.to_le_bytes())?;
                    next_bucket += 1;
                }
                ids.append(&record[..8])?;
                weights.append(&record[8..])?;
                written += 1;
            }
        }
        index.append(cast_slice(&vec![written; layout.buckets() + 1 - next_bucket]))?;
        [ids, index, weights].iter_mut().try_for_each(Appender::flush)?;
        drop(self.spill);

        for start in (0..layout.weights.end).step_by(STRETCH_BYTES) {
            go_on()?;
            records.resize(STRETCH_BYTES.min(layout.weights.end - start), 0);
            self.draft.named(self.draft.file().read_exact_at(&mut records, start as u64))?;
            for (page, bytes) in (start / PAGE_BYTES..).zip(records.chunks(PAGE_BYTES)) {
                checksums.append(&checksum(page, bytes))?;
            }
        }
        checksums.flush()?;
        Ok(self.draft.finish()?)
    }
}

/// Fills one tensor.
struct Appender<'a> {
    draft: &'a Draft,
    offset: usize,
    held: Vec<u8>,
}

impl Appender<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.held.extend_from_slice(bytes);
        if self.held.len() >= STRETCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.draft.write_at(&self.held, self.offset)?;
        self.offset += self.held.len();
        self.held.clear();
        Ok(())
    }
}
