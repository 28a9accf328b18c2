//! A graph's lists of one kind, each in a part for every slot, and what they cost the budget.

use std::collections::BTreeMap;

use shardwell_memory::Charge;
use shardwell_model::SLOTS;
use shardwell_wire::messages::ListKey;

/// One slot's part of a list.
pub(super) trait Part: Default {
    /// The memory that it holds on the heap.
    fn bytes(&self) -> usize;

    /// Gives up all room that it keeps for growth.
    fn shrink_to_fit(&mut self);
}

/// What a block of `capacity` items takes on the heap, with the allocator's header.
pub(super) fn heap_bytes<T>(capacity: usize) -> usize {
    if capacity == 0 { 0 } else { capacity * size_of::<T>() + 16 }
}

#[derive(Default)]
pub(super) struct Lists<T>(BTreeMap<ListKey, Vec<T>>);

impl<T: Part> Lists<T> {
    /// What a list takes before it has any items.
    const EMPTY_BYTES: usize = SLOTS * size_of::<T>();

    /// A list's parts, by slot.
    #[inline]
    pub(super) fn get(&self, key: &ListKey) -> Option<&[T]> {
        self.0.get(key).map(Vec::as_slice)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&ListKey, &[T])> {
        self.0.iter().map(|(key, parts)| (key, parts.as_slice()))
    }

    /// What a list's first addition takes, beyond its items.
    pub(super) fn bytes_to_create(&self, key: &ListKey) -> usize {
        if self.0.contains_key(key) { 0 } else { Self::EMPTY_BYTES }
    }

    /// Changes one slot of a list, which is created if need be.
    pub(super) fn change<R>(
        &mut self,
        charge: &mut Charge,
        key: &ListKey,
        slot: usize,
        work: impl FnOnce(&mut T) -> R,
    ) -> R {
        if !self.0.contains_key(key) {
            self.0.insert(key.clone(), (0..SLOTS).map(|_| T::default()).collect());
            charge.force(charge.bytes() + Self::EMPTY_BYTES);
        }
        let parts = self.0.get_mut(key).expect("the list was created above");
        charged(&mut parts[slot], charge, work)
    }

    /// Changes one slot of every list.
    pub(super) fn change_all(
        &mut self,
        charge: &mut Charge,
        slot: usize,
        mut work: impl FnMut(&ListKey, &mut T),
    ) {
        for (key, parts) in &mut self.0 {
            charged(&mut parts[slot], charge, |part| work(key, part));
        }
    }
}

/// Changes a part, and the charge by as much.
///
/// A change cannot fail: its items were reserved beforehand. Room for later growth was not, so the
/// part keeps that only if the budget has it to spare.
fn charged<T: Part, R>(part: &mut T, charge: &mut Charge, work: impl FnOnce(&mut T) -> R) -> R {
    let before = part.bytes();
    let others = charge.bytes() - before;
    let result = work(part);
    if part.bytes() != before {
        charge.budget().note_freed(before);
        if charge.set(others + part.bytes()).is_err() {
            part.shrink_to_fit();
            charge.force(others + part.bytes());
        }
    }
    result
}
