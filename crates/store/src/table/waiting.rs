//! Counts the occurrences of ids that have no row yet.
//!
//! Counts are exact, and bounded slot by slot, so that which ids are admitted does not depend on
//! the number of servers.

use std::collections::BTreeMap;

use hashbrown::HashTable;
use shardwell_memory::{Budget, Charge, OutOfMemory};
use shardwell_model::limits::MAX_ADMIT_AFTER;
use shardwell_model::{SLOTS, SlotSet, mix, slot_of};
use shardwell_wire::table::settings::SparseSettings;

use super::changes::Epoch;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry {
    id: i64,
    /// The count, above the epoch of its last change.
    word: u32,
}

impl Entry {
    fn new(id: i64, count: u32, epoch: Epoch) -> Self {
        Self { id, word: count.min(MAX_ADMIT_AFTER) << 8 | u32::from(epoch) }
    }

    fn count(&self) -> u32 {
        self.word >> 8
    }
}

#[derive(Default)]
struct Slot {
    entries: HashTable<Entry>,
    /// When the counts were last halved.
    halved: Epoch,
}

pub(crate) struct Waiting {
    seed: u64,
    slots: BTreeMap<usize, Slot>,
    charge: Charge,
}

impl Waiting {
    pub(crate) fn new(seed: u64, budget: &Budget) -> Self {
        Self { seed, slots: BTreeMap::new(), charge: budget.charge() }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.values().map(|slot| slot.entries.len()).sum()
    }

    pub(crate) fn len_in(&self, slots: &SlotSet) -> usize {
        self.slots
            .iter()
            .filter(|(slot, _)| slots.contains(**slot))
            .map(|(_, slot)| slot.entries.len())
            .sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.seed, self.charge.budget());
    }

    pub(crate) fn count(&self, id: i64) -> u32 {
        let slot = self.slots.get(&slot_of(id));
        let entry =
            slot.and_then(|slot| slot.entries.find(hash(self.seed, id), |entry| entry.id == id));
        entry.map_or(0, Entry::count)
    }

    /// Sets a count. A slot that is full first halves all of its counts, which forgets the ids
    /// that were seen once.
    pub(crate) fn set(
        &mut self,
        settings: &SparseSettings,
        id: i64,
        count: u32,
        epoch: Epoch,
    ) -> Result<(), OutOfMemory> {
        let seed = self.seed;
        let new = Entry::new(id, count, epoch);
        let Slot { entries, halved } = self.slots.entry(slot_of(id)).or_default();
        if let Some(entry) = entries.find_mut(hash(seed, id), |entry| entry.id == id) {
            *entry = new;
            return Ok(());
        }
        let most = settings.max_waiting.div_ceil(SLOTS as u64) as usize;
        if entries.len() >= most {
            *halved = epoch;
            while entries.len() > most / 4 * 3 {
                entries.retain(|entry| {
                    *entry = Entry::new(entry.id, entry.count() / 2, epoch);
                    entry.count() > 0
                });
            }
        }
        let rehash = |entry: &Entry| hash(seed, entry.id);
        if entries.len() == entries.capacity() {
            let before = entries.allocation_size();
            let others = self.charge.bytes() - before;
            self.charge.set(others + 2 * before + 1)?;
            let grown = entries.try_reserve(1, rehash);
            self.charge.force(others + entries.allocation_size());
            self.charge.budget().note_freed(before);
            grown.map_err(|_| OutOfMemory)?;
        }
        entries.insert_unique(hash(seed, id), new, rehash);
        Ok(())
    }

    /// Says whether the id was waiting.
    #[inline]
    pub(crate) fn remove(&mut self, id: i64) -> bool {
        if self.slots.is_empty() {
            return false;
        }
        let Some(slot) = self.slots.get_mut(&slot_of(id)) else { return false };
        let entry = slot.entries.find_entry(hash(self.seed, id), |entry| entry.id == id);
        entry.map(|entry| entry.remove()).is_ok()
    }

    /// A slot's ids and counts that changed in the epoch `since` or later, and whether these are
    /// all that it has.
    pub(crate) fn changed(&self, slot: usize, since: Epoch) -> (Vec<(i64, u32)>, bool) {
        let Some(slot) = self.slots.get(&slot) else { return (Vec::new(), since == 0) };
        let whole = slot.halved >= since;
        let entries = slot.entries.iter().filter(|entry| whole || entry.word as Epoch >= since);
        (entries.map(|entry| (entry.id, entry.count())).collect(), whole)
    }

    pub(crate) fn reset_epochs(&mut self) {
        for slot in self.slots.values_mut() {
            slot.halved = 0;
            slot.entries
                .iter_mut()
                .for_each(|entry| *entry = Entry::new(entry.id, entry.count(), 0));
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.slots.clear();
        self.charge.budget().note_freed(self.bytes());
    }
}

fn hash(seed: u64, id: i64) -> u64 {
    mix(id as u64 ^ seed)
}
