//! The outputs of lookups whose rows have come, and what their gradients need.

use std::ops::Range;
use std::sync::Arc;

use shardwell_memory::{Buffer, largest_magnitude};

use super::pooling::{Pooling, pool, unpool, unpool_stretch};
use super::{Bags, Gradient, Strided};
use crate::table::{Distinct, PADDING};
use crate::{Cluster, Error, Result};

/// The outputs of a block of examples stay in one core's cache while each lookup adds its columns.
const BLOCK_BYTES: usize = 256 << 10;
const LEAST_BLOCK_BAGS: usize = 64;

/// One lookup: its ids, and how their rows are combined.
pub struct Lookup {
    distinct: Arc<Distinct>,
    bags: Bags,
    dim: usize,
    has_padding: bool,
}

impl Lookup {
    /// Without bags, each id has an output of its own.
    pub fn new(distinct: Arc<Distinct>, dim: usize, bags: Option<Bags>) -> Result<Self> {
        let ids = distinct.positions().len();
        let bags = bags.unwrap_or(Bags::even(ids, 1));
        if bags.ids() != ids {
            return Err(Error::invalid(format!("the bags hold {} ids, not {ids}", bags.ids())));
        }
        let has_padding = bags.is_mean && distinct.positions().contains(&PADDING);
        Ok(Self { distinct, bags, dim, has_padding })
    }

    /// The rows of its output.
    pub fn outputs(&self) -> usize {
        self.bags.count
    }

    /// The numbers in each.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Gives `row` to the outputs of padding, which have zeros. It is for a lookup without bags.
    pub fn fill_padding(&self, row: &[f32], out: &mut [f32]) {
        let outputs = self.distinct.positions().iter().zip(out.chunks_exact_mut(self.dim));
        outputs.filter(|(at, _)| **at == PADDING).for_each(|(_, out)| out.copy_from_slice(row));
    }

    fn pooling(&self) -> Pooling<'_> {
        let Self { distinct, bags, dim, has_padding } = self;
        Pooling { positions: distinct.positions(), bags, dim: *dim, has_padding: *has_padding }
    }

    fn pool(&self, bags: Range<usize>, rows: &[f32], out: Strided<&mut [f32]>) {
        assert_eq!(rows.len(), self.distinct.ids().len() * self.dim, "a row for each distinct id");
        pool(self.pooling(), bags, rows, out);
    }

    /// About how long pooling takes, either way.
    fn nanos(&self) -> usize {
        self.bags.ids() * (2 + self.dim / 4)
    }

    fn bags_in_block(&self, width: usize) -> usize {
        (BLOCK_BYTES / size_of::<f32>() / width).max(LEAST_BLOCK_BAGS)
    }
}

impl Cluster {
    /// Each lookup's output, from the rows of its distinct ids.
    pub(crate) fn pool_each(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Vec<Buffer<f32>>> {
        let outs = lookups.iter().map(|(lookup, _)| Buffer::dirty(lookup.outputs() * lookup.dim));
        let mut outs = outs.collect::<Result<Vec<_>, _>>()?;
        let mut blocks = Vec::new();
        for (&(lookup, rows), out) in lookups.iter().zip(&mut outs) {
            let each = lookup.bags_in_block(lookup.dim);
            let outs = out.chunks_mut(each * lookup.dim).zip((0..).step_by(each));
            blocks.extend(outs.map(|(out, first)| (lookup, rows, first, out)));
        }
        let nanos = lookups.iter().map(|(lookup, _)| lookup.nanos()).sum();
        self.shared().cores.map(blocks, nanos, |(lookup, rows, first, numbers)| {
            let bags = first..first + numbers.len() / lookup.dim;
            lookup.pool(bags, rows, Strided { numbers, stride: lookup.dim });
        });
        Ok(outs)
    }

    /// One output with a row for each example, in which each lookup has its columns.
    pub(crate) fn pool_side_by_side(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Buffer<f32>> {
        let Some((first, _)) = lookups.first() else { return Ok(Buffer::default()) };
        assert!(lookups.iter().all(|(lookup, _)| lookup.outputs() == first.outputs()));
        let stride = lookups.iter().map(|(lookup, _)| lookup.dim).sum();
        let mut out = Buffer::dirty(first.outputs().saturating_mul(stride))?;
        let ids: usize = lookups.iter().map(|(lookup, _)| lookup.bags.ids()).sum();
        // Large bags read far more than they write, and gain by keeping to one table for longer.
        let bag_size = (ids / (first.outputs() * lookups.len()).max(1)).clamp(1, 8);
        let each = (first.bags_in_block(stride) * bag_size).min(first.outputs().div_ceil(4).max(1));
        let blocks = out.chunks_mut(each * stride).zip((0..).step_by(each)).collect();
        let nanos = lookups.iter().map(|(lookup, _)| lookup.nanos()).sum();
        self.shared().cores.map(blocks, nanos, |(out, start)| {
            let bags = start..start + out.len() / stride;
            let mut column = 0;
            for (lookup, rows) in lookups {
                lookup.pool(bags.clone(), rows, Strided { numbers: &mut out[column..], stride });
                column += lookup.dim;
            }
        });
        Ok(out)
    }

    /// From the gradient of each lookup's output to that of its distinct rows.
    pub(crate) fn unpool_each(
        &self,
        lookups: Vec<(&Lookup, Strided<&[f32]>)>,
    ) -> Result<Vec<Gradient>> {
        let cores = &self.shared().cores;
        let nanos = lookups.iter().map(|(lookup, _)| lookup.nanos()).sum();
        let share = nanos / cores.threads_for(nanos);
        let gradient = |(lookup, _): &(&Lookup, _)| {
            let sums = Buffer::dirty(lookup.distinct.ids().len() * lookup.dim)?;
            Ok(Gradient { distinct: lookup.distinct.clone(), sums, tallies: None, is_finite: true })
        };
        let mut gradients = lookups.iter().map(gradient).collect::<Result<Vec<_>>>()?;
        let mut stretches = Vec::new();
        for (at, ((lookup, _), gradient)) in lookups.iter().zip(&mut gradients).enumerate() {
            let count =
                if lookup.bags.are_single() { lookup.nanos().div_ceil(share + 1) } else { 1 };
            let each = lookup.distinct.ids().len().div_ceil(count.max(1)).max(1);
            let sums = gradient.sums.chunks_mut(each * lookup.dim).zip((0..).step_by(each));
            stretches.extend(sums.map(|(sums, first)| (at, (count > 1).then_some(first), sums)));
        }
        let checks = cores.map(stretches, nanos, |(at, first, sums)| {
            let (lookup, of_outputs) = lookups[at];
            match first {
                Some(first) => unpool_stretch(lookup.pooling(), of_outputs, first, sums),
                None => unpool(lookup.pooling(), of_outputs, sums),
            }
            // The push would check this, when the sums are no longer in the cache.
            (at, largest_magnitude(sums).is_finite())
        });
        checks.into_iter().for_each(|(at, is_finite)| gradients[at].is_finite &= is_finite);
        Ok(gradients)
    }
}
