//! A search: each server finds the nearest of its own rows, and the nearest of those remain.

use bytemuck::cast_slice;
use shardwell_model::SlotSet;
use shardwell_model::limits::MAX_EXCLUDED;
use shardwell_store::serving::{Hit, Queries};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{self, Search, Unsearched, request};

use crate::routing::{Request, Split, Topology};
use crate::transport::{Call, Purpose, Response};
use crate::{Error, Result, SparseTable, memory};

/// How near a row is to a query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// Their dot product. The greatest comes first.
    #[default]
    Dot,
    /// Their cosine, or 0 if either is all zeros. The greatest comes first.
    Cosine,
    /// Their squared distance. The least comes first.
    L2,
}

/// The ids that a search leaves out.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Exclude<'a> {
    /// None.
    #[default]
    Nothing,
    /// The same for all queries.
    ForAll(&'a [i64]),
    /// A list for each query.
    ForEach(&'a [&'a [i64]]),
}

/// What a search has found for one query, nearest first.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Nearest {
    /// There are `k`, unless the table has too few rows.
    pub ids: Vec<i64>,
    /// One for each id.
    pub scores: Vec<f32>,
}

impl SparseTable {
    /// The exact `k` nearest rows to each query of `dim` numbers. Ties go to the smaller id.
    pub fn search(
        &self,
        queries: &[f32],
        k: usize,
        metric: Metric,
        exclude: Exclude<'_>,
    ) -> Result<Vec<Nearest>> {
        let dim = self.dim();
        let count = queries.len() / dim;
        self.check_search(queries, k, exclude)?;
        let metric = match metric {
            Metric::Dot => messages::Metric::Dot,
            Metric::Cosine => messages::Metric::Cosine,
            Metric::L2 => messages::Metric::L2,
        };
        let mut found = memory::with_capacity(count)?;
        let deadline = self.cluster().begin()?;
        while found.len() < count {
            let first = found.len();
            let most = Queries::most(dim, k).min(count - first);
            let (taken, excluded) = match exclude {
                Exclude::Nothing => (most, Vec::new()),
                Exclude::ForAll(ids) => (most, vec![ids]),
                Exclude::ForEach(lists) => {
                    let mut total = 0;
                    let fits = |list: &&[i64]| {
                        total += list.len();
                        total <= MAX_EXCLUDED
                    };
                    let lists = lists[first..][..most].iter().copied();
                    let lists: Vec<_> = lists.take_while(fits).collect();
                    (lists.len(), lists)
                }
            };
            let mut batch = Batch {
                table: self,
                queries: &queries[first * dim..][..taken * dim],
                k,
                metric,
                excluded,
                left: vec![(SlotSet::all(), 0)],
                hits: vec![Vec::new(); taken],
            };
            self.cluster().client().scatter(&mut batch, Purpose::Read, &deadline)?;
            for hits in batch.hits {
                found.push(Nearest {
                    ids: memory::collect(hits.iter().map(|hit| hit.id))?,
                    scores: memory::collect(hits.iter().map(|hit| hit.score(metric)))?,
                });
            }
        }
        Ok(found)
    }

    fn check_search(&self, queries: &[f32], k: usize, exclude: Exclude<'_>) -> Result<()> {
        let name = self.name();
        let dim = self.dim();
        let count = queries.len() / dim;
        if count * dim != queries.len() {
            let numbers = queries.len();
            let why = format!("table {name:?} has dim {dim}, so {numbers} numbers are no queries");
            return Err(Error::invalid(why));
        }
        Queries::check(name, dim, k, queries)?;
        let longest = match exclude {
            Exclude::Nothing => 0,
            Exclude::ForAll(ids) => ids.len(),
            Exclude::ForEach(lists) if lists.len() != count => {
                let lists = lists.len();
                let why = format!("exclude has {lists} lists of ids for {count} queries");
                return Err(Error::invalid(why));
            }
            Exclude::ForEach(lists) => lists.iter().map(|list| list.len()).max().unwrap_or(0),
        };
        if longest > MAX_EXCLUDED {
            let why = format!("a query can exclude {MAX_EXCLUDED} ids, not {longest}");
            return Err(Error::invalid(why));
        }
        Ok(())
    }
}

/// The queries that travel together.
struct Batch<'a> {
    table: &'a SparseTable,
    queries: &'a [f32],
    k: usize,
    metric: messages::Metric,
    excluded: Vec<&'a [i64]>,
    /// Slots that are not done, with the position that their search has reached.
    left: Vec<(SlotSet, u64)>,
    /// For each query, nearest first.
    hits: Vec<Vec<Hit>>,
}

impl Split for Batch<'_> {
    type Tag = SlotSet;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, SlotSet>>> {
        let all = self.left.iter().fold(SlotSet::default(), |all, (slots, _)| all.union(slots));
        let request = |(server, theirs): (usize, SlotSet)| {
            let left = self.left.iter().filter(|(slots, _)| slots.meets(&theirs));
            let stretch = |&(slots, position): &(SlotSet, u64)| Unsearched {
                slots: slots.intersection(&theirs).to_bytes(),
                position,
            };
            let search = Search {
                part: Some(self.table.metadata().part(self.hits.len())),
                k: self.k as u32,
                metric: self.metric.into(),
                excluded: self.excluded.iter().map(|list| list.len() as u32).collect(),
                stretches: left.map(stretch).collect(),
            };
            let lists = self.excluded.iter().filter(|list| !list.is_empty());
            let arrays = lists.map(|list| cast_slice(list)).chain([cast_slice(self.queries)]);
            let call = Call::new(request::Call::Search(search)).with_arrays(arrays);
            Request { server, tag: theirs, call }
        };
        Ok(topology.split(all).map(request).collect())
    }

    fn accept(&mut self, _: &Topology, _: usize, asked: SlotSet, response: Response) -> Result<()> {
        let malformed = || Error::unexpected("the nearest rows");
        let Answer::Nearest(nearest) = response.answer else { return Err(malformed()) };
        let total: usize = nearest.counts.iter().map(|&count| count as usize).sum();
        if nearest.counts.len() != self.hits.len() || response.arrays.len() != 12 * total {
            return Err(malformed());
        }
        let (ids, scores) = response.arrays.split_at(8 * total);
        let hit = |(&id, &score)| {
            Hit::new(self.metric, i64::from_le_bytes(id), f32::from_le_bytes(score))
        };
        let mut more = ids.as_chunks().0.iter().zip(scores.as_chunks().0).map(hit);
        for (hits, count) in self.hits.iter_mut().zip(nearest.counts) {
            hits.extend(more.by_ref().take(count as usize));
            // This sort merges the two sorted runs.
            hits.sort();
            hits.truncate(self.k);
        }

        self.left.iter_mut().for_each(|(slots, _)| *slots = slots.difference(&asked));
        for Unsearched { slots, position } in nearest.left {
            self.left.push((SlotSet::from_bytes(&slots).intersection(&asked), position));
        }
        self.left.retain(|(slots, _)| !slots.is_empty());
        Ok(())
    }

    fn has_more(&self) -> bool {
        !self.left.is_empty()
    }
}
