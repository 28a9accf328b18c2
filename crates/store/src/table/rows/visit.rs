//! Passes over all rows, hot and cold. Both indexes are in the order of the same hash, so a row
//! that exists throughout a pass is met exactly once, however often it goes between them.

use super::Rows;
use crate::table::index::{key, tops_of};

/// About as many as one visit of the hot rows' index has.
const VISITED_ROWS: usize = 24 << 10;

impl Rows {
    /// At most `limit` ids from a position on (the first is 0), and the next position if there
    /// are more.
    pub fn scan(&self, from: u64, limit: usize) -> (Vec<i64>, Option<u64>) {
        let (ids, next) = self.index.scan(from, limit);
        if self.cold.is_empty() {
            return (ids, next);
        }
        let index = &self.cold.index;
        let mut hashes = Vec::from_iter(ids.into_iter().map(|id| index.hash(id)).chain(next));
        hashes.extend(index.onward(from).take(limit.saturating_add(1)).map(|(hash, _)| hash));
        let next = (hashes.len() > limit).then(|| *hashes.select_nth_unstable(limit).1);
        (hashes.into_iter().take(limit).map(|hash| index.id(hash)).collect(), next)
    }

    /// Names some ids, from position 0 or one that this returned.
    pub fn visit(&self, from: u64, mut name: impl FnMut(i64)) -> Option<u64> {
        self.visit_rows(from, |id, _| name(id))
    }

    /// The same with each one's row.
    pub(super) fn visit_rows(&self, from: u64, mut visit: impl FnMut(i64, u32)) -> Option<u64> {
        if self.cold.is_empty() {
            return self.index.visit(from, visit);
        }
        let cold = &self.cold.index;
        let last = cold.onward(tops_of(from..from).start << 32).nth(VISITED_ROWS);
        let cold_next = last.map(|(hash, _)| key(hash) + 1).filter(|&next| next < super::POSITIONS);
        let hot_next = self.index.visit(from, |id, row| {
            if cold_next.is_none_or(|next| key(cold.hash(id)) < next) {
                visit(id, row);
            }
        });
        let next = hot_next.into_iter().chain(cold_next).min();
        let tops = tops_of(from..next.unwrap_or(super::POSITIONS));
        cold.between(tops).for_each(|(id, row)| visit(id, row));
        next
    }
}
