//! Finds a cold row: short sorted arrays of hashes, with next to no spare room.
//!
//! It is several times slower than the hot rows' index, which matters little beside a read from
//! the disk, and takes 15 or 16 bytes a row where that takes 22. The hash gives the id back.

use std::collections::BTreeMap;
use std::ops::Range;

use shardwell_memory::{Budget, Charge};
use shardwell_model::{mix, unmix};

const MOST_ENTRIES: usize = 256;
/// An array's room changes by this many entries.
const STEP: usize = 16;
/// An array's place in the tree, and the allocator's header.
const LEAF_BYTES: usize = 80;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry {
    hash: u64,
    row: u32,
}

#[derive(Default)]
struct Leaf {
    entries: Vec<Entry>,
    /// The greatest hash that it may have.
    last: u64,
}

impl Leaf {
    /// The position of the first entry with at least this hash. `first` is the least that it may have.
    #[inline]
    fn seek(&self, first: u64, hash: u64) -> usize {
        let entries = &self.entries;
        // Hashes are uniform, so this is only a few entries off.
        let share = (hash - first) as f32 / (self.last - first) as f32;
        let mut at = ((share * entries.len() as f32) as usize).min(entries.len());
        while at > 0 && entries[at - 1].hash >= hash {
            at -= 1;
        }
        while at < entries.len() && entries[at].hash < hash {
            at += 1;
        }
        at
    }

    fn position(&self, first: u64, hash: u64) -> Option<usize> {
        let at = self.seek(first, hash);
        self.entries.get(at).is_some_and(|entry| entry.hash == hash).then_some(at)
    }

    /// The heap loses about a sixth between blocks that keep changing their sizes.
    fn bytes(&self) -> usize {
        LEAF_BYTES + self.entries.capacity() * size_of::<Entry>() / 6 * 7
    }
}

pub(crate) struct ColdIndex {
    seed: u64,
    /// By the least hash that each may have. Unless there are none, one has 0.
    leaves: BTreeMap<u64, Leaf>,
    len: usize,
    charge: Charge,
}

