//! Keeps tables within their `ttl` and `max_rows`.

use shardwell_model::{SlotSet, slot_of, wall_micros};

use super::Tables;
use crate::shard::replication::record::Touched;
use crate::shard::view::{HeldTable, View};

/// The most rows that expire under one hold of a lock.
const SWEEP_ROWS: usize = 4096;
/// The most rows that are evicted under one hold of the locks.
const EVICTED_ROWS: usize = 32 << 10;

impl Tables<'_> {
    /// A table's rows in some slots.
    pub(crate) fn count(&self, table_id: u64, slots: &SlotSet) -> usize {
        let in_stripe =
            |index| self.stripes.read(index).tables.get(&table_id).map(|rows| rows.count_in(slots));
        (0..self.stripes.count()).filter_map(in_stripe).sum()
    }

    /// Removes the least recently written rows that are over this server's quota.
    pub(crate) fn evict(&self, view: &View, entry: &HeldTable) {
        let Some(most) = entry.quota else { return };
        let owned = &view.roles.owned;
        let excess = self.count(entry.id, owned).saturating_sub(most);
        for _ in 0..excess.div_ceil(EVICTED_ROWS) {
            self.evict_some(entry, owned, most);
        }
    }

    fn evict_some(&self, entry: &HeldTable, owned: &SlotSet, most: usize) {
        // Nothing else takes several of these locks, and this takes them in order.
        let mut stripes: Vec<_> =
            (0..self.stripes.count()).map(|it| self.stripes.write(it)).collect();
        // The quota is of this view, and slots that are being handed over must not change.
        if stripes.iter().any(|stripe| stripe.roles.led != *owned) {
            return;
        }
        let rows = stripes.iter_mut().filter_map(|stripe| stripe.tables.get_mut(&entry.id));
        let mut rows: Vec<_> = rows.collect();
        let count: usize = rows.iter().map(|rows| rows.count_in(owned)).sum();
        let kept = most.max(count.saturating_sub(EVICTED_ROWS));
        let evicted = shardwell_store::evict(&mut rows, owned, kept);
        for (stripe, ids) in stripes.iter().zip(evicted) {
            if self.replication.has_consumers(stripe) {
                let (ids, slots) = by_slot(ids);
                let touched = [Touched { entry, ids: &ids, removed: true }];
                self.replication.emit(stripe, &slots, Touched::bytes(&touched), |slots| {
                    stripe.record(Default::default(), &touched, slots)
                });
            }
        }
    }

    /// Secondaries expire their rows themselves, by the times that came with those.
    pub(crate) fn expire(&self, entry: &HeldTable, own: &SlotSet) {
        let Some(ttl) = entry.table.settings.ttl else { return };
        let before = entry.clock(wall_micros()).saturating_sub((ttl * 1e6) as u64);
        for index in 0..self.stripes.count() {
            let oldest = || self.stripes.read(index).tables.get(&entry.id)?.oldest_micros();
            while oldest().is_some_and(|oldest| oldest < before) {
                let mut stripe = self.stripes.write(index);
                let Some(rows) = stripe.tables.get_mut(&entry.id) else { break };
                let expired = rows.expire(before, SWEEP_ROWS, own);
                if self.replication.wal.is_on() {
                    // They must not come back if the table loses its `ttl` before a restart.
                    let (ids, slots) = by_slot(expired);
                    let touched = [Touched { entry, ids: &ids, removed: true }];
                    let record = || stripe.record(Default::default(), &touched, &slots);
                    self.replication.wal.append(&slots, record);
                }
            }
        }
    }
}

/// The ids in ascending order of slot, and their slots.
fn by_slot(mut ids: Vec<i64>) -> (Vec<i64>, SlotSet) {
    ids.sort_unstable_by_key(|&id| slot_of(id));
    let slots = ids.iter().map(|&id| slot_of(id)).collect();
    (ids, slots)
}
