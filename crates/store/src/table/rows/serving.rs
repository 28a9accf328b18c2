//! What followers need of a table's rows.

use super::Rows;

impl Rows {
    /// Appends the ids that were written or removed from a position on. Returns the next position,
    /// and false if some of them are not known. A primary's images are not among them.
    pub fn changes_since(&self, position: Option<u64>, out: &mut Vec<i64>) -> (u64, bool) {
        self.recent.since(position, out)
    }

    /// Saves three bytes a row in the index, and makes absent ids a little slower to look up.
    pub fn index_densely(&mut self) {
        self.index.fill_densely(usize::MAX);
    }
}
