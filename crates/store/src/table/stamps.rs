//! Which ids may have been written since some moment, for rows that were pulled ahead.
//!
//! Each write stamps the cells that its ids hash to. Ids that share a cell are reported together,
//! which costs a row's resending and is never wrong.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use shardwell_memory::{Budget, Column};

/// The cells for each id of a watched batch: at first, and at most.
const CELLS_PER_ID: [usize; 2] = [8, 64];
const MOST_CELLS: usize = 1 << 20;

static TICKS: AtomicU64 = AtomicU64::new(1);

/// The moment now. A lock that is taken after this shows every write from before it.
pub fn tick() -> u64 {
    TICKS.load(SeqCst)
}

/// Its writers must hold a lock that keeps readers out until the rows have changed too.
pub(crate) struct Stamps {
    /// The low bits of the tick of each cell's last write.
    cells: Column<u32>,
    /// The cells in use: a power of two, or none until a reader has asked.
    len: usize,
    /// What readers would have `len` be. The next write sees to it.
    wanted: AtomicUsize,
    /// The tick of the last write that the cells do not show.
    unstamped: u64,
}

impl Stamps {
    pub(crate) fn new(budget: &Budget) -> Self {
        let unstamped = TICKS.fetch_add(1, SeqCst);
        Self { cells: Column::new(budget), len: 0, wanted: AtomicUsize::new(0), unstamped }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.cells.bytes()
    }

    /// Any row may change.
    pub(crate) fn stamp_all(&mut self) {
        self.unstamped = TICKS.fetch_add(1, SeqCst);
    }

    pub(crate) fn stamp(&mut self, ids: &[i64]) {
        let wanted = std::mem::take(self.wanted.get_mut());
        let budget = self.cells.budget();
        // The last quarter of the budget is left to rows.
        let has_room = budget.used() + self.cells.cost_of(wanted) < budget.limit() / 4 * 3;
        if wanted > self.len && has_room && self.cells.grow(wanted).is_ok() {
            self.len = wanted;
            self.stamp_all();
            self.cells[..wanted].fill(self.unstamped as u32);
        } else if self.len == 0 {
            self.stamp_all();
        } else {
            let tick = TICKS.fetch_add(1, SeqCst) as u32;
            let cells = &mut self.cells[..self.len];
            ids.iter().for_each(|&id| cells[cell(id, self.len)] = tick);
        }
    }

    /// Asks for enough cells to tell apart the ids of a batch of this size.
    pub(crate) fn watch(&self, ids: usize) {
        self.want(ids * CELLS_PER_ID[0]);
    }

    fn want(&self, cells: usize) {
        if cells > self.len {
            self.wanted.fetch_max(cells.next_power_of_two().min(MOST_CELLS), Relaxed);
        }
    }

    /// Sets a byte for each id: 0 if its row is as it was at the tick `since`, and otherwise 1.
    pub(crate) fn changed(&self, ids: &[i64], since: u64, out: &mut [u8]) {
        let is_too_old = tick().saturating_sub(since) > i32::MAX as u64;
        if self.unstamped >= since || is_too_old || self.len == 0 {
            return out.fill(u8::from(self.unstamped >= since || is_too_old));
        }
        let cells = &self.cells[..self.len];
        let mut count = 0;
        for (&id, out) in ids.iter().zip(out) {
            *out = u8::from(cells[cell(id, self.len)].wrapping_sub(since as u32) as i32 >= 0);
            count += usize::from(*out);
        }
        // Many writers fill the cells, and then nearly every id looks changed.
        if count > ids.len() / 4 * 3 && self.len < ids.len() * CELLS_PER_ID[1] {
            self.want(2 * self.len);
        }
    }
}

#[inline(always)]
fn cell(id: i64, len: usize) -> usize {
    ((id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44) as usize & (len - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_write_is_missed_and_few_others_are_reported() {
        let mut stamps = Stamps::new(&Budget::new(usize::MAX));
        let ids: Vec<i64> = (0..1000).map(|id| shardwell_model::mix(id) as i64).collect();
        let mut flags = vec![0; ids.len()];
        for round in 0..4 {
            let since = tick();
            stamps.watch(ids.len());
            stamps.changed(&ids, since, &mut flags);
            assert!(flags.iter().all(|&flag| flag == 0));
            stamps.stamp(&ids[..300]);
            stamps.changed(&ids, since, &mut flags);
            assert!(flags[..300].iter().all(|&flag| flag == 1));
            let others = flags[300..].iter().filter(|&&flag| flag == 1).count();
            assert!(round < 2 || others < 50, "{others} in round {round}");
        }
    }
}
