//! A graph's lists of one kind, each in a part for every slot, and what they cost the budget.

use std::collections::BTreeMap;

use shardwell_memory::Charge;
use shardwell_model::SLOTS;
use shardwell_wire::messages::ListKey;

use super::arena::Arena;

/// One slot's part of a list.
pub(super) trait Part: Default {
    /// The memory that it holds outside the arena.
    fn heap_bytes(&self) -> usize;

    /// Gives up all room that it keeps for growth.
    fn shrink_to_fit(&mut self, arena: &mut Arena);

    /// Gives up everything.
    fn clear(&mut self, arena: &mut Arena);
}

/// What a block of `capacity` items takes on the heap, with the allocator's header.
pub(super) fn heap_bytes<T>(capacity: usize) -> usize {
    if capacity == 0 { 0 } else { capacity * size_of::<T>() + 16 }
}

pub(super) struct List<T> {
    /// By slot.
    pub(super) parts: Vec<T>,
    /// Where the parts keep their arrays.
    pub(super) arena: Arena,
}

impl<T: Part> List<T> {
    /// Changes a part, and `charge` by what that takes on the heap.
    ///
    /// A change cannot fail: its items were reserved beforehand. Room for later growth was not, so
    /// the part keeps that only if the budget has it to spare.
    fn change<R>(
        &mut self,
        charge: &mut Charge,
        slot: usize,
        work: impl FnOnce(&mut T, &mut Arena) -> R,
    ) -> R {
        let part = &mut self.parts[slot];
        let arena = &mut self.arena;
        let on_heap = |part: &T, arena: &Arena| part.heap_bytes() + arena.heap_bytes();
        let others = charge.bytes() - on_heap(part, arena);
        let part_before = part.heap_bytes();
        let all_before = part_before + arena.used_bytes();
        let result = work(part, arena);
        if part.heap_bytes() != part_before {
            charge.budget().note_freed(part_before);
        }
        charge.force(others + on_heap(part, arena));
        // Room in the arena counts too: it is taken from parts that would then go to the heap.
        let has_grown = part.heap_bytes() + arena.used_bytes() > all_before;
        let budget = charge.budget();
        if has_grown && budget.used() > budget.limit().saturating_add(budget.overdraft()) {
            part.shrink_to_fit(arena);
            charge.force(others + on_heap(part, arena));
        }
        result
    }
}

#[derive(Default)]
pub(super) struct Lists<T>(BTreeMap<ListKey, List<T>>);

impl<T: Part> Lists<T> {
    /// What a list takes before it has any items.
    const EMPTY_BYTES: usize = SLOTS * size_of::<T>();

    #[inline]
    pub(super) fn get(&self, key: &ListKey) -> Option<&List<T>> {
        self.0.get(key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&ListKey, &List<T>)> {
        self.0.iter()
    }

    /// The memory of the arenas, which pay the budget themselves.
    pub(super) fn page_bytes(&self) -> usize {
        self.0.values().map(|list| list.arena.page_bytes()).sum()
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
        work: impl FnOnce(&mut T, &mut Arena) -> R,
    ) -> R {
        if let Some(list) = self.0.get_mut(key) {
            return list.change(charge, slot, work);
        }
        let parts = (0..SLOTS).map(|_| T::default()).collect();
        let list = List { parts, arena: Arena::new(charge.budget()) };
        charge.force(charge.bytes() + Self::EMPTY_BYTES);
        self.0.entry(key.clone()).or_insert(list).change(charge, slot, work)
    }

    /// Changes one slot of every list.
    pub(super) fn change_all(
        &mut self,
        charge: &mut Charge,
        slot: usize,
        mut work: impl FnMut(&ListKey, &mut T, &mut Arena),
    ) {
        for (key, list) in &mut self.0 {
            list.change(charge, slot, |part, arena| work(key, part, arena));
        }
    }
}
