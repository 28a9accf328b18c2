//! Between one row per distinct id and one per id of the batch.

use std::ops::Range;

use multiversion::multiversion;
use shardwell_memory::{Buffer, gather, prefetch_all, prefetch_onward, with_constant_dim};

use super::Distinct;
use crate::{Error, Result};

const LOOKAHEAD: usize = 48;

impl Distinct {
    /// Gives each id of the batch its row. Padding gets zeros. All outputs of the call have `total`
    /// numbers together.
    pub fn expand(&self, dim: usize, rows: &[f32], out: &mut [f32], total: usize) {
        self.check_sizes(dim, rows, out, self.positions.len());
        gather(&self.positions, dim, rows, out, total);
    }

    /// Sums the values of each distinct id, in the batch's order.
    pub fn reduce(&self, dim: usize, values: &[f32], sums: &mut [f32]) {
        self.check_sizes(dim, sums, values, self.positions.len());
        sums.fill(0.0);
        reduce(&self.positions, dim, values, sums);
    }

    /// For each distinct id, its occurrences and then the sum of its clicks.
    pub fn tallies(&self, clicks: Option<&[f32]>) -> Result<Buffer<f32>> {
        let mut tallies = Buffer::zeroed(2 * self.ids().len())?;
        let (pairs, _) = tallies.as_chunks_mut::<2>();
        if let Some(clicks) = clicks {
            if clicks.len() != self.positions.len() {
                return Err(Error::invalid(format!(
                    "{} clicks for {} ids",
                    clicks.len(),
                    self.positions.len()
                )));
            }
            if let Some(bad) = clicks.iter().find(|count| !(0.0..=f32::MAX).contains(*count)) {
                return Err(Error::invalid(format!(
                    "clicks must be finite and not negative, not {bad}"
                )));
            }
        }
        for (at, &position) in self.positions.iter().enumerate() {
            if let Some([occurrences, sum]) = pairs.get_mut(position as usize) {
                *occurrences += 1.0;
                *sum += clicks.map_or(0.0, |clicks| clicks[at]);
            }
        }
        Ok(tallies)
    }

    /// Keeps the last values of each distinct id.
    pub(super) fn keep_last(&self, dim: usize, values: &[f32], rows: &mut [f32]) {
        for (&position, values) in self.positions.iter().zip(values.chunks_exact(dim)) {
            rows[position as usize * dim..][..dim].copy_from_slice(values);
        }
    }

    fn check_sizes(&self, dim: usize, distinct: &[f32], batch: &[f32], batch_rows: usize) {
        assert_eq!((distinct.len(), batch.len()), (self.ids().len() * dim, batch_rows * dim));
    }
}

/// The row of the batch's id `at`, as a range that is out of bounds for padding.
#[inline(always)]
fn row_of(positions: &[u32], at: usize, dim: usize, rows: &[f32]) -> Range<usize> {
    if let Some(&ahead) = positions.get(at + LOOKAHEAD) {
        prefetch_all(rows, ahead as usize * dim, dim);
    }
    let start = positions[at] as usize * dim;
    start..start + dim
}

/// Reads all of a vector before it writes any, so the compiler need not prove the two apart.
#[inline(always)]
fn add(sums: &mut [f32], values: &[f32]) {
    let (sums, last_sums) = sums.as_chunks_mut::<8>();
    let (values, last_values) = values.as_chunks::<8>();
    for (sums, values) in sums.iter_mut().zip(values) {
        *sums = std::array::from_fn(|lane| sums[lane] + values[lane]);
    }
    last_sums.iter_mut().zip(last_values).for_each(|(sum, value)| *sum += value);
}

#[multiversion(targets = "simd")]
fn reduce(positions: &[u32], dim: usize, values: &[f32], sums: &mut [f32]) {
    with_constant_dim!(dim, {
        for (at, values) in values.chunks_exact(dim).enumerate() {
            prefetch_onward(values);
            if let Some(sum) = sums.get_mut(row_of(positions, at, dim, sums)) {
                add(sum, values);
            }
        }
    });
}

/// Copies `rows`, in their order, to those rows of `out` whose flags are not 0.
#[multiversion(targets = "simd")]
pub(super) fn place_flagged(flags: &[u8], dim: usize, rows: &[f32], out: &mut [f32]) -> Result<()> {
    // A flag cannot be predicted, so the places are listed first, without a branch.
    let mut places = Buffer::<u32>::dirty(flags.len())?;
    let places = &mut places[..];
    let mut count = 0;
    for (at, &flag) in flags.iter().enumerate() {
        places[count] = at as u32;
        count += usize::from(flag != 0);
    }
    with_constant_dim!(dim, {
        for (&place, row) in places[..count].iter().zip(rows.chunks_exact(dim)) {
            out[place as usize * dim..][..dim].copy_from_slice(row);
        }
    });
    Ok(())
}
