//! Finds the few pairs of a query and a row that may be among the nearest.
//!
//! Every metric comes down to `probe · row * gain + offset >= bar`. A query has a probe and a bar,
//! and a row has a gain and an offset. Those allow for the most that float32 sums can be off by, in
//! any order. Where a square overflows or vanishes they are NaN, and then the pair passes.
//!
//! The vectors are spelled out, since the compiler does not reliably find them in a product of
//! matrices. What takes a `Simd` must be inlined, to be compiled for the processor that it runs on.

use bytemuck::cast_slice;
use pulp::{Simd, WithSimd};
use shardwell_memory::largest_magnitude;
use shardwell_wire::messages::Metric;

use super::Queries;

/// The vectors of queries that meet each row together.
const VECTORS: usize = 2;
/// The queries in those, if they are of the widest kind.
const PANEL: usize = VECTORS * 16;
/// Fewer queries than this go one by one, since they would leave most of a panel empty.
const LEAST_IN_PANELS: usize = 4;
/// Rows of about so many numbers stay in the nearest cache while all the queries pass them.
const STRIP_NUMBERS: usize = 4096;
/// Squared lengths between which no sum overflows, and what underflows does not count.
const LEAST_SQUARE: f32 = 1e-30;
const MOST_SQUARE: f32 = 1e37;

/// One number of each query of a panel.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Column([f32; PANEL]);

/// The queries, scaled to length 1 unless the metric is a distance.
pub(super) enum Probes {
    /// One after another.
    Few(Vec<f32>),
    /// For each panel, its queries' first numbers, then their second ones, and so on.
    Panels(Vec<Column>),
}

impl Probes {
    pub(super) fn new(metric: Metric, dim: usize, numbers: &[f32], squares: &[f64]) -> Self {
        let probe = |at: usize| match squares[at / dim] {
            square if metric == Metric::L2 || square == 0.0 => numbers[at],
            square => (f64::from(numbers[at]) / square.sqrt()) as f32,
        };
        if squares.len() < LEAST_IN_PANELS {
            return Self::Few((0..numbers.len()).map(probe).collect());
        }
        let mut panels = vec![Column([0.0; PANEL]); squares.len().div_ceil(PANEL) * dim];
        for at in 0..numbers.len() {
            let query = at / dim;
            panels[query / PANEL * dim + at % dim].0[query % PANEL] = probe(at);
        }
        Self::Panels(panels)
    }
}

/// Hears of a query and the position of a row. Once the query has all its rows, and whenever they
/// change, it returns the nearness of the farthest.
type Pass<'a> = dyn FnMut(usize, usize) -> Option<f32> + 'a;

pub(super) struct Sieve<'a> {
    queries: &'a Queries,
    /// By query, in whole panels.
    bars: Vec<f32>,
    /// By row of a strip.
    gains: Vec<f32>,
    offsets: Vec<f32>,
    dots: Vec<f32>,
}

impl<'a> Sieve<'a> {
    pub(super) fn new(queries: &'a Queries) -> Self {
        let mut bars = vec![f32::NEG_INFINITY; queries.len()];
        bars.resize(queries.len().next_multiple_of(PANEL), f32::INFINITY);
        let strip = vec![0.0; (STRIP_NUMBERS / queries.dim).clamp(1, 128).next_multiple_of(8)];
        Self { queries, bars, gains: strip.clone(), offsets: strip.clone(), dots: strip }
    }

    /// Passes every pair that is at least as near as the last that `pass` returned for its query.
    pub(super) fn sift(&mut self, weights: &[f32], pass: &mut Pass<'_>) {
        let rows = self.gains.len();
        for (turn, strip) in weights.chunks(rows * self.queries.dim).enumerate() {
            let pass = &mut |query, at| pass(query, turn * rows + at);
            self.queries.arch.dispatch(Sifting { sieve: self, strip, pass });
        }
    }

    /// Twice the most by which a sum of products can be off, as a part of its vectors' lengths.
    #[inline(always)]
    fn tolerance(&self) -> f32 {
        (self.queries.dim + 16) as f32 * f32::EPSILON
    }

