//! One type's nodes in a subgraph, each with its position.

use std::ops::Range;

use shardwell_memory::{Buffer, prefetch};
use shardwell_model::{mix, random_u64};

use crate::{Error, Result};

const EMPTY: u32 = u32::MAX;
const LOOKAHEAD: usize = 16;
/// Nodes are looked up this many at a time, so that a table grows with those that are new.
const BLOCK_NODES: usize = 1 << 19;
/// A table of so many cells stays in the nearest caches.
const CACHED_CELLS: usize = 1 << 14;

/// The positions of one group's nodes, by linear probing.
#[derive(Default)]
struct Table {
    cells: Buffer<u32>,
    len: usize,
}

impl Table {
    /// `key` is random, so that no set of ids is always slow.
    #[inline(always)]
    fn home(&self, id: i64, key: u64) -> usize {
        (mix(id as u64 ^ key) >> (u64::BITS - self.cells.len().ilog2())) as usize
    }

    /// Makes room for so many more of the `nodes`.
    fn reserve(&mut self, more: usize, nodes: &[i64], key: u64) -> Result<()> {
        if 2 * (self.len + more) < self.cells.len() {
            return Ok(());
        }
        let size = (2 * (self.len + more) + 2).next_power_of_two();
        let old = std::mem::replace(&mut self.cells, Buffer::dirty(size)?);
        self.cells.fill(EMPTY);
        for &position in old.iter().filter(|&&position| position != EMPTY) {
            let mut cell = self.home(nodes[position as usize], key);
            while self.cells[cell] != EMPTY {
                cell = (cell + 1) & (size - 1);
            }
            self.cells[cell] = position;
        }
        Ok(())
    }

    /// Replaces each id by its position among the first `len` nodes, to which it adds the new ones.
    /// Returns how many there then are. Both the table and `nodes` must have room for all.
    fn add(&mut self, ids: &mut [i64], nodes: &mut [i64], mut len: usize, key: u64) -> usize {
        let shift = u64::BITS - self.cells.len().ilog2();
        let home = |id: i64| (mix(id as u64 ^ key) >> shift) as usize;
        let cells = &mut self.cells[..];
        let before = len;
        for at in 0..ids.len() {
            if cells.len() > CACHED_CELLS && at + 2 * LOOKAHEAD < ids.len() {
                prefetch(cells, home(ids[at + 2 * LOOKAHEAD]));
                prefetch(nodes, len.min(cells[home(ids[at + LOOKAHEAD])] as usize));
            }
            // Whether a node is new cannot be predicted. So it is put last in any case, an empty
            // cell reads as that position, and only a collision branches.
            let id = ids[at];
            nodes[len] = id;
            let mut cell = home(id);
            let position = loop {
                let position = len.min(cells[cell] as usize);
                if nodes[position] == id {
                    break position;
                }
                cell = (cell + 1) & (cells.len() - 1);
            };
            cells[cell] = position as u32;
            ids[at] = position as i64;
            len += usize::from(position == len);
        }
        self.len += len - before;
        len
    }
}

/// Its nodes are in groups, each of which has an id once: one for each seed of a disjoint subgraph,
/// and otherwise one.
pub(super) struct Reached {
    /// The first `len` are the nodes.
    ids: Buffer<i64>,
    len: usize,
    /// Each stretch of nodes that are of one group, with that group.
    runs: Vec<(usize, Range<usize>)>,
    /// By group.
    tables: Vec<Table>,
    hash_key: u64,
    /// The nodes before this position have had their neighbours sampled.
    expanded: usize,
}

impl Reached {
    pub(super) fn new() -> Self {
        Self {
            ids: Buffer::default(),
            len: 0,
            runs: Vec::new(),
            tables: Vec::new(),
            hash_key: random_u64(),
            expanded: 0,
        }
    }

    pub(super) fn ids(&self) -> &[i64] {
        &self.ids[..self.len]
    }

    /// Makes room for so many more nodes.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = self.len + more.min(BLOCK_NODES);
        if needed >= EMPTY as usize {
            return Err(Error::invalid("a subgraph has over 2³² nodes of one type"));
        }
        if needed > self.ids.len() {
            let mut ids = Buffer::dirty(needed.max(self.len + self.len / 2))?;
            ids[..self.len].copy_from_slice(self.ids());
            self.ids = ids;
        }
        Ok(())
    }

    /// Adds a seed. One that is repeated has a position of its own.
    pub(super) fn add_seed(&mut self, id: i64, group: usize) -> Result<()> {
        let position = self.len;
        self.add(&mut [id], group)?;
        // A repeated id has been put last as well.
        self.len = position + 1;
        self.runs.last_mut().expect("it was added").1.end = self.len;
        Ok(())
    }

    /// Replaces each id by its position in a group, to which it adds the new ones.
    pub(super) fn add(&mut self, ids: &mut [i64], group: usize) -> Result<()> {
        if group >= self.tables.len() {
            self.tables.try_reserve(group + 1 - self.tables.len())?;
            self.tables.resize_with(group + 1, Table::default);
        }
        if self.runs.last().is_none_or(|run| run.0 != group) {
            self.runs.try_reserve(1)?;
            self.runs.push((group, self.len..self.len));
        }
        for ids in ids.chunks_mut(BLOCK_NODES) {
            self.reserve(ids.len())?;
            self.tables[group].reserve(ids.len(), &self.ids, self.hash_key)?;
            self.len = self.tables[group].add(ids, &mut self.ids, self.len, self.hash_key);
        }
        self.runs.last_mut().expect("it was added").1.end = self.len;
        Ok(())
    }

    /// Where a node of the first group is, if it is there.
    pub(super) fn find(&self, id: i64) -> Option<usize> {
        let table = self.tables.first().filter(|table| table.len > 0)?;
        let cells =
            (table.home(id, self.hash_key)..).map(|cell| table.cells[cell % table.cells.len()]);
        cells.take_while(|&it| it != EMPTY).map(|it| it as usize).find(|&it| self.ids[it] == id)
    }

    /// The positions of the nodes that are new since the last call.
    pub(super) fn take_frontier(&mut self) -> Range<usize> {
        std::mem::replace(&mut self.expanded, self.len)..self.len
    }

    /// The stretches of some positions that are of one group each.
    pub(super) fn runs_in(
        &self,
        positions: &Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let onward = &self.runs[self.runs.partition_point(|run| run.1.end <= positions.start)..];
        let met = onward.iter().take_while(|run| run.1.start < positions.end);
        met.map(|(group, run)| (*group, run.start.max(positions.start)..run.end.min(positions.end)))
    }

    /// The nodes, and if `with_groups` each one's group.
    pub(super) fn finish(mut self, with_groups: bool) -> Result<[Buffer<i64>; 2]> {
        self.ids.truncate(self.len);
        let mut groups = Buffer::dirty(if with_groups { self.len } else { 0 })?;
        for (group, run) in self.runs.into_iter().filter(|_| with_groups) {
            groups[run].fill(group as i64);
        }
        Ok([self.ids, groups])
    }
}
