//! The optimizer's state, apart from the weights.

use shardwell_cold::Misses;

use super::{Absent, Batch, Change, NOT_PINNED, Rows};
use crate::table::arena::NO_ROW;
use crate::table::optimizer::{ByHand, Rule};
use crate::table::{Records, Table};

/// Bounds the copy of the weights that `write_state` makes.
const CHUNK_NUMBERS: usize = 64 << 10;

impl Rows {
    /// Copies each id's state into `out`. An id without a row has the state of a new one.
    /// None may be cold.
    pub fn read_state(&self, table: &Table, ids: &[i64], out: &mut [f32]) {
        assert!(self.begin_read_state(table, ids, out).is_empty(), "{NOT_PINNED}");
    }

    /// The same, but it leaves the cold rows to [`fill_state`](crate::fill_state).
    pub fn begin_read_state(&self, table: &Table, ids: &[i64], out: &mut [f32]) -> Misses {
        let words = table.state_words();
        assert_eq!(out.len(), ids.len() * words.len());
        for (&id, state) in ids.iter().zip(out.chunks_exact_mut(words.len().max(1))) {
            match self.index.find(id) {
                NO_ROW => table.state.reset(state),
                row => state.copy_from_slice(&self.arena.row(row)[words.clone()]),
            }
        }
        if self.cold.is_empty() { Misses::default() } else { self.misses(ids).0 }
    }

    /// Sets each id's state, creating its row if need be. Gives the ids that found no memory.
    pub fn write_state(&mut self, table: &Table, batch: Batch<'_>) -> Vec<i64> {
        let words = table.state_words();
        assert_eq!(batch.values.len(), batch.ids.len() * words.len());
        let mut refused = Vec::new();
        let mut weights = Vec::new();
        // Assigning a row its own weights creates it, and notes the write for saves and expiry.
        for ids in batch.ids.chunks(CHUNK_NUMBERS.div_ceil(table.dim)) {
            weights.resize(ids.len() * table.dim, 0.0);
            self.read(table, ids, Absent::Initial, &mut weights);
            let unchanged = Batch { ids, values: &weights, tallies: &[], micros: batch.micros };
            refused.extend(self.write(table, Change::Assign, unchanged));
        }
        for (&id, state) in batch.ids.iter().zip(batch.values.chunks_exact(words.len().max(1))) {
            let row = self.index.find(id);
            if row != NO_ROW {
                self.arena.row_mut(row)[words.clone()].copy_from_slice(state);
            }
        }
        refused
    }
}

/// The words of `records`, which are rows of `from`, as rows of `to`: the same dim and dtype under
/// another optimizer. Each has the state of its row in `donor`, or else that of a new row.
pub fn refit(
    from: &Table,
    to: &Table,
    records: Records<'_>,
    donor: Option<(&Table, &Rows)>,
) -> Vec<f32> {
    assert_eq!((from.dim, from.dtype), (to.dim, to.dtype));
    let mut words = vec![0.0; records.ids.len() * to.width()];
    let mut assign = ByHand::new(false, to.settings.optimizer);
    let mut weights = vec![0.0; to.dim];
    let mut scratch = weights.clone();
    let rows = records.words.chunks_exact(from.width()).zip(words.chunks_exact_mut(to.width()));
    for (&id, (old, new)) in records.ids.iter().zip(rows) {
        let state_words = to.state_words();
        new[..state_words.start].copy_from_slice(&old[..state_words.start]);
        // Narrow rows end with the count of their roundings.
        new[state_words.end..].copy_from_slice(&old[from.state_words().end..]);
        let state = &mut new[state_words];
        match donor {
            Some((table, rows)) => rows.read_state(table, &[id], state),
            None => to.state.reset(state),
        }
        // FTRL's state must imply the weights.
        from.weights(old, &mut weights);
        assign.apply(&mut scratch, state, &weights);
    }
    words
}