    /// Turns the squared lengths in `offsets` into gains and offsets.
    #[inline(always)]
    fn weigh(&mut self, rows: usize) {
        let tolerance = self.tolerance();
        let pairs = self.gains.iter_mut().zip(&mut self.offsets[..rows]);
        let sound = |square: f32| if square < MOST_SQUARE { square } else { f32::NAN };
        match self.queries.metric {
            Metric::Dot => pairs.for_each(|(gain, offset)| {
                *gain = 1.0;
                *offset = tolerance * (sound(*offset) + LEAST_SQUARE).sqrt();
            }),
            Metric::Cosine => pairs.for_each(|(gain, offset)| {
                *gain = if *offset > LEAST_SQUARE { 1.0 / sound(*offset).sqrt() } else { f32::NAN };
                *offset = 2.0 * tolerance;
            }),
            Metric::L2 => pairs.for_each(|(gain, offset)| {
                *gain = 1.0;
                *offset = LEAST_SQUARE - sound(*offset) * (0.5 - tolerance);
            }),
        }
    }

    /// Passes those rows from `first` on whose products with one query's probe reach its bar.
    #[inline(never)]
    fn offer(&mut self, query: usize, first: usize, dots: &[f32], pass: &mut Pass<'_>) {
        for (at, dot) in (first..).zip(dots) {
            if reaches(dot * self.gains[at] + self.offsets[at], self.bars[query])
                && let Some(nearness) = pass(query, at)
            {
                self.bars[query] = self.bar(query, nearness);
            }
        }
    }

    fn bar(&self, query: usize, nearness: f32) -> f32 {
        // A score that is a little less may be rounded up to a tie.
        let nearness = f64::from(nearness.next_down());
        let square = self.queries.squares[query];
        let bar = match self.queries.metric {
            Metric::Dot => nearness / square.sqrt(),
            Metric::Cosine => nearness,
            Metric::L2 if square >= MOST_SQUARE.into() => f64::NAN,
            Metric::L2 => square * f64::from(0.5 - self.tolerance()) + nearness / 2.0,
        };
        (bar as f32).next_down()
    }
}

/// A NaN reaches any bar.
#[inline(always)]
#[allow(clippy::neg_cmp_op_on_partial_ord, reason = "`>=` is false for a NaN")]
fn reaches(value: f32, bar: f32) -> bool {
    !(value < bar)
}

struct Sifting<'a, 'queries> {
    sieve: &'a mut Sieve<'queries>,
    strip: &'a [f32],
    pass: &'a mut Pass<'a>,
}

impl WithSimd for Sifting<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { sieve, strip, pass } = self;
        let queries = sieve.queries;
        let dim = queries.dim;
        if queries.metric == Metric::Dot {
            // Here a length only bounds the rounding, so one that no row exceeds will do.
            sieve.offsets.fill(dim as f32 * largest_magnitude(strip).powi(2));
        } else {
            for (square, row) in sieve.offsets.iter_mut().zip(strip.chunks_exact(dim)) {
                *square = dot(simd, row, row);
            }
        }
        sieve.weigh(strip.len() / dim);
        match &queries.probes {
            Probes::Few(probes) => sift_few(simd, sieve, probes, strip, pass),
            // As many sums as the registers hold.
            Probes::Panels(panels) if S::REGISTER_COUNT >= 32 => {
                sift_panels::<S, 8>(simd, sieve, panels, strip, pass);
            }
            Probes::Panels(panels) => sift_panels::<S, 4>(simd, sieve, panels, strip, pass),
        }
    }
}

#[inline(always)]
fn sift_few<S: Simd>(
    simd: S,
    sieve: &mut Sieve<'_>,
    probes: &[f32],
    strip: &[f32],
    pass: &mut Pass<'_>,
) {
    let dim = sieve.queries.dim;
    let mut room = std::mem::take(&mut sieve.dots);
    let dots = &mut room[..strip.len() / dim];
    for (query, probe) in probes.chunks(dim).enumerate() {
        for (out, row) in dots.iter_mut().zip(strip.chunks_exact(dim)) {
            *out = dot(simd, probe, row);
        }
        let bar = sieve.bars[query];
        let terms = dots.iter().zip(&sieve.gains).zip(&sieve.offsets);
        let values = terms.map(|((dot, gain), offset)| dot * gain + offset);
        if values.fold(false, |any, value| any | reaches(value, bar)) {
            sieve.offer(query, 0, dots, pass);
        }
    }
    sieve.dots = room;
}

