//! Lookups.

use multiversion::multiversion;
use shardwell_cold::Misses;
use shardwell_memory::with_constant_dim;

use super::{NOT_PINNED, Rows};
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::init::Initializer;
use crate::table::{Table, narrow};

/// What a row that does not exist reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    /// Its initial value, or zeros if it has yet to be admitted.
    Initial,
    Zeros,
}

impl Rows {
    /// Copies each id's weights into `out`, and gives the first id that has no row. None may be cold.
    pub fn read(&self, table: &Table, ids: &[i64], absent: Absent, out: &mut [f32]) -> Option<i64> {
        let (misses, first_absent) = self.begin_read(table, ids, absent, out);
        assert!(misses.is_empty(), "{NOT_PINNED}");
        first_absent
    }

    /// The same, but it leaves the cold rows to [`fill_weights`](crate::fill_weights).
    pub fn begin_read(
        &self,
        table: &Table,
        ids: &[i64],
        absent: Absent,
        out: &mut [f32],
    ) -> (Misses, Option<i64>) {
        assert_eq!(out.len(), ids.len() * table.dim);
        let zeros = absent == Absent::Zeros || table.settings.admit_after > 1;
        let initializer = if zeros { Initializer::Constant(0.0) } else { table.initializer };
        match read(self, table, ids, initializer, out) {
            Some(_) if !self.cold.is_empty() => self.misses(ids),
            first_absent => (Misses::default(), first_absent),
        }
    }

    /// Has later writes noted, closely enough for [`changed`](Self::changed) on this many ids.
    pub fn watch(&self, ids: usize) {
        self.stamps.watch(ids);
    }

    /// Sets a byte for each id: 0 if it reads as it did at the [`tick`](crate::tick) `since`.
    pub fn changed(&self, ids: &[i64], since: u64, out: &mut [u8]) {
        self.stamps.changed(ids, since, out);
    }

    /// Sets a byte for each id: 1 if it has a row, else 0.
    pub fn contains(&self, ids: &[i64], out: &mut [u8]) {
        let mut block = Block::new();
        for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS)) {
            block.find(&self.index, ids);
            out.iter_mut()
                .zip(&block.rows)
                .for_each(|(found, &row)| *found = u8::from(row != NO_ROW));
        }
        block.keep();
        if !self.cold.is_empty() {
            for (&id, found) in ids.iter().zip(out).filter(|(_, found)| **found == 0) {
                *found = self.cold.index.find(id).is_some().into();
            }
        }
    }
}

#[multiversion(targets = "simd")]
fn read(
    rows: &Rows,
    table: &Table,
    ids: &[i64],
    initializer: Initializer,
    out: &mut [f32],
) -> Option<i64> {
    let dim = table.dim;
    let words = table.weight_words();
    let mut block = Block::new();
    let mut first_absent = None;
    let mut rounded = vec![0.0; if table.is_narrow() { words } else { 0 }];
    for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS * dim)) {
        block.find(&rows.index, ids);
        let absent = || (0..block.absentees()).map(|turn| block.absent(turn));
        first_absent = first_absent.or(absent().next().map(|at| ids[at]));
        if table.is_narrow() {
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &rows.arena, words);
                table.weights(rows.arena.row(row), &mut out[at * dim..][..dim]);
            }
            for at in absent() {
                let out = &mut out[at * dim..][..dim];
                initializer.fill(ids[at], out);
                narrow::narrow(table.dtype, out, &mut rounded);
                table.weights(&rounded, out);
            }
            continue;
        }
        with_constant_dim!(dim, {
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &rows.arena, dim);
                out[at * dim..][..dim].copy_from_slice(&rows.arena.row(row)[..dim]);
            }
            for at in absent() {
                initializer.fill(ids[at], &mut out[at * dim..][..dim]);
            }
        });
    }
    block.keep();
    first_absent
}
