//! Finds an id's row: extendible hashing over small segments of cache-line buckets.
//!
//! A directory maps the top bits of a hash to a segment, and the low bits pick a bucket in it.
//! The index grows by splitting one 16 KiB segment, so no request waits for a rehash.

use std::hint::select_unpredictable;
use std::num::NonZero;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use shardwell_memory::{Budget, Column, OutOfMemory, prefetch};
use shardwell_model::mix;

use super::arena::NO_ROW;
use super::block::BLOCK_IDS;
use crate::work;

const BUCKET_ENTRIES: usize = 5;
const SEGMENT_BUCKETS: usize = 256;
/// Four fifths full. Beyond that, searches for absent ids get long.
const SEGMENT_ENTRIES: usize = SEGMENT_BUCKETS * BUCKET_ENTRIES * 4 / 5;
/// The limit while ids only come and go. Chance alone would otherwise split one segment after another.
const STEADY_ENTRIES: usize = SEGMENT_ENTRIES + 160;
/// How many ids ahead a batch lookup prefetches.
const LOOKAHEAD: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    ids: [i64; BUCKET_ENTRIES],
    rows: [u32; BUCKET_ENTRIES],
    len: u16,
    /// Entries that found this bucket full and went on. At zero a search can stop here, so
    /// neither a reserved id nor a tombstone is needed.
    passed: u16,
}

impl Bucket {
    #[inline(always)]
    fn matches(&self, id: i64) -> u32 {
        let equal =
            (0..BUCKET_ENTRIES).fold(0, |bits, at| bits | u32::from(self.ids[at] == id) << at);
        equal & ((1 << self.len) - 1)
    }

    #[inline(always)]
    fn position(&self, id: i64) -> Option<usize> {
        NonZero::new(self.matches(id)).map(|bits| bits.trailing_zeros() as usize)
    }

    /// Gives `NO_ROW` for an id that is not here, without a branch.
    #[inline(always)]
    fn row(&self, id: i64) -> u32 {
        let matches = self.matches(id);
        let position = (matches | 1 << (BUCKET_ENTRIES - 1)).trailing_zeros() as usize;
        self.rows[position] | u32::from(matches == 0).wrapping_neg()
    }

    fn entries(&self) -> impl Iterator<Item = (i64, u32)> {
        self.ids.into_iter().zip(self.rows).take(self.len.into())
    }
}

#[derive(Clone, Copy)]
struct Segment {
    len: u16,
    /// How many leading bits of their keys the segment's entries share.
    depth: u8,
}

pub(crate) struct Index {
    seed: u64,
    buckets: Column<Bucket>,
    segments: Vec<Segment>,
    /// `1 << depth` segment numbers.
    directory: Vec<u32>,
    depth: u32,
    len: usize,
    /// Below this length, ids count as coming and going. It is a little more than the greatest
    /// length at which an id was removed.
    steady_len: usize,
}

/// The 32 bits that the directory goes by. They rise with the hash, but twice as steeply at one
/// end as at the other. Segments therefore fill at different rates and split one by one, not all
/// at once, and the memory per row is the same at every size. Logs on disk hold these as positions.
#[inline(always)]
fn key(hash: u64) -> u64 {
    let top = hash >> 32;
    (2 * top + ((top * top) >> 32)) / 3
}

#[inline(always)]
fn next_bucket(bucket: usize) -> usize {
    bucket - bucket % SEGMENT_BUCKETS + (bucket + 1) % SEGMENT_BUCKETS
}

/// The buckets that a search from `home` visits, in order.
#[inline(always)]
fn probes(home: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(home), |&bucket| Some(next_bucket(bucket))).take(SEGMENT_BUCKETS)
}

impl Index {
    /// A secret `seed` keeps chosen ids from piling up in one place.
    pub(crate) fn new(seed: u64, budget: &Budget) -> Self {
        let buckets = Column::new(budget);
        Self {
            seed,
            buckets,
            segments: Vec::new(),
            directory: vec![0],
            depth: 0,
            len: 0,
            steady_len: 0,
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.seed, self.buckets.budget());
    }

