//! One update from the gradients of several ranks.

use multiversion::multiversion;
use shardwell_memory::with_constant_dim;
use shardwell_model::mix;

use super::{Batch, Change, Rows};
use crate::table::by_row::Ends;
use crate::table::optimizer::saturate;
use crate::table::{Table, Tally};

/// The means are made this much at a time, so that they are still in cache when they are used.
const CHUNK_BYTES: usize = 64 << 10;
/// What a row takes beyond its words, at most: its place in the index, and in every column.
const ROW_OVERHEAD_BYTES: usize = 64;
const NONE: u32 = u32::MAX;

/// One id of one batch.
#[derive(Clone, Copy)]
struct Term {
    id: i64,
    batch: u32,
    at: u32,
    /// The next term of the same id.
    next: u32,
}

impl Rows {
    /// The most memory that this many new rows take.
    pub fn bytes_for(table: &Table, rows: usize) -> usize {
        Self::bytes_for_width(table.width(), rows)
    }

    pub(super) fn bytes_for_width(width: usize, rows: usize) -> usize {
        rows * (width * size_of::<f32>() + ROW_OVERHEAD_BYTES)
    }

    /// The memory that rows for these ids would take, beyond what the table has.
    pub fn bytes_needed(&self, ids: &[i64]) -> usize {
        let mut found = vec![0; ids.len()];
        self.contains(ids, &mut found);
        let absent = found.iter().filter(|&&found| found == 0).count();
        if self.tier.is_some() {
            return if absent > 0 && self.is_full() { usize::MAX } else { 0 };
        }
        let new = absent.saturating_sub(self.arena.holes());
        let end = self.arena.end() + new;
        let pages = self.arena.cost_of(end)
            + self.index.cost_of(new)
            + self.columns.cost_of(Ends { hot: end, cold: 0 });
        // Several ranks' rows may need a page that no one rank's rows do, so rows that fit the
        // pages at hand still cost something. A server that is over its budget then refuses them.
        pages + new * ROW_OVERHEAD_BYTES
    }

    /// Pushes each id's sum over the batches, in their order, divided by `ranks`. The caller has
    /// reserved the memory, so the budget refuses nothing unless the table drops rows.
    pub fn push_mean(&mut self, table: &Table, lr: Option<f64>, batches: &[Batch<'_>], ranks: u32) {
        assert!(ranks > 0, "a committed step has ranks");
        let overdraft = if table.settings.drop_when_full { 0 } else { usize::MAX };
        self.index.budget().set_overdraft(overdraft);
        match (batches, ranks) {
            (&[batch], 1) => drop(self.write(table, Change::Push(lr), batch)),
            _ => self.push_in_chunks(table, lr, batches, ranks),
        }
        self.index.budget().set_overdraft(0);
    }

    fn push_in_chunks(
        &mut self,
        table: &Table,
        lr: Option<f64>,
        batches: &[Batch<'_>],
        ranks: u32,
    ) {
        let (terms, heads) = link(batches);
        let dim = table.dim;
        let is_tallied = batches.iter().any(|batch| !batch.tallies.is_empty());
        let each = (CHUNK_BYTES / size_of::<f32>()).div_ceil(dim).min(heads.len().max(1));
        let mut ids = Vec::new();
        let mut values = vec![0.0; each * dim];
        let mut tallies = Vec::new();
        for heads in heads.chunks(each) {
            ids.clear();
            ids.extend(heads.iter().map(|&head| terms[head as usize].id));
            let values = &mut values[..heads.len() * dim];
            means(batches, &terms, heads, ranks as f32, values);
            if is_tallied {
                tallies.clear();
                tallies.extend(heads.iter().map(|&head| tally(batches, &terms, head)));
            }
            let batch = Batch { ids: &ids, values, tallies: &tallies, micros: batches[0].micros };
            self.write(table, Change::Push(lr), batch);
        }
    }
}

/// All terms, and the first of each id.
fn link(batches: &[Batch<'_>]) -> (Vec<Term>, Vec<u32>) {
    let count: usize = batches.iter().map(|batch| batch.ids.len()).sum();
    let mut terms = Vec::<Term>::with_capacity(count);
    let mut heads = Vec::with_capacity(count);
    // Each id's last term so far. Its address seeds the hash, so no set of ids is always slow.
    let mut lasts = vec![NONE; (2 * count).next_power_of_two()];
    let seed = mix(lasts.as_ptr().addr() as u64);
    let mask = lasts.len() - 1;
    for (batch, ids) in batches.iter().map(|batch| batch.ids).enumerate() {
        for (at, &id) in ids.iter().enumerate() {
            let mut cell = mix(id as u64 ^ seed) as usize & mask;
            let new = terms.len() as u32;
            loop {
                match terms.get_mut(lasts[cell] as usize) {
                    Some(last) if last.id == id => break last.next = new,
                    Some(_) => cell = (cell + 1) & mask,
                    None => break heads.push(new),
                }
            }
            lasts[cell] = new;
            terms.push(Term { id, batch: batch as u32, at: at as u32, next: NONE });
        }
    }
    (terms, heads)
}

#[multiversion(targets = "simd")]
fn means(batches: &[Batch<'_>], terms: &[Term], heads: &[u32], ranks: f32, out: &mut [f32]) {
    let dim = out.len() / heads.len();
    with_constant_dim!(dim, {
        let values =
            |term: &Term| &batches[term.batch as usize].values[term.at as usize * dim..][..dim];
        for (&head, sums) in heads.iter().zip(out.chunks_exact_mut(dim)) {
            let mut term = &terms[head as usize];
            sums.copy_from_slice(values(term));
            while let Some(next) = terms.get(term.next as usize) {
                sums.iter_mut().zip(values(next)).for_each(|(sum, value)| *sum += value);
                term = next;
            }
        }
    });
    let mut overflowed = false;
    for sum in &mut *out {
        overflowed |= sum.is_infinite();
        *sum /= ranks;
    }
    if overflowed {
        redo_overflows(batches, terms, heads, ranks, out);
    }
}

/// Finite gradients can have a sum that overflows, though their mean does not. This computes those
/// means again in float64.
#[cold]
fn redo_overflows(
    batches: &[Batch<'_>],
    terms: &[Term],
    heads: &[u32],
    ranks: f32,
    out: &mut [f32],
) {
    let dim = out.len() / heads.len();
    for (at, mean) in out.iter_mut().enumerate().filter(|(_, mean)| mean.is_infinite()) {
        let value =
            |term: &Term| batches[term.batch as usize].values[term.at as usize * dim + at % dim];
        let sum: f64 = terms_from(terms, heads[at / dim]).map(value).map(f64::from).sum();
        *mean = saturate((sum / f64::from(ranks)) as f32);
    }
}

/// All terms of one id.
fn terms_from(terms: &[Term], head: u32) -> impl Iterator<Item = &Term> {
    std::iter::successors(terms.get(head as usize), |term| terms.get(term.next as usize))
}

fn tally(batches: &[Batch<'_>], terms: &[Term], head: u32) -> Tally {
    let tallies = terms_from(terms, head).map(|term| {
        batches[term.batch as usize].tallies.get(term.at as usize).unwrap_or(&[1.0, 0.0])
    });
    tallies.fold([0.0; 2], |sum, more| [sum[0] + more[0], sum[1] + more[1]])
}
