//! A small value for each slot of a stripe.

use shardwell_memory::{Budget, Charge};

/// It covers only the range of slots that it has seen, since a stripe has a fraction of all slots.
pub(crate) struct BySlot<T> {
    first: usize,
    values: Vec<T>,
    charge: Charge,
}

impl<T: Clone + Default> BySlot<T> {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self { first: 0, values: Vec::new(), charge: budget.charge() }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Each slot and its value, in ascending order of slot.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        (self.first..).zip(&self.values)
    }

    /// The slot's value, which starts as the default.
    #[inline(always)]
    pub(crate) fn entry(&mut self, slot: usize) -> &mut T {
        if slot.wrapping_sub(self.first) >= self.values.len() {
            self.cover(slot);
        }
        &mut self.values[slot - self.first]
    }

    #[cold]
    fn cover(&mut self, slot: usize) {
        // The slots of the smallest stripe.
        const STEP: usize = 16;
        let start = slot / STEP * STEP;
        if self.values.is_empty() {
            self.first = start;
        }
        let first = self.first.min(start);
        let end = (self.first + self.values.len()).max(start + STEP);
        let mut values = vec![T::default(); end - first];
        values[self.first - first..][..self.values.len()].clone_from_slice(&self.values);
        self.charge.force(size_of_val(&*values));
        self.first = first;
        self.values = values;
    }
}