    /// Fills segments as far as when ids come and go, until there are `len` ids.
    pub(crate) fn fill_densely(&mut self, len: usize) {
        self.steady_len = len;
    }

    /// About the most that `more` new ids take from the budget.
    pub(crate) fn cost_of(&self, more: usize) -> usize {
        let segments = self.segments.len() + more.div_ceil(SEGMENT_ENTRIES / 4);
        self.buckets.cost_of(segments * SEGMENT_BUCKETS)
    }

    /// Returns the pages that were made ready for more segments.
    pub(crate) fn trim(&mut self) {
        self.buckets.shrink(self.segments.len() * SEGMENT_BUCKETS);
    }

    pub(crate) fn budget(&self) -> &Budget {
        self.buckets.budget()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.buckets.bytes() + size_of_val(&*self.segments) + size_of_val(&*self.directory)
    }

    #[inline(always)]
    fn hash(&self, id: i64) -> u64 {
        mix(id as u64 ^ self.seed)
    }

    #[inline(always)]
    fn directory_position(&self, hash: u64) -> usize {
        (key(hash) >> (32 - self.depth)) as usize
    }

    #[inline(always)]
    fn home(&self, id: i64) -> usize {
        let hash = self.hash(id);
        let segment = self.directory[self.directory_position(hash)] as usize;
        segment * SEGMENT_BUCKETS + hash as usize % SEGMENT_BUCKETS
    }

    /// The bucket that holds `id`, and its position there.
    #[inline(always)]
    fn locate(&self, home: usize, id: i64) -> Option<(usize, usize)> {
        let buckets = &*self.buckets;
        for at in probes(home) {
            let bucket = buckets.get(at)?;
            if let Some(position) = bucket.position(id) {
                return Some((at, position));
            }
            if bucket.passed == 0 {
                break;
            }
        }
        None
    }

    #[inline(always)]
    fn row_from(&self, home: usize, id: i64) -> u32 {
        let buckets = &*self.buckets;
        self.locate(home, id).map_or(NO_ROW, |(bucket, position)| buckets[bucket].rows[position])
    }

    /// The row of one id, or `NO_ROW`.
    #[inline(always)]
    pub(crate) fn find(&self, id: i64) -> u32 {
        self.row_from(self.home(id), id)
    }

    /// Sets the rows of a block's ids, or `NO_ROW`. Cache misses overlap, since all homes are known
    /// first. `onward` is scratch.
    #[inline(always)]
    pub(crate) fn find_all(
        &self,
        ids: &[i64],
        rows: &mut [u32],
        onward: &mut [(u32, u32); BLOCK_IDS],
    ) {
        let buckets = &*self.buckets;
        if buckets.is_empty() {
            return rows.fill(NO_ROW);
        }
        for (&id, home) in ids.iter().zip(&mut *rows) {
            // Fewer than 2³² rows need fewer than 2³² buckets.
            *home = self.home(id) as u32;
        }
        rows.iter().take(LOOKAHEAD).for_each(|&home| prefetch(buckets, home as usize));
        // Neither finding an id nor having to look further can be predicted, so nothing branches
        // on them. The few searches that go on wait until their next buckets have come.
        let mut count = 0;
        for (at, &id) in ids.iter().enumerate() {
            if let Some(&home) = rows.get(at + LOOKAHEAD) {
                prefetch(buckets, home as usize);
            }
            let home = rows[at] as usize;
            let bucket = &buckets[home];
            let next = next_bucket(home);
            let row = bucket.row(id);
            // An insertion would go on from a full bucket too.
            let is_crowded = (bucket.passed != 0) | (usize::from(bucket.len) == BUCKET_ENTRIES);
            prefetch(buckets, select_unpredictable((row == NO_ROW) & is_crowded, next, home));
            rows[at] = row;
            onward[count] = (at as u32, next as u32);
            count += usize::from((row == NO_ROW) & (bucket.passed != 0));
        }
        for &(at, next) in &onward[..count] {
            rows[at as usize] = self.row_from(next as usize, ids[at as usize]);
        }
    }

