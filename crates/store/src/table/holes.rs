//! The free row numbers of an arena.

use shardwell_memory::{Budget, Charge};

/// A word of the last level covers 2²⁴ rows, so that level is short enough to search.
const LEVELS: usize = 4;

/// A bitmap with a bit for each row. Each further level has a bit for each word of the level
/// before that is not zero, so the lowest hole is found in a few steps.
pub(crate) struct Holes {
    levels: [Vec<u64>; LEVELS],
    len: usize,
    charge: Charge,
}

impl Holes {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self { levels: Default::default(), len: 0, charge: budget.charge() }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    pub(crate) fn contains(&self, row: usize) -> bool {
        self.levels[0].get(row / 64).is_some_and(|word| word >> (row % 64) & 1 == 1)
    }

    pub(crate) fn insert(&mut self, row: usize) {
        debug_assert!(!self.contains(row), "row {row} is freed twice");
        if row / 64 >= self.levels[0].len() {
            self.cover(row + row / 8 + 4096);
        }
        let mut bit = row;
        for level in &mut self.levels {
            let word = &mut level[bit / 64];
            if std::mem::replace(word, *word | 1 << (bit % 64)) != 0 {
                break;
            }
            bit /= 64;
        }
        self.len += 1;
    }

    pub(crate) fn remove(&mut self, row: usize) {
        debug_assert!(self.contains(row), "row {row} is in use");
        let mut bit = row;
        for level in &mut self.levels {
            level[bit / 64] &= !(1 << (bit % 64));
            bit /= 64;
            if level[bit] != 0 {
                break;
            }
        }
        self.len -= 1;
    }

    #[inline]
    pub(crate) fn take_lowest(&mut self) -> Option<usize> {
        if self.len == 0 {
            return None;
        }
        let top = self.levels[LEVELS - 1].iter().position(|&word| word != 0)?;
        let descend =
            |word: usize, level: &Vec<u64>| 64 * word + level[word].trailing_zeros() as usize;
        let row = self.levels.iter().rev().fold(top, descend);
        self.remove(row);
        Some(row)
    }

    /// Removing rows must succeed on a full server, so the budget cannot refuse this.
    #[cold]
    fn cover(&mut self, rows: usize) {
        let mut words = rows;
        for level in &mut self.levels {
            words = words.div_ceil(64);
            level.reserve_exact(words - level.len());
            level.resize(words, 0);
        }
        self.charge.force(self.levels.iter().map(|level| size_of_val(&**level)).sum());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use shardwell_model::mix;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set() {
        let mut holes = Holes::new(&Budget::new(usize::MAX));
        let mut model = BTreeSet::new();
        for turn in 0..20_000 {
            let row = (mix(turn) % (1 << (turn % 27))) as usize;
            assert_eq!(holes.contains(row), model.contains(&row));
            if turn % 3 == 0 {
                assert_eq!(holes.take_lowest(), model.pop_first());
            } else if model.insert(row) {
                holes.insert(row);
            }
        }
        assert!(std::iter::from_fn(|| holes.take_lowest()).eq(model));
    }
}