impl ColdIndex {
    /// With the seed of the hot rows' index, the two have their ids in the same order.
    pub(crate) fn new(seed: u64, budget: &Budget) -> Self {
        Self { seed, leaves: BTreeMap::new(), len: 0, charge: budget.charge() }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    #[inline]
    pub(crate) fn hash(&self, id: i64) -> u64 {
        mix(id as u64 ^ self.seed)
    }

    #[inline]
    pub(crate) fn id(&self, hash: u64) -> i64 {
        (unmix(hash) ^ self.seed) as i64
    }

    #[inline]
    pub(crate) fn find(&self, id: i64) -> Option<u32> {
        let hash = self.hash(id);
        let (&first, leaf) = self.leaves.range(..=hash).next_back()?;
        Some(leaf.entries[leaf.position(first, hash)?].row)
    }

    /// Adds an id, or gives it another row. The budget does not refuse it, since rows go to the
    /// disk to make room.
    pub(crate) fn set(&mut self, id: i64, row: u32) {
        let hash = self.hash(id);
        if self.leaves.is_empty() {
            self.leaves.insert(0, Leaf { entries: Vec::new(), last: u64::MAX });
            self.charge.force(LEAF_BYTES);
        }
        let (&first, leaf) = self.leaves.range_mut(..=hash).next_back().expect("one begins at 0");
        let at = leaf.seek(first, hash);
        if let Some(entry) = leaf.entries.get_mut(at).filter(|entry| entry.hash == hash) {
            entry.row = row;
            return;
        }
        let others = self.charge.bytes() - leaf.bytes();
        if leaf.entries.len() == leaf.entries.capacity() {
            leaf.entries.reserve_exact(STEP);
        }
        leaf.entries.insert(at, Entry { hash, row });
        self.len += 1;
        if leaf.entries.len() < MOST_ENTRIES {
            return self.charge.force(others + leaf.bytes());
        }
        let upper = Leaf { entries: leaf.entries.split_off(MOST_ENTRIES / 2), last: leaf.last };
        leaf.entries.shrink_to_fit();
        leaf.last = upper.entries[0].hash - 1;
        self.charge.force(others + leaf.bytes() + upper.bytes());
        self.leaves.insert(upper.entries[0].hash, upper);
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: i64) -> Option<u32> {
        let hash = self.hash(id);
        let (&first, leaf) = self.leaves.range_mut(..=hash).next_back()?;
        let row = leaf.entries.remove(leaf.position(first, hash)?).row;
        self.len -= 1;
        let before = leaf.bytes();
        if leaf.entries.is_empty() && (first > 0 || self.len == 0) {
            let last = leaf.last;
            self.leaves.remove(&first);
            self.leaves
                .range_mut(..first)
                .next_back()
                .into_iter()
                .for_each(|(_, it)| it.last = last);
            self.charge.force(self.charge.bytes() - before);
        } else if leaf.entries.capacity() > leaf.entries.len() + STEP + STEP / 2 {
            leaf.entries.shrink_to(leaf.entries.len().next_multiple_of(STEP));
            self.charge.force(self.charge.bytes() - before + leaf.bytes());
        }
        Some(row)
    }

    /// The hashes from this one on, in order, each with its row.
    pub(crate) fn onward(&self, hash: u64) -> impl Iterator<Item = (u64, u32)> {
        let first = self.leaves.range(..=hash).next_back();
        let start = first.map_or(0, |(&first, leaf)| leaf.seek(first, hash));
        let leaves = self.leaves.range(first.map_or(0, |(&first, _)| first)..);
        leaves.flat_map(|(_, leaf)| &leaf.entries).skip(start).map(|entry| (entry.hash, entry.row))
    }

    /// The ids and rows whose hashes' upper halves are in a stretch.
    pub(crate) fn between(&self, tops: Range<u64>) -> impl Iterator<Item = (i64, u32)> {
        let onward = self.onward(tops.start.min(u32::MAX.into()) << 32);
        let inside = onward.take_while(move |(hash, _)| tops.contains(&(hash >> 32)));
        inside.map(|(hash, row)| (self.id(hash), row))
    }

    pub(crate) fn rows_mut(&mut self) -> impl Iterator<Item = &mut u32> {
        self.leaves.values_mut().flat_map(|leaf| &mut leaf.entries).map(|entry| &mut entry.row)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (i64, u32)> {
        self.between(0..1 << 32)
    }
}

impl Drop for ColdIndex {
    fn drop(&mut self) {
        self.charge.budget().note_freed(self.charge.bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_and_takes_under_16_bytes_a_row() {
        let mut index = ColdIndex::new(7, &Budget::new(0));
        let mut model = HashMap::new();
        for turn in 0..150_000 {
            let id = (mix(turn) % 40_000) as i64 - 9;
            assert_eq!(index.find(id), model.get(&id).copied());
            if mix(!turn).is_multiple_of(3) {
                assert_eq!(index.remove(id), model.remove(&id));
            } else {
                index.set(id, turn as u32);
                model.insert(id, turn as u32);
            }
        }
        assert_eq!(HashMap::from_iter(index.entries()), model);
        assert!(index.onward(0).is_sorted() && index.bytes() < 16 * index.len());
        model.keys().for_each(|&id| _ = index.remove(id));
        assert!(index.len() == 0 && index.bytes() < 1000);
    }

    #[test]
    fn a_stretch_that_was_emptied_fills_again() {
        let mut index = ColdIndex::new(7, &Budget::new(0));
        for _ in 0..2 {
            (0..5000).for_each(|id| index.set(id, id as u32));
            assert!((0..5000).all(|id| index.find(id) == Some(id as u32)));
            let upper = Vec::from_iter(index.between(1 << 28..1 << 32));
            upper.iter().for_each(|&(id, _)| _ = index.remove(id));
        }
    }
}