    /// Adds an id that is absent. On failure the entries are as they were.
    #[inline]
    pub(crate) fn insert(&mut self, id: i64, row: u32) -> Result<(), OutOfMemory> {
        if self.segments.is_empty() {
            self.add_segment(0)?;
        }
        let mut home = self.home(id);
        let most = if self.len < self.steady_len { STEADY_ENTRIES } else { SEGMENT_ENTRIES };
        while usize::from(self.segments[home / SEGMENT_BUCKETS].len) >= most {
            self.split(self.hash(id))?;
            home = self.home(id);
        }
        self.place(home, id, row);
        self.len += 1;
        Ok(())
    }

    #[inline(always)]
    fn place(&mut self, home: usize, id: i64, row: u32) {
        self.segments[home / SEGMENT_BUCKETS].len += 1;
        let buckets = &mut *self.buckets;
        let mut at = home;
        // Ends, because a segment is never full.
        while usize::from(buckets[at].len) == BUCKET_ENTRIES {
            buckets[at].passed += 1;
            at = next_bucket(at);
        }
        let bucket = &mut buckets[at];
        bucket.ids[usize::from(bucket.len)] = id;
        bucket.rows[usize::from(bucket.len)] = row;
        bucket.len += 1;
    }

    fn add_segment(&mut self, depth: u8) -> Result<usize, OutOfMemory> {
        self.buckets.grow((self.segments.len() + 1) * SEGMENT_BUCKETS)?;
        self.segments.push(Segment { len: 0, depth });
        Ok(self.segments.len() - 1)
    }

    /// Splits the segment of `hash` in two by the next bit of the key.
    #[cold]
    fn split(&mut self, hash: u64) -> Result<(), OutOfMemory> {
        let old = self.directory[self.directory_position(hash)] as usize;
        let depth = self.segments[old].depth + 1;
        if depth > 32 {
            return Err(OutOfMemory);
        }
        let new = self.add_segment(depth)?;
        if u32::from(depth) > self.depth {
            self.directory = self.directory.iter().flat_map(|&segment| [segment; 2]).collect();
            self.depth += 1;
        }
        let half = 1 << (self.depth - u32::from(depth));
        let first = self.directory_position(hash) / (2 * half) * (2 * half);
        self.directory[first + half..][..half].fill(new as u32);

        self.segments[old] = Segment { len: 0, depth };
        let (segments, _) = self.buckets.as_chunks_mut::<SEGMENT_BUCKETS>();
        let moving = std::mem::replace(&mut segments[old], [Bucket::zeroed(); SEGMENT_BUCKETS]);
        for (id, row) in moving.iter().flat_map(Bucket::entries) {
            self.place(self.home(id), id, row);
        }
        Ok(())
    }

    /// Takes an id out, and gives its row if it had one.
    pub(crate) fn remove(&mut self, id: i64) -> Option<u32> {
        let home = self.home(id);
        let (at, position) = self.locate(home, id)?;
        let buckets = &mut *self.buckets;
        probes(home)
            .take_while(|&passed| passed != at)
            .for_each(|passed| buckets[passed].passed -= 1);
        let bucket = &mut buckets[at];
        let row = bucket.rows[position];
        bucket.len -= 1;
        bucket.ids[position] = bucket.ids[usize::from(bucket.len)];
        bucket.rows[position] = bucket.rows[usize::from(bucket.len)];
        self.segments[home / SEGMENT_BUCKETS].len -= 1;
        if self.len > self.steady_len {
            self.steady_len = self.len + self.len / 32;
        }
        self.len -= 1;
        Some(row)
    }

