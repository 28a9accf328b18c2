//! The rows of one table in one stripe.

use multiversion::multiversion;
use shardwell_memory::{Budget, OutOfMemory, with_constant_dim};
use shardwell_wire::settings::Optimizer;

use crate::Table;
use crate::arena::{Arena, NO_ROW};
use crate::block::{BLOCK_IDS, Block};
use crate::index::Index;
use crate::init::Initializer;
use crate::optimizer::{Adagrad, Adam, Ftrl, RowwiseAdagrad, Rule, Sgd};

/// What a row that does not exist reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    Initial,
    Zeros,
}

/// What a write does with its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// One step of the table's optimizer, at this rate or else at its own.
    Push(Option<f64>),
    Assign,
    Add,
}

pub struct Rows {
    index: Index,
    arena: Arena,
}

impl Rows {
    /// No rows, and next to no memory. `seed` should be secret.
    pub fn new(table: &Table, seed: u64, budget: &Budget) -> Self {
        Self {
            index: Index::new(seed, budget),
            arena: Arena::new(table.dim + table.state.width, budget),
        }
    }

    pub fn count(&self) -> usize {
        self.index.len()
    }

    /// The memory that the rows and their index occupy.
    pub fn bytes(&self) -> usize {
        self.index.bytes() + self.arena.bytes()
    }

    /// Copies each id's weights into `out`, and gives the first id that has no row.
    pub fn read(&self, table: &Table, ids: &[i64], absent: Absent, out: &mut [f32]) -> Option<i64> {
        assert_eq!(out.len(), ids.len() * table.dim);
        read(self, table, ids, absent, out)
    }

    /// Sets a byte for each id: 1 if it has a row, else 0.
    pub fn contains(&self, ids: &[i64], out: &mut [u8]) {
        let mut rows = [NO_ROW; BLOCK_IDS];
        for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS)) {
            self.index.find_all(ids, &mut rows[..ids.len()]);
            out.iter_mut().zip(rows).for_each(|(found, row)| *found = u8::from(row != NO_ROW));
        }
    }

    /// Changes each id's row, creating it if need be, and gives the ids that found no memory.
    ///
    /// # Panics
    /// On a push to a table without an optimizer.
    pub fn write(
        &mut self,
        table: &Table,
        change: Change,
        ids: &[i64],
        values: &[f32],
    ) -> Vec<i64> {
        assert_eq!(values.len(), ids.len() * table.dim);
        assert_eq!(self.arena.width(), table.dim + table.state.width);
        let batch = Batch { table, ids, values };
        let Change::Push(lr) = change else {
            let ftrl = match table.optimizer {
                Some(Optimizer::Ftrl(it)) => Some(Ftrl::new(it, None)),
                _ => None,
            };
            return write(self, batch, ByHand { add: change == Change::Add, ftrl });
        };
        match table.optimizer.expect("callers refuse a push without an optimizer") {
            Optimizer::Sgd(it) => write(self, batch, Sgd::new(it, lr)),
            Optimizer::Adagrad(it) => write(self, batch, Adagrad::new(it, lr)),
            Optimizer::RowwiseAdagrad(it) => write(self, batch, RowwiseAdagrad::new(it, lr)),
            Optimizer::Adam(it) => write(self, batch, Adam::new(it, lr)),
            Optimizer::AdamW(it) => write(self, batch, Adam::decoupled(it, lr)),
            Optimizer::Ftrl(it) => write(self, batch, Ftrl::new(it, lr)),
        }
    }

    /// Removes those of the ids that have rows. Their memory serves the next new rows.
    pub fn remove(&mut self, ids: &[i64]) {
        for &id in ids {
            if let Some(row) = self.index.remove(id) {
                self.arena.release(row);
            }
        }
    }

    /// Removes every row, and returns the memory to the system.
    pub fn clear(&mut self) {
        self.index.clear();
        self.arena = Arena::new(self.arena.width(), self.index.budget());
    }

    /// At most `limit` ids from a position on (the first is 0), and the next position if there
    /// are more. A row that exists throughout a scan appears in it exactly once.
    pub fn scan(&self, from: u64, limit: usize) -> (Vec<i64>, Option<u64>) {
        self.index.scan(from, limit)
    }

    #[inline(always)]
    fn create(&mut self, table: &Table, dim: usize, id: i64) -> Result<u32, OutOfMemory> {
        // The batch may have named this id before.
        let existing = self.index.find(id);
        if existing != NO_ROW {
            return Ok(existing);
        }
        let row = self.arena.allocate()?;
        self.index.insert(id, row).inspect_err(|_| self.arena.release(row))?;
        let (weights, state) = self.arena.row_mut(row).split_at_mut(dim);
        table.initializer.fill(id, weights);
        table.state.reset(state);
        Ok(row)
    }
}

/// `assign` or `add`. The optimizer's state stays, as when PyTorch code writes to a parameter.
struct ByHand {
    add: bool,
    ftrl: Option<Ftrl>,
}

impl Rule for ByHand {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], values: &[f32]) {
        if self.add {
            weights.iter_mut().zip(values).for_each(|(weight, value)| *weight += value);
        } else {
            weights.copy_from_slice(values);
        }
        if let Some(ftrl) = &self.ftrl {
            ftrl.adopt(weights, state);
        }
    }
}

#[derive(Clone, Copy)]
struct Batch<'a> {
    table: &'a Table,
    ids: &'a [i64],
    values: &'a [f32],
}

#[multiversion(targets = "simd")]
fn read(rows: &Rows, table: &Table, ids: &[i64], absent: Absent, out: &mut [f32]) -> Option<i64> {
    let dim = table.dim;
    let initializer =
        if absent == Absent::Zeros { Initializer::Constant(0.0) } else { table.initializer };
    let (mut block, mut first_absent) = (Block::new(), None);
    for (ids, out) in ids.chunks(BLOCK_IDS).zip(out.chunks_mut(BLOCK_IDS * dim)) {
        block.find(&rows.index, ids);
        first_absent = first_absent.or(block.absent().next().map(|at| ids[at]));
        with_constant_dim!(dim, {
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &rows.arena, dim);
                out[at * dim..][..dim].copy_from_slice(&rows.arena.row(row)[..dim]);
            }
            for at in block.absent() {
                initializer.fill(ids[at], &mut out[at * dim..][..dim]);
            }
        });
    }
    first_absent
}

#[multiversion(targets = "simd")]
fn write<R: Rule>(rows: &mut Rows, batch: Batch<'_>, mut rule: R) -> Vec<i64> {
    let Batch { table, ids, values } = batch;
    let (dim, width) = (table.dim, rows.arena.width());
    let (mut block, mut refused) = (Block::new(), Vec::new());
    for (ids, values) in ids.chunks(BLOCK_IDS).zip(values.chunks(BLOCK_IDS * dim)) {
        block.find(&rows.index, ids);
        with_constant_dim!(dim, {
            for at in block.absent() {
                let Ok(row) = rows.create(table, dim, ids[at]) else {
                    refused.push(ids[at]);
                    continue;
                };
                let (weights, state) = rows.arena.row_mut(row).split_at_mut(dim);
                rule.apply(weights, state, &values[at * dim..][..dim]);
            }
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &rows.arena, width);
                let (weights, state) = rows.arena.row_mut(row).split_at_mut(dim);
                rule.apply(weights, state, &values[at * dim..][..dim]);
            }
        });
    }
    refused
}
