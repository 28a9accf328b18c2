//! The rows of one table in one stripe whose words are on the disk.

mod index;
mod tier;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use shardwell_cold::{ColdFile, Extent, Layout, Miss, Run};
use shardwell_memory::Budget;

pub(crate) use self::index::ColdIndex;
pub(crate) use self::tier::Heat;
pub use self::tier::{Pins, Tier};
use super::arena::COLD;

struct Held {
    extent: Arc<Extent>,
    /// Its rows that are current.
    live: u32,
}

/// A cold row's number says which of the extents has it, and where.
pub(crate) struct ColdRows {
    pub(crate) index: ColdIndex,
    pub(crate) layout: Layout,
    extents: Vec<Option<Held>>,
    vacant: BTreeSet<usize>,
    /// The greatest length of `extents` since they were last packed.
    most_extents: usize,
    /// Positions in `extents`, by the extents' numbers.
    positions: HashMap<u32, usize>,
    /// The one that runs are appended to.
    open: Option<Arc<Extent>>,
}

impl ColdRows {
    pub(crate) fn new(layout: Layout, budget: &Budget) -> Self {
        Self {
            index: ColdIndex::new(layout.seed, budget),
            layout,
            extents: Vec::new(),
            vacant: BTreeSet::new(),
            most_extents: 0,
            positions: HashMap::new(),
            open: None,
        }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.index.len() == 0
    }

    /// All rows have lower numbers than this, counted from `COLD`.
    pub(crate) fn end(&self) -> usize {
        self.extents.len() * self.layout.extent_rows()
    }

    /// Whether another extent could be numbered. The last numbers are left for `NO_ROW`.
    pub(crate) fn has_numbers(&self) -> bool {
        self.end() < (COLD - (64 << 20)) as usize || self.vacant.len() > 64
    }

    pub(crate) fn place(&self, row: u32) -> (&Arc<Extent>, usize) {
        let (at, each) = ((row - COLD) as usize, self.layout.extent_rows());
        (&self.extents[at / each].as_ref().expect("a row's extent is held").extent, at % each)
    }

    pub(crate) fn miss(&self, id: i64, at: usize, row: u32) -> Miss {
        let (extent, record) = self.place(row);
        Miss { id, at, extent: extent.clone(), record }
    }

    /// Counts a record as current, and gives its number.
    pub(crate) fn hold(&mut self, extent: &Arc<Extent>, record: usize) -> u32 {
        let position = *self.positions.entry(extent.number()).or_insert_with(|| {
            let position = self.vacant.pop_first().unwrap_or(self.extents.len());
            self.extents.resize_with(self.extents.len().max(position + 1), || None);
            self.extents[position] = Some(Held { extent: extent.clone(), live: 0 });
            self.most_extents = self.most_extents.max(self.extents.len());
            position
        });
        self.extents[position].as_mut().expect("it has a position").live += 1;
        COLD + (position * self.layout.extent_rows() + record) as u32
    }

    /// Lets the extent go with its last row.
    pub(crate) fn release(&mut self, row: u32) {
        let position = (row - COLD) as usize / self.layout.extent_rows();
        let held = self.extents[position].as_mut().expect("a row's extent is held");
        held.live -= 1;
        if held.live == 0 {
            self.positions.remove(&held.extent.number());
            self.open.take_if(|open| Arc::ptr_eq(open, &held.extent));
            self.extents[position] = None;
            self.vacant.insert(position);
            while self.extents.last().is_some_and(Option::is_none) {
                self.extents.pop();
                self.vacant.pop_last();
            }
        }
    }

    /// Whether over an eighth of the numbers are those of extents that have gone.
    pub(crate) fn has_spare_numbers(&self) -> bool {
        8 * (self.most_extents - self.positions.len()) > self.most_extents
    }

    /// Gives the extents the lowest positions, and tells each row's old number and its new one.
    pub(crate) fn pack(&mut self, mut renumber: impl FnMut(u32, u32)) {
        let (count, each) = (self.positions.len(), self.layout.extent_rows());
        let mut targets = Vec::new();
        for held in self.extents.split_off(count) {
            targets.push(held.map_or(0, |held| {
                let position = self.vacant.pop_first().expect("a lower one is vacant");
                self.positions.insert(held.extent.number(), position);
                self.extents[position] = Some(held);
                position
            }));
        }
        self.vacant.clear();
        self.most_extents = count;
        for row in self.index.rows_mut() {
            let at = (*row - COLD) as usize;
            if let Some(beyond) = (at / each).checked_sub(count) {
                let to = COLD + (targets[beyond] * each + at % each) as u32;
                renumber(std::mem::replace(row, to), to);
            }
        }
    }

    /// Each extent with its number of current rows.
    pub(crate) fn extents(&self) -> impl Iterator<Item = (&Arc<Extent>, usize)> {
        self.extents.iter().flatten().map(|held| (&held.extent, held.live as usize))
    }

    pub(crate) fn live_in(&self, extent: &Extent) -> usize {
        let held = self.positions.get(&extent.number()).and_then(|&at| self.extents[at].as_ref());
        held.map_or(0, |held| held.live as usize)
    }

    /// Has no more runs appended to an extent.
    pub(crate) fn close(&mut self, extent: &Arc<Extent>) {
        self.open.take_if(|open| Arc::ptr_eq(open, extent));
    }

    /// Runs with a record for each item, which `push` adds.
    pub(crate) fn runs<T>(
        &mut self,
        file: &ColdFile,
        mut items: &[T],
        mut push: impl FnMut(&mut Run, &T),
    ) -> Vec<Run> {
        let layout = self.layout;
        let room = |extent: &Extent| layout.extent_rows().saturating_sub(layout.first_free(extent));
        let mut runs = Vec::new();
        while !items.is_empty() {
            self.open.take_if(|open| room(open) == 0);
            let extent = self.open.get_or_insert_with(|| file.allocate()).clone();
            let some = items.split_off(..items.len().min(room(&extent))).expect("it has so many");
            let mut run = Run::new(layout, extent, some.len());
            some.iter().for_each(|item| push(&mut run, item));
            runs.push(run);
        }
        runs
    }
}
