//! The rows in the order of their last write, for expiry and eviction.
//!
//! Each slot has a list of its own. A server evicts only from the slots that it leads, and so
//! never has to pass over the rows that it holds as a backup.

use bytemuck::{Pod, Zeroable};
use shardwell_memory::Budget;
use shardwell_model::slot_of;

use super::arena::NO_ROW;
use super::by_row::ByRow;
use super::by_slot::BySlot;
use crate::work;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Link {
    pub(crate) id: i64,
    /// The table's clock at the last write.
    pub(crate) micros: u64,
    older: u32,
    newer: u32,
}

#[derive(Clone, Copy)]
struct List {
    oldest: u32,
    newest: u32,
    /// A copy of the oldest row's time, so that comparing the lists misses no cache.
    oldest_micros: u64,
    is_sorted: bool,
}

impl Default for List {
    fn default() -> Self {
        Self { oldest: NO_ROW, newest: NO_ROW, oldest_micros: 0, is_sorted: true }
    }
}

impl List {
    /// Makes two rows neighbours. `NO_ROW` stands for an end of the list.
    #[inline(always)]
    fn join(&mut self, links: &mut ByRow<Link>, older: u32, newer: u32) {
        match links.get_mut(older) {
            Some(link) => link.newer = newer,
            None => {
                self.oldest = newer;
                self.oldest_micros = links.get(newer).map_or(0, |link| link.micros);
            }
        }
        match links.get_mut(newer) {
            Some(link) => link.older = older,
            None => self.newest = older,
        }
    }

    #[inline(always)]
    fn append(&mut self, links: &mut ByRow<Link>, row: u32, id: i64, micros: u64) {
        links[row] = Link { id, micros, older: NO_ROW, newer: NO_ROW };
        self.join(links, self.newest, row);
        self.newest = row;
    }

    #[inline(always)]
    fn newest_micros(&self, links: &ByRow<Link>) -> u64 {
        links.get(self.newest).map_or(0, |link| link.micros)
    }
}

pub(crate) struct Recency {
    /// By row number.
    pub(crate) links: ByRow<Link>,
    lists: BySlot<List>,
}

impl Recency {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self { links: ByRow::new(budget), lists: BySlot::new(budget) }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.links.bytes() + self.lists.bytes()
    }

    /// Each slot that has rows, with the time and the number of its oldest row.
    pub(crate) fn oldest(&self) -> impl Iterator<Item = (usize, u64, u32)> {
        let lists = self.lists.iter().filter(|(_, list)| list.oldest != NO_ROW);
        lists.map(|(slot, list)| (slot, list.oldest_micros, list.oldest))
    }

    /// The time and the number of the next newer row in the same slot.
    pub(crate) fn newer(&self, row: u32) -> Option<(u64, u32)> {
        work::count(1);
        let newer = self.links[row].newer;
        Some((self.links.get(newer)?.micros, newer))
    }

    /// Adds a row that is in no list, as the newest.
    pub(crate) fn append(&mut self, row: u32, id: i64, micros: u64) {
        let list = self.lists.entry(slot_of(id));
        // Writes can overtake one another, and the list must stay in order.
        let micros = micros.max(list.newest_micros(&self.links));
        list.append(&mut self.links, row, id, micros);
    }

    pub(crate) fn remove(&mut self, row: u32) {
        let Link { id, older, newer, .. } = self.links[row];
        self.lists.entry(slot_of(id)).join(&mut self.links, older, newer);
    }

    /// Makes a row the newest.
    #[inline]
    pub(crate) fn touch(&mut self, row: u32, micros: u64) {
        let links = &mut self.links;
        let Link { id, older, newer, .. } = links[row];
        let list = self.lists.entry(slot_of(id));
        let micros = micros.max(list.newest_micros(links));
        list.join(links, older, newer);
        list.append(links, row, id, micros);
    }

    /// Gives a copied row the time of its original, which may leave its list to be sorted.
    pub(crate) fn set_time(&mut self, row: u32, micros: u64) {
        let links = &mut self.links;
        let Link { id, older, newer, .. } = links[row];
        let list = self.lists.entry(slot_of(id));
        list.join(links, older, newer);
        list.is_sorted &= list.newest_micros(links) <= micros;
        list.append(links, row, id, micros);
    }

    /// Follows a row to another number.
    pub(crate) fn renumber(&mut self, from: u32, to: u32) {
        let link = self.links[from];
        self.links[to] = link;
        let list = self.lists.entry(slot_of(link.id));
        list.join(&mut self.links, link.older, to);
        list.join(&mut self.links, to, link.newer);
    }

    /// The slots whose rows are not in the order of their times.
    pub(crate) fn unsorted(&self) -> impl Iterator<Item = usize> {
        self.lists.iter().filter(|(_, list)| !list.is_sorted).map(|(slot, _)| slot)
    }

    /// Puts one slot's rows into the order of their times.
    pub(crate) fn sort(&mut self, slot: usize) {
        let old = std::mem::take(self.lists.entry(slot));
        let oldest = (old.oldest != NO_ROW).then_some((old.oldest_micros, old.oldest));
        let mut order: Vec<_> =
            std::iter::successors(oldest, |&(_, row)| self.newer(row)).collect();
        // Row numbers must not break ties: they differ with what was on the disk.
        order.sort_by_key(|&(micros, _)| micros);
        let list = self.lists.entry(slot);
        for (micros, row) in order {
            let id = self.links[row].id;
            list.append(&mut self.links, row, id, micros);
        }
    }
}
