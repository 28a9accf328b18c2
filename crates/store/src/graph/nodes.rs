//! One slot's nodes of one type, in ascending order.

use super::arena::Arena;
use super::lists::{Part, heap_bytes};
use crate::work;

/// A change copies only the chunks that it touches.
const MOST_CHUNK_IDS: usize = 1024;

struct Chunk {
    /// Never empty.
    ids: Box<[i64]>,
    /// The number of ids in this chunk and those before it.
    end: usize,
}

/// A set of ids that can also be read by position.
#[derive(Default)]
pub struct Nodes {
    chunks: Vec<Chunk>,
}

impl Nodes {
    pub(super) const EMPTY: &Self = &Self { chunks: Vec::new() };

    pub(super) fn len(&self) -> usize {
        self.chunks.last().map_or(0, |chunk| chunk.end)
    }

    /// The id at a position.
    pub fn get(&self, position: usize) -> Option<&i64> {
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end <= position))?;
        Some(&chunk.ids[position + chunk.ids.len() - chunk.end])
    }

    /// The position of the first id that is not `before`, as [`slice::partition_point`] finds it.
    pub(super) fn partition_point(&self, before: impl Fn(i64) -> bool) -> usize {
        let at = self.chunks.partition_point(|chunk| before(chunk.ids[chunk.ids.len() - 1]));
        self.chunks.get(at).map_or(self.len(), |chunk| {
            chunk.end - chunk.ids.len() + chunk.ids.partition_point(|&id| before(id))
        })
    }

    pub(super) fn contains(&self, id: i64) -> bool {
        self.get(self.partition_point(|other| other < id)) == Some(&id)
    }

    /// The ids from a position on.
    pub(super) fn iter_from(&self, position: usize) -> impl Iterator<Item = i64> {
        let chunks = &self.chunks[self.chunks.partition_point(|chunk| chunk.end <= position)..];
        let tails = chunks
            .iter()
            .map(move |chunk| &chunk.ids[(position + chunk.ids.len()).saturating_sub(chunk.end)..]);
        tails.flatten().copied()
    }

    /// `ids` must be ascending and distinct. Those that were not there go to `new`.
    pub(super) fn add(&mut self, ids: &[i64], new: &mut Vec<i64>) {
        self.edit(ids, |old, ids| {
            let first_new = ids.iter().position(|id| old.binary_search(id).is_err())?;
            let mut merged = Vec::with_capacity(old.len() + ids.len() - first_new);
            let mut rest = old;
            for &id in &ids[first_new..] {
                let (below, onward) = rest.split_at(rest.partition_point(|&other| other < id));
                merged.extend_from_slice(below);
                if onward.first() != Some(&id) {
                    merged.push(id);
                    new.push(id);
                }
                rest = onward;
            }
            merged.extend_from_slice(rest);
            Some(merged)
        });
    }

    /// `ids` must be ascending.
    pub(super) fn remove(&mut self, ids: &[i64]) {
        self.edit(ids, |old, ids| {
            Some(old.iter().copied().filter(|id| ids.binary_search(id).is_err()).collect())
        });
    }

    /// Hands `change` each chunk in which some of `ids` belong, with those. What it returns, if
    /// anything, replaces the chunk.
    fn edit(
        &mut self,
        mut ids: &[i64],
        mut change: impl FnMut(&[i64], &[i64]) -> Option<Vec<i64>>,
    ) {
        debug_assert!(ids.is_sorted());
        let mut first_changed = usize::MAX;
        while let Some(&first) = ids.first() {
            // Each chunk takes the ids below the next one's first.
            let at = self.chunks.partition_point(|chunk| chunk.ids[0] <= first).saturating_sub(1);
            let next = self.chunks.get(at + 1);
            let count = next.map_or(ids.len(), |next| ids.partition_point(|&id| id < next.ids[0]));
            let (run, rest) = ids.split_at(count);
            ids = rest;
            let old = self.chunks.get(at).map_or(&[][..], |chunk| &chunk.ids);
            let Some(new) = change(old, run) else { continue };
            work::count(new.len());
            let each = new.len().div_ceil(new.len().div_ceil(MOST_CHUNK_IDS).max(1)).max(1);
            let chunks = new.chunks(each).map(|ids| Chunk { ids: ids.into(), end: 0 });
            self.chunks.splice(at..self.chunks.len().min(at + 1), chunks);
            first_changed = first_changed.min(at);
        }
        if first_changed == usize::MAX {
            return;
        }
        self.chunks.shrink_to_fit();
        let mut end = self.chunks[..first_changed].last().map_or(0, |chunk| chunk.end);
        for chunk in &mut self.chunks[first_changed..] {
            end += chunk.ids.len();
            chunk.end = end;
        }
    }
}

impl Part for Nodes {
    fn heap_bytes(&self) -> usize {
        let headers = self.chunks.len() * heap_bytes::<u8>(1);
        heap_bytes::<Chunk>(self.chunks.capacity()) + headers + self.len() * size_of::<i64>()
    }

    /// Chunks never have room to spare.
    fn shrink_to_fit(&mut self, _: &mut Arena) {}

    fn clear(&mut self, _: &mut Arena) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use shardwell_model::mix;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set() {
        let mut nodes = Nodes::default();
        let mut model = BTreeSet::new();
        for turn in 0..200 {
            let start = (mix(turn) % 8000) as i64 - 4000;
            let ids = (start..).step_by(turn as usize % 5 + 1).take(mix(!turn) as usize % 2500);
            let ids = Vec::from_iter(ids);
            if turn % 2 == 0 {
                let mut new = Vec::new();
                nodes.add(&ids, &mut new);
                assert!(new.iter().eq(ids.iter().filter(|&&id| model.insert(id))));
            } else {
                nodes.remove(&ids);
                ids.iter().for_each(|id| _ = model.remove(id));
            }
            let position = model.range(..start).count();
            assert_eq!(nodes.len(), model.len());
            assert_eq!(nodes.partition_point(|id| id < start), position);
            assert_eq!(nodes.get(position), model.range(start..).next());
            assert!(nodes.iter_from(position).eq(model.range(start..).copied()));
        }
    }
}
