//! What has changed since each of the last few checkpoints.
//!
//! Every save begins an epoch, and a row notes the epoch of its last write. Nothing has to be told
//! whether a save was committed: the next one names its parent. If that is not known here, the
//! answer is "everything", which is always right.

use shardwell_memory::{Budget, Charge};

use super::by_row::{ByRow, Ends};

/// 0 is the time before the first checkpoint.
pub(crate) type Epoch = u8;

/// Besides the parent of the newest: room for a few failed saves, or for a second destination.
const MOST_MARKS: usize = 4;

#[derive(Clone, Copy)]
struct Mark {
    checkpoint: u64,
    epoch: Epoch,
    /// The number of the first removal after it.
    removals: u64,
}

/// Where a save stands in the changes of one table in one stripe.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// Changes from this epoch on belong in the save.
    pub(crate) since: Epoch,
    removals: u64,
}

impl Cut {
    /// Whether the save holds every row, and needs no parent.
    pub fn is_whole(&self) -> bool {
        self.since == 0
    }
}

/// The removals that an incremental save needs have been forgotten while it ran.
#[derive(Debug, PartialEq, Eq)]
pub struct Overtaken;

pub(crate) struct Changes {
    pub(crate) epoch: Epoch,
    /// Oldest first.
    marks: Vec<Mark>,
    /// The ids removed since the oldest mark.
    removed: Vec<i64>,
    /// The number of `removed[0]`.
    first_removal: u64,
    /// Past this, a full save is no worse than remembering more.
    most_removed: usize,
    charge: Charge,
}

impl Changes {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self {
            epoch: 0,
            marks: Vec::new(),
            removed: Vec::new(),
            first_removal: 0,
            most_removed: 0,
            charge: budget.charge(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Makes the next save a full one.
    pub(crate) fn forget(&mut self) {
        self.marks.clear();
        self.first_removal += std::mem::take(&mut self.removed).len() as u64 + 1;
        self.charge.budget().note_freed(self.charge.bytes());
        self.charge.force(0);
    }

    #[inline]
    pub(crate) fn note_removal(&mut self, id: i64) {
        if self.marks.is_empty() {
            return;
        }
        let len = self.removed.len();
        if len == self.removed.capacity() {
            let more = len / 2 + 512;
            if len >= self.most_removed || self.charge.set((len + more) * size_of::<i64>()).is_err()
            {
                return self.forget();
            }
            self.removed.reserve_exact(more);
        }
        self.removed.push(id);
    }

    /// Begins the epoch after `checkpoint`, for `ids` ids in all. `written` has the rows' epochs.
    pub(crate) fn begin(
        &mut self,
        checkpoint: u64,
        parent: Option<u64>,
        written: &mut Option<ByRow<Epoch>>,
        ends: Ends,
        ids: usize,
    ) -> Cut {
        if self.epoch == Epoch::MAX {
            self.forget();
            self.epoch = 0;
            *written = None;
        }
        let whole = Cut { since: 0, removals: 0 };
        if written.get_or_insert_with(|| ByRow::new(self.charge.budget())).insist(ends).is_err() {
            *written = None;
            self.forget();
            return whole;
        }
        let base = self.marks.iter().find(|mark| Some(mark.checkpoint) == parent);
        let cut = base.map_or(whole, |mark| Cut { since: mark.epoch, removals: mark.removals });
        self.epoch += 1;
        let removals = self.first_removal + self.removed.len() as u64;
        self.marks.push(Mark { checkpoint, epoch: self.epoch, removals });
        if self.marks.len() > MOST_MARKS + 1 {
            self.marks.remove(usize::from(Some(self.marks[0].checkpoint) == parent));
        }
        let unneeded = self.marks[0].removals - self.first_removal;
        self.removed.drain(..unneeded as usize);
        self.removed.shrink_to_fit();
        self.charge.force(size_of_val(&*self.removed));
        self.first_removal += unneeded;
        self.most_removed = self.removed.len().min(2 * ids) + 2 * ids + 4096;
        cut
    }

    pub(crate) fn removals(&self, cut: &Cut) -> Result<&[i64], Overtaken> {
        if cut.is_whole() {
            return Ok(&[]);
        }
        let from = cut.removals.checked_sub(self.first_removal).ok_or(Overtaken)?;
        Ok(&self.removed[from as usize..])
    }
}
