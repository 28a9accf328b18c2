//! Finds the few pairs of a query and a row that may be among the nearest.
//!
//! Every metric comes down to `probe · row * gain + offset >= bar`. A query has a probe and a bar,
//! and a row has a gain and an offset. Those allow for the most that float32 sums can be off by, in
//! any order. Where a square overflows or vanishes they are NaN, and then the pair passes.

use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use shardwell_memory::with_constant_dim;
use shardwell_wire::messages::Metric;

use super::Queries;

/// The numbers that are worked on together.
const LANES: usize = 16;
/// The queries that meet each row together, with the widest vectors.
const PANEL: usize = 2 * LANES;
/// Fewer queries than this go one by one, since they would leave most of a panel empty.
const LEAST_IN_PANELS: usize = 4;
/// Rows of about so many numbers stay in the nearest cache while all the queries pass them.
const STRIP_NUMBERS: usize = 4096;
/// Squared lengths between which no sum overflows, and what underflows does not count.
const LEAST_SQUARE: f32 = 1e-30;
const MOST_SQUARE: f32 = 1e37;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Lanes([f32; LANES]);

/// The queries, scaled to length 1 unless the metric is a distance.
pub(super) enum Probes {
    /// One after another.
    Few(Vec<f32>),
    /// For each panel, its queries' first numbers, then their second ones, and so on.
    Panels(Vec<Panel>),
}

pub(super) struct Panel(Vec<[Lanes; PANEL / LANES]>);

