//! From one row for each distinct id to one for each bag, and back for the gradient.

use std::ops::Range;

use multiversion::multiversion;
use shardwell_memory::{prefetch_all, with_constant_dim};

use super::Bags;
use crate::table::PADDING;

/// How many ids ahead to prefetch rows.
const LOOKAHEAD: usize = 32;
/// How many bags ahead to prefetch outputs and their gradients.
const BAGS_AHEAD: usize = 16;

/// Rows that begin `stride` numbers apart, as a tensor's columns do.
#[derive(Clone, Copy, Debug)]
pub struct Strided<T> {
    /// From the first row's first number on.
    pub numbers: T,
    /// From one row to the next.
    pub stride: usize,
}

/// One lookup's ids, as positions among its distinct rows.
#[derive(Clone, Copy)]
pub(super) struct Pooling<'a> {
    pub(super) positions: &'a [u32],
    pub(super) bags: &'a Bags,
    pub(super) dim: usize,
    pub(super) has_padding: bool,
}

impl Pooling<'_> {
    /// A bag's ids, and the factor that they share.
    #[inline(always)]
    fn bag(&self, bag: usize) -> (Range<usize>, f32) {
        let members = self.bags.start(bag)..self.bags.start(bag + 1);
        let count = match (self.bags.is_mean, self.has_padding) {
            (false, _) => return (members, 1.0),
            (true, false) => members.len(),
            (true, true) => {
                self.positions[members.clone()].iter().filter(|&&at| at != PADDING).count()
            }
        };
        (members, 1.0 / count.max(1) as f32)
    }

    /// Where the row of the id `at` begins, which is out of bounds for padding.
    #[inline(always)]
    fn start(&self, at: usize, dim: usize, rows: &[f32], column: usize, width: usize) -> usize {
        if let Some(&ahead) = self.positions.get(at + LOOKAHEAD) {
            prefetch_all(rows, ahead as usize * dim + column, width);
        }
        self.positions[at] as usize * dim + column
    }

    #[inline(always)]
    fn factor(&self, at: usize, shared: f32) -> f32 {
        self.bags.weights.as_ref().map_or(shared, |weights| shared * weights[at])
    }
}

/// Runs `$body` on a row's columns in blocks of constant width, each of which fits in registers.
macro_rules! for_each_block {
    ($dim:expr, |$column:ident, $width:ident| $body:expr) => {
        let mut $column = 0;
        for_each_block!($dim, $column, $width, $body, 64 32 16 8 4 2 1);
    };
    ($dim:expr, $column:ident, $width:ident, $body:expr, $($widths:literal)*) => {
        $(while $dim - $column >= $widths {
            const $width: usize = $widths;
            $body;
            $column += $widths;
        })*
    };
}

/// Writes the outputs of some of the bags, the first of them at the start of `out`.
#[multiversion(targets = "simd")]
pub(super) fn pool(
    pooling: Pooling<'_>,
    bags: Range<usize>,
    rows: &[f32],
    out: Strided<&mut [f32]>,
) {
    let Strided { numbers: out, stride } = out;
    let dim = pooling.dim;
    if pooling.bags.are_single() {
        return with_constant_dim!(dim, {
            for (turn, at) in bags.enumerate() {
                prefetch_all(out, (turn + BAGS_AHEAD) * stride, dim);
                let start = pooling.start(at, dim, rows, 0, dim);
                let out = &mut out[turn * stride..][..dim];
                match rows.get(start..start + dim) {
                    Some(row) => out.copy_from_slice(row),
                    None => out.fill(0.0),
                }
            }
        });
    }
    for_each_block!(dim, |column, WIDTH| {
        for (turn, bag) in bags.clone().enumerate() {
            let (members, shared) = pooling.bag(bag);
            let mut sum = [0.0; WIDTH];
            for at in members {
                let start = pooling.start(at, dim, rows, column, WIDTH);
                if let Some(row) = rows.get(start..).and_then(<[f32]>::first_chunk::<WIDTH>) {
                    let factor = pooling.factor(at, shared);
                    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
                }
            }
            out[turn * stride + column..][..WIDTH].copy_from_slice(&sum);
        }
    });
}

/// The gradient of [`pool`]. Each distinct id's terms are added in the batch's order.
#[multiversion(targets = "simd")]
pub(super) fn unpool(pooling: Pooling<'_>, gradients: Strided<&[f32]>, sums: &mut [f32]) {
    let Strided { numbers: gradients, stride } = gradients;
    let dim = pooling.dim;
    sums.fill(0.0);
    for_each_block!(dim, |column, WIDTH| {
        for bag in 0..pooling.bags.count {
            prefetch_all(gradients, (bag + BAGS_AHEAD) * stride + column, WIDTH);
            let gradient: [f32; WIDTH] =
                *gradients[bag * stride + column..].first_chunk().expect("each bag has one");
            let (members, shared) = pooling.bag(bag);
            for at in members {
                let start = pooling.start(at, dim, sums, column, WIDTH);
                if let Some(sum) = sums.get_mut(start..).and_then(<[f32]>::first_chunk_mut::<WIDTH>)
                {
                    let factor = pooling.factor(at, shared);
                    sum.iter_mut().zip(gradient).for_each(|(sum, value)| *sum += factor * value);
                }
            }
        }
    });
}

/// The same for a stretch of the distinct ids from `first` on, if each bag is a single id. Threads
/// can so share one table, and still add each id's terms in the batch's order.
#[multiversion(targets = "simd")]
pub(super) fn unpool_stretch(
    pooling: Pooling<'_>,
    gradients: Strided<&[f32]>,
    first: usize,
    sums: &mut [f32],
) {
    const BLOCK: usize = 1024;
    let Strided { numbers: gradients, stride } = gradients;
    let dim = pooling.dim;
    let count = sums.len() / dim;
    sums.fill(0.0);
    let mut terms = [(0, 0); BLOCK];
    for (start, positions) in (0..).step_by(BLOCK).zip(pooling.positions.chunks(BLOCK)) {
        // Whose an id is cannot be predicted, so this stretch's are listed first, without a branch.
        let mut listed = 0;
        for (at, &position) in (start..).zip(positions) {
            let own = (position as usize).wrapping_sub(first);
            terms[listed] = (at, own);
            listed += usize::from(own < count);
        }
        let terms = &terms[..listed];
        for_each_block!(dim, |column, WIDTH| {
            for (turn, &(at, own)) in terms.iter().enumerate() {
                if let Some(&(at, own)) = terms.get(turn + BAGS_AHEAD) {
                    prefetch_all(gradients, at * stride + column, WIDTH);
                    prefetch_all(sums, own * dim + column, WIDTH);
                }
                let gradient: [f32; WIDTH] =
                    *gradients[at * stride + column..].first_chunk().expect("each id has one");
                let sum = &mut sums[own * dim + column..][..WIDTH];
                sum.iter_mut().zip(gradient).for_each(|(sum, value)| *sum += value);
            }
        });
    }
}
