//! Pushes, assignments and additions.

use multiversion::multiversion;
use shardwell_memory::{OutOfMemory, with_constant_dim};
use shardwell_wire::table::settings::Optimizer;

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block, LOOKAHEAD};
use crate::table::columns::Columns;
use crate::table::optimizer::{Adagrad, Adam, ByHand, Ftrl, RowwiseAdagrad, Rule, Sgd, saturate};
use crate::table::{Table, Tally, narrow};

/// What a write does with its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// One step of the table's optimizer, at this rate or else at its own.
    Push(Option<f64>),
    Assign,
    Add,
}

/// What a write is made of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch<'a> {
    pub ids: &'a [i64],
    pub values: &'a [f32],
    /// For each id, or empty. A write without tallies is not held up by admission.
    pub tallies: &'a [Tally],
    /// The table's clock.
    pub micros: u64,
}

impl Rows {
    /// Changes each id's row, creating it if need be. Gives the ids that found no memory, unless
    /// the table only counts those.
    ///
    /// # Panics
    /// On a push to a table without an optimizer, or if a row is cold.
    pub fn write(&mut self, table: &Table, change: Change, batch: Batch<'_>) -> Vec<i64> {
        if self.tier.is_none() {
            return self.write_unless(false, table, change, batch);
        }
        let is_full = self.is_full() && self.index.budget().overdraft() < usize::MAX;
        self.unlimited(|rows| rows.write_unless(is_full, table, change, batch))
    }

    /// With `is_full`, it makes no new rows.
    fn write_unless(
        &mut self,
        is_full: bool,
        table: &Table,
        change: Change,
        batch: Batch<'_>,
    ) -> Vec<i64> {
        assert_eq!(batch.values.len(), batch.ids.len() * table.dim);
        assert_eq!(self.arena.width(), table.width());
        assert!(batch.tallies.is_empty() || batch.tallies.len() == batch.ids.len());
        self.stamps.stamp(batch.ids);
        self.recent.note(batch.ids, self.count());
        let mut writing =
            Writing { rows: self, table, batch, change, is_full, refused: Vec::new() };
        match (change, table.settings.optimizer) {
            (Change::Push(lr), optimizer) => match optimizer.expect("callers check") {
                Optimizer::Sgd(it) => writing.with(Sgd::new(it, lr)),
                Optimizer::Adagrad(it) => writing.with(Adagrad::new(it, lr)),
                Optimizer::RowwiseAdagrad(it) => writing.with(RowwiseAdagrad::new(it, lr)),
                Optimizer::Adam(it) => writing.with(Adam::new(it, lr)),
                Optimizer::AdamW(it) => writing.with(Adam::decoupled(it, lr)),
                Optimizer::Ftrl(it) => writing.with(Ftrl::new(it, lr)),
                _ => crate::table::unknown_setting(),
            },
            (_, optimizer) => writing.with(ByHand::new(change == Change::Add, optimizer)),
        }
        let mut refused = writing.refused;
        self.losses.dropped += refused.len() as u64;
        if table.settings.drop_when_full {
            refused.clear();
        }
        refused
    }
}

struct Writing<'a> {
    rows: &'a mut Rows,
    table: &'a Table,
    batch: Batch<'a>,
    change: Change,
    is_full: bool,
    refused: Vec<i64>,
}

impl Writing<'_> {
    fn with(&mut self, rule: impl Rule) {
        if self.table.is_narrow() { write_narrow(self, rule) } else { write_wide(self, rule) }
    }

    /// A row for the batch's id `at`, which had none, and whether it is new.
    #[inline(never)]
    fn create(&mut self, at: usize) -> Option<(u32, bool)> {
        let rows = &mut *self.rows;
        let id = self.batch.ids[at];
        // The batch may have named this id before.
        let existing = rows.index.find(id);
        if existing != NO_ROW {
            return Some((existing, false));
        }
        rows.assert_not_cold(id);
        let settings = &self.table.settings;
        let seen = if settings.admit_after > 1 { self.batch.tallies.get(at) } else { None };
        let created = match seen.map(|seen| rows.waiting.count(id).saturating_add(seen[0] as u32)) {
            _ if self.is_full => Err(OutOfMemory),
            Some(count) if count < settings.admit_after => {
                rows.waiting.set(settings, id, count, rows.changes.epoch).map(|()| None)
            }
            _ => rows.insert(id, self.batch.micros).map(|row| Some((row, true))),
        };
        created.unwrap_or_else(|OutOfMemory| {
            self.refused.push(id);
            None
        })
    }

    /// Updates the epochs, scores and times of the rows written for the batch's ids from `start` on.
    fn note(&mut self, start: usize, written: &[u32]) {
        let rows = || written.iter().enumerate().filter(|&(_, &row)| row != NO_ROW);
        let Rows { columns: Columns { recency, scores, written: epochs }, changes, .. } =
            &mut *self.rows;
        if let Some(epochs) = epochs {
            rows().for_each(|(_, &row)| epochs[row] = changes.epoch);
        }
        if let Some(scores) = scores
            && !self.batch.tallies.is_empty()
        {
            for (at, &row) in rows() {
                let sum = &mut scores[row];
                let more = self.batch.tallies[start + at];
                *sum = [sum[0] + more[0], sum[1] + more[1]].map(saturate);
            }
        }
        if let Some(recency) = recency {
            rows().for_each(|(_, &row)| recency.links.prefetch(row));
            rows().for_each(|(_, &row)| recency.touch(row, self.batch.micros));
        }
    }
}