impl Probes {
    pub(super) fn new(metric: Metric, dim: usize, numbers: &[f32], squares: &[f64]) -> Self {
        let probe = |at: usize| match squares[at / dim] {
            square if metric == Metric::L2 || square == 0.0 => numbers[at],
            square => (f64::from(numbers[at]) / square.sqrt()) as f32,
        };
        if squares.len() < LEAST_IN_PANELS {
            return Self::Few((0..numbers.len()).map(probe).collect());
        }
        let empty = |_| Panel(vec![[Lanes([0.0; LANES]); _]; dim]);
        let mut panels: Vec<_> = (0..squares.len().div_ceil(PANEL)).map(empty).collect();
        for at in 0..numbers.len() {
            let query = at / dim;
            panels[query / PANEL].0[at % dim][query % PANEL / LANES].0[query % LANES] = probe(at);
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
        let strip = vec![0.0; (STRIP_NUMBERS / queries.dim).max(1).next_multiple_of(8)];
        Self { queries, bars, gains: strip.clone(), offsets: strip.clone(), dots: strip }
    }

    /// Passes every pair that is at least as near as the last that `pass` returned for its query.
    pub(super) fn sift(&mut self, weights: &[f32], pass: &mut Pass<'_>) {
        let rows = self.gains.len();
        for (turn, strip) in weights.chunks(rows * self.queries.dim).enumerate() {
            sift_strip(self, strip, &mut |query, at| pass(query, turn * rows + at));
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

#[multiversion(targets = "simd")]
fn sift_strip(sieve: &mut Sieve<'_>, strip: &[f32], pass: &mut Pass<'_>) {
    const FUSED: bool = target_cfg_f!(any(target_feature = "fma", target_arch = "aarch64"));
    let queries = sieve.queries;
    let dim = queries.dim;
    let rows = strip.len() / dim;
    with_constant_dim!(dim, {
        for (square, row) in sieve.offsets.iter_mut().zip(strip.chunks_exact(dim)) {
            *square = dot::<FUSED>(row, row);
        }
    });
    sieve.weigh(rows);
    match &queries.probes {
        Probes::Few(probes) => {
            let mut dots = std::mem::take(&mut sieve.dots);
            for (query, probe) in probes.chunks(dim).enumerate() {
                with_constant_dim!(dim, {
                    for (out, row) in dots.iter_mut().zip(strip.chunks_exact(dim)) {
                        *out = dot::<FUSED>(&probe[..dim], row);
                    }
                });
                let bar = sieve.bars[query];
                let terms = dots[..rows].iter().zip(&sieve.gains).zip(&sieve.offsets);
                let values = terms.map(|((dot, gain), offset)| dot * gain + offset);
                if values.fold(false, |any, value| any | reaches(value, bar)) {
                    sieve.offer(query, 0, &dots[..rows], pass);
                }
            }
            sieve.dots = dots;
        }
        // As many sums as the registers hold.
        Probes::Panels(panels) if target_cfg_f!(target_feature = "avx512f") => {
            sift_panels::<FUSED, 2, 8>(sieve, panels, strip, pass);
        }
        Probes::Panels(panels) => sift_panels::<FUSED, 1, 4>(sieve, panels, strip, pass),
    }
}

/// Multiplies `VECTORS` vectors of queries by `ROWS` rows at a time.
#[inline(always)]
fn sift_panels<const FUSED: bool, const VECTORS: usize, const ROWS: usize>(
    sieve: &mut Sieve<'_>,
    panels: &[Panel],
    strip: &[f32],
    pass: &mut Pass<'_>,
) {
    let dim = sieve.queries.dim;
    let count = strip.len() / dim;
    for first_query in (0..sieve.queries.len()).step_by(VECTORS * LANES) {
        let panel = &panels[first_query / PANEL].0[..dim];
        let vector = first_query % PANEL / LANES / VECTORS * VECTORS;
        for first in (0..count).step_by(ROWS) {
            // The last row stands in for those beyond it.
            let places: [usize; ROWS] = std::array::from_fn(|row| (first + row).min(count - 1));
            let mut rows = [strip; ROWS];
            (0..ROWS).for_each(|row| rows[row] = &strip[places[row] * dim..][..dim]);
            let mut sums = [[[0.0; LANES]; VECTORS]; ROWS];
            for (column, probes) in panel.iter().enumerate() {
                for row in 0..ROWS {
                    let weights = [rows[row][column]; LANES];
                    for at in 0..VECTORS {
                        add_products::<FUSED>(&mut sums[row][at], &probes[vector + at].0, &weights);
                    }
                }
            }
            let bars = &sieve.bars[first_query..].as_chunks::<LANES>().0[..VECTORS];
            let mut reached = [[0u32; LANES]; VECTORS];
            for row in 0..ROWS {
                let gain = sieve.gains[places[row]];
                let offset = sieve.offsets[places[row]];
                for at in 0..VECTORS {
                    for lane in 0..LANES {
                        let value = multiply_add::<FUSED>(sums[row][at][lane], gain, offset);
                        reached[at][lane] |= u32::from(reaches(value, bars[at][lane]));
                    }
                }
            }
            if reached.as_flattened().iter().fold(0, |any, lane| any | lane) != 0 {
                offer_tile(sieve, first_query, first..count, sums, reached, pass);
            }
        }
    }
}

#[inline(never)]
fn offer_tile<const VECTORS: usize, const ROWS: usize>(
    sieve: &mut Sieve<'_>,
    first_query: usize,
    rows: std::ops::Range<usize>,
    sums: [[[f32; LANES]; VECTORS]; ROWS],
    reached: [[u32; LANES]; VECTORS],
    pass: &mut Pass<'_>,
) {
    for (lane, query) in (first_query..sieve.queries.len()).take(VECTORS * LANES).enumerate() {
        if reached.as_flattened()[lane] != 0 {
            let dots = sums.each_ref().map(|sums| sums.as_flattened()[lane]);
            sieve.offer(query, rows.start, &dots[..rows.len().min(ROWS)], pass);
        }
    }
}

#[inline(always)]
fn multiply_add<const FUSED: bool>(left: f32, right: f32, sum: f32) -> f32 {
    if FUSED { left.mul_add(right, sum) } else { left * right + sum }
}

#[inline(always)]
fn add_products<const FUSED: bool>(
    sums: &mut [f32; LANES],
    left: &[f32; LANES],
    right: &[f32; LANES],
) {
    for lane in 0..LANES {
        sums[lane] = multiply_add::<FUSED>(left[lane], right[lane], sums[lane]);
    }
}

#[inline(always)]
fn dot<const FUSED: bool>(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    let (left, left_rest) = left.as_chunks();
    let (right, right_rest) = right.as_chunks();
    for (left, right) in left.iter().zip(right) {
        add_products::<FUSED>(&mut sums, left, right);
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| sums[lane] += sums[lane + half]);
    }
    let rest = left_rest.iter().zip(right_rest);
    rest.fold(sums[0], |sum, (&left, &right)| multiply_add::<FUSED>(left, right, sum))
}