    /// Every id and its row.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (i64, u32)> {
        self.buckets[..self.segments.len() * SEGMENT_BUCKETS].iter().flat_map(Bucket::entries)
    }

    /// Lets `change` give another row to each id in at most `most` buckets, from the bucket `first`
    /// on. Returns how many buckets that was.
    pub(crate) fn renumber(
        &mut self,
        first: usize,
        most: usize,
        mut change: impl FnMut(u32) -> u32,
    ) -> usize {
        let buckets = &mut self.buckets[first..self.segments.len() * SEGMENT_BUCKETS];
        let count = buckets.len().min(most);
        for bucket in &mut buckets[..count] {
            bucket.rows[..bucket.len.into()].iter_mut().for_each(|row| *row = change(*row));
        }
        work::count(count);
        count
    }

    /// Visits the entries of a few segments, from 0 or a key that this returned, and gives the key
    /// to go on from.
    pub(crate) fn visit(&self, from: u64, mut visit: impl FnMut(i64, u32)) -> Option<u64> {
        let (segments, _) = self.buckets.as_chunks::<SEGMENT_BUCKETS>();
        let mut position = (from >> (32 - self.depth)) as usize;
        let runs = self.directory[position..].chunk_by(|left, right| left == right);
        for (turn, run) in runs.take(32).enumerate() {
            let segment = segments.get(run[0] as usize)?;
            // After a `clear`, the first segment may begin before `from`.
            let entries = segment.iter().flat_map(Bucket::entries);
            let onward = entries.filter(|&(id, _)| turn > 0 || key(self.hash(id)) >= from);
            onward.for_each(|(id, row)| visit(id, row));
            position += run.len();
        }
        (position < self.directory.len()).then_some((position as u64) << (32 - self.depth))
    }

    /// As [`visit`](Self::visit), for one segment, whose entries replace `ids` and `rows`.
    pub(crate) fn copy_segment(
        &self,
        from: u64,
        ids: &mut Vec<i64>,
        rows: &mut Vec<u32>,
    ) -> Option<u64> {
        let (segments, _) = self.buckets.as_chunks::<SEGMENT_BUCKETS>();
        let number = self.directory[(from >> (32 - self.depth)) as usize] as usize;
        let keys = 1 << (32 - self.segments.get(number)?.depth);
        ids.resize(SEGMENT_BUCKETS * BUCKET_ENTRIES, 0);
        rows.resize(SEGMENT_BUCKETS * BUCKET_ENTRIES, 0);
        let mut len = 0;
        // Whole buckets are copied, since their lengths cannot be predicted.
        for bucket in &segments[number] {
            ids[len..][..BUCKET_ENTRIES].copy_from_slice(&bucket.ids);
            rows[len..][..BUCKET_ENTRIES].copy_from_slice(&bucket.rows);
            len += usize::from(bucket.len);
        }
        ids.truncate(len);
        rows.truncate(len);
        // After a `clear`, or on another server, the segment may begin before `from`.
        if !from.is_multiple_of(keys) {
            let entries = ids.iter().zip(&*rows);
            (*ids, *rows) = entries.filter(|&(&id, _)| key(self.hash(id)) >= from).unzip();
        }
        Some((from + 1).next_multiple_of(keys)).filter(|&next| next < 1 << 32)
    }

    /// Names the ids whose keys are in a stretch of `0..POSITIONS`.
    pub(crate) fn visit_between(&self, keys: Range<u64>, mut visit: impl FnMut(i64)) {
        let (segments, _) = self.buckets.as_chunks::<SEGMENT_BUCKETS>();
        let shift = 32 - self.depth;
        let places = (keys.start >> shift) as usize..keys.end.div_ceil(1 << shift) as usize;
        let runs = self.directory[places].chunk_by(|left, right| left == right);
        let numbers = runs.map(|run| run[0] as usize);
        for number in numbers.filter(|&it| self.segments.get(it).is_some_and(|it| it.len > 0)) {
            let ids = segments[number].iter().flat_map(Bucket::entries).map(|(id, _)| id);
            ids.filter(|&id| keys.contains(&key(self.hash(id)))).for_each(&mut visit);
        }
    }

    /// At most `limit` ids whose hashes are `from` or more, and where to go on if there are
    /// others. Hashes never change, so an id that stays in the index is met exactly once,
    /// however the index grows between calls.
    pub(crate) fn scan(&self, from: u64, limit: usize) -> (Vec<i64>, Option<u64>) {
        let (segments, _) = self.buckets.as_chunks::<SEGMENT_BUCKETS>();
        let mut ids = Vec::new();
        let onward = &self.directory[self.directory_position(from)..];
        for run in onward.chunk_by(|left, right| left == right) {
            let Some(segment) = segments.get(run[0] as usize) else { break };
            // The index keeps its size when rows go, so most of it may be empty.
            if self.segments[run[0] as usize].len == 0 {
                continue;
            }
            work::count(SEGMENT_BUCKETS);
            let start = ids.len();
            let entries = segment.iter().flat_map(Bucket::entries);
            ids.extend(entries.map(|(id, _)| id).filter(|&id| self.hash(id) >= from));
            if ids.len() > limit {
                ids[start..].select_nth_unstable_by_key(limit - start, |&id| self.hash(id));
                let next = self.hash(ids[limit]);
                ids.truncate(limit);
                return (ids, Some(next));
            }
        }
        (ids, None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn memory_per_id_is_steady_as_the_index_grows() {
        let mut index = Index::new(1, &Budget::new(usize::MAX));
        for id in 0..400_000 {
            index.insert(id, id as u32).unwrap();
            if id > 50_000 && id % 10_000 == 0 {
                let bytes = (index.segments.len() * size_of::<[Bucket; SEGMENT_BUCKETS]>()) as f64
                    / index.len() as f64;
                assert!((21.0..25.0).contains(&bytes), "{bytes} bytes an id at {id}");
            }
        }
        assert!((0..400_000).all(|id| index.find(id) == id as u32));
    }

    #[test]
    fn a_scan_meets_each_id_once_while_segments_split() {
        let mut index = Index::new(2, &Budget::new(usize::MAX));
        (0..5000).for_each(|id| index.insert(id, 0).unwrap());
        let (mut seen, mut cursor, mut fresh) = (HashSet::new(), Some(0), 5000..);
        while let Some(from) = cursor {
            let (ids, next) = index.scan(from, 700);
            assert!(ids.len() == 700 || next.is_none());
            assert!(ids.into_iter().all(|id| seen.insert(id)));
            fresh.by_ref().take(900).for_each(|id| index.insert(id, 0).unwrap());
            cursor = next;
        }
        assert!((0..5000).all(|id| seen.contains(&id)));
    }

    #[test]
    fn removal_leaves_no_trace() {
        let mut index = Index::new(3, &Budget::new(usize::MAX));
        (0..20_000).for_each(|id| index.insert(id, id as u32).unwrap());
        assert!((0..20_000).all(|id| index.remove(id) == Some(id as u32)));
        let buckets = &*index.buckets;
        assert!(buckets.iter().all(|bucket| bucket.len == 0 && bucket.passed == 0));
    }

    #[test]
    fn ids_that_come_and_go_do_not_grow_it() {
        let (mut index, size) = (Index::new(1, &Budget::new(usize::MAX)), 50_000);
        (0..size).for_each(|id| index.insert(id, 0).unwrap());
        let segments = index.segments.len();
        for id in 0..20 * size {
            assert_eq!((index.remove(id), index.insert(id + size, 0)), (Some(0), Ok(())));
        }
        assert_eq!(index.segments.len(), segments);
    }
}
