//! The exact nearest rows to some queries, from blocks of rows that may come from anywhere.
//!
//! `sieve` drops nearly all pairs of a query and a row with fast float32 arithmetic, and allows for
//! its own rounding. Only `score` says what a pair is worth. So an answer depends neither on the
//! processor, nor on the other queries, nor on how the rows were divided.

mod queries;
mod score;
mod sieve;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use bytemuck::cast_slice_mut;
use shardwell_memory::{Buffer, OutOfMemory};
use shardwell_wire::messages::Metric;

pub use self::queries::Queries;
use self::sieve::Sieve;

/// A row and its score. The nearer of two is the lesser, and of equally near ones the smaller id.
#[derive(Clone, Copy, Debug)]
pub struct Hit {
    pub id: i64,
    /// The score, or its negative if a smaller one is nearer.
    nearness: f32,
}

impl Hit {
    pub fn new(metric: Metric, id: i64, score: f32) -> Self {
        Self { id, nearness: oriented(metric, score) }
    }

    pub fn score(self, metric: Metric) -> f32 {
        oriented(metric, self.nearness)
    }
}

/// It never gives -0, which would be ordered apart from 0.
fn oriented(metric: Metric, number: f32) -> f32 {
    if metric == Metric::L2 { 0.0 - number } else { 0.0 + number }
}

impl Ord for Hit {
    fn cmp(&self, other: &Self) -> Ordering {
        other.nearness.total_cmp(&self.nearness).then(self.id.cmp(&other.id))
    }
}

impl PartialOrd for Hit {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Hit {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Hit {}

/// For each query, the `k` nearest of the rows that it has been fed.
pub struct TopK<'a> {
    queries: &'a Queries,
    /// The farthest is on top.
    hits: Vec<BinaryHeap<Hit>>,
    sieve: Sieve<'a>,
}

impl<'a> TopK<'a> {
    pub fn new(queries: &'a Queries) -> Self {
        Self { queries, hits: vec![BinaryHeap::new(); queries.len()], sieve: Sieve::new(queries) }
    }

    /// Takes any number of rows, one after another in `weights`. No id may come twice in a search.
    pub fn feed(&mut self, ids: &[i64], weights: &[f32]) {
        let Self { queries, hits, sieve } = self;
        let dim = queries.dim;
        assert_eq!(weights.len(), ids.len() * dim);
        sieve.sift(weights, &mut |query, at| {
            let score = score::score(queries, query, &weights[at * dim..][..dim]);
            let hit = Hit::new(queries.metric, ids[at], score);
            let hits = &mut hits[query];
            if !is_wanted(hits, queries.k, hit) || queries.excludes(query, hit.id) {
                return None;
            }
            keep(hits, queries.k, hit);
            hits.peek().filter(|_| hits.len() == queries.k).map(|farthest| farthest.nearness)
        });
    }

    /// Takes what another has found for the same queries, among other rows.
    pub fn merge(&mut self, other: Self) {
        for (hits, more) in self.hits.iter_mut().zip(other.hits) {
            for hit in more {
                if is_wanted(hits, self.queries.k, hit) {
                    keep(hits, self.queries.k, hit);
                }
            }
        }
    }

    /// The `counts` and the arrays of a `Nearest`.
    pub fn into_reply(self) -> Result<(Vec<u32>, Buffer<u8>), OutOfMemory> {
        let counts = self.hits.iter().map(|hits| hits.len() as u32).collect();
        let total: usize = self.hits.iter().map(BinaryHeap::len).sum();
        let mut arrays = Buffer::dirty(total * (size_of::<i64>() + size_of::<f32>()))?;
        if total > 0 {
            let (ids, scores) = arrays.split_at_mut(total * size_of::<i64>());
            let places = cast_slice_mut(ids).iter_mut().zip(cast_slice_mut(scores));
            let hits = self.hits.into_iter().flat_map(BinaryHeap::into_sorted_vec);
            for ((id, score), hit) in places.zip(hits) {
                *id = hit.id;
                *score = hit.score(self.queries.metric);
            }
        }
        Ok((counts, arrays))
    }
}

fn is_wanted(hits: &BinaryHeap<Hit>, k: usize, hit: Hit) -> bool {
    hits.len() < k || hits.peek().is_some_and(|farthest| hit < *farthest)
}

fn keep(hits: &mut BinaryHeap<Hit>, k: usize, hit: Hit) {
    if hits.len() < k {
        hits.push(hit);
    } else if let Some(mut farthest) = hits.peek_mut() {
        *farthest = hit;
    }
}
