//! A search's request, checked and in the form that the kernels use.

use bytemuck::pod_collect_to_vec;
use pulp::Arch;
use shardwell_memory::first_beyond;
use shardwell_model::Error;
use shardwell_model::limits::{MAX_DIM, MAX_SEARCH_K};
use shardwell_wire::messages::{Metric, Search};

use super::score::square;
use super::sieve::Probes;

/// What all the [`TopK`](super::TopK)s of one search share.
pub struct Queries {
    pub(super) dim: usize,
    pub(super) k: usize,
    pub(super) metric: Metric,
    numbers: Vec<f32>,
    /// Each one's squared length.
    pub(super) squares: Vec<f64>,
    pub(super) probes: Probes,
    /// The widest vectors that the processor has.
    pub(super) arch: Arch,
    /// None, one list for all queries, or one for each. They are sorted.
    excluded: Vec<Vec<i64>>,
}

impl Queries {
    /// The most that one request may hold. That bounds its memory, and its time for each row.
    pub fn most(dim: usize, k: usize) -> usize {
        1024.min((1 << 20) / dim).min((1 << 18) / k)
    }

    /// Refuses a `k` that is out of range, and numbers that are not finite.
    pub fn check(table: &str, dim: usize, k: usize, numbers: &[f32]) -> Result<(), Error> {
        if !(1..=MAX_SEARCH_K).contains(&k) {
            return Err(Error::invalid(format!("k must be from 1 to {MAX_SEARCH_K}, not {k}")));
        }
        let Some(at) = first_beyond(numbers, f32::MAX) else { return Ok(()) };
        let what = if numbers[at].is_nan() { "a NaN" } else { "an infinity" };
        Err(Error::invalid(format!("table {table:?}: query {} holds {what}", at / dim)))
    }

    /// From a request and its arrays. The caller must check that `search.part` fits the table.
    pub fn new(search: &Search, payload: &[u8]) -> Result<Self, Error> {
        let malformed = || Error::invalid("the search does not fit its arrays");
        let part = search.part.as_ref().ok_or_else(malformed)?;
        let metric = Metric::try_from(search.metric).map_err(|_| malformed())?;
        let count = part.count as usize;
        let dim = part.dim as usize;
        let k = search.k as usize;
        let lengths = || search.excluded.iter().map(|&length| length as usize * size_of::<i64>());
        let (mut ids, numbers) = payload.split_at_checked(lengths().sum()).ok_or_else(malformed)?;
        if part.state
            || !(1..=MAX_DIM).contains(&part.dim)
            || numbers.len() != count * part.row_bytes()
            || ![0, 1, count].contains(&search.excluded.len())
        {
            return Err(malformed());
        }
        let numbers: Vec<f32> = pod_collect_to_vec(numbers);
        Self::check(&part.table, dim, k, &numbers)?;
        if count > Self::most(dim, k) {
            return Err(Error::invalid(format!("{count} queries are too many for one request")));
        }
        let sorted = |length| {
            let list = ids.split_off(..length).expect("they were summed");
            let mut list: Vec<i64> = pod_collect_to_vec(list);
            list.sort_unstable();
            list
        };
        let excluded = lengths().map(sorted).collect();
        let squares: Vec<f64> = numbers.chunks(dim).map(square).collect();
        let probes = Probes::new(metric, dim, &numbers, &squares);
        Ok(Self { dim, k, metric, numbers, squares, probes, arch: Arch::new(), excluded })
    }

    pub(super) fn len(&self) -> usize {
        self.squares.len()
    }

    pub(super) fn get(&self, query: usize) -> &[f32] {
        &self.numbers[query * self.dim..][..self.dim]
    }

    pub(super) fn excludes(&self, query: usize, id: i64) -> bool {
        let list = self.excluded.get(query).or(self.excluded.first());
        list.is_some_and(|list| list.binary_search(&id).is_ok())
    }
}
