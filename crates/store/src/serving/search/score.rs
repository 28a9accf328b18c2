//! What a row is worth to a query: summed in float64 in one fixed order, and then rounded.

use multiversion::multiversion;
use shardwell_wire::messages::Metric;

use super::Queries;

/// It is finite. The cosine with a vector of zeros is 0.
#[multiversion(targets = "simd")]
pub(super) fn score(queries: &Queries, query: usize, row: &[f32]) -> f32 {
    let numbers = queries.get(query);
    let dot = || sum(numbers, row, |left, right| left * right);
    let score = match queries.metric {
        Metric::Dot => dot(),
        Metric::L2 => sum(numbers, row, |left, right| (left - right) * (left - right)),
        Metric::Cosine => match (queries.squares[query] * square(row)).sqrt() {
            0.0 => 0.0,
            lengths => dot() / lengths,
        },
    };
    (score as f32).clamp(f32::MIN, f32::MAX)
}

/// The squared length.
#[inline(always)]
pub(super) fn square(numbers: &[f32]) -> f64 {
    sum(numbers, numbers, |left, right| left * right)
}

#[inline(always)]
fn sum(left: &[f32], right: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let mut sums = [0.0; 8];
    let (left, left_rest) = left.as_chunks::<8>();
    let (right, right_rest) = right.as_chunks::<8>();
    for (left, right) in left.iter().zip(right) {
        for lane in 0..8 {
            sums[lane] += term(left[lane].into(), right[lane].into());
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(&it, &other)| term(it.into(), other.into()));
    sums.into_iter().chain(rest).sum()
}