/// Multiplies `VECTORS` vectors of queries by `ROWS` rows at a time.
#[inline(always)]
fn sift_panels<S: Simd, const ROWS: usize>(
    simd: S,
    sieve: &mut Sieve<'_>,
    panels: &[Column],
    strip: &[f32],
    pass: &mut Pass<'_>,
) {
    let dim = sieve.queries.dim;
    let count = strip.len() / dim;
    let [zeros, ones] = [simd.splat_f32s(0.0), simd.splat_f32s(1.0)];
    for first_query in (0..sieve.queries.len()).step_by(VECTORS * S::F32_LANES) {
        let panel = &panels[first_query / PANEL * dim..][..dim];
        let vector = first_query % PANEL / S::F32_LANES;
        for first in (0..count).step_by(ROWS) {
            // The last row stands in for those beyond it.
            let places: [usize; ROWS] = std::array::from_fn(|row| (first + row).min(count - 1));
            let mut rows = [strip; ROWS];
            (0..ROWS).for_each(|row| rows[row] = &strip[places[row] * dim..][..dim]);
            let mut sums = [[zeros; VECTORS]; ROWS];
            for (column, probes) in panel.iter().enumerate() {
                let probes = &S::as_simd_f32s(&probes.0).0[vector..][..VECTORS];
                for row in 0..ROWS {
                    let weights = simd.splat_f32s(rows[row][column]);
                    for at in 0..VECTORS {
                        sums[row][at] = simd.mul_add_e_f32s(probes[at], weights, sums[row][at]);
                    }
                }
            }
            let bars = &S::as_simd_f32s(&sieve.bars[first_query..]).0[..VECTORS];
            let mut reached = [zeros; VECTORS];
            for row in 0..ROWS {
                let gain = simd.splat_f32s(sieve.gains[places[row]]);
                let offset = simd.splat_f32s(sieve.offsets[places[row]]);
                for at in 0..VECTORS {
                    let values = simd.mul_add_e_f32s(sums[row][at], gain, offset);
                    let are_below = simd.less_than_f32s(values, bars[at]);
                    reached[at] = simd.select_f32s(are_below, reached[at], ones);
                }
            }
            if simd.reduce_sum_f32s(simd.add_f32s(reached[0], reached[1])) > 0.0 {
                offer_tile::<S, ROWS>(sieve, first_query, first..count, sums, reached, pass);
            }
        }
    }
}

#[inline(never)]
fn offer_tile<S: Simd, const ROWS: usize>(
    sieve: &mut Sieve<'_>,
    first_query: usize,
    rows: std::ops::Range<usize>,
    sums: [[S::f32s; VECTORS]; ROWS],
    reached: [S::f32s; VECTORS],
    pass: &mut Pass<'_>,
) {
    let reached: &[f32] = cast_slice(&reached);
    for (lane, query) in (first_query..sieve.queries.len()).take(reached.len()).enumerate() {
        if reached[lane] > 0.0 {
            let dots: [f32; ROWS] = sums.each_ref().map(|sums| cast_slice(sums)[lane]);
            sieve.offer(query, rows.start, &dots[..rows.len().min(ROWS)], pass);
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = S::as_simd_f32s(left);
    let (right, right_rest) = S::as_simd_f32s(right);
    let mut sums = simd.splat_f32s(0.0);
    for (&left, &right) in left.iter().zip(right) {
        sums = simd.mul_add_e_f32s(left, right, sums);
    }
    let rest = left_rest.iter().zip(right_rest);
    rest.fold(simd.reduce_sum_f32s(sums), |sum, (left, right)| sum + left * right)
}
