//! The rows in the order of their last write, for expiry and eviction.

use bytemuck::{Pod, Zeroable};
use shardwell_memory::{Budget, Column};

use super::arena::NO_ROW;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Link {
    pub(crate) id: i64,
    /// The table's clock at the last write.
    pub(crate) micros: u64,
    older: u32,
    newer: u32,
}

pub(crate) struct Recency {
    /// By row number.
    pub(crate) links: Column<Link>,
    oldest: u32,
    newest: u32,
}

impl Recency {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self { links: Column::new(budget), oldest: NO_ROW, newest: NO_ROW }
    }

    pub(crate) fn oldest(&self) -> Option<Link> {
        self.links.get(self.oldest as usize).copied()
    }

    /// The oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Link> {
        std::iter::successors(self.oldest(), |link| self.links.get(link.newer as usize).copied())
    }

    /// Adds a row that is not in the list, as the newest.
    pub(crate) fn append(&mut self, row: u32, id: i64, micros: u64) {
        self.links[row as usize] = Link { id, micros, older: NO_ROW, newer: NO_ROW };
        self.join(self.newest, row);
        self.newest = row;
    }

    pub(crate) fn remove(&mut self, row: u32) {
        let Link { older, newer, .. } = self.links[row as usize];
        self.join(older, newer);
    }

    pub(crate) fn touch(&mut self, row: u32, micros: u64) {
        // Writes can overtake one another, and the list must stay in order.
        let micros = micros.max(self.links[self.newest as usize].micros);
        self.remove(row);
        self.append(row, self.links[row as usize].id, micros);
    }

    /// Follows a row to another number.
    pub(crate) fn renumber(&mut self, from: u32, to: u32) {
        let link = self.links[from as usize];
        self.links[to as usize] = link;
        self.join(link.older, to);
        self.join(to, link.newer);
    }

    /// Puts rows that were appended in any order into the order of their times.
    pub(crate) fn sort(&mut self) {
        let link = |row: u32| self.links.get(row as usize).map(|link| (link.micros, row));
        let next = |&(_, row): &(u64, u32)| link(self.links[row as usize].newer);
        let mut order: Vec<_> = std::iter::successors(link(self.oldest), next).collect();
        order.sort_unstable();
        (self.oldest, self.newest) = (NO_ROW, NO_ROW);
        for (micros, row) in order {
            self.append(row, self.links[row as usize].id, micros);
        }
    }

    fn join(&mut self, older: u32, newer: u32) {
        *self.links.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = newer;
        *self.links.get_mut(newer as usize).map_or(&mut self.newest, |it| &mut it.older) = older;
    }
}