#[multiversion(targets = "simd")]
fn write_wide<R: Rule>(writing: &mut Writing<'_>, mut rule: R) {
    let Writing { table, batch, .. } = *writing;
    let dim = table.dim;
    let width = table.width();
    let mut block = Block::new();
    for (start, ids) in (0..).step_by(BLOCK_IDS).zip(batch.ids.chunks(BLOCK_IDS)) {
        let values = &batch.values[start * dim..];
        block.find(&writing.rows.index, ids);
        with_constant_dim!(dim, {
            for turn in 0..block.absentees() {
                let at = block.absent(turn);
                let Some((row, new)) = writing.create(start + at) else { continue };
                block.rows[at] = row;
                if new {
                    // New rows mostly follow one another.
                    writing.rows.arena.prefetch(row.saturating_add(8), width);
                    let (weights, state) = writing.rows.arena.row_mut(row).split_at_mut(dim);
                    table.initializer.fill(ids[at], weights);
                    table.state.reset(state);
                }
            }
            // In the batch's order, so that the values are read as one stream.
            let arena = &mut writing.rows.arena;
            let rows = &block.rows[..ids.len()];
            rows.iter().take(LOOKAHEAD).for_each(|&row| arena.prefetch(row, width));
            for (at, &row) in rows.iter().enumerate() {
                if let Some(&ahead) = rows.get(at + LOOKAHEAD) {
                    arena.prefetch(ahead, width);
                }
                if row != NO_ROW {
                    let (weights, state) = arena.row_mut(row).split_at_mut(dim);
                    rule.apply(weights, state, &values[at * dim..][..dim]);
                }
            }
        });
        writing.note(start, &block.rows[..ids.len()]);
    }
    block.keep();
}

/// Each row's weights are widened, changed, and rounded again.
#[multiversion(targets = "simd")]
fn write_narrow<R: Rule>(writing: &mut Writing<'_>, mut rule: R) {
    let Writing { table, batch, .. } = *writing;
    let dim = table.dim;
    let mut weights = vec![0.0; dim];
    let mut block = Block::new();
    for (start, ids) in (0..).step_by(BLOCK_IDS).zip(batch.ids.chunks(BLOCK_IDS)) {
        block.find(&writing.rows.index, ids);
        for turn in 0..ids.len() {
            let (at, row, new) = match turn.checked_sub(block.absentees()) {
                Some(turn) => {
                    let (at, row) = block.present(turn, &writing.rows.arena, table.width());
                    (at, row, false)
                }
                None => {
                    let at = block.absent(turn);
                    let Some((row, new)) = writing.create(start + at) else { continue };
                    block.rows[at] = row;
                    (at, row, new)
                }
            };
            let (words, rest) = writing.rows.arena.row_mut(row).split_at_mut(table.weight_words());
            let (roundings, state) = rest.split_last_mut().expect("narrow rows count roundings");
            if new {
                table.initializer.fill(ids[at], &mut weights);
                // An odd dim leaves half a word.
                words.fill(0.0);
                narrow::narrow(table.dtype, &weights, words);
                table.state.reset(state);
                *roundings = 0.0;
            }
            narrow::widen(table.dtype, words, &mut weights);
            rule.apply(&mut weights, state, &batch.values[(start + at) * dim..][..dim]);
            if writing.change != Change::Assign {
                *roundings = f32::from_bits(roundings.to_bits().wrapping_add(1));
                narrow::round_by_chance(table.dtype, ids[at], roundings.to_bits(), &mut weights);
            }
            narrow::narrow(table.dtype, &weights, words);
        }
        writing.note(start, &block.rows[..ids.len()]);
    }
    block.keep();
}
