//! Between one row per distinct id and one per id or bag of the batch.

use std::ops::Range;

use multiversion::multiversion;
use shardwell_memory::{Buffer, gather, prefetch_all, prefetch_onward, with_constant_dim};

use super::Distinct;
use super::distinct::PADDING;
use crate::{Error, Result};

const LOOKAHEAD: usize = 48;

/// How a batch's ids fall into bags, and how each bag's rows are combined.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    /// Bag `i` holds the ids from `offsets[i]` to `offsets[i + 1]`.
    pub offsets: &'a [i64],
    /// A factor for each id.
    pub weights: Option<&'a [f32]>,
    /// Whether to divide by the number of ids that are not padding.
    pub mean: bool,
}

impl Bags<'_> {
    /// Checks the bags against a batch of `ids` ids, and gives how many there are.
    pub fn check(&self, ids: usize) -> Result<usize> {
        let within = self.offsets.last().is_some_and(|&end| end <= ids as i64);
        if self.offsets.first() != Some(&0) || !self.offsets.is_sorted() || !within {
            let why = format!("offsets must rise from 0 to at most the number of ids, {ids}");
            return Err(Error::invalid(why));
        }
        match self.weights.map(<[f32]>::len) {
            Some(count) if count != ids => {
                Err(Error::invalid(format!("{count} weights for {ids} ids")))
            }
            _ => Ok(self.offsets.len() - 1),
        }
    }

    /// Each bag's ids, and the factor that they share.
    #[inline(always)]
    fn each(&self, positions: &[u32]) -> impl Iterator<Item = (Range<usize>, f32)> {
        self.offsets.windows(2).map(|ends| {
            let members = ends[0] as usize..ends[1] as usize;
            let count = || positions[members.clone()].iter().filter(|&&at| at != PADDING).count();
            let factor = if self.mean { 1.0 / count().max(1) as f32 } else { 1.0 };
            (members, factor)
        })
    }
}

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

    /// Gives each bag the combination of its rows. The bags must have passed their check.
    pub fn pool(&self, dim: usize, bags: Bags<'_>, rows: &[f32], out: &mut [f32]) {
        self.check_sizes(dim, rows, out, bags.offsets.len() - 1);
        pool(&self.positions, dim, bags, rows, out);
    }

    /// The gradient of [`pool`](Self::pool): from one for each bag to one for each distinct id.
    pub fn unpool(&self, dim: usize, bags: Bags<'_>, gradients: &[f32], sums: &mut [f32]) {
        self.check_sizes(dim, sums, gradients, bags.offsets.len() - 1);
        sums.fill(0.0);
        unpool(&self.positions, dim, bags, gradients, sums);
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
fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    let (sums, last_sums) = sums.as_chunks_mut::<8>();
    let (values, last_values) = values.as_chunks::<8>();
    for (sums, values) in sums.iter_mut().zip(values) {
        *sums = std::array::from_fn(|lane| sums[lane] + factor * values[lane]);
    }
    last_sums.iter_mut().zip(last_values).for_each(|(sum, value)| *sum += factor * value);
}

#[multiversion(targets = "simd")]
fn reduce(positions: &[u32], dim: usize, values: &[f32], sums: &mut [f32]) {
    with_constant_dim!(dim, {
        for (at, values) in values.chunks_exact(dim).enumerate() {
            prefetch_onward(values);
            if let Some(sum) = sums.get_mut(row_of(positions, at, dim, sums)) {
                add_scaled(sum, values, 1.0);
            }
        }
    });
}

#[multiversion(targets = "simd")]
fn pool(positions: &[u32], dim: usize, bags: Bags<'_>, rows: &[f32], out: &mut [f32]) {
    with_constant_dim!(dim, {
        for ((members, factor), out) in bags.each(positions).zip(out.chunks_exact_mut(dim)) {
            out.fill(0.0);
            for at in members {
                if let Some(row) = rows.get(row_of(positions, at, dim, rows)) {
                    add_scaled(
                        out,
                        row,
                        bags.weights.map_or(factor, |weights| factor * weights[at]),
                    );
                }
            }
        }
    });
}

#[multiversion(targets = "simd")]
fn unpool(positions: &[u32], dim: usize, bags: Bags<'_>, gradients: &[f32], sums: &mut [f32]) {
    with_constant_dim!(dim, {
        for ((members, factor), gradient) in bags.each(positions).zip(gradients.chunks_exact(dim)) {
            for at in members {
                if let Some(sum) = sums.get_mut(row_of(positions, at, dim, sums)) {
                    add_scaled(
                        sum,
                        gradient,
                        bags.weights.map_or(factor, |weights| factor * weights[at]),
                    );
                }
            }
        }
    });
}
