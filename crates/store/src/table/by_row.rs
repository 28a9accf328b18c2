//! A column with an item for every row, hot or cold.

use std::ops::{Index, IndexMut};

use bytemuck::Pod;
use shardwell_memory::{Budget, Column, OutOfMemory, prefetch};

use super::arena::COLD;

/// The numbers that hot rows and cold rows have, each counted from 0, are below these.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) hot: usize,
    pub(crate) cold: usize,
}

pub(crate) struct ByRow<T>([Column<T>; 2]);

#[inline(always)]
fn split(row: u32) -> (usize, usize) {
    (usize::from(row >= COLD), (row & !COLD) as usize)
}

impl<T: Pod> ByRow<T> {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self([Column::new(budget), Column::new(budget)])
    }

    /// Makes room for so many hot rows.
    #[inline(always)]
    pub(crate) fn grow(&mut self, hot: usize) -> Result<(), OutOfMemory> {
        self.0[0].grow(hot)
    }

    /// Makes room even past the budget.
    pub(crate) fn insist(&mut self, ends: Ends) -> Result<(), OutOfMemory> {
        self.0[0].insist(ends.hot).and_then(|()| self.0[1].insist(ends.cold))
    }

    pub(crate) fn shrink(&mut self, ends: Ends) {
        self.0[0].shrink(ends.hot);
        self.0[1].shrink(ends.cold);
    }

    pub(crate) fn cost_of(&self, ends: Ends) -> usize {
        self.0[0].cost_of(ends.hot) + self.0[1].cost_of(ends.cold)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(Column::bytes).sum()
    }

    /// `NO_ROW` has none.
    #[inline(always)]
    pub(crate) fn get(&self, row: u32) -> Option<&T> {
        let (tier, at) = split(row);
        self.0[tier].get(at)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, row: u32) -> Option<&mut T> {
        let (tier, at) = split(row);
        self.0[tier].get_mut(at)
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, hot_row: u32) {
        prefetch(&self.0[0], hot_row as usize);
    }
}

impl<T: Pod> Index<u32> for ByRow<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, row: u32) -> &T {
        self.get(row).expect("every row has an item")
    }
}

impl<T: Pod> IndexMut<u32> for ByRow<T> {
    #[inline(always)]
    fn index_mut(&mut self, row: u32) -> &mut T {
        self.get_mut(row).expect("every row has an item")
    }
}
