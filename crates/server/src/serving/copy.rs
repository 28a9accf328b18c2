//! A follower's copy of one table's weights.

use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::Instant;

use shardwell_memory::{Budget, OutOfMemory};
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet};
use shardwell_store::Rows;
use shardwell_store::serving::Layout;

use crate::shard::serving::feed::{Weights, cut};
use crate::sync::{lock, read_lock, write_lock};

/// So many numbers are stored under one lock, so that a pull never waits for long.
const STORED_WORDS: usize = 16 << 10;

pub(super) struct TableCopy {
    pub(super) name: String,
    /// Also the seed of its indexes.
    pub(super) id: u64,
    pub(super) layout: Layout,
    stripes: Vec<RwLock<Rows>>,
    /// The copy that this one is to replace. Rows that are the same there need not travel.
    pub(super) predecessor: Weak<TableCopy>,
    /// Sets of slots, each with a time from before which it has every change.
    current: Mutex<Vec<(SlotSet, Instant)>>,
    /// The slots in which some rows have found no memory.
    lacking: Mutex<SlotSet>,
}

impl TableCopy {
    pub(super) fn new(
        name: &str,
        id: u64,
        layout: Layout,
        stripes: usize,
        predecessor: Option<&Arc<Self>>,
        budget: &Budget,
    ) -> Self {
        let is_alike =
            |old: &&Arc<Self>| (old.layout.dim, old.layout.format) == (layout.dim, layout.format);
        Self {
            name: name.into(),
            id,
            layout,
            stripes: (0..stripes).map(|_| layout.new_rows(id, budget).into()).collect(),
            predecessor: predecessor.filter(is_alike).map(Arc::downgrade).unwrap_or_default(),
            current: Mutex::default(),
            lacking: Mutex::default(),
        }
    }

    /// See [`Layout::store`]. The ids must ascend by slot.
    pub(super) fn store(&self, ids: &[i64], words: &[f32], found: &[u8]) -> Result<(), Error> {
        let width = self.layout.format.words(self.layout.dim);
        let block = STORED_WORDS.div_ceil(width);
        for (stripe, stretch) in cut(ids, self.stripes.len(), &SlotSet::all())? {
            for start in stretch.clone().step_by(block) {
                let at = start..stretch.end.min(start + block);
                let words = &words[at.start * width..at.end * width];
                let rows = &mut write_lock(&self.stripes[stripe]);
                let stored = self.layout.store(rows, &ids[at.clone()], words, &found[at]);
                stored.map_err(|OutOfMemory| self.no_room())?;
            }
        }
        Ok(())
    }

    /// The stripes that have any of `slots`, each with those.
    pub(super) fn split(&self, slots: &SlotSet) -> Vec<(usize, SlotSet)> {
        let width = SLOTS / self.stripes.len();
        let within =
            |stripe| SlotSet::range(stripe * width..(stripe + 1) * width).intersection(slots);
        let all = (0..self.stripes.len()).map(|stripe| (stripe, within(stripe)));
        all.filter(|(_, slots)| !slots.is_empty()).collect()
    }

    fn no_room(&self) -> Error {
        let beside = match self.predecessor.strong_count() {
            0 => "",
            _ => " beside the old one, which it serves until the new one is whole",
        };
        let why = format!(
            "there is no memory for table {:?}{beside}; raise --max-memory, or use --dtype or --split",
            self.name
        );
        Error::new(ErrorKind::MemoryFull, why)
    }

    /// Returns the pages that were made ready for more rows.
    pub(super) fn trim(&self) {
        self.stripes.iter().for_each(|rows| write_lock(rows).end_import(None));
    }

    pub(super) fn note_lacking(&self, slots: SlotSet) {
        let mut lacking = lock(&self.lacking);
        *lacking = lacking.union(&slots);
    }

    /// A row that found no memory would read as one that was never trained.
    pub(super) fn check_whole(&self) -> Result<(), Error> {
        if lock(&self.lacking).is_empty() { Ok(()) } else { Err(self.no_room()) }
    }

    /// Notes that these slots have every change from before `time`.
    pub(super) fn note_current(&self, slots: SlotSet, time: Instant) {
        let mut lacking = lock(&self.lacking);
        *lacking = lacking.difference(&slots);
        let mut current = lock(&self.current);
        current.retain_mut(|(others, _)| {
            *others = others.difference(&slots);
            !others.is_empty()
        });
        current.push((slots, time));
    }

    /// The time from before which all of `slots` have every change, once each has been copied.
    pub(super) fn current_at(&self, slots: &SlotSet) -> Option<Instant> {
        let current = lock(&self.current);
        let left = current.iter().fold(*slots, |left, (copied, _)| left.difference(copied));
        current.iter().map(|&(_, time)| time).min().filter(|_| left.is_empty())
    }

    /// Its rows in these slots, and its bytes in all.
    pub(super) fn size(&self, slots: &SlotSet) -> (u64, u64) {
        self.stripes.iter().map(read_lock).fold((0, 0), |(count, bytes), rows| {
            (count + rows.count_in(slots) as u64, bytes + rows.bytes() as u64)
        })
    }
}

impl Weights for Arc<TableCopy> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn stripes(&self) -> usize {
        self.stripes.len()
    }

    fn with_rows<T>(&self, stripe: usize, read: impl FnOnce(&Rows) -> T) -> Result<T, Error> {
        Ok(read(&read_lock(&self.stripes[stripe])))
    }
}
