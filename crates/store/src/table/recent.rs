//! The ids that were last written or removed, in a ring, for followers to ask about.
//!
//! The ring is bounded, and knows nothing of who reads it. A follower that comes too late finds a
//! gap, and compares its rows instead. A table that nobody follows has no ring.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_memory::{Budget, Column};

/// Between these, a ring has about an id for each row. More changes than that take as long to send
/// as all rows take to compare.
const LEAST_IDS: usize = 1 << 10;
const MOST_IDS: usize = 1 << 18;
/// A ring that has gone round so often since anyone asked is given up.
const MOST_UNREAD_TURNS: u64 = 16;
const NEVER: u64 = u64::MAX;

pub(crate) struct Recent {
    ids: Column<i64>,
    /// A power of two, or 0. The id at a position is in the cell `position % len`.
    len: usize,
    /// The positions that the ring holds. `end` counts all changes, also while there is no ring.
    start: u64,
    end: u64,
    /// What `end` was when a follower last asked.
    asked_at: AtomicU64,
}

impl Recent {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self { ids: Column::new(budget), len: 0, start: 0, end: 0, asked_at: NEVER.into() }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.ids.bytes()
    }

    /// Notes a change to these ids, in a table that has about so many rows.
    #[inline]
    pub(crate) fn note(&mut self, ids: &[i64], rows: usize) {
        if *self.asked_at.get_mut() == NEVER {
            self.end += ids.len() as u64;
            self.start = self.end;
        } else {
            self.keep(ids, rows);
        }
    }

    /// Any row may have changed.
    pub(crate) fn note_all(&mut self) {
        self.end += 1;
        self.start = self.end;
    }

    fn keep(&mut self, ids: &[i64], rows: usize) {
        let wanted = rows.max(ids.len()).next_power_of_two().clamp(LEAST_IDS, MOST_IDS);
        if self.end - *self.asked_at.get_mut() > MOST_UNREAD_TURNS * wanted as u64 {
            *self = Self { start: self.end, end: self.end, ..Self::new(self.ids.budget()) };
        } else if wanted > self.len {
            self.grow(wanted);
        }
        self.end += ids.len() as u64;
        self.start = self.start.max(self.end.saturating_sub(self.len as u64));
        let kept = &ids[ids.len().saturating_sub(self.len)..];
        let cell = (self.end as usize - kept.len()) & self.len.saturating_sub(1);
        let (first, second) = kept.split_at(kept.len().min(self.len - cell));
        self.ids[cell..][..first.len()].copy_from_slice(first);
        self.ids[..second.len()].copy_from_slice(second);
    }

    /// The last quarter of the budget is left to rows.
    fn grow(&mut self, len: usize) {
        let budget = self.ids.budget();
        if budget.used() + self.ids.cost_of(len) < budget.limit() / 4 * 3
            && self.ids.insist(len).is_ok()
        {
            // With the old ring repeated, each id is also in its new cell.
            for cell in (self.len..len).step_by(self.len.max(1)).filter(|_| self.len > 0) {
                self.ids.copy_within(..self.len, cell);
            }
            self.len = len;
        }
    }

    /// Appends the ids from a position on, and has later ones kept. Returns the next position, and
    /// whether the ring still had them all.
    pub(crate) fn since(&self, position: Option<u64>, out: &mut Vec<i64>) -> (u64, bool) {
        self.asked_at.store(self.end, Relaxed);
        let Some(from) = position.filter(|from| (self.start..=self.end).contains(from)) else {
            return (self.end, false);
        };
        let count = (self.end - from) as usize;
        let cell = from as usize & self.len.saturating_sub(1);
        let first = count.min(self.len - cell);
        out.extend_from_slice(&self.ids[cell..][..first]);
        out.extend_from_slice(&self.ids[..count - first]);
        (self.end, true)
    }
}

#[cfg(test)]
mod tests {
    use shardwell_model::mix;

    use super::*;

    #[test]
    fn a_reader_gets_every_id_or_hears_of_a_gap() {
        let mut recent = Recent::new(&Budget::new(usize::MAX));
        let mut position = recent.since(None, &mut Vec::new()).0;
        let mut unread = Vec::new();
        let mut gaps = 0;
        for turn in 0..2000 {
            let ids: Vec<_> = (0..mix(turn) % 700).map(|at| mix(turn << 10 | at) as i64).collect();
            recent.note(&ids, 4 * turn as usize);
            unread.extend(ids);
            if mix(!turn).is_multiple_of(5) {
                let mut got = Vec::new();
                let is_whole;
                (position, is_whole) = recent.since(Some(position), &mut got);
                assert!(if is_whole { got == unread } else { unread.len() > LEAST_IDS });
                gaps += usize::from(!is_whole);
                unread.clear();
            }
        }
        assert!((1..100).contains(&gaps), "{gaps}");
    }

    #[test]
    fn only_a_ring_that_is_read_takes_memory() {
        let mut recent = Recent::new(&Budget::new(usize::MAX));
        recent.note(&[1; 100], 100);
        assert_eq!(recent.bytes(), 0);
        let (position, _) = recent.since(None, &mut Vec::new());
        recent.note(&[1; 100], 100);
        assert_eq!(recent.bytes(), 8 * LEAST_IDS);
        (0..200).for_each(|_| recent.note(&[1; 100], 100));
        assert_eq!(recent.bytes(), 0);
        assert!(!recent.since(Some(position), &mut Vec::new()).1);
    }
}
